"""Tables for spreadsheets and for people. Text in a cell is never run as a formula or as markup."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..files import write_file
from .text import csv_cell, printable

ESTIMATED = "≈ marks FLOPs that count only a layer's weight matrices, since it has no flops_per_token of its own."

# An underscore inside a word is no markup. `markdown_table` sees to | and <.
_MARKUP = re.compile(r"[\\`*\[\]&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")
_GREEK = {  # pdfLaTeX refuses these in text
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
}
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "{}$&#%_"}
    | {letter: f"{{{letter}}}" for letter in "[]*"}  # which could be taken for an argument of the \\ before them
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", '"': r'\texttt{"}'}
    | {"±": r"$\pm$", "−": "$-$", "≈": r"$\approx$"}
    | {letter: rf"$\{name if letter.islower() else name.title()}$" for letter, name in _GREEK.items()}
)


def write_csv(file: Path, header: Sequence[object], rows: Iterable[Iterable[object]]) -> None:
    """The delimiter is a tab if the name ends in .tsv. None and NaN are empty cells."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if file.suffix.lower() == ".tsv" else ",", lineterminator="\n")
    writer.writerows(map(_csv_cell, row) for row in (header, *rows))
    write_file(file, text.getvalue())


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The columns are padded, so that the table reads well in a terminal too."""
    cells = [[_markdown_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def markdown_text(text: str) -> str:
    """A user's text for a table that will be rendered, so that it is taken for no emphasis, link or formula."""
    return _MARKUP.sub(r"\\\g<0>", text)


def latex_table(header: Sequence[str], rows: Iterable[Sequence[str]], alignment: str) -> str:
    """A `tabular` with the rules of the package booktabs. `alignment` has l or r for each column."""
    head, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in (header, *rows))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}"])


def number(value: float) -> str:
    """`value` to three significant digits, or to the nearest whole number if that has more."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def flops_cell(flops: float, is_estimated: bool) -> str:
    """`ESTIMATED` explains the mark."""
    return f"≈{flops:.3g}" if is_estimated else f"{flops:.3g}"


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return None if math.isnan(value) else repr(float(value)).removesuffix(".0")
    return csv_cell(printable(value)) if isinstance(value, str) else value


def _latex_cell(text: str) -> str:
    escaped = printable(" ".join(text.split())).translate(_LATEX)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # two in a row would make a ligature


def _markdown_cell(value: object) -> str:
    text = "" if value is None else number(value) if isinstance(value, float) else str(value)
    return printable(" ".join(text.split())).replace("|", "\\|").replace("<", "&lt;")
