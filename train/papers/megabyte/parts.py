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
from ....models.megabyte import Megabyte
from ....utils.data import Corpus
from ....utils.data.cuts import describe_cuts, resets_documents
from ....utils.data.mixture import sources_of
from ....utils.errors import UserError
from ....utils.ranks import Ranks
from ....utils.shuffle import shuffled
from ....utils.tokenizer import Tokenizer
from ...trainer import Batch, Engine, Loss, Objective, Part, Rows, Validation
from .settings import Settings


def count_blocks(corpus: Corpus, length: int) -> int:
    return -(-len(corpus) // length)


def read_blocks(corpus: Corpus, blocks: Sequence[int | None], length: int, pad_id: int, resets: bool = False) -> Batch:
    """Each block is its own target. Padding fills the corpus's last block on the right, and all of a None."""
    ids = torch.full((len(blocks), length), pad_id)
    ignored, opens = torch.zeros(2, len(blocks), length, dtype=torch.bool)
    for row, block in enumerate(blocks):
        if block is not None:
            start, size = block * length, min(length, len(corpus) - block * length)
            ids[row, :size], opens[row, :size] = map(torch.from_numpy, corpus.read(start, size))
            ignored[row, :size] = torch.from_numpy(corpus.ignored(start, size))
    return Batch(ids, ids.masked_fill(ignored | (ids == pad_id), IGNORE), opens if resets else None)


def predict_blocks(model: nn.Module, batch: Batch, **options: Any) -> Any:
    """The model's output for every byte of the blocks. The last byte is only a target, and no input."""
    reset = None if batch.reset is None else batch.reset[:, :-1]
    return model(batch.input_ids[:, :-1], reset=reset, with_first=True, **options)


def block_at(draw: int, blocks: int, epochs: int | None, seed: int | None) -> int | None:
    """The block that a run reads as its row number `draw`, or None past its last epoch. No seed, no shuffling."""
    epoch, place = divmod(draw, blocks)
    if epochs is not None and epoch >= epochs:
        return None
    return place if seed is None else shuffled([draw], blocks, seed)[0]


class Blocks(Rows):
    honours_masks = thread_safe = True

    def __init__(self, data: Corpus, pad_id: int, settings: Settings, ranks: Ranks) -> None:
        self._data, self._pad_id, self._settings = data, pad_id, settings
        self._count = count_blocks(data, settings.seq_length)
        self._resets = resets_documents(data, settings.document_resets)
        if data.has_masks:
            ranks.say(describe_cuts(data, settings.seq_length, settings.seq_length))

    def available_steps(self) -> int | None:
        epochs = self._settings.epoch_limit
        return None if epochs is None else -(-epochs * self._count // self._settings.rows_per_step)

    def batch(self, step: int, rows: range) -> Batch:
        s, first = self._settings, (step - 1) * self._settings.rows_per_step
        blocks = [block_at(first + row, self._count, s.epoch_limit, s.seed if s.shuffle else None) for row in rows]
        return read_blocks(self._data, blocks, s.seq_length, self._pad_id, self._resets)


class EveryByte(Objective):
    """The loss, and the sizes of what enters and leaves the two stacks over all the rows of an update."""

    _PLACES = ("global_in", "global_out", "local_in", "local_out")

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks = ranks
        self._sums = torch.zeros(len(self._PLACES), 2, dtype=torch.float64, device=device)  # Σx², and how many x

    def loss(self, model: nn.Module, batch: Batch, carry: None) -> Loss:
        inner = next(module for module in model.modules() if isinstance(module, Megabyte))
        with (
            inner.global_stack.register_forward_hook(partial(self._note, 0)),
            inner.local_stack.register_forward_hook(partial(self._note, 2)),
        ):
            output = predict_blocks(model, batch, targets=batch.targets)
        return Loss(output.loss_sum, output.count)

    def after_update(self, step: int, engine: Engine, carry: None) -> Mapping[str, float]:
        """L2 norms and, since those grow with the batch, RMS values."""
        metrics: dict[str, float] = {}
        for place, (squares, count) in zip(self._PLACES, self._ranks.sum(self._sums).tolist(), strict=True):
            if count:  # a script's own loss may not call ours
                metrics |= {f"{place}_norm": squares**0.5, f"{place}_rms": (squares / count) ** 0.5}
        self._sums.zero_()
        return metrics

    def _note(self, first: int, _: nn.Module, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, Any]) -> None:
        for place, tensor in enumerate((inputs[0], outputs[0]), first):
            self._sums[place, 0] += torch.linalg.vector_norm(tensor.detach(), dim=-1).double().square().sum()
            self._sums[place, 1] += tensor.numel()


class ByLength(Validation):
    """The held-out loss in blocks of each of `Settings.eval_lengths`."""

    def __init__(self, data: Corpus, settings: Settings, ranks: Ranks, device: torch.device) -> None:
        self._data, self._settings, self._ranks, self._device = data, settings, ranks, device

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self._settings
        if len(self._data) == 0:
            return {}
        scores = [self._score(model, self._data, length) for length in s.eval_lengths]
        metrics = {"eval_loss": scores[0].loss, "eval_bits_per_byte": scores[0].bits_per_byte}
        for index, score in enumerate(scores if s.length_extrapolation_eval else ()):
            metrics |= {f"eval_loss-{index}": score.loss, f"eval_bits_per_byte-{index}": score.bits_per_byte}
        for name, corpus in sources_of(self._data).items():
            metrics[f"eval_loss/{name}"] = self._score(model, corpus, s.seq_length).loss
        return {**metrics, "eval_tokens": scores[0].tokens}

    def _score(self, model: LanguageModel, corpus: Corpus, length: int) -> Score:
        """Every length scores the same bytes. The loss counts end tokens, as training does; bits per byte does not."""
        s, device, tally = self._settings, self._device, Tally()
        longest = max(s.eval_lengths)
        spans = spread(count_blocks(corpus, longest), s.eval_tokens and s.eval_tokens // longest)
        parts, resets = longest // length, resets_documents(corpus, s.document_resets)
        blocks = [n for span in spans for n in range(span * parts, (span + 1) * parts) if n * length < len(corpus)]
        for own in self._ranks.deal(len(blocks), max(1, s.rows_per_eval * s.seq_length // length)):
            chosen = [None if index is None else blocks[index] for index in own]
            batch = read_blocks(corpus, chosen, length, model.config.pad_id, resets)
            logits = predict_blocks(model, batch.to(device)).logits.flatten(0, 1).float()
            nats = nn.functional.cross_entropy(logits, batch.targets.flatten().to(device), reduction="none")
            nats = nats.view_as(batch.targets).cpu().double()
            is_byte = (batch.targets != IGNORE) & (batch.input_ids < 256)
            tally.add(torch.stack((nats, batch.targets != IGNORE, nats * is_byte, is_byte), -1).sum(1, keepdim=True))
        tally.sums = self._ranks.sum(tally.sums)
        return tally.score()


class Outputs(Part):
    """The copy in --save, and a sample."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, ranks: Ranks) -> None:
        self._tokenizer, self._settings, self._ranks = tokenizer, settings, ranks

    def outputs(self) -> list[Path]:
        s = self._settings
        if not s.save or (copy := s.save.expanduser()).resolve() == s.folder.resolve():
            return []
        own = s.folder / "model.safetensors"
        for file in (copy / name for name in (*WEIGHT_FILES, "run.json")):
            if file.exists() and not (own.exists() and filecmp.cmp(own, file, shallow=False)):
                raise UserError(f"--save {s.save} holds {file.name} of another model or run; choose another folder")
        return [copy / name for name in (own.name, "config.json", *self._tokenizer.files())]

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s, model = self._settings, load()
        if s.save and not s.save.expanduser().samefile(s.folder):
            model.save_pretrained(s.save.expanduser())
        sample = generate(
            model, [[]], min(200, s.seq_length), temperature=0.8, seed=s.seed, eos_id=self._tokenizer.eos_id
        )
        self._ranks.say(f"A sample: {self._tokenizer.decode(sample[0])!r}")
