"""Train any causal model on any data, with the same defaults, rows and validation for all."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch

from longzoo.eval.tasks.synthetic import Task, check_vocabulary, find_task
from longzoo.models.loading import plan_model
from longzoo.models.plan import ModelPlan
from longzoo.models.teacher import Teacher
from longzoo.train.config.batch import BATCH_FLAGS
from longzoo.train.config.settings import START, StateSettings
from longzoo.train.trainer import Carry, NextToken, Objective, Parts, Recipe, Validation, train
from longzoo.train.trainer.distillation import (
    BothCarried,
    Distillation,
    HeldOutKL,
    require_same_tokenizer,
    require_teachable,
)
from longzoo.train.trainer.final_test import FinalTest, HeldOutHalf
from longzoo.train.trainer.initial_state import InitialState, check_state_settings
from longzoo.train.trainer.lanes import Lanes
from longzoo.train.trainer.next_token import HeldOutLoss
from longzoo.train.trainer.reports import LossByPosition, Sample
from longzoo.train.trainer.starting_model import find_start, plan_start, require_causal
from longzoo.train.trainer.tasks import TaskAccuracy, TaskRows
from longzoo.utils.data.mixture import sources_of
from longzoo.utils.data.settings import DataSettings
from longzoo.utils.errors import UserError
from longzoo.utils.flags import COMMON, declarations, flag, setting
from longzoo.utils.run_record import digest
from longzoo.utils.tokenizer import IdsOnly

Text = TypeVar("Text", bound="TextSettings")

# When a trained model meets small data, the batch shrinks until an epoch has this many updates, and the run is by
# default no longer than this many epochs.
UPDATES_PER_EPOCH, FINE_TUNING_EPOCHS = 4, 3


@dataclass(kw_only=True)
class TextSettings(StateSettings):
    document_resets: bool | None = None
    """Start each document from the zero state, in validation too. Default: if the data has loss masks."""
    teacher: str | None = setting(None, START, may_change=True)  # it is compared by its weights, so it may move
    """Learn this model's next-token distribution instead of the next token. Validation then logs eval_kl too."""
    epochs: int | None = setting(None, at_least=1, may_change=True)
    """The most passes over the data."""
    eval_windows: int = setting(1, at_least=1, may_change=True, compared=True)
    """Validation and the plot by position read rows of this many windows."""
    sample_tokens: int = setting(400, at_least=0, at_most=2**20, may_change=True)
    """The length of the closing sample."""


@dataclass(kw_only=True)
class Settings(TextSettings):
    """Train any causal model: longzoo train lm --model llama-tiny --tokenizer bytes --data my-texts"""

    task: str | None = setting(None, COMMON, may_change=True)  # it is compared by its options, however they are spelt
    """Generated rows instead of --data: induction, selective-copy, mqar, parity or your own, with any options, as in
    mqar,pairs=16,vocab_size=256."""
    final_test: bool = setting(False, may_change=True)
    """Validate on half of the held-out rows. Score the other half once, after the last update, as test_loss."""

    def check(self) -> None:
        super().check()
        if self.task is None:
            return
        of_data = [name for name, declared in declarations(DataSettings).items() if not declared.hidden]
        own = [field.name for field in fields(TextSettings) if not hasattr(StateSettings, field.name)]
        for name in (*of_data, "data_weights", *own):
            if getattr(self, name) != getattr(TextSettings, name):
                raise UserError(f"{flag(name)} has no effect with --task, whose rows are generated; leave one out")
        if self.initial_state == "carried":
            raise UserError("no row of a --task continues another; use --bptt-windows or --initial-state passed")


class TextModelling(Recipe[Text]):
    """Next-token prediction on lanes of text, from any kind of initial state. The main job builds on it too."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            model="hybrid-tiny", seq_length=256, global_batch_size=16, max_steps=1000, learning_rate=3e-3,
            warmup_steps=50, min_lr_ratio=0.05, weight_decay=0.05, weight_decay_rule="roles", eval_every=500,
            save_every=250,
        ),
    }  # fmt: skip
    batch_follows_ranks = False

    @classmethod
    def adjust(cls, s: Text, given: Collection[str]) -> Text:
        if "reset_interval" in given and "reset_schedule" not in given:
            return replace(s, reset_schedule="interval")
        return s

    def check_model(self) -> None:
        s = self.settings
        cause = flag("seq_length" if s.eval_windows == 1 else "eval_windows")
        require_causal(self.plan.model, s.seq_length * s.eval_windows, cause)
        check_state_settings(s, self.plan.model)
        if s.teacher is not None:
            require_teachable(self.plan.model, self.teacher_plan.model, s.teacher)

    @cached_property
    def teacher_plan(self) -> ModelPlan:
        name, is_dry = str(self.settings.teacher), self.settings.dry_run
        if not (plan := plan_model(name, weights=not is_dry)).pretrained and not is_dry:
            raise UserError(f"--teacher {name} is a preset, whose weights are random; name a trained model")
        return plan

    def fingerprints(self) -> dict[str, str]:
        if self.settings.teacher is None:
            return super().fingerprints()
        config = json.dumps(asdict(self.teacher_plan.model.config), default=str)
        return super().fingerprints() | {"teacher": digest([self.teacher_plan.digest(), config])}

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        s, defaults = self.settings, super().fitted_defaults(given)
        if not defaults or not hasattr(self, "train_data"):  # no fine-tuning, or a task or a dry run
            return defaults
        rows, batch = self.lanes().rows_per_epoch, s.rows_per_step
        if not {*given} & {*BATCH_FLAGS}:
            fewest = 2 if s.initial_state == "passed" else 1
            while batch > fewest and rows < UPDATES_PER_EPOCH * batch:
                batch //= 2
        steps = FINE_TUNING_EPOCHS * max(1, -(-rows // batch))
        if batch < s.rows_per_step:
            defaults["global_batch_size"] = batch
        if "epochs" not in given and s.max_steps and steps < s.max_steps:
            defaults["max_steps"] = steps
        return defaults

    def lanes(self) -> Lanes:
        s = self.settings
        return Lanes(
            self.train_data, s, self.ranks, epochs=s.epochs, resets=s.document_resets,
            carries=s.initial_state == "carried", rotate=s.initial_state == "passed",
        )  # fmt: skip

    def initial_state(self) -> InitialState:
        return InitialState(self.plan.model, self.settings, self.ranks, self.device, self.memory)

    def choose_parts(self) -> Parts:
        s, held_out, tokenizer = self.settings, self.valid_data, self.tokenizer
        longest = s.seq_length * s.eval_windows
        objective, carry = self.objective_and_carry()
        return Parts(
            rows=self.lanes(),
            objective=objective,
            carry=carry,
            validation=self.with_kl(HeldOutLoss(held_out, tokenizer, s, self.ranks, longest, s.document_resets)),
            reports=[
                LossByPosition(held_out, tokenizer, s, longest, s.document_resets),
                Sample(held_out, tokenizer, self.ranks, s.sample_tokens, s.seed),
            ],
        )

    def objective_and_carry(self) -> tuple[Objective, Carry]:
        s, sources, own = self.settings, list(sources_of(self.train_data)), self.initial_state()
        if self.teacher is None:
            return NextToken(sources=sources), own
        if s.initial_state != "carried":
            return Distillation(self.teacher, sources), own
        return Distillation(self.teacher, sources, carries=True), BothCarried(own, self.teacher, s.row_length)

    def with_kl(self, loss: HeldOutLoss) -> Validation:
        return loss if self.teacher is None else HeldOutKL(loss, self.teacher, self.settings, self.ranks)

    @cached_property
    def teacher(self) -> Teacher | None:
        if (s := self.settings).teacher is None:
            return None
        require_same_tokenizer(self.tokenizer, self.teacher_plan.model, s.teacher)
        return Teacher(self.teacher_plan.load(torch.bfloat16 if s.precision == "bf16-mixed" else None, self.device))


class LanguageModelling(TextModelling[Settings]):
    """On text, or on a task."""

    name = "lm"
    settings_class = Settings

    @cached_property
    def task(self) -> Task | None:
        return None if self.settings.task is None else find_task(self.settings.task)

    @classmethod
    def fresh_defaults(cls, s: Settings) -> dict[str, Any]:
        return super().fresh_defaults(s) if s.task is None else {}

    def plan_model(self) -> ModelPlan:
        if self.task is None:
            return super().plan_model()
        source = find_start(self.settings)
        ids = dict(vocab_size=self.task.vocab_size, bos_token_id=None, eos_token_id=None, pad_token_id=None)
        is_preset = source.folder is None and hasattr(source.config, "vocab_size")
        changes = {key: value for key, value in ids.items() if is_preset and hasattr(source.config, key)}
        return plan_start(self.settings, source, **changes)

    def check_model(self) -> None:
        super().check_model()
        if self.task is not None:
            check_vocabulary(self.task, self.plan.model)

    def load_data(self) -> None:
        if self.task is None:
            super().load_data()
        else:
            self.tokenizer = IdsOnly(self.plan.model.vocab_size)
            self.say(f"Training on fresh rows of {self.settings.task}")

    def fingerprints(self) -> dict[str, str]:
        if self.task is None:
            return super().fingerprints()
        return {"task": json.dumps([type(self.task).__name__, vars(self.task)], default=str)}

    def choose_parts(self) -> Parts:
        s, task = self.settings, self.task
        if task is None:
            parts = super().choose_parts()
        else:
            rows, validation = TaskRows(task, s.row_length, s.seed), TaskAccuracy(task, s, self.ranks)
            parts = Parts(rows, NextToken(), self.initial_state(), validation)
        return parts._replace(validation=self._with_final_test(parts.validation)) if s.final_test else parts

    def _with_final_test(self, validation: Validation) -> Validation:
        s = self.settings
        if self.task is not None:
            return FinalTest(validation, TaskAccuracy(self.task, s, self.ranks, is_test=True))
        options = (self.valid_data, self.tokenizer, s, self.ranks, s.seq_length * s.eval_windows, s.document_resets)
        return FinalTest(*(self.with_kl(HeldOutHalf(half, *options)) for half in (0, 1)))


def main(argv: Sequence[str] | None = None) -> None:
    train(LanguageModelling, argv)


if __name__ == "__main__":
    main()
