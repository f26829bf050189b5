"""What the experiments on synthetic tasks share."""

from collections.abc import Sequence

from ...eval.synthetic import Cell
from ...models.formats.folder import read_json
from .lab import Lab, Run


def accuracies(lab: Lab, stage: str, model: Run, task: str, lengths: Sequence[int], rows: int) -> list[Cell]:
    flags = {"model": model, "task": task, "lengths": lengths, "trials": rows, "output_dir": lab.folder / stage}
    scored = lab.script(stage, "eval/synthetic.py", **flags)
    return [Cell(**cell) for cell in read_json(scored.folder / "synthetic.json")["cells"]]


def with_interval(cell: Cell) -> str:
    low, high = cell.interval
    return f"{100 * cell.accuracy:.1f} ({100 * low:.1f} to {100 * high:.1f})"
