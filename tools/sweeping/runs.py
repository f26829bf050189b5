"""One run of a sweep: its folder, its command, training it, and reading what came of it."""

import collections
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...files import writing_as
from ...train.lm import LanguageModelling
from ...train.trainer import launch
from ...utils.errors import UserError
from ...utils.flags import flag
from ...utils.metrics import each_line, last_line
from ...utils.run_record import read_record
from ...utils.text import printable
from .planning import Entrant
from .search import Trial


@dataclass(frozen=True)
class Result:
    folder: Path
    seed: int
    validation_loss: float = math.inf  # chooses the rate
    loss: float = math.inf  # on the test rows, for the verdict
    bits_per_byte: float = math.nan
    accuracy: float = math.nan

    @property
    def diverged(self) -> bool:
        return math.isinf(self.loss)


class Run:
    """Its folder is found by the model's digest, so a model that is renamed keeps its runs and one that is changed
    gets new ones.
    """

    def __init__(self, entrant: Entrant, trial: Trial, home: Path) -> None:
        self.entrant, self.trial = entrant, trial
        ending = f"-{entrant.digest}-rate-{trial.rate}-seed-{trial.seed}"
        start = re.sub(r"\W+", "_", entrant.name).strip("_")[:40] or "model"
        self.folder = min(home.glob(f"*{ending}"), default=home / (start + ending))

    @property
    def flags(self) -> dict[str, Any]:
        own = {"learning_rate": self.trial.rate, "seed": self.trial.seed, "output_dir": self.folder}
        return {**self.entrant.flags, **own}

    @property
    def arguments(self) -> list[str]:
        words = []
        for name, value in self.flags.items():
            if isinstance(value, bool):
                words.append(flag(name if value else f"no_{name}"))
            else:
                items = [str(item) for item in (value if isinstance(value, tuple) else [value])]
                if any(item.startswith("-") for item in items):  # which could be taken for a flag
                    words += [f"{flag(name)}={item}" for item in items]
                elif items:
                    words += [flag(name), *items]
        return words

    def command(self) -> str:
        """One line for a POSIX shell."""
        for word in self.arguments:
            if "\n" in word or printable(word) != word:
                raise UserError(f"{word!r} has a control character, so it cannot be printed in a command; rename it")
        return shlex.join(["longzoo", "train", "lm", *self.arguments])

    def train(self) -> None:
        """Start or resume it. The files are written as by its command, so that either can go on from the other."""
        print(printable(f"\n== {self.entrant.name}: rate {self.trial.rate:g}, seed {self.trial.seed}"), flush=True)
        try:
            with writing_as("train"):
                launch.run(LanguageModelling, self.flags, self.arguments)
        except (UserError, SystemExit):  # the second is from ranks that it has started, or from a signal
            if not ((result := self.result()) and result.diverged):
                raise
            print("The run has diverged, and the sweep goes on.")

    def result(self) -> Result | None:
        """None if it has updates left to make."""
        if (record := read_record(self.folder)) is None:
            return None
        planned = self.entrant.record
        is_planned = record["total_steps"] == self.entrant.flags["max_steps"] and record["data"] == planned["data"]
        if not is_planned or {*record["code"].values()} != {*planned["code"].values()}:
            raise UserError(
                f"{self.folder} was trained with other code, data or length than the sweep has; move that folder away"
            )
        diverged = Result(self.folder, self.trial.seed)
        if not record["finished"]:
            limit = record["settings"]["max_bad_steps"]
            latest = collections.deque((line for line in each_line(self.folder) if "loss" in line), limit)
            return diverged if sum("skipped" in line for line in latest) == limit else None
        line = last_line(self.folder)[0]
        if "test_loss" not in line:
            raise UserError(f"{self.folder} has finished, but has logged no test_loss; move that folder away")
        if line["eval_loss"] is None or line["test_loss"] is None:
            return diverged
        more = (line.get(key, math.nan) for key in ("test_bits_per_byte", "test_accuracy"))
        return Result(self.folder, self.trial.seed, line["eval_loss"], line["test_loss"], *more)
