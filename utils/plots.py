"""Line plots saved as files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from ..files import publishing


def line_plot(
    path: Path,
    lines: Mapping[str, tuple[ArrayLike, ArrayLike]],
    *,
    xlabel: str,
    ylabel: str,
    title: str = "",
    logx: bool = False,
    logy: bool = False,
    marks: Mapping[str, float] | None = None,
) -> None:
    """Draw one line per label. `marks` are labelled vertical lines."""
    import matplotlib
    import numpy as np
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}):  # labels hold users' names, where $ is just a character
        figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
        axes = figure.subplots()
        drawn = [
            axes.plot(xs, ys, marker="o" if np.size(xs) <= 40 else "", markersize=4)[0] for xs, ys in lines.values()
        ]
        drawn += [axes.axvline(x, color="grey", linestyle="--", linewidth=1) for x in (marks or {}).values()]
        axes.set(xlabel=xlabel, ylabel=ylabel, title=title)
        axes.legend(drawn, [*lines, *(marks or {})], frameon=False)
    if logx:
        axes.set_xscale("log")
    if logy:
        axes.set_yscale("log")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    save_figure(figure, path)


def save_figure(figure: Any, path: Path) -> None:
    with publishing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:] or None)
