"""Train any causal model on any data, with the same defaults, rows and validation for all."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from longzoo.eval.tasks.synthetic import Task, check_vocabulary, find_task
from longzoo.models.base import LanguageModel
from longzoo.models.loading import ModelPlan
from longzoo.train.trainer import NextToken, Parts, Recipe, Validation, train
from longzoo.train.trainer.initial_state import InitialState, StateSettings
from longzoo.train.trainer.lanes import Lanes
from longzoo.train.trainer.reports import LossByPosition, Sample
from longzoo.train.trainer.starting_model import find_start, plan_start, require_causal
from longzoo.train.trainer.tasks import TaskAccuracy, TaskRows
from longzoo.utils.cli import flag
from longzoo.utils.data import DataSettings
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import IdsOnly

Text = TypeVar("Text", bound="TextSettings")
_OF_TEXT = (
    *DataSettings.sections["Data"].split(),
    "data_weights",
    "document_resets",
    "epochs",
    "eval_windows",
    "sample_tokens",
)


@dataclass(kw_only=True)
class TextSettings(StateSettings):
    document_resets: bool = False
    """Start each document from the zero state, in validation too."""
    epochs: int | None = None
    """The most passes over the data."""
    eval_windows: int = 1
    """Validation and the plot by position read rows of this many windows."""
    sample_tokens: int = 400
    """The length of the closing sample."""

    free = StateSettings.free | {"epochs", "eval_windows", "sample_tokens"}

    def check(self) -> None:
        super().check()
        self.require_positive("epochs", "eval_windows")
        self.require_between(0, 2**20, "sample_tokens")


@dataclass(kw_only=True)
class Settings(TextSettings):
    """Train any causal model: longzoo train lm --model llama-tiny --tokenizer bytes --data my-texts"""

    task: str | None = None
    """Generated rows instead of --data: induction, selective-copy, mqar, parity or your own, with any options, as in
    mqar,pairs=16,vocab_size=256."""

    free = TextSettings.free | {"task"}  # it is compared by its options, however they are spelt

    def check(self) -> None:
        super().check()
        if self.task is not None:
            for name in (name for name in _OF_TEXT if getattr(self, name) != getattr(TextSettings, name)):
                raise UserError(f"{flag(name)} has no effect with --task, whose rows are generated; leave one out")
            if self.initial_state == "carried":
                raise UserError("no row of a --task continues another; use --bptt-windows or --initial-state passed")


class LongRows(Validation[TextSettings]):
    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self.settings
        return self.recipe.held_out(model, s.seq_length * s.eval_windows, s.document_resets)


class TextModelling(Recipe[Text]):
    """What the papers' scripts build on."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            model="hybrid-tiny", seq_length=256, global_batch_size=16, max_steps=1000, learning_rate=3e-3,
            warmup_steps=50, min_lr_ratio=0.05, weight_decay=0.05, eval_every=500, save_every=250,
        ),
    }  # fmt: skip
    batch_follows_ranks, refuses_idle_flags = False, True

    @classmethod
    def adjust(cls, s: Text, given: Collection[str]) -> Text:
        return (
            replace(s, reset_schedule="interval") if "reset_interval" in given and "reset_schedule" not in given else s
        )

    @classmethod
    def idle_flags(cls, s: Text) -> Mapping[str, str]:
        needs = {
            "reset_schedule": "carried",
            "reset_interval": "carried",
            "state_dropout": "passed",
            "noise_momentum": "noise",
        }
        idle = {name: f"--initial-state {state}" for name, state in needs.items() if s.initial_state != state}
        idle |= {"reset_interval": "--reset-schedule interval"} if s.reset_schedule != "interval" else {}
        return {**super().idle_flags(s), **idle}

    def choose_parts(self) -> Parts:
        s, longest = self.settings, self.settings.seq_length * self.settings.eval_windows
        require_causal(self.plan.model, longest, flag("seq_length" if s.eval_windows == 1 else "eval_windows"))
        return Parts(
            # To pass states between unrelated rows, the text moves on while the states stay.
            rows=Lanes(self, s.epochs, s.document_resets, rotate=s.initial_state == "passed"),
            objective=NextToken(self, s.bptt_windows),
            carry=InitialState(self),
            validation=LongRows(self),
            reports=[LossByPosition(self, longest, s.document_resets), Sample(self, s.sample_tokens)],
        )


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

    def choose_parts(self) -> Parts:
        parts = super().choose_parts()
        if self.task is None:
            return parts
        check_vocabulary(self.task, self.plan.model)
        return parts._replace(rows=TaskRows(self, self.task), validation=TaskAccuracy(self, self.task), reports=())

    def load_data(self) -> None:
        if self.task is None:
            super().load_data()
        else:
            self.tokenizer = IdsOnly(self.plan.model.vocab_size)
            self.say(f"Training on fresh rows of {self.settings.task}")


def main(argv: Sequence[str] | None = None) -> None:
    train(LanguageModelling, argv)


if __name__ == "__main__":
    main()
