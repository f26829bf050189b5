"""Noisy rows, the loss of denoising them, the held-out bound, and samples."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ....eval.scoring.bound import Pieces, score_bound
from ....files import write_file
from ....models.base import IGNORE, LanguageModel
from ....models.d3pm import Diffusion, Template, denoise
from ....models.d3pm.sampling import row_uniforms
from ....utils.data import Corpus
from ....utils.data.mixture import sources_of
from ....utils.errors import UserError
from ....utils.ranks import Ranks
from ....utils.shuffle import shuffled
from ....utils.tokenizer import Tokenizer
from ...trainer import Batch, Engine, Loss, Objective, Part, Rows, Validation
from ...trainer.parts import seeded_rng
from ...trainer.tracking import Tracker
from .pages import denoising_page, is_valid_utf8, samples_page
from .settings import Settings

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class NoisyRows(Rows):
    """Pieces of the corpus in a shuffled order, each corrupted up to a time step of its own."""

    thread_safe = True

    def __init__(self, data: Corpus, process: Diffusion, settings: Settings) -> None:
        self._pieces, self._process, self._settings = Pieces(data, settings.seq_length), process, settings

    def available_steps(self) -> int | None:
        epochs = self._settings.num_train_epochs
        return epochs and epochs * len(self._pieces) // self._settings.rows_per_step

    def batch(self, step: int, rows: range) -> Batch:
        s = self._settings
        order = shuffled([(step - 1) * s.rows_per_step + row for row in rows], len(self._pieces), s.seed)
        clean, mask = self._pieces.read(order)
        # Each time is uniform on 1 ... T, and however many rows there are, their times are evenly spread.
        phases = (seeded_rng(s.seed, step).random() + GOLDEN_RATIO * torch.tensor(rows, dtype=torch.float64)) % 1
        t = 1 + (phases * self._process.timesteps).long()
        uniform = row_uniforms(
            [seeded_rng(s.seed, step, row) for row in rows], [s.seq_length] * len(rows), s.seq_length
        )
        extra = {"t": t} if mask.all() else {"t": t, "mask": mask}
        return Batch(self._process.corrupt(clean, t, uniform), clean.masked_fill(~mask, IGNORE), extra=extra)


class Denoising(Objective):
    """The objective of --loss. Its two ingredients, cross entropy and the variational bound, are logged beside it."""

    def __init__(self, process: Diffusion, settings: Settings) -> None:
        self._process, self.objective = process, settings.loss or ("hybrid" if process.absorbing else "ce")
        coefficient = {"hybrid": 0.01, "original": 0.001}.get(self.objective, 0.0)
        if settings.hybrid_loss_coeff and not coefficient:
            raise UserError(f"--hybrid-loss-coeff needs --loss hybrid or --loss original, not {self.objective}")
        self.coefficient = coefficient if settings.hybrid_loss_coeff is None else settings.hybrid_loss_coeff

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        noisy, t, mask = batch.input_ids, batch.extra["t"], batch.targets != IGNORE
        logits = model(noisy, t=t, mask=batch.extra.get("mask")).logits
        losses = self._process.losses(logits, batch.targets.clamp(min=0), noisy, t, self.objective, self.coefficient)
        objective, cross_entropy, bound = (part.masked_fill(~mask, 0.0).sum() for part in losses)
        count = mask.sum()
        return Loss(objective, count, metrics={"ce_loss": (cross_entropy, count), "vb_loss": (bound, count)})


class Bound(Validation):
    """An upper bound on the held-out loss."""

    def __init__(self, data: Corpus, tokenizer: Tokenizer, settings: Settings, ranks: Ranks) -> None:
        self._pieces = Pieces(data, settings.seq_length)
        self._by_source = {name: Pieces(own, settings.seq_length) for name, own in sources_of(data).items()}
        self._tokens, self._tokenizer, self._settings, self._ranks = len(data), tokenizer, settings, ranks

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self._settings
        if not self._pieces:
            return {}
        rows, size = s.eval_tokens and -(-s.eval_tokens // s.seq_length), s.rows_per_eval
        score, *others = (
            score_bound(model, pieces, self._tokenizer, self._ranks, rows=rows, seed=s.seed, batch_size=size)
            for pieces in (self._pieces, *self._by_source.values())
        )
        metrics = {"eval_loss": score.loss, "eval_tokens": min(self._tokens, score.tokens)}
        metrics |= {f"eval_loss/{name}": own.loss for name, own in zip(self._by_source, others, strict=True)}
        if score.bytes:
            metrics["eval_bits_per_byte"] = score.bits_per_byte
            metrics["eval_bits_per_byte_error"] = score.bits_per_byte_error or math.nan
        return metrics


class Samples(Part):
    """Pages of samples during the run, and at its end one that shows a text emerge from noise."""

    def __init__(
        self, process: Diffusion, tokenizer: Tokenizer, settings: Settings, ranks: Ranks, tracker: Tracker
    ) -> None:
        self._process, self._tokenizer, self._settings = process, tokenizer, settings
        self._ranks, self._tracker, self._folder = ranks, tracker, settings.folder / "samples"
        self._steps = min(settings.sample_steps or process.timesteps, process.timesteps)

    def outputs(self) -> list[Path]:
        return [self._folder / "denoising.html", *self._folder.glob("step-????????.html")]

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        s = self._settings
        if step % s.sample_every and step != self.total_steps:
            return {}
        drawn: dict[int | None, list[int]] = {}
        for batch in self._ranks.deal(s.num_samples, s.rows_per_eval):
            generators = [seeded_rng(s.seed, step, index or 0, 0) for index in batch]
            chain = denoise(engine.module, [Template((), s.seq_length)] * len(batch), generators, self._steps)
            drawn.update(zip(batch, deque(chain, maxlen=1)[0][1], strict=True))
        drawn = {index: ids for part in self._ranks.gather(drawn) for index, ids in part.items()}
        samples = [self._tokenizer.to_bytes(drawn[index]) for index in range(s.num_samples)]
        page = samples_page(f"Samples after update {step}", [sample.decode(errors="replace") for sample in samples])
        self._ranks.on_main(lambda: write_file(self._folder / f"step-{step:08d}.html", page))
        self._tracker.log_html(step, "generated_text", page)
        return {"correctly_parsed": sum(map(is_valid_utf8, samples))}

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s, page = self._settings, self._folder / "denoising.html"
        frames = list(denoise(load(), [Template((), s.seq_length)], [seeded_rng(s.seed, 0)], min(self._steps, 50)))
        write_file(page, denoising_page("From noise to text", frames, self._tokenizer, self._process.mask_id))
        self._ranks.say(f"Sample: {self._tokenizer.decode(frames[-1][1][0])}\nOpen {page} to watch it emerge")
