"""Train D3PM, a byte-level discrete diffusion language model.

python train/d3pm.py
deepspeed train/d3pm.py --preset paper --zero_stage 3 --offload True
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from longzoo.models.d3pm import D3PM
from longzoo.models.plan import ModelPlan
from longzoo.train.papers.d3pm.parts import Bound, Denoising, NoisyRows, Samples
from longzoo.train.papers.d3pm.settings import Settings
from longzoo.train.trainer import Carry, Parts, Recipe, train
from longzoo.train.trainer.starting_model import find_start, plan_start
from longzoo.utils.errors import UserError
from longzoo.utils.inference import fitting_tokenizer
from longzoo.utils.tokenizer import load_tokenizer

CONFIG_FLAGS = ("chain", "schedule", "timesteps", "reverse_form", "dim", "n_layers", "n_heads", "seq_length")


class DiffusionRecipe(Recipe[Settings]):
    name = "d3pm"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": {"model": "d3pm-demo", "seq_length": 64, "global_batch_size": 16, "max_steps": 800}
        | {"learning_rate": 3e-3, "warmup_steps": 30, "lr_schedule": "linear", "min_lr_ratio": 0.05, "beta2": 0.99}
        | {"eval_every": 200, "eval_tokens": 8192, "eval_batch_size": 32, "save_every": 400}
        | {"sample_every": 400, "num_samples": 4, "sample_steps": 50},
        "paper": {"model": "d3pm-87m", "data": ("wikimedia/wikipedia",), "data_config": "20231101.en"}
        | {"num_train_epochs": 5}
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
        s, source = self.settings, find_start(self.settings)
        if not issubclass(source.model_class, D3PM):
            raise UserError(f"--model {s.model} is a {source.model_class.family}, not a D3PM")
        changes = {name: getattr(s, name) for name in CONFIG_FLAGS if getattr(s, name) is not None}
        if s.tokenizer not in (None, "bytes"):
            changes["N"] = load_tokenizer(str(s.tokenizer)).vocab_size
        return plan_start(s, source, **changes)

    def check_model(self) -> None:
        Denoising(self.plan.model.config.process(), self.settings)  # which refuses a coefficient that it has no use for

    def load_data(self) -> None:
        fitting_tokenizer(self.settings.tokenizer, self.plan.model)
        super().load_data()
        self.require_masks_honoured()

    def choose_parts(self) -> Parts:
        s, process, tokenizer = self.settings, self.plan.model.config.process(), self.tokenizer
        return Parts(
            rows=NoisyRows(self.train_data, process, s),
            objective=Denoising(process, s),
            carry=Carry(),
            validation=Bound(self.valid_data, tokenizer, s, self.ranks),
            reports=[Samples(process, tokenizer, s, self.ranks, self.tracker)] if s.sample_every else [],
        )


def main(argv: Sequence[str] | None = None) -> None:
    train(DiffusionRecipe, argv)


if __name__ == "__main__":
    main()
