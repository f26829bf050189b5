"""Every plot of the project: a PNG, PDF or SVG by its file's suffix, with its numbers beside it as CSV."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from ..files import guarding_side_file, publishing
from .errors import UserError
from .tables import write_csv
from .text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PlotFormat = Literal["png", "pdf", "svg"]
File = str | os.PathLike[str] | None  # None: only draw

# Okabe and Ito's colours without the yellow, which is faint on white.
# The numbers of colours, dashes and markers share no factor, so a combination repeats only after 140 lines.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")
MARKERS = "os^Dv"
ERROR = "standard error"
OFF_THE_SCALE = "diverged or off the scale"
_STYLE: Any = {
    "text.parse_math": False,  # labels hold users' names, where $ is just a character
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "longzoo",
}
# files.py knows a copy of our file by its creator. With no date, the same numbers give the same bytes.
_METADATA = {"pdf": {"Creator": "longzoo", "CreationDate": None}, "svg": {"Creator": "longzoo", "Date": None}}


class Line(NamedTuple):
    """Numbers of one length, of which any may be None. A plain (x, y) or (x, y, error) serves too."""

    x: Any
    y: Any
    error: Any = None  # standard errors, drawn as a band


@dataclass(frozen=True)
class Panel:
    """A line for each label. Give the axes' labels their units. `marks` are labelled vertical lines."""

    lines: Mapping[str, Sequence[Any]]
    _: KW_ONLY
    xlabel: str
    ylabel: str
    title: str = ""
    logx: bool = False
    logy: bool = False
    marks: Mapping[str, float] = field(default_factory=dict)
    xticks: Sequence[float] = ()  # in place of the usual ones
    ceiling: float | None = None  # a value above it, or an infinite one, is a cross above the axes


def plot_files(picture: Path) -> list[Path]:
    """What a plot writes, for a command to claim: the picture and its numbers."""
    return [picture, picture.with_suffix(".csv")]


def plots_in(folder: Path) -> list[Path]:
    """The files that may be plots or their numbers. `files.adopt` tells ours by their content."""
    return [file for kind in (*get_args(PlotFormat), "csv") for file in folder.glob(f"*.{kind}")]


def line_plot(file: File, lines: Mapping[str, Sequence[Any]], **options: Any) -> "Figure":
    """A plot of one `Panel`, whose options these are."""
    return plot_panels(file, [Panel(lines, **options)])


def plot_panels(file: File, panels: Sequence[Panel], *, table: Path | bool = True) -> "Figure":
    """Panels in two columns, with one legend. `table` names another file for the numbers; False writes none."""
    labels = list(dict.fromkeys(label for panel in panels for label in panel.lines))
    columns = min(2, len(panels))
    rows, handles = -(-len(panels) // columns), dict[str, Any]()
    names = [*labels, *dict.fromkeys(mark for panel in panels for mark in panel.marks)]
    if any(_above(line, panel.ceiling).any() for panel in panels for line in panel.lines.values()):
        names.append(OFF_THE_SCALE)
    width = 6.4 if columns == 1 else 9.6
    legend_columns = max(1, min(6, int(width / (0.75 + 0.085 * max(map(len, names), default=0)))))
    with _drawing(
        file, width, (3.8 if columns == 1 else 3.2) * rows + 0.24 * -(-len(names) // legend_columns)
    ) as figure:
        for place, panel in enumerate(panels, 1):
            handles |= _draw_panel(figure.add_subplot(rows, columns, place), panel, labels)
        legend = [handles[name] for name in names], list(map(printable, names))
        figure.legend(*legend, loc="outside lower center", ncols=legend_columns, frameon=False, handlelength=3)
        if file is not None and table is True:
            _write_beside(file, *_points(panels))
        elif file is not None and isinstance(table, Path):
            write_csv(table, *_points(panels))
    return figure


def heat_map(
    file: File,
    values: Any,
    *,
    columns: Sequence[float],
    rows: Sequence[float],
    xlabel: str,
    ylabel: str,
    label: str,
    title: str = "",
    limits: tuple[float, float] | None = None,
    errors: Any = None,
) -> "Figure":
    """`values` (rows, columns) as colours, and as numbers where they fit. `errors` go to the CSV alone."""
    grid, (low, high) = _floats(values), limits or (None, None)
    with _drawing(file, min(12, 4 + 0.45 * len(columns)), 4.6) as figure:
        axes = figure.add_subplot()
        cells: Any = axes.pcolormesh(grid, cmap="cividis", vmin=low, vmax=high, rasterized=grid.size > 2000)
        axes.invert_yaxis()
        for axis, places in ((axes.xaxis, columns), (axes.yaxis, rows)):
            shown = range(0, len(places), -(-len(places) // 24))
            axis.set_ticks([at + 0.5 for at in shown], [_plain(places[at]) for at in shown])
        axes.tick_params("x", labelrotation=45 if len(columns) > 4 else 0)
        axes.set(xlabel=printable(xlabel), ylabel=printable(ylabel), title=printable(title))
        if max(grid.shape) <= 24:
            for (row, column), value in np.ndenumerate(grid):
                colour = "black" if cells.norm(value) > 0.55 else "white"
                axes.text(column + 0.5, row + 0.5, f"{value:.3g}", ha="center", va="center", fontsize=8, color=colour)
        figure.colorbar(cells, label=printable(label))
        if file is not None:
            numbers = zip(itertools.product(rows, columns), grid.flat, _errors(errors, grid).flat, strict=True)
            points = ((title, *place, value, error) for place, value, error in numbers)
            _write_beside(file, ["series", ylabel, xlabel, label, ERROR], points)
    return figure


@contextlib.contextmanager
def _drawing(file: File, width: float, height: float) -> Iterator["Figure"]:
    """A figure of `width` × `height` inches, which is saved to `file` when the block ends."""
    import matplotlib
    from matplotlib.figure import Figure

    kind = "png" if file is None else Path(file).suffix[1:].lower()
    if kind not in get_args(PlotFormat):
        raise UserError(f"a plot cannot be saved as {file}; end its name in .png, .pdf or .svg")
    with matplotlib.rc_context(_STYLE):
        yield (figure := Figure(figsize=(width, height), dpi=110, layout="constrained"))
        if file is not None:
            with publishing(Path(file)) as draft:
                figure.savefig(draft, format=kind, metadata=_METADATA.get(kind))


def _draw_panel(axes: Any, panel: Panel, labels: Sequence[str]) -> dict[str, Any]:
    """Returns the legend's entries. A label's place in `labels` sets its style in every panel."""
    from matplotlib.lines import Line2D
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    handles, integer_x = {OFF_THE_SCALE: Line2D([], [], color="grey", marker="x", linestyle="")}, True
    cross_heights = itertools.count(1.02, 0.035)  # each line's own, since their crosses may share an x
    for label, line in panel.lines.items():
        (x, y, error), index = _arrays(line), labels.index(label)
        colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)] if len(x) <= 40 else ""
        style = {"linestyle": DASHES[index % len(DASHES)], "linewidth": 1.6 if len(x) <= 400 else 0.8}
        if (above := _above(line, panel.ceiling)).any():
            y, heights = np.where(above, math.nan, y), np.full(above.sum(), next(cross_heights))
            axes.plot(x[above], heights, "x", color=colour, transform=axes.get_xaxis_transform(), clip_on=False)
        [handles[label]] = axes.plot(x, y, color=colour, marker=marker, markersize=4, **style)
        if len(x) == 1:
            axes.vlines(x, y - error, y + error, color=colour)
        else:
            axes.fill_between(x, y - error, y + error, color=colour, alpha=0.2, linewidth=0)
        integer_x &= bool((x == x.round()).all())
    for label, at in panel.marks.items():
        handles[label] = axes.axvline(at, color="grey", linestyle=(0, (6, 3)), linewidth=1)
    axes.set(xlabel=printable(panel.xlabel), ylabel=printable(panel.ylabel), title=printable(panel.title))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=integer_x, min_n_ticks=1))
    if panel.logx:
        axes.set_xscale("log", base=2)  # a logarithmic x axis shows sequence lengths
        axes.xaxis.set_major_locator(LogLocator(2, numticks=9))
        axes.xaxis.set_major_formatter(lambda value, _: _plain(value))
    if panel.xticks:
        axes.set_xticks(panel.xticks, list(map(_plain, panel.xticks)))
    if panel.logy and axes.dataLim.ymax > 0:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(
            LogLocator(subs=range(1, 10) if high < 10 * low else (1, 2, 5) if high < 300 * low else (1,))
        )
        axes.yaxis.set_major_formatter(lambda value, _: _plain(value))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return handles


def _above(line: Sequence[Any], ceiling: float | None) -> NDArray[np.bool_]:
    y = _arrays(line).y
    return np.zeros(len(y), np.bool_) if ceiling is None else ~(y <= ceiling)


def _write_beside(picture: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a plot's numbers, unless someone else's file has their name. Call it before the picture is saved."""
    file = plot_files(Path(picture))[1]
    with guarding_side_file(file):
        write_csv(file, header, rows)


def _points(panels: Sequence[Panel]) -> tuple[list[str], Iterable[Iterable[object]]]:
    """A header, and a row for each point. Panels share a column where they share an axis's label."""
    names = ["panel", "series"] if len({panel.title for panel in panels}) > 1 else ["series"]
    axes = [*(panel.xlabel for panel in panels), *(panel.ylabel for panel in panels)]
    header = [*names, *dict.fromkeys(axes), ERROR]
    points = (
        {"panel": panel.title, "series": label, panel.xlabel: x, panel.ylabel: y, ERROR: error}
        for panel in panels
        for label, line in panel.lines.items()
        for x, y, error in zip(*_arrays(line), strict=True)
    )
    return header, (map(point.get, header) for point in points)


def _arrays(line: Sequence[Any]) -> Line:
    x, y, error = Line(*line)
    return Line(_floats(x), y := _floats(y), _errors(error, y))


def _errors(errors: Any, values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.broadcast_to(_floats(errors), values.shape)


def _floats(values: Any) -> NDArray[np.float64]:
    """`values` as an array. None and infinity become NaN, which leaves a gap in a line."""
    array = np.asarray(values.tolist() if hasattr(values, "tolist") else values, np.float64)
    return np.where(np.isfinite(array), array, math.nan)


def _plain(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
