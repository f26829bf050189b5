"""A sweep's results as tables and figures."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ...files import write_file
from ...utils.plots import Line, Panel, PlotFormat, plot_files, plot_panels
from ...utils.tables import ESTIMATED, flops_cell, latex_table, markdown_table, markdown_text, write_csv
from ..comparing.runs import curves, read_run
from .matching import CLOSE
from .planning import Entrant
from .runs import Result
from .search import Tuned
from .sweep_file import Grid
from .verdict import CONFIDENCE, Comparison, judge, mean_and_error

_MOST_TICKS = 9
_MATCHED = {"flops": "training FLOPs", "parameters": "parameters and training tokens", "tokens": "training tokens"}


def describe_plan(entrants: Sequence[Entrant]) -> str:
    rows = [[own.name, *_size_cells(own), f"{own.flags['max_steps']:,}", _resized(own)] for own in entrants]
    width = 5 + any(own.resized for own in entrants)
    header = ["model", "parameters", "tokens", "FLOPs", "updates", "resized to"]
    table = markdown_table(header[:width], [row[:width] for row in rows])
    return f"{table}\n{ESTIMATED}" if any(own.flops_estimated for own in entrants) else table


def report_files(folder: Path, plot_format: PlotFormat) -> list[Path]:
    tables = [folder / name for name in ("table.csv", "table.md", "table.tex", "runs.csv")]
    return [*tables, *(file for name in ("rates", "curves") for file in plot_files(folder / f"{name}.{plot_format}"))]


@dataclass(frozen=True)
class Report:
    results: Sequence[tuple[Entrant, Tuned[Result]]]  # the baseline first
    grid: Grid

    @property
    def on_task(self) -> bool:
        return "task" in self.results[0][0].record["data"]

    def write(self, folder: Path, plot_format: PlotFormat) -> None:
        rows = self.rows()
        write_csv(folder / "table.csv", list(rows[0]), (row.values() for row in rows))
        header, cells = self.cells()
        escaped = [list(map(markdown_text, row)) for row in cells]
        notes = [markdown_text(note).replace("<", "&lt;") for note in self.notes()]
        write_file(folder / "table.md", "\n\n".join([markdown_table(header, escaped), *notes]) + "\n")
        write_file(folder / "table.tex", self._latex())
        columns = ["model", "learning_rate", "seed", "validation_loss", "loss", "folder"]
        write_csv(folder / "runs.csv", columns, self._runs(folder))
        plot_panels(folder / f"rates.{plot_format}", [self._rates()])
        plot_panels(folder / f"curves.{plot_format}", self._curves())

    def describe(self) -> str:
        """For a terminal."""
        return "\n".join([markdown_table(*self.cells()), "", *self.notes()])

    def rows(self) -> list[dict[str, Any]]:
        """Of table.csv."""
        rows: list[dict[str, Any]] = []
        baseline = [result.loss for result in self.results[0][1].seeds]
        for entrant, tuned in self.results:
            losses = [result.loss for result in tuned.seeds]
            (loss, error), found = mean_and_error(losses), judge(losses, baseline) if rows else Comparison("baseline")
            row = {"model": entrant.name, "learning_rate": tuned.rate, "loss": loss, "loss_error": error}
            row |= {"verdict": found.verdict, "difference": found.difference}
            row |= {"difference_low": found.low, "difference_high": found.high}
            other = "accuracy" if self.on_task else "bits_per_byte"
            row |= {other: fmean(getattr(result, other) for result in tuned.seeds), "seeds": len(losses)}
            sizes = ("parameters", "tokens", "flops", "flops_estimated")
            rows.append(row | {key: getattr(entrant, key) for key in sizes})
        return rows

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of the table for people."""
        other = "accuracy (%)" if self.on_task else "bits per byte"
        header = ["model", "parameters", "tokens", "FLOPs", "rate", "loss", other]
        header += [f"difference ({CONFIDENCE:.0%} interval)", "verdict"]
        cells = []
        for (entrant, _), row in zip(self.results, self.rows(), strict=True):
            loss = "diverged" if math.isinf(row["loss"]) else f"{row['loss']:.4f}"
            loss += "" if row["loss_error"] is None else f" ± {row['loss_error']:.4f}"
            score = _figure(100 * row["accuracy"], ".1f") if self.on_task else _figure(row["bits_per_byte"], ".3f")
            difference, low, high = (_figure(row[f"difference{end}"], "+.4f") for end in ("", "_low", "_high"))
            difference += f" ({low} to {high})" if low else ""
            rate = f"{row['learning_rate']:g}"
            cells.append([entrant.name, *_size_cells(entrant), rate, loss, score, difference, row["verdict"]])
        return header, cells

    def notes(self) -> Iterator[str]:
        """How to read the table, and what weakens its verdicts. Each is one line."""
        seeds, unit = len(self.grid.seeds), "answer" if self.on_task else "token"
        spread = f"the mean of {seeds} seeds ± its standard error" if seeds > 1 else "of one seed"
        yield (
            f"The models have equal {_MATCHED[self.grid.match]}. The loss is in nats per {unit}, {spread}, on held-out "
            "rows that had no part in choosing the rate."
        )
        if seeds == 1:
            yield "One seed shows no spread, so no difference can be told from a tie. Give at least three."
        elif any(row["verdict"] == "tie" and math.isfinite(row["loss"]) for row in self.rows()):
            yield "A tie means that the interval holds 0. More seeds make it narrower."
        if any(entrant.flops_estimated for entrant, _ in self.results):
            yield ESTIMATED
        for entrant, tuned in self.results:
            name, losses, rates = repr(entrant.name), [result.loss for result in tuned.seeds], list(tuned.search)
            budget = "flops" if self.grid.match == "flops" else "tokens"
            if abs((share := getattr(entrant, budget) / getattr(self.results[0][0], budget)) - 1) > CLOSE:
                yield f"{name} had {share:.0%} of the baseline's budget, as whole updates come no nearer; raise it."
            if entrant.resized:
                yield f"{name} was resized to {_resized(entrant)}."
            if diverged := [rate for rate, result in tuned.search.items() if result.diverged]:
                yield f"{name} diverged at the rate {_listed(diverged)}."
            if tuned.unstable:
                yield f"{name} did better with its first seed at {_listed(tuned.unstable)}, but another seed diverged."
            if math.isinf(max(losses)):
                yield f"{name} has no rate at which every seed trains; try lower ones."
            elif len(rates) > 1 and tuned.rate in (rates[0], rates[-1]):
                yield f"The best rate of {name} is still at the edge of those tried; add rates beyond {tuned.rate:g}."
            if seeds > 1 and math.isfinite(losses[0]) and len({*losses}) == 1:
                yield f"Every seed of {name} gave the same loss, so the interval does not show its uncertainty."

    def _latex(self) -> str:
        """With fewer columns, so that it fits a page."""
        header, cells = self.cells()
        kept = [at for at, title in enumerate(header) if title not in ("tokens", "bits per byte")]
        header, *cells = ([row[at] for at in kept] for row in (header, *cells))
        comments = [f"% {note}" for note in (r"This needs \usepackage{booktabs}.", *self.notes())]
        table = latex_table(header, cells, "l" + "r" * (len(header) - 2) + "l")
        return "\n".join([*comments, r"{\footnotesize\setlength{\tabcolsep}{4pt}%", table + "}", ""])

    def _runs(self, folder: Path) -> Iterator[list[Any]]:
        for entrant, tuned in self.results:
            for rate, own in [*tuned.search.items(), *((tuned.rate, result) for result in tuned.seeds[1:])]:
                yield [entrant.name, rate, own.seed, own.validation_loss, own.loss, str(own.folder.relative_to(folder))]

    def _rates(self) -> Panel:
        lines = {
            entrant.name: Line(list(tuned.search), [result.validation_loss for result in tuned.search.values()])
            for entrant, tuned in self.results
        }
        rates = sorted({rate for line in lines.values() for rate in line.x})
        ticks = rates[:: -(-len(rates) // _MOST_TICKS)]
        panel = Panel(lines, xlabel="learning rate", ylabel=self._loss_label, logx=True, xticks=ticks)
        return replace(panel, ceiling=self._ceiling)

    def _curves(self) -> list[Panel]:
        """The validations of each model's seeds, at its rate. A model that diverged keeps its place in the legend."""
        labels = {"eval_loss": self._loss_label} | ({"eval_accuracy": "validation accuracy"} if self.on_task else {})
        groups = {
            entrant.name: [read_run(result.folder, list(labels)) for result in tuned.seeds]
            for entrant, tuned in self.results
            if not any(result.diverged for result in tuned.seeds)
        }
        empty = {entrant.name: Line([], []) for entrant, _ in self.results}
        panels = [curves(groups, key, "flops" if self.grid.match == "flops" else "tokens") for key in labels]
        return [
            replace(panel, lines=empty | dict(panel.lines), ylabel=label, ceiling=self._ceiling)
            for panel, label in zip(panels, labels.values(), strict=True)
        ]

    @property
    def _ceiling(self) -> float:
        """A little over the loss of a uniform guess. A run that has blown up must not flatten the others' lines."""
        return 1.25 * math.log(self.results[0][0].record["model"]["vocab_size"])

    @property
    def _loss_label(self) -> str:
        return f"validation loss (nats per {'answer' if self.on_task else 'token'})"


def _size_cells(entrant: Entrant) -> list[str]:
    return [f"{entrant.parameters:,}", f"{entrant.tokens:,}", flops_cell(entrant.flops, entrant.flops_estimated)]


def _resized(entrant: Entrant) -> str:
    return " ".join(f"{key}={size}" for key, size in entrant.resized.items())


def _figure(value: float, form: str) -> str:
    return format(value, form).replace("-", "−") if math.isfinite(value) else ""


def _listed(rates: Sequence[float]) -> str:
    return " and ".join(f"{rate:g}" for rate in rates)
