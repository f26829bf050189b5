"""Train MEGABYTE on the bytes of any corpus."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from longzoo.models.megabyte import Megabyte
from longzoo.models.plan import ModelPlan
from longzoo.train.papers.megabyte.parts import Blocks, ByLength, EveryByte, Outputs
from longzoo.train.papers.megabyte.settings import Settings
from longzoo.train.trainer import Carry, Parts, Recipe, train
from longzoo.train.trainer.adafactor import Adafactor, relative_rate
from longzoo.train.trainer.starting_model import find_start, plan_start
from longzoo.utils.errors import UserError
from longzoo.utils.flags import flag


class MegabyteRecipe(Recipe[Settings]):
    name = "megabyte"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": {"model": "megabyte-tiny", "global_batch_size": 8, "max_steps": 400, "grad_clip": 0.0}
        | {"eval_every": 200, "eval_tokens": 32768},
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
        if "learning_rate" in given and "relative_step" not in given:
            changes["relative_step"] = False
        settings = dataclasses.replace(settings, **changes)
        scheduling = {"learning_rate", "lr_schedule", "warmup_steps", "min_lr_ratio"} & {*given}
        if settings.optimizer == "adafactor" and settings.relative_step and scheduling:
            raise UserError(f"{flag(min(scheduling))} needs --no-relative-step or --optimizer adamw")
        return settings

    @classmethod
    def fresh_defaults(cls, s: Settings) -> dict[str, Any]:
        return {"length_extrapolation_eval": (s.preset, s.model, s.variant) == ("demo", "megabyte-tiny", None)}

    def plan_model(self) -> ModelPlan:
        s, source = self.settings, find_start(self.settings)
        if not issubclass(source.model_class, Megabyte):
            raise UserError(f"--model {s.model} is a {source.model_class.family} model, not MEGABYTE")
        if source.weights and source.folder and not source.folder.shapes:
            files = source.folder.path.iterdir()
            if strays := [file for file in files if file.suffix in (".bin", ".safetensors", ".pt", ".pth")]:
                raise UserError(
                    f"{s.model} has no model.safetensors or pytorch_model.bin; name {strays[0]} itself to load it"
                )
            self.say(f"{s.model} holds no weights, so training starts from random ones")
            source = source._replace(weights=False)
        return plan_start(s, source, **({"variant": s.variant} if s.variant else {}))

    def check_model(self) -> None:
        s, model = self.settings, self.plan.model
        if model.max_length is not None and s.eval_lengths[-1] > model.max_length + 1:
            cause = "--seq-length" if s.seq_length > model.max_length + 1 else "--length-extrapolation-eval"
            raise UserError(
                f"{cause} needs {s.eval_lengths[-1]} positions, but the paper variant's position table has "
                f"T_MAX = {model.config.T_MAX}; use shorter rows or the alibi variant"
            )

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        """Adafactor's own rate starts at 0.01 whatever --learning-rate says, and is a share of each weight's size."""
        s, defaults = self.settings, super().fitted_defaults(given)
        if not defaults or s.optimizer != "adafactor":
            return defaults
        if s.relative_step and ("relative_step" in given or s.warmup_init):
            return {}
        return {"relative_step": False} | ({"learning_rate": 1e-3} if s.scale_parameter else defaults)

    def choose_parts(self) -> Parts:
        s, ranks = self.settings, self.ranks
        return Parts(
            rows=Blocks(self.train_data, self.plan.model.config.pad_id, s, ranks),
            objective=EveryByte(ranks, self.device),
            carry=Carry(),
            validation=ByLength(self.valid_data, s, ranks, self.device),
            reports=[Outputs(self.tokenizer, s, ranks)],
        )

    def optimizer(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        s = self.settings
        if s.optimizer != "adafactor":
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


def main(argv: Sequence[str] | None = None) -> None:
    train(MegabyteRecipe, argv)


if __name__ == "__main__":
    main()
