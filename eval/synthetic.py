"""Accuracy by length on a synthetic task, for any causal model."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from longzoo.eval.scoring.accuracy import grade, wilson
from longzoo.eval.tasks.answers import check_reads
from longzoo.eval.tasks.synthetic import Task, check_vocabulary, draw, find_task
from longzoo.eval.tasks.trials import Trials, batches, print_row, write_results
from longzoo.files import claim
from longzoo.models.base import LanguageModel
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.plots import Line, line_plot, plot_files
from longzoo.utils.run_record import training_settings
from longzoo.utils.text import printable

__all__ = ["Cell", "main", "measure"]

ALIASES = {"m": "model", "rows": "trials", "samples": "trials"}
STREAM = 2**32 - 1  # of random numbers, which no training run draws from


@dataclass(kw_only=True)
class Settings(Trials):
    """Score a model on fresh rows of induction, selective-copy, mqar, parity or a task of your own."""

    task: str | None = None
    """A name and any options, as in mqar,pairs=16. Default: the task that --model was trained on."""
    lengths: tuple[int, ...] = ()
    """Row lengths in tokens. Default: 1, 2, 4, 8 and 16 times the training length, or 256."""
    trials: int = 256
    """Fresh rows of each length."""
    output_dir: Path = Path("runs/synthetic")
    """Gets synthetic.json, the plot synthetic.png and its numbers, synthetic.csv."""

    def resolved(self) -> "Settings":
        trained = training_settings(Path(self.model).expanduser())
        if not (task := self.task or (trained.get("task") if "initial_state" in trained else None)):
            raise UserError(f"{self.model} is not a run of `train lm --task`; name the task with --task")
        length = trained.get("seq_length", 256) * trained.get("bptt_windows", 1)
        lengths = self.lengths or [length << power for power in range(5)]
        return dataclasses.replace(self, task=task, lengths=tuple(sorted(set(lengths))))


@dataclass(frozen=True)
class Cell:
    length: int
    trials: int
    accuracy: float  # the mean over rows of the share of right answers
    standard_error: float
    interval: tuple[float, float]  # 95 %
    by_distance: list[dict[str, int]]  # from an answer's source, in ranges that end at powers of two

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def measure(
    model: LanguageModel,
    task: Task | str,
    length: int,
    trials: int = 256,
    *,
    seed: int = 0,
    batch_size: int | None = None,
    slice_length: int = 4096,
) -> Cell:
    """The rows depend on the seed and the length alone, so every model gets the same."""
    task = find_task(task) if isinstance(task, str) else task
    check_reads(model, length + 1)
    check_vocabulary(task, model)
    drawn = (draw(task, length, np.random.default_rng([seed, STREAM, length, trial])) for trial in range(trials))
    shares, marks = [], defaultdict[int, list[bool]](list)
    for rows in batches(drawn, length, batch_size):
        for row, graded in zip(rows, grade(model, rows, slice_length), strict=True):
            shares.append(fmean(right := graded.right.tolist()))
            for distance, mark in zip([] if row.sources is None else row.places - row.sources, right, strict=False):
                marks[1 << int(distance - 1).bit_length()].append(mark)
    by_distance = [{"up_to": most, "answers": len(own), "hits": sum(own)} for most, own in sorted(marks.items())]
    accuracy, error = fmean(shares), float(np.std(shares)) / math.sqrt(trials)
    return Cell(length, trials, accuracy, error, wilson(accuracy, trials), by_distance)


def curve(cells: Sequence[Cell]) -> Line:
    """In per cent."""
    return Line(*zip(*((cell.length, 100 * cell.accuracy, 100 * cell.standard_error) for cell in cells), strict=True))


@script
def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, argv, ALIASES).resolved()
    s.check()
    task = find_task(str(s.task))
    model, _ = s.open_model()
    check_reads(model, s.lengths[-1] + 1)
    results, picture = s.output_dir / "synthetic.json", s.output_dir / f"synthetic.{s.plot_format}"
    claim(results, *plot_files(picture))
    options = {name: getattr(s, name) for name in ("seed", "batch_size", "slice_length")}

    guess = "" if task.chance is None else f"; a guess scores {task.chance:.1%}"
    print(printable(f"{s.task}, {s.trials:,} rows of each length{guess}"))
    print_row("tokens", ["accuracy", "95 % interval"], 20)
    cells: list[Cell] = []
    for length in s.lengths:
        cells.append(cell := measure(model, task, length, s.trials, **options))
        print_row(f"{length:,}", [f"{cell.accuracy:.1%}", "{:.1%} to {:.1%}".format(*cell.interval)], 20)
        write_results(results, s, {"task": s.task, "chance": task.chance}, cells)
    lines = {Path(s.model).name: curve(cells)}
    line_plot(picture, lines, xlabel="length (tokens)", ylabel="accuracy (%)", title=str(s.task), logx=True)
    print(printable(f"Wrote {results} and {picture}"))


if __name__ == "__main__":
    main()
