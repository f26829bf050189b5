"""Compare runs in a table and a plot, or two results of a benchmark."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from longzoo.files import claim
from longzoo.tools.comparing.runs import curves, group_runs, read_run, tabulate, warnings_about
from longzoo.tools.comparing.timings import compare_timings
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.flags import setting
from longzoo.utils.plots import PlotFormat, plot_files, plot_panels
from longzoo.utils.tables import ESTIMATED, flops_cell, markdown_table, number, write_csv
from longzoo.utils.text import printable

_TITLES = {"flops": "FLOPs", "time": "time (s)", "eval_loss": "held-out loss", "eval_bits_per_byte": "bits per byte"}
_TITLES |= {"eval_accuracy": "accuracy"}


@dataclass(kw_only=True)
class Settings:
    """Set runs side by side. Those that differ only in their seed share a row, with their mean and spread.

    longzoo compare runs/ablation/* --against flops --plot-format pdf
    longzoo compare before/results.json after/results.json
    """

    runs: tuple[Path, ...] = setting(positional=True)
    """Run folders, or folders of them. Or the results.json of two benchmarks."""
    against: tuple[Literal["steps", "tokens", "flops", "time"], ...] = ("tokens",)
    """What the curves are drawn against."""
    metrics: tuple[str, ...] = ("loss", "eval_loss")
    """The keys of metrics.jsonl to draw."""
    output_dir: Path = Path("runs/compare")
    """Gets table.csv, the plot curves.png and its numbers, curves.csv."""
    plot_format: PlotFormat = "png"
    """The kind of file that the plot is saved as."""


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """Each once. What an earlier comparison wrote, which a shell's * takes along, is passed over."""
    found: dict[Path, Path] = {}
    for path in (path.parent if path.name == "run.json" else path for path in paths):
        runs = [file.parent for file in [*path.glob("run.json")] or sorted(path.glob("*/run.json"))]
        is_ours = (path / "curves.csv").is_file() or (path.is_file() and path.stem in ("table", "curves"))
        found |= {run.resolve(): run for run in runs or ([] if is_ours else [path])}
    return list(found.values())


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(row: Mapping[str, Any], key: str) -> str:
        value, spread = row.get(key), row.get(f"{key}_spread")
        if spread is not None:
            error = f" ± {spread:.4f}" if math.isfinite(spread) else ""
            return "" if math.isnan(value or 0) else f"{value:.4f}{error}"
        if key in ("parameters", "tokens", "flops", "time") and value is not None:
            return flops_cell(value, row["flops_estimated"]) if key == "flops" else number(value)
        return _words(value)

    keys = [key for key in _columns(rows) if not key.endswith("_spread") and key != "flops_estimated"]
    table = markdown_table([_TITLES.get(key, key) for key in keys], [[cell(row, key) for key in keys] for row in rows])
    return f"{table}\n{ESTIMATED}" if any(row["flops_estimated"] for row in rows) else table


def _columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _words(value: Any) -> str:
    return "" if value is None else " ".join(map(str, value)) if isinstance(value, list) else str(value)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)


@script
def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, argv, {"x": "against"})
    results = [path / "results.json" if path.is_dir() else path for path in s.runs]
    if s.runs and all(file.is_file() and file.suffix == ".json" and file.name != "run.json" for file in results):
        if len(results) != 2:
            raise UserError(f"give two results of a benchmark, the earlier first, not {len(results)}")
        table, warnings = compare_timings(*results)
        print(table)
        warn(warnings)
        return
    if not (folders := find_runs(s.runs)):
        raise UserError("name the run folders to compare")
    groups = group_runs([read_run(folder, s.metrics) for folder in folders])
    panels = [curves(groups, metric, axis) for axis in dict.fromkeys(s.against) for metric in s.metrics]
    absent = [metric for metric, panel in zip(s.metrics, panels, strict=False) if not panel.lines]
    if absent and s.metrics != Settings.metrics:
        raise UserError(f"--metrics {absent[0]}: none of these runs has logged it")
    file, picture = s.output_dir / "table.csv", s.output_dir / f"curves.{s.plot_format}"
    claim(file, *plot_files(picture))
    print(format_table(rows := tabulate(groups)))
    warn(warnings_about(groups))
    cells = ([_words(x) if isinstance(x := row.get(key), list) else x for key in _columns(rows)] for row in rows)
    write_csv(file, _columns(rows), cells)
    plot_panels(picture, [panel for panel in panels if panel.lines])
    spread = "± is the standard deviation between seeds. " if any(len(runs) > 1 for runs in groups.values()) else ""
    print(printable(f"\n{spread}Wrote {file} and {picture}"))


if __name__ == "__main__":
    main()
