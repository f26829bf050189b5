"""What an experiment found, and its Markdown report."""

import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from ...utils.plots import Line
from ...utils.tables import markdown_table
from ..sweeping.verdict import mean_and_error

Verdict = Literal["held", "partly held", "did not hold", "inconclusive"]
SEEDS = (0, 1, 2)  # a claim that one thing beats another rests on these
MARKS = {
    "second-hand": ("†", "second-hand: taken from another source than the one that measured it"),
    "unconfirmed": ("‡", "unconfirmed: not checked against its source"),
}


@dataclass(frozen=True)
class Figure:
    """A published figure beside ours. Both are text, with units and settings, since the scales differ."""

    what: str
    published: str
    ours: str
    mark: Literal["second-hand", "unconfirmed"] | None = None  # applies to `published`


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]  # floats get three significant digits; pass text for more


@dataclass(frozen=True, kw_only=True)
class Findings:
    claim: str  # the paper's, in a sentence or two
    verdict: Verdict  # computed from the measurements
    reason: str  # the measurements that decided it
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    plots: Sequence[Path] = ()
    notes: Sequence[str] = ()  # how this scale differs from the paper's


@dataclass(frozen=True)
class Cost:
    """What one stage ran, over all its attempts."""

    stage: str
    command: str
    cpu_seconds: float
    hardware: str
    complete: bool  # False if an attempt was killed before it could record its time


def with_spread(values: Sequence[float], digits: int = 3) -> str:
    """The mean ± the standard deviation."""
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"


def verdict_of(*parts: bool) -> Verdict:
    """On a claim of several parts."""
    return "held" if all(parts) else "partly held" if any(parts) else "did not hold"


def is_lower(ours: Sequence[float], theirs: Sequence[float]) -> Verdict:
    """Decided only if the seeds of the two do not overlap. With three of each, chance parts them one time in ten."""
    return "held" if max(ours) < min(theirs) else "did not hold" if min(ours) > max(theirs) else "inconclusive"


def by_seed(shares: Sequence[float]) -> str:
    """Each seed's share in per cent, for results that a mean would hide."""
    return ", ".join(f"{100 * share:.1f}" for share in shares) + " %"


def line_over_seeds(points: Mapping[Any, Sequence[float]], scale: float = 1) -> Line:
    """From each x's values by seed: their mean, in a band of its standard error."""
    figures = (mean_and_error([scale * value for value in points[x]]) for x in sorted(points))
    return Line(sorted(points), *zip(*figures, strict=True))


def format_report(title: str, setting: str, findings: Findings, costs: Sequence[Cost], folder: Path) -> str:
    parts = [
        f"# {title}",
        setting,
        f"**Claim.** {findings.claim}",
        f"**Verdict at this scale: {findings.verdict}.** {findings.reason}",
    ]
    if findings.figures:
        rows = [
            [f.what, f"{f.published} {MARKS[f.mark][0]}" if f.mark else f.published, f.ours] for f in findings.figures
        ]
        parts.append(markdown_table(["", "Published", "Measured here"], rows))
        parts += [" ".join(MARKS[mark]) for mark in MARKS if any(f.mark == mark for f in findings.figures)]
    for table in findings.tables:
        parts += [f"## {table.title}", markdown_table(table.header, table.rows)]
    parts += [
        f"{'!' * (plot.suffix != '.pdf')}[{plot.stem}]({quote(os.path.relpath(plot, folder))})"
        for plot in findings.plots
    ]
    if findings.notes:
        parts += ["## Notes", "\n".join(f"- {note}" for note in findings.notes)]
    hardware = "; ".join(dict.fromkeys(cost.hardware for cost in costs))
    total = sum(cost.cpu_seconds for cost in costs) / 60
    parts += ["## What ran", f"{total:.1f} core-minutes of CPU time on {hardware}."]
    lines = [
        f"# {c.stage}: {'' if c.complete else 'over '}{c.cpu_seconds:.0f} core-seconds\n{c.command}" for c in costs
    ]
    parts.append("\n".join(f"    {line}" for line in "\n".join(lines).splitlines()))
    return "\n\n".join(parts) + "\n"
