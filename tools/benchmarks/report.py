"""Results as Markdown tables, JSON and plots."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...files import write_file, write_json
from ...utils.plots import line_plot
from ...utils.tables import markdown_table, number
from .contest import Row
from .machine import Machine

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Outcome:
    """One benchmark at one length: a case's `rows`, or `figures`."""

    name: str
    title: str
    length: int
    shape: str = ""
    tokens: int = 0
    rows: Sequence[Row] = ()
    figures: Mapping[str, Mapping[str, float | str]] | None = None


def format_setting(about: Mapping[str, Any]) -> str:
    return f"{about['hardware']}, {about['dtype']}, longzoo's {about['backend']} backend"


def format_outcome(outcome: Outcome) -> str:
    heading = f"## {outcome.name}\n\n{outcome.title} {outcome.shape}".rstrip()
    if outcome.figures is not None:
        columns = list(dict.fromkeys(column for row in outcome.figures.values() for column in row))
        body = ([name, *map(row.get, columns)] for name, row in outcome.figures.items())
        return f"{heading}\n\n{markdown_table(['', *columns], body)}\n"
    header = ["", "ms", "µs/token", "× ours", "peak MB", "of limit", "error", "note"]
    return f"{heading}\n\n{markdown_table(header, (_cells(row, outcome.tokens) for row in outcome.rows))}\n"


def _cells(row: Row, tokens: int) -> list[object]:
    return [
        row.name,
        None if row.seconds is None else row.seconds * 1e3,
        None if row.seconds is None else row.seconds * 1e6 / tokens,
        row.ratio,
        None if row.peak_bytes is None else row.peak_bytes / 1e6,
        None if row.share is None else f"{row.share:.0%} {row.limit}",
        None if row.error is None else f"{row.error:.0e}",
        row.note if row.status == "ok" else f"{row.status}: {row.note}",
    ]


def format_limits(machine: Machine) -> str:
    rows = [
        [limit, route, f"{number(rate / 1e9)} {'GFLOP/s' if limit == 'matmul' else 'GB/s'}"]
        for limit, routes in machine.rates.items()
        for route, rate in routes.items()
    ]
    return f"## Limits of this machine\n\n{markdown_table(['limit', 'route', 'rate'], rows)}\n" if rows else ""


def write_results(folder: Path, about: Mapping[str, Any], outcomes: Sequence[Outcome], machine: Machine) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        **about,
        "limits": machine.rates,
        "results": [dataclasses.asdict(outcome) for outcome in outcomes],
    }
    write_json(folder / "results.json", record)
    heading = f"# Benchmarks\n\n`{about['command']}`\n\n{format_setting(about)}\n"
    page = "\n".join([heading, *map(format_outcome, outcomes), format_limits(machine)])
    write_file(folder / "results.md", page)


def write_plot(picture: Path, outcomes: Sequence[Outcome]) -> None:
    """Time per token against length, for the outcomes of one benchmark."""
    points: dict[str, list[tuple[float, float, float]]] = {}
    for outcome in outcomes:
        for row in outcome.rows:
            if row.seconds is not None:
                scale = 1e6 / outcome.tokens
                point = outcome.length, scale * row.seconds, scale * median_error(row.samples)
                points.setdefault(row.name, []).append(point)
    if lines := {name: list(zip(*found, strict=True)) for name, found in points.items()}:
        labels = {"xlabel": "length (tokens)", "ylabel": "time (µs per token)", "title": outcomes[0].name}
        line_plot(picture, lines, logx=True, logy=True, **labels)


def median_error(samples: Sequence[float]) -> float:
    """The standard error of their median, were they normal."""
    return statistics.stdev(samples) * math.sqrt(math.pi / 2 / len(samples)) if len(samples) > 1 else math.nan
