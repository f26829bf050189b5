"""The results of eval/perplexity.py as a table, a CSV, JSON and a plot."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ...files import finite, write_file, write_json
from ...utils.plots import line_plot
from ...utils.text import csv_cell, printable
from .rows import Score

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Curve:
    """One model's scores. With `by="steps"` it is a diffusion model, and they are upper bounds."""

    name: str
    by: Literal["position", "length", "steps"]
    vocabulary: str  # the tokenizer's fingerprint: perplexities compare only if these agree
    scores: Mapping[int, Score]  # by the last position of a range, by length or by the number of steps
    overall: Score | None = None

    @property
    def label(self) -> str:
        return self.name + " (upper bound)" * (self.by == "steps")


def format_table(curve: Curve) -> str:
    names = list(map(str, curve.scores))
    if curve.by == "position":
        names = [f"{first + 1}-{last}" for first, last in zip([0, *curve.scores], curve.scores, strict=False)]
    named = list(zip(names, curve.scores.values(), strict=True)) + ([("all", curve.overall)] if curve.overall else [])
    sign = "<= " * (curve.by == "steps")
    lines = [[curve.by, "bits/byte", "nats/token", "perplexity", "tokens", "rows"]]
    for name, score in named:
        bits = sign + _with_error(score.bits_per_byte, score.bits_per_byte_error) if score.bytes else "-"
        loss, perplexity = sign + _with_error(score.loss, score.loss_error), f"{sign}{score.perplexity:.6g}"
        lines.append([name, bits, loss, perplexity, f"{score.tokens:,}", f"{score.rows:,}"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows = ["  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) for line in lines]
    return "\n".join([printable(curve.label), *rows])


def report_files(file: Path, both_kinds: bool) -> list[Path]:
    """The JSON, then a table and its plot. Beside causal models, diffusion models get a second pair."""
    table = file.with_suffix(".csv") if file.suffix.lower() == ".json" else file
    tables = [table, table.with_stem(f"{table.stem}-bounds")][: 1 + both_kinds]
    numbers = table.with_suffix(".json") if table == file else file
    return [numbers, *(path for each in tables for path in (each, each.with_suffix(".png")))]


def write_report(file: Path, curves: Sequence[Curve], settings: Mapping[str, Any], notes: Sequence[str]) -> None:
    """Write `file` as a CSV or TSV of perplexities and, beside it, every figure as JSON and a plot."""
    results = [
        {
            "model": curve.name,
            "by": curve.by,
            "upper_bound": curve.by == "steps",
            "scores": [{curve.by: key, **_as_json(score)} for key, score in curve.scores.items()],
            "overall": curve.overall and _as_json(curve.overall),
        }
        for curve in curves
    ]
    report = {"format_version": FORMAT_VERSION, "settings": settings, "notes": notes, "results": results}
    causal, bounds = ([curve for curve in curves if (curve.by == "steps") == wanted] for wanted in (False, True))
    numbers, table, _, *more = report_files(file, both_kinds=bool(causal and bounds))
    write_json(numbers, report)
    _write_chart(table, causal or bounds)
    if more:
        _write_chart(more[0], bounds)


def _write_chart(file: Path, curves: Sequence[Curve]) -> None:
    columns, text = sorted({key for curve in curves for key in curve.scores}), io.StringIO()
    writer = csv.writer(text, delimiter="\t" if file.suffix.lower() == ".tsv" else ",", lineterminator="\n")
    writer.writerow(["", *columns])
    for curve in curves:
        cells = [curve.scores[key].perplexity if key in curve.scores else "" for key in columns]
        writer.writerow([csv_cell(printable(curve.label)), *cells])
    write_file(file, text.getvalue())

    by = curves[0].by
    has_bytes = all(score.bytes for curve in curves for score in curve.scores.values())
    in_bits = has_bytes and (by != "length" or len({curve.vocabulary for curve in curves}) > 1)
    lines = {}
    for curve in curves:
        keys = sorted(curve.scores)
        values = [curve.scores[key].bits_per_byte if in_bits else curve.scores[key].perplexity for key in keys]
        lines[printable(curve.label)] = (keys, values)
    ylabel = "bits per byte" if in_bits else "perplexity"
    line_plot(file.with_suffix(".png"), lines, xlabel=by, ylabel=ylabel, logx=True, logy=not in_bits)


def _with_error(value: float, error: float | None) -> str:
    return f"{value:.4f}" + ("" if error is None else f" ± {error:.4f}")


def _as_json(score: Score) -> Any:
    return finite({**score._asdict(), "perplexity": score.perplexity})
