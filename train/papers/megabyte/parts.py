"""MEGABYTE's view of a corpus: blocks of equal length in which every byte is predicted, the first one included."""

import filecmp
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ....eval.scoring.held_out import spread
from ....eval.scoring.rows import Score, Tally
from ....models.base import IGNORE, LanguageModel
from ....models.formats.folder import WEIGHT_FILES
from ....models.generation import generate
from ....utils.data import Corpus
from ....utils.data.cuts import describe_cuts
from ....utils.data.mixture import sources_of
from ....utils.errors import UserError
from ....utils.shuffle import shuffled
from ...trainer import Batch, Engine, Loss, Objective, Part, Rows, Validation
from .settings import Settings


def count_blocks(corpus: Corpus, length: int) -> int:
    return -(-len(corpus) // length)


def read_blocks(corpus: Corpus, blocks: Sequence[int | None], length: int, pad_id: int) -> Batch:
    """Each block is its own target. Padding fills the corpus's last block on the right, and all of a None."""
    ids, ignored = torch.full((len(blocks), length), pad_id), torch.zeros(len(blocks), length, dtype=torch.bool)
    for row, block in enumerate(blocks):
        if block is not None:
            piece = corpus.read(block * length, min(length, len(corpus) - block * length))[0]
            ids[row, : len(piece)] = torch.from_numpy(piece)
            ignored[row, : len(piece)] = torch.from_numpy(corpus.ignored(block * length, len(piece)))
    return Batch(ids, ids.masked_fill(ignored | (ids == pad_id), IGNORE))


def block_at(draw: int, blocks: int, epochs: int | None, seed: int | None) -> int | None:
    """The block that a run reads as its row number `draw`, or None past its last epoch. No seed, no shuffling."""
    epoch, place = divmod(draw, blocks)
    if epochs is not None and epoch >= epochs:
        return None
    return place if seed is None else shuffled([draw], blocks, seed)[0]


class Blocks(Rows[Settings]):
    honours_masks = thread_safe = True

    def prepare(self) -> None:
        if self.settings.data_weights and not self.settings.shuffle:
            raise UserError("--data-weights needs --shuffle, or the sources would be read one after another")
        data, length = self.recipe.train_data, self.settings.seq_length
        self._count = count_blocks(data, length)
        if data.has_masks:
            self.recipe.say(describe_cuts(data, length, length))

    def available_steps(self) -> int | None:
        epochs = self.settings.epoch_limit
        return None if epochs is None else -(-epochs * self._count // self.settings.rows_per_step)

    def batch(self, step: int, rows: range) -> Batch:
        s, first = self.settings, (step - 1) * self.settings.rows_per_step
        blocks = [block_at(first + row, self._count, s.epoch_limit, s.seed if s.shuffle else None) for row in rows]
        return read_blocks(self.recipe.train_data, blocks, s.seq_length, self.recipe.plan.model.config.pad_id)


class EveryByte(Objective[Settings]):
    """The loss, and the sizes of what enters and leaves the two stacks over all the rows of an update."""

    _PLACES = ("global_in", "global_out", "local_in", "local_out")

    def prepare(self) -> None:
        self._sums = torch.zeros(
            len(self._PLACES), 2, dtype=torch.float64, device=self.recipe.device
        )  # Σx², how many x

    def loss(self, model: nn.Module, batch: Batch, carry: None) -> Loss:
        output = model(batch.input_ids[:, :-1], targets=batch.targets, with_first=True)
        return Loss(output.loss_sum, output.count)

    def backpropagate(self, engine: Engine, batch: Batch, carry: None, scale: float) -> Loss:
        first, second = (engine.module.get_submodule(name) for name in ("global_stack", "local_stack"))
        with first.register_forward_hook(partial(self._note, 0)), second.register_forward_hook(partial(self._note, 2)):
            return super().backpropagate(engine, batch, carry, scale)

    def after_update(self, step: int, engine: Engine, carry: None) -> Mapping[str, float]:
        """L2 norms and, since those grow with the batch, RMS values."""
        metrics: dict[str, float] = {}
        for place, (squares, count) in zip(self._PLACES, self.ranks.sum(self._sums).tolist(), strict=True):
            metrics |= {f"{place}_norm": squares**0.5, f"{place}_rms": (squares / count) ** 0.5}
        self._sums.zero_()
        return metrics

    def _note(self, first: int, _: nn.Module, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, Any]) -> None:
        for place, tensor in enumerate((inputs[0], outputs[0]), first):
            self._sums[place, 0] += torch.linalg.vector_norm(tensor.detach(), dim=-1).double().square().sum()
            self._sums[place, 1] += tensor.numel()


class ByLength(Validation[Settings]):
    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self.settings
        if len(self.recipe.valid_data) == 0:
            return {}
        scores = [self._score(model, self.recipe.valid_data, length) for length in s.eval_lengths]
        metrics = {"eval_loss": scores[0].loss, "eval_bits_per_byte": scores[0].bits_per_byte}
        for index, score in enumerate(scores if s.length_extrapolation_eval else ()):
            metrics |= {f"eval_loss-{index}": score.loss, f"eval_bits_per_byte-{index}": score.bits_per_byte}
        for name, corpus in sources_of(self.recipe.valid_data).items():
            metrics[f"eval_loss/{name}"] = self._score(model, corpus, s.seq_length).loss
        return {**metrics, "eval_tokens": scores[0].tokens}

    def _score(self, model: LanguageModel, corpus: Corpus, length: int) -> Score:
        """Every length scores the same bytes. The loss counts end tokens, as training does; bits per byte does not."""
        s, device, tally = self.settings, self.recipe.device, Tally()
        longest = max(s.eval_lengths)
        spans, parts = (
            spread(count_blocks(corpus, longest), s.eval_tokens and s.eval_tokens // longest),
            longest // length,
        )
        blocks = [n for span in spans for n in range(span * parts, (span + 1) * parts) if n * length < len(corpus)]
        for own in self.ranks.deal(len(blocks), max(1, s.rows_per_eval * s.seq_length // length)):
            chosen = [None if index is None else blocks[index] for index in own]
            batch = read_blocks(corpus, chosen, length, model.config.pad_id)
            logits = model(batch.input_ids[:, :-1].to(device), with_first=True).logits.flatten(0, 1).float()
            nats = nn.functional.cross_entropy(logits, batch.targets.flatten().to(device), reduction="none")
            nats, is_byte = (
                nats.view_as(batch.targets).cpu().double(),
                (batch.targets != IGNORE) & (batch.input_ids < 256),
            )
            tally.add(torch.stack((nats, batch.targets != IGNORE, nats * is_byte, is_byte), -1).sum(1, keepdim=True))
        tally.sums = self.ranks.sum(tally.sums)
        return tally.score()


class Outputs(Part[Settings]):
    """The copy in --save, and a sample."""

    def outputs(self) -> list[Path]:
        s = self.settings
        if not s.save or (copy := s.save.expanduser()).resolve() == s.folder.resolve():
            return []
        own = s.folder / "model.safetensors"
        for file in (copy / name for name in (*WEIGHT_FILES, "run.json")):
            if file.exists() and not (own.exists() and filecmp.cmp(own, file, shallow=False)):
                raise UserError(f"--save {s.save} holds {file.name} of another model or run; choose another folder")
        return [copy / name for name in (own.name, "config.json", *self.recipe.plan.model.tokenizer_files)]

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s, model = self.settings, load()
        if s.save and not s.save.expanduser().samefile(s.folder):
            model.save_pretrained(s.save.expanduser())
        sample = generate(
            model, [[]], min(200, s.seq_length), temperature=0.8, seed=s.seed, eos_id=self.recipe.tokenizer.eos_id
        )
        self.recipe.say(f"A sample: {self.recipe.tokenizer.decode(sample[0])!r}")
