"""Train MEGABYTE on the bytes of any corpus."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from longzoo.models.base import LanguageModel
from longzoo.models.folder import ModelFolder
from longzoo.models.generation import generate
from longzoo.models.loading import ModelPlan, plan_model
from longzoo.models.megabyte import Megabyte
from longzoo.utils.adafactor import Adafactor, relative_rate
from longzoo.utils.byte_blocks import StackNorms, block_at, count_blocks, read_blocks, score_lengths
from longzoo.utils.cli import flag
from longzoo.utils.errors import UserError
from longzoo.utils.training import Batch, Engine, Loss, Recipe, TrainSettings, train


@dataclasses.dataclass(kw_only=True)
class Settings(TrainSettings):
    """Train MEGABYTE. With --data-format raw, any file's bytes are a corpus."""

    model: str = "megabyte-tiny"
    """A preset, a hub id or a folder. A folder that holds a config.json and no weights starts from scratch."""
    variant: Literal["alibi", "paper"] | None = None
    """ALiBi, or the paper's learned positions. Default: the model's own."""
    load_dataset_from_disk: str | None = None
    """A saved Hugging Face dataset, which wins over --data."""
    epochs: int | None = None
    """Passes over the data. Default: as many as --max-steps takes, or else one."""
    shuffle: bool = True
    """Read each epoch's blocks in a new random order."""
    length_extrapolation_eval: bool = False
    """Also validate at 2 and 8 times --seq-length."""
    save: Path | None = None
    """A folder for the final model. It is the run folder too, unless --output-dir is given."""
    gpu: bool = False
    """Has no effect, as in the original. See --device."""

    optimizer: Literal["adafactor", "adamw"] = "adafactor"
    """AdamW follows --learning-rate and its schedule."""
    relative_step: bool = True
    """Adafactor: take min(0.01, 1/√step) as the rate. Giving --learning-rate turns this off."""
    warmup_init: bool = False
    """Adafactor: take min(step/10⁶, 1/√step) instead."""
    scale_parameter: bool = True
    """Adafactor: multiply the rate by each tensor's RMS."""
    clip_threshold: float = 1.0
    """Adafactor: limit on the RMS of each tensor's update."""
    momentum: float | None = None
    """Adafactor: the decay of a moving average of updates (its beta1). Default: none is kept."""
    dynamic_weight_decay: bool = True
    """Adafactor: add the square of the step size to --weight-decay."""

    free: ClassVar[frozenset[str]] = TrainSettings.free.union(
        ("load_dataset_from_disk", "epochs", "length_extrapolation_eval", "save", "gpu")
    )

    def check(self) -> None:
        super().check()
        self.require_positive("epochs", "clip_threshold")
        self.require_between(0, 0.9999, "momentum")
        if self.warmup_init and not self.relative_step:
            raise UserError("--warmup-init needs --relative-step; with --learning-rate, use --warmup-steps")
        if self.optimizer == "adafactor" and self.strategy == "deepspeed":
            raise UserError(
                "--strategy deepspeed flattens the matrices that Adafactor factors; "
                "use --strategy fsdp or ddp, or --optimizer adamw"
            )

    @property
    def eval_lengths(self) -> list[int]:
        return [self.seq_length * times for times in ((1, 2, 8) if self.length_extrapolation_eval else (1,))]

    @property
    def epoch_limit(self) -> int | None:
        return self.epochs or (None if self.max_steps else 1)


class MegabyteRecipe(Recipe[Settings]):
    name = "megabyte"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": {"global_batch_size": 8, "max_steps": 400, "grad_clip": 0.0, "eval_every": 200, "eval_tokens": 32768},
        "paper": {"model": "megabyte-benchmark", "seq_length": 2048, "global_batch_size": 32, "eval_batch_size": 1}
        | {"grad_clip": 0.0, "eval_every": 1000},
    }
    aliases: ClassVar[Mapping[str, str]] = {
        "model_config_or_pretrained_model": "model",
        "batch_size": "global_batch_size",
        "gradient_accumulation_steps": "accumulation_steps",
        "length_expolation_eval": "length_extrapolation_eval",
        "dataset_name": "data",
        "dataset_config_name": "data_config",
        "eval_interval": "eval_every",
    }
    model_flags = ("model",)
    batch_follows_ranks = False

    @classmethod
    def adjust(cls, settings: Settings, given: Collection[str]) -> Settings:
        changes: dict[str, Any] = {}
        if settings.load_dataset_from_disk:
            changes |= {"data": (settings.load_dataset_from_disk,), "data_config": None}
        if settings.save and "output_dir" not in given:
            changes["output_dir"] = settings.save.expanduser()
        if "epochs" in given and "max_steps" not in given:
            changes["max_steps"] = None
        if settings.preset == "demo" and not {"model", "variant", "length_extrapolation_eval"} & set(given):
            changes["length_extrapolation_eval"] = True
        if "learning_rate" in given and "relative_step" not in given:
            changes["relative_step"] = False
        settings = dataclasses.replace(settings, **changes)
        if settings.optimizer == "adafactor" and settings.relative_step:
            for field in {"learning_rate", "lr_schedule", "warmup_steps", "min_lr_ratio"} & set(given):
                raise UserError(f"{flag(field)} needs --no-relative-step or --optimizer adamw")
        return settings

    def plan_model(self) -> ModelPlan:
        s, path = self.settings, Path(self.settings.model).expanduser()
        config_only = path.exists() and not ModelFolder(path).shapes
        if config_only and path.is_dir():
            for stray in (file for file in path.iterdir() if file.suffix in (".bin", ".safetensors", ".pt", ".pth")):
                raise UserError(f"{path} has no model.safetensors or pytorch_model.bin; name {stray} itself to load it")
        plan = plan_model(s.model, weights=not config_only, **({"variant": s.variant} if s.variant else {}))
        model = plan.model
        if not isinstance(model, Megabyte):
            raise UserError(f"--model {s.model} is a {model.family} model, not MEGABYTE")
        if model.max_length is not None and s.eval_lengths[-1] > model.max_length + 1:
            cause = "--seq-length" if s.seq_length > model.max_length + 1 else "--length-extrapolation-eval"
            raise UserError(
                f"{cause} needs {s.eval_lengths[-1]} positions, but the paper variant's position table has "
                f"T_MAX = {model.config.T_MAX}; use shorter rows or the alibi variant"
            )
        if config_only:
            self.say(f"{s.model} holds no weights, so training starts from random ones")
        return plan

    def load_data(self) -> None:
        super().load_data()
        self.blocks = count_blocks(self.train_data, self.settings.seq_length)
        self.norms = StackNorms(self.device)
        if self.settings.save:  # fail now, not after the run
            self.settings.save.expanduser().mkdir(parents=True, exist_ok=True)

    def available_steps(self) -> int | None:
        epochs = self.settings.epoch_limit
        return None if epochs is None else -(-epochs * self.blocks // self.settings.rows_per_step)

    def optimizer(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        s = self.settings
        if s.optimizer == "adamw":
            return super().optimizer(parameters)
        return Adafactor(
            [parameter for _, parameter in parameters],
            None if s.relative_step else s.learning_rate,
            clip_threshold=s.clip_threshold,
            beta1=s.momentum,
            weight_decay=s.weight_decay,
            dynamic_weight_decay=s.dynamic_weight_decay,
            scale_parameter=s.scale_parameter,
            relative_step=s.relative_step,
            warmup_init=s.warmup_init,
        )

    def learning_rate(self, step: int) -> float:
        s = self.settings
        relative = s.optimizer == "adafactor" and s.relative_step
        return relative_rate(step, s.warmup_init) if relative else super().learning_rate(step)

    def batch(self, step: int, rows: range) -> Batch:
        s, first = self.settings, (step - 1) * self.settings.rows_per_step
        blocks = [block_at(first + row, self.blocks, s.epoch_limit, s.seed if s.shuffle else None) for row in rows]
        return read_blocks(self.train_data, blocks, s.seq_length, self.plan.model.config.pad_id)

    def loss(self, model: nn.Module, batch: Batch, carry: None) -> Loss:
        output = model(batch.input_ids[:, :-1], targets=batch.targets, with_first=True)
        return Loss(output.loss_sum, output.count)

    def backpropagate(self, engine: Engine, batch: Batch, carry: None, scale: float) -> Loss:
        with self.norms.watching(engine.module):
            return super().backpropagate(engine, batch, carry, scale)

    def after_update(self, step: int, engine: Engine, carry: None) -> Mapping[str, float]:
        return self.norms.collect(self.ranks)

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self.settings
        if len(self.valid_data) == 0:
            return {}
        at_once = (s.eval_batch_size or s.rows_per_pass) * s.seq_length
        scores = score_lengths(model, self.valid_data, s.eval_lengths, self.ranks, self.device, at_once, s.eval_tokens)
        metrics = {"eval_loss": scores[0].loss, "eval_bits_per_byte": scores[0].bits_per_byte}
        for index, score in enumerate(scores if s.length_extrapolation_eval else ()):
            metrics |= {f"eval_loss-{index}": score.loss, f"eval_bits_per_byte-{index}": score.bits_per_byte}
        return {**metrics, "eval_tokens": scores[0].tokens}

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s, model = self.settings, load()
        if s.save and not s.save.expanduser().samefile(s.folder):
            model.save_pretrained(s.save.expanduser())
        sample = generate(
            model, [[]], min(200, s.seq_length), temperature=0.8, seed=s.seed, eos_id=self.tokenizer.eos_id
        )
        self.say(f"A sample: {self.tokenizer.decode(sample[0])!r}")


def main(argv: Sequence[str] | None = None) -> None:
    train(MegabyteRecipe, argv)


if __name__ == "__main__":
    main()
