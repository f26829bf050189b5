"""Train D3PM, a byte-level discrete diffusion language model.

python train/d3pm.py
deepspeed train/d3pm.py --preset paper --zero_stage 3 --offload True
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from longzoo.models.base import IGNORE, LanguageModel
from longzoo.models.d3pm import D3PM, Template, denoise
from longzoo.models.d3pm.process import Chain, Objective, ReverseForm, Schedule
from longzoo.models.d3pm.sampling import row_uniforms
from longzoo.models.folder import replace_file
from longzoo.models.loading import ModelPlan, plan_model
from longzoo.utils.data import load_corpora
from longzoo.utils.diffusion import Pieces, score_bound
from longzoo.utils.diffusion_pages import denoising_page, is_valid_utf8, samples_page
from longzoo.utils.errors import UserError
from longzoo.utils.inference import fitting_tokenizer
from longzoo.utils.shuffle import shuffled
from longzoo.utils.tokenizer import load_tokenizer
from longzoo.utils.training import Batch, Engine, Loss, Recipe, TrainSettings, train
from longzoo.utils.training.tracking import read_metrics

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
CONFIG_FLAGS = ("chain", "schedule", "timesteps", "reverse_form", "dim", "n_layers", "n_heads", "seq_length")


@dataclasses.dataclass(kw_only=True)
class Settings(TrainSettings):
    """Train D3PM, a byte-level discrete diffusion language model."""

    model: str = "d3pm-87m"
    """d3pm-87m, d3pm-31m, d3pm-demo, a config.json, or a folder or pytorch_model.bin to go on from."""
    dim: int | None = None
    """This flag and the next six override the model's config."""
    n_layers: int | None = None
    n_heads: int | None = None
    chain: Chain | None = None
    """Noise redraws a byte (uniform) or masks it (absorbing)."""
    schedule: Schedule | None = None
    """Default: cosine for the uniform chain, linear for the absorbing one."""
    timesteps: int | None = None
    reverse_form: ReverseForm | None = None
    """joint is the paper's, and is right only for a model trained on the bound."""
    loss: Objective | None = None
    """hybrid is bound + c·CE; original is CE + c·(one step's KL). Default: ce if uniform, hybrid if absorbing."""
    hybrid_loss_coeff: float | None = None
    """c. Default: 0.01 for hybrid, 0.001 for original."""
    num_train_epochs: int | None = None
    """Passes over the data, each in an order of its own."""
    sample_every: int = 600
    """Updates between samples, which are also drawn at the end; 0 draws none."""
    num_samples: int = 16
    sample_steps: int | None = None
    """Network calls per sample. Default: the timesteps."""

    free: ClassVar[frozenset[str]] = TrainSettings.free | {"sample_every", "num_samples", "sample_steps"}

    def check(self) -> None:
        super().check()
        self.require_positive("num_train_epochs", "num_samples", "sample_steps")
        self.require_between(0, math.inf, "hybrid_loss_coeff", "sample_every")


class DiffusionRecipe(Recipe[Settings]):
    name = "d3pm"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": {"model": "d3pm-demo", "seq_length": 64, "global_batch_size": 16, "max_steps": 800}
        | {"learning_rate": 3e-3, "warmup_steps": 30, "lr_schedule": "linear", "min_lr_ratio": 0.05, "beta2": 0.99}
        | {"eval_every": 200, "eval_tokens": 8192, "eval_batch_size": 32, "save_every": 400}
        | {"sample_every": 400, "num_samples": 4, "sample_steps": 50},
        "paper": {"data": ("wikimedia/wikipedia",), "data_config": "20231101.en", "num_train_epochs": 5}
        | {"seq_length": 256, "global_batch_size": 1024, "micro_batch_size": 64, "strategy": "deepspeed"}
        | {"learning_rate": 1e-4, "warmup_steps": 100, "lr_schedule": "linear", "beta2": 0.999, "weight_decay": 0.01}
        | {"eval_every": 600, "eval_tokens": 2**18, "save_every": 3000},
    }
    aliases: ClassVar[Mapping[str, str]] = {
        "max_seq_length": "seq_length",
        "train_batch_size": "global_batch_size",
        "per_device_train_batch_size": "micro_batch_size",
    }
    model_flags = ("model",)
    batch_follows_ranks = False

    @classmethod
    def adjust(cls, settings: Settings, given: Collection[str]) -> Settings:
        changes: dict[str, Any] = {}
        if "strategy" not in given and ("zero_stage" in given or settings.offload):
            changes["strategy"] = "deepspeed"
        if "num_train_epochs" in given and "max_steps" not in given:
            changes["max_steps"] = None
        if "data" in given and "data_config" not in given:
            changes["data_config"] = None if settings.data != cls.presets["paper"]["data"] else settings.data_config
        return dataclasses.replace(settings, **changes)

    def plan_model(self) -> ModelPlan:
        s = self.settings
        has_weights = not s.model.lower().endswith(".json")
        if not isinstance(found := plan_model(s.model, weights=False).model, D3PM):
            raise UserError(f"--model {s.model} is a {found.family}, not a D3PM")
        overrides = {name: getattr(s, name) for name in CONFIG_FLAGS if getattr(s, name) is not None}
        if s.tokenizer not in (None, "bytes"):
            overrides["N"] = load_tokenizer(str(s.tokenizer)).vocab_size
        plan = plan_model(s.model, weights=has_weights, **overrides)
        self.process = plan.model.config.process()
        self.sample_steps = min(s.sample_steps or self.process.timesteps, self.process.timesteps)
        self.objective: Objective = s.loss or ("hybrid" if self.process.absorbing else "ce")
        coefficient = {"hybrid": 0.01, "original": 0.001}.get(self.objective, 0.0)
        if s.hybrid_loss_coeff and not coefficient:
            raise UserError(f"--hybrid-loss-coeff needs --loss hybrid or --loss original, not {self.objective}")
        self.coefficient = coefficient if s.hybrid_loss_coeff is None else s.hybrid_loss_coeff
        return plan

    def load_data(self) -> None:
        self.tokenizer = fitting_tokenizer(self.settings.tokenizer, self.plan.model)
        self.train_data, self.valid_data = load_corpora(self.settings, self.tokenizer)
        self.pieces = Pieces(self.train_data, self.settings.seq_length)
        self.valid_pieces = Pieces(self.valid_data, self.settings.seq_length)

    def available_steps(self) -> int | None:
        epochs = self.settings.num_train_epochs
        return epochs and epochs * len(self.pieces) // self.settings.rows_per_step

    def batch(self, step: int, rows: range) -> Batch:
        s = self.settings
        clean, mask = self.pieces.read(
            shuffled([(step - 1) * s.rows_per_step + row for row in rows], len(self.pieces), s.seed)
        )
        # Each time is uniform on 1 ... T, and however many rows there are, their times are evenly spread.
        phases = (self.rng(step).random() + GOLDEN_RATIO * torch.tensor(rows, dtype=torch.float64)) % 1
        t = 1 + (phases * self.process.timesteps).long()
        uniform = row_uniforms([self.rng(step, row) for row in rows], [s.seq_length] * len(rows), s.seq_length)
        return Batch(self.process.corrupt(clean, t, uniform), clean.masked_fill(~mask, IGNORE), extra={"t": t})

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        noisy, t, mask = batch.input_ids, batch.extra["t"], batch.targets != IGNORE
        logits = model(noisy, t=t, mask=None if mask.all() else mask).logits
        losses = self.process.losses(logits, batch.targets.clamp(min=0), noisy, t, self.objective, self.coefficient)
        objective, cross_entropy, bound = (part.masked_fill(~mask, 0.0).sum() for part in losses)
        return Loss(objective, mask.sum(), metrics={"ce_loss": cross_entropy, "vb_loss": bound})

    def backpropagate(self, engine: Engine, batch: Batch, carry: Any, scale: float) -> Loss:
        loss = super().backpropagate(engine, batch, carry, scale)
        share = scale * (self.settings.accumulation_steps or 1)  # makes the mean over micro-batches one per byte
        return loss._replace(metrics={name: total * share for name, total in loss.metrics.items()})

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        s = self.settings
        if not s.sample_every or (step % s.sample_every and step != self.total_steps):
            return {}
        assert isinstance(engine.module, D3PM)
        drawn: dict[int | None, list[int]] = {}
        for batch in self.ranks.deal(s.num_samples, s.eval_batch_size or s.rows_per_pass):
            generators = [self.rng(step, index or 0, 0) for index in batch]
            chain = denoise(engine.module, [Template((), s.seq_length)] * len(batch), generators, self.sample_steps)
            drawn.update(zip(batch, deque(chain, maxlen=1)[0][1], strict=True))
        drawn = {index: ids for part in self.ranks.gather(drawn) for index, ids in part.items()}
        samples = [self.tokenizer.to_bytes(drawn[index]) for index in range(s.num_samples)]
        page = samples_page(f"Samples after update {step}", [sample.decode(errors="replace") for sample in samples])
        self.ranks.on_main(lambda: self._write(f"step-{step:08d}.html", page))
        self.tracker.log_html(step, "generated_text", page)
        return {"correctly_parsed": sum(map(is_valid_utf8, samples))}

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        assert isinstance(model, D3PM)
        s = self.settings
        if not self.valid_pieces:
            return {}
        rows, size = s.eval_tokens and -(-s.eval_tokens // s.seq_length), s.eval_batch_size or s.rows_per_pass
        score = score_bound(
            model, self.valid_pieces, self.tokenizer, self.ranks, rows=rows, seed=s.seed, batch_size=size
        )
        bits = {"bits_per_byte": score.bits_per_byte, "bits_per_byte_error": score.bits_per_byte_error or math.nan}
        return {"eval_loss": score.loss} | {f"eval_{name}": value for name, value in bits.items() if score.bytes}

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s, folder = self.settings, self.settings.folder
        if bounds := [line for line in read_metrics(folder) if line.get("eval_bits_per_byte")]:
            bits = bounds[-1]["eval_bits_per_byte"]
            self.say(f"Held-out bits per byte: at most {bits:.3f} (an upper bound, {self.process.timesteps} steps)")
        if s.sample_every:
            model = load()
            assert isinstance(model, D3PM)
            frames = list(denoise(model, [Template((), s.seq_length)], [self.rng(0)], min(self.sample_steps, 50)))
            self._write(
                "denoising.html", denoising_page("From noise to text", frames, self.tokenizer, self.process.mask_id)
            )
            self.say(f"Sample: {self.tokenizer.decode(frames[-1][1][0])}")
            self.say(f"Open {folder / 'samples/denoising.html'} to watch it emerge")

    def _write(self, name: str, page: str) -> None:
        (self.settings.folder / "samples").mkdir(exist_ok=True)
        replace_file(self.settings.folder / "samples" / name, page.encode())


def main(argv: Sequence[str] | None = None) -> None:
    train(DiffusionRecipe, argv)


if __name__ == "__main__":
    main()
