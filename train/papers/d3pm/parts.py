"""Noisy rows, the loss of denoising them, the held-out bound, and samples."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ....eval.scoring.bound import Pieces, score_bound
from ....files import write_file
from ....models.base import IGNORE, LanguageModel
from ....models.d3pm import Diffusion, Template, denoise
from ....models.d3pm.sampling import row_uniforms
from ....utils.errors import UserError
from ....utils.metrics import read_series
from ....utils.shuffle import shuffled
from ...trainer import Batch, Engine, Loss, Objective, Part, Recipe, Rows, Validation
from .pages import denoising_page, is_valid_utf8, samples_page
from .settings import Settings

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class DiffusionPart(Part[Settings]):
    @cached_property
    def process(self) -> Diffusion:
        return self.recipe.plan.model.config.process()  # type: ignore[no-any-return]


class NoisyRows(DiffusionPart, Rows[Settings]):
    thread_safe = True

    def prepare(self) -> None:
        self.pieces = Pieces(self.recipe.train_data, self.settings.seq_length)

    def available_steps(self) -> int | None:
        epochs = self.settings.num_train_epochs
        return epochs and epochs * len(self.pieces) // self.settings.rows_per_step

    def batch(self, step: int, rows: range) -> Batch:
        s = self.settings
        clean, mask = self.pieces.read(
            shuffled([(step - 1) * s.rows_per_step + row for row in rows], len(self.pieces), s.seed)
        )
        # Each time is uniform on 1 ... T, and however many rows there are, their times are evenly spread.
        phases = (self.recipe.rng(step).random() + GOLDEN_RATIO * torch.tensor(rows, dtype=torch.float64)) % 1
        t = 1 + (phases * self.process.timesteps).long()
        uniform = row_uniforms([self.recipe.rng(step, row) for row in rows], [s.seq_length] * len(rows), s.seq_length)
        extra = {"t": t} if mask.all() else {"t": t, "mask": mask}
        return Batch(self.process.corrupt(clean, t, uniform), clean.masked_fill(~mask, IGNORE), extra=extra)


class Denoising(DiffusionPart, Objective[Settings]):
    def __init__(self, recipe: Recipe[Settings]) -> None:
        super().__init__(recipe)
        s = self.settings
        self.objective = s.loss or ("hybrid" if self.process.absorbing else "ce")
        coefficient = {"hybrid": 0.01, "original": 0.001}.get(self.objective, 0.0)
        if s.hybrid_loss_coeff and not coefficient:
            raise UserError(f"--hybrid-loss-coeff needs --loss hybrid or --loss original, not {self.objective}")
        self.coefficient = coefficient if s.hybrid_loss_coeff is None else s.hybrid_loss_coeff

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        noisy, t, mask = batch.input_ids, batch.extra["t"], batch.targets != IGNORE
        logits = model(noisy, t=t, mask=batch.extra.get("mask")).logits
        losses = self.process.losses(logits, batch.targets.clamp(min=0), noisy, t, self.objective, self.coefficient)
        objective, cross_entropy, bound = (part.masked_fill(~mask, 0.0).sum() for part in losses)
        return Loss(objective, mask.sum(), metrics={"ce_loss": cross_entropy, "vb_loss": bound})

    def backpropagate(self, engine: Engine, batch: Batch, carry: Any, scale: float) -> Loss:
        loss = super().backpropagate(engine, batch, carry, scale)
        share = scale * (self.settings.accumulation_steps or 1)  # makes the mean over micro-batches one per byte
        return loss._replace(metrics={name: total * share for name, total in loss.metrics.items()})


class Bound(DiffusionPart, Validation[Settings]):
    def prepare(self) -> None:
        self.pieces = Pieces(self.recipe.valid_data, self.settings.seq_length)
        self._by_source = {name: Pieces(own, self.pieces.length) for name, own in self.sources.items() if name}

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self.settings
        if not self.pieces:
            return {}
        rows, size = s.eval_tokens and -(-s.eval_tokens // s.seq_length), s.rows_per_eval
        score, *others = (
            score_bound(model, pieces, self.recipe.tokenizer, self.ranks, rows=rows, seed=s.seed, batch_size=size)
            for pieces in (self.pieces, *self._by_source.values())
        )
        bits = {"bits_per_byte": score.bits_per_byte, "bits_per_byte_error": score.bits_per_byte_error or math.nan}
        losses = {f"eval_loss/{name}": own.loss for name, own in zip(self._by_source, others, strict=True)}
        return {"eval_loss": score.loss, **losses} | {
            f"eval_{name}": value for name, value in bits.items() if score.bytes
        }

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        for bits in read_series(self.settings.folder, "eval_bits_per_byte")[1][-1:]:
            self.recipe.say(
                f"Held-out bits per byte: at most {bits:.3f} (an upper bound, {self.process.timesteps} steps)"
            )


class Samples(DiffusionPart):
    @property
    def sample_steps(self) -> int:
        return min(self.settings.sample_steps or self.process.timesteps, self.process.timesteps)

    def outputs(self) -> list[Path]:
        folder = self.settings.folder / "samples"
        return [folder / "denoising.html", *folder.glob("step-????????.html")] if self.settings.sample_every else []

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        s = self.settings
        if not s.sample_every or (step % s.sample_every and step != self.recipe.total_steps):
            return {}
        drawn: dict[int | None, list[int]] = {}
        for batch in self.ranks.deal(s.num_samples, s.rows_per_eval):
            generators = [self.recipe.rng(step, index or 0, 0) for index in batch]
            chain = denoise(engine.module, [Template((), s.seq_length)] * len(batch), generators, self.sample_steps)
            drawn.update(zip(batch, deque(chain, maxlen=1)[0][1], strict=True))
        drawn = {index: ids for part in self.ranks.gather(drawn) for index, ids in part.items()}
        samples = [self.recipe.tokenizer.to_bytes(drawn[index]) for index in range(s.num_samples)]
        page = samples_page(f"Samples after update {step}", [sample.decode(errors="replace") for sample in samples])
        self.ranks.on_main(lambda: write_file(s.folder / f"samples/step-{step:08d}.html", page))
        self.recipe.tracker.log_html(step, "generated_text", page)
        return {"correctly_parsed": sum(map(is_valid_utf8, samples))}

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s, recipe, page = self.settings, self.recipe, self.settings.folder / "samples/denoising.html"
        if s.sample_every:
            frames = list(denoise(load(), [Template((), s.seq_length)], [recipe.rng(0)], min(self.sample_steps, 50)))
            write_file(page, denoising_page("From noise to text", frames, recipe.tokenizer, self.process.mask_id))
            recipe.say(f"Sample: {recipe.tokenizer.decode(frames[-1][1][0])}\nOpen {page} to watch it emerge")
