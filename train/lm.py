"""Train any causal model on any data, with the same defaults, rows and validation for all."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from longzoo.models.base import LanguageModel
from longzoo.train.trainer import NextToken, Parts, Recipe, Validation, train
from longzoo.train.trainer.initial_state import InitialState, StateSettings
from longzoo.train.trainer.lanes import Lanes
from longzoo.train.trainer.reports import LossByPosition, Sample
from longzoo.train.trainer.starting_model import require_causal
from longzoo.utils.cli import flag


@dataclass(kw_only=True)
class Settings(StateSettings):
    """Train any causal model: longzoo train lm --model llama-tiny --tokenizer bytes --data my-texts"""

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


class LongRows(Validation[Settings]):
    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self.settings
        return self.recipe.held_out(model, s.seq_length * s.eval_windows, s.document_resets)


class LanguageModelling(Recipe[Settings]):
    name = "lm"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            model="hybrid-tiny", seq_length=256, global_batch_size=16, max_steps=1000, learning_rate=3e-3,
            warmup_steps=50, min_lr_ratio=0.05, weight_decay=0.05, eval_every=500, save_every=250,
        ),
    }  # fmt: skip
    batch_follows_ranks, refuses_idle_flags = False, True

    @classmethod
    def adjust(cls, s: Settings, given: Collection[str]) -> Settings:
        return (
            replace(s, reset_schedule="interval") if "reset_interval" in given and "reset_schedule" not in given else s
        )

    @classmethod
    def idle_flags(cls, s: Settings) -> Mapping[str, str]:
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


def main(argv: Sequence[str] | None = None) -> None:
    train(LanguageModelling, argv)


if __name__ == "__main__":
    main()
