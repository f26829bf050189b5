"""The results of eval/perplexity.py as a table, a CSV, JSON and a plot."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ...files import write_json
from ...utils.plots import Line, Panel, PlotFormat, plot_panels
from ...utils.tables import write_csv
from ...utils.text import printable
from .rows import Score

FORMAT_VERSION = 1
_XLABELS = {"position": "position (tokens, end of range)", "length": "length (tokens)", "steps": "denoising steps"}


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
        return f"{self.name} (upper bound)" if self.by == "steps" else self.name


def format_table(curve: Curve) -> str:
    names = list(map(str, curve.scores))
    if curve.by == "position":
        names = [f"{first + 1}-{last}" for first, last in zip([0, *curve.scores], curve.scores, strict=False)]
    named = list(zip(names, curve.scores.values(), strict=True)) + ([("all", curve.overall)] if curve.overall else [])
    sign = "<= " if curve.by == "steps" else ""
    lines = [[curve.by, "bits/byte", "nats/token", "perplexity", "tokens", "rows"]]
    for name, score in named:
        bits = sign + _with_error(score.bits_per_byte, score.bits_per_byte_error) if score.bytes else "-"
        loss, perplexity = sign + _with_error(score.loss, score.loss_error), f"{sign}{score.perplexity:.6g}"
        lines.append([name, bits, loss, perplexity, f"{score.tokens:,}", f"{score.rows:,}"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows = ["  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)) for line in lines]
    return "\n".join([printable(curve.label), *rows])


def report_files(file: Path, both_kinds: bool, kind: PlotFormat) -> list[Path]:
    """The JSON, then a table, its plot and the plot's numbers. Diffusion models beside causal ones get 3 more."""
    table = file.with_suffix(".csv") if file.suffix.lower() == ".json" else file
    tables = [table, table.with_stem(f"{table.stem}-bounds")] if both_kinds else [table]
    numbers = table.with_suffix(".json") if table == file else file
    charts = [(each, each.with_suffix(f".{kind}"), each.with_name(f"{each.stem}-plot.csv")) for each in tables]
    return [numbers, *itertools.chain(*charts)]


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
    numbers, *charts = report_files(file, bool(causal and bounds), settings["plot_format"])
    write_json(numbers, report)
    _write_chart(causal or bounds, *charts[:3])
    if causal and bounds:
        _write_chart(bounds, *charts[3:])


def _write_chart(curves: Sequence[Curve], table: Path, picture: Path, points: Path) -> None:
    columns = sorted({key for curve in curves for key in curve.scores})
    rows = [[c.label, *(c.scores[key].perplexity if key in c.scores else None for key in columns)] for c in curves]
    write_csv(table, ["", *columns], rows)

    by = curves[0].by
    has_bytes = all(score.bytes for curve in curves for score in curve.scores.values())
    in_bits = has_bytes and (by != "length" or len({curve.vocabulary for curve in curves}) > 1)

    def point(key: int, score: Score) -> tuple[int, float, float | None]:
        if in_bits:
            return key, score.bits_per_byte, score.bits_per_byte_error
        return key, score.perplexity, score.loss_error and score.loss_error * score.perplexity

    lines = {c.label: Line(*zip(*(point(key, c.scores[key]) for key in sorted(c.scores)), strict=True)) for c in curves}
    ylabel = "loss (bits per byte)" if in_bits else "perplexity per token"
    plot_panels(picture, [Panel(lines, xlabel=_XLABELS[by], ylabel=ylabel, logx=True, logy=not in_bits)], table=points)


def _with_error(value: float, error: float | None) -> str:
    return f"{value:.4f}" + ("" if error is None else f" ± {error:.4f}")


def _as_json(score: Score) -> Any:
    return {**score._asdict(), "perplexity": score.perplexity}
