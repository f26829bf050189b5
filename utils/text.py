"""Keeping users' and models' text inert in terminals and spreadsheets."""

import re
import sys

# Control characters but tab and newline, lone surrogates, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on written as an escape."""
    return _UNSAFE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def encodable(text: str) -> str:
    """`text` with whatever the standard output's encoding lacks written as an escape."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def without_surrogates(text: str) -> str:
    """An argument that is not UTF-8 arrives with surrogates, which only a byte tokenizer can take."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def csv_cell(text: str) -> str:
    """`text` as a cell that a spreadsheet will not run as a formula. Quoting is the csv module's job."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
