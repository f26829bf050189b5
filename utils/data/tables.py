"""CSV and TSV files, whose rows are documents."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError
from .conversation import parsed
from .fields import BESIDE_IDS, FIELDS, PROSE, choose_column, example_fields, is_usual, known_fields, named
from .folders import File
from .records import Encoder, Job, convert_records
from .text import BLOCK, RECORD_LIMIT, Progress, read_lines

Record = tuple[int, int, dict[str, Any]]  # its line, its size and its fields
_SEPARATORS = "\x1f\t,;|"  # the first is for a table of one column, whose commas need no quotes
_NAME = re.compile(r"\s*[\w-]+( \w+)?\s*")
_OPENS_CELL = re.compile(r'(^|[\t,;|]) *"')
_NUMBER = re.compile(r"[-+\d\s.,:/]+")


def in_jobs(origin: str, records: Iterable[Record], column: str | None = None) -> Iterator[Job]:
    batch, held = [], 0
    for line, size, record in records:
        batch.append((line, record))
        if (held := held + size + 200) >= BLOCK:  # a record costs memory, however short
            yield partial(convert_records, origin, "line", batch, column)
            batch, held = [], 0
    yield partial(convert_records, origin, "line", batch, column)


def read_csv(file: File, encoder: Encoder, progress: Progress) -> Iterator[Job]:
    before = csv.field_size_limit(RECORD_LIMIT // 4)  # csv takes four bytes for a character
    try:
        rows = _rows(file.path, encoder.field, progress)
        if not (first := list(itertools.islice(rows, 2))):
            return
        names, sample = first[0][1], first[-1][1]
        texts = [name for name, cell in zip(names, sample, strict=False) if not _NUMBER.fullmatch(cell)]
        column = None if example_fields(names, encoder.field) else choose_column(file.name, names, texts, encoder.field)
        if column is not None and not named(encoder.fields, [column]) and not _NAME.fullmatch(column):
            raise UserError(f"{file.path} seems to have no header; add one, or read it with --data-format text")
        lists = [name for name in names if named([*FIELDS[:2], *BESIDE_IDS], [name])]

        def records() -> Iterator[Record]:
            for line, cells in itertools.chain(first[1:], rows):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    problem = f"{len(cells)} cells under a header of {len(names)}"
                    raise UserError(f"{file.path}, line {line}: {problem}; quote cells with separators or line breaks")
                if cells != names:  # joined files keep their headers
                    record: dict[str, Any] = dict(zip(names, cells, strict=False))
                    yield line, sum(map(len, cells)), record | {name: _as_list(record[name]) for name in lists}

        yield from in_jobs(file.name, records(), column)
    finally:
        csv.field_size_limit(before)


def _as_list(cell: str) -> Any:
    """A cell of ids as pandas writes it. Whatever else it holds is left for the check of ids to refuse."""
    with contextlib.suppress(ValueError):
        return parsed(cell, "a cell is") if cell.strip() else None
    return [cell]


def _rows(path: Path, chosen: str | None, progress: Progress) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it that are not blank, each with its first line."""
    texts = (text for _, text in read_lines(path, progress))
    lines = (line.lstrip("\ufeff") + "\n" for text in texts for line in text.split("\n"))  # joined files keep BOMs
    top = list(itertools.islice(lines, 1000))
    skipped, separator = _find_header(top[:20], chosen)
    reader = csv.reader(
        itertools.chain(top[skipped:], lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if separator == "\t" and _has_bare_quotes(top[skipped:]) else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{separator} " in "".join(top[skipped : skipped + 1]),
        strict=True,
    )
    line = skipped + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}; close each quote, and double those inside a cell") from None


def _find_header(lines: Sequence[str], chosen: str | None) -> tuple[int, str]:
    """Its index and its separator. Only a header that names a known column is found below a title."""

    def known(row: Sequence[str]) -> int:
        return len(known_fields(row, chosen)) or any(PROSE.fullmatch(cell.strip()) for cell in row)

    def cells(line: str, separator: str) -> list[str]:
        row = next(csv.reader([line[:9999]], delimiter=separator, skipinitialspace=True), [])
        return [] if line.startswith(("sep=", "# ")) and not known(row) else list(filter(None, row))

    first = None
    for at, line in enumerate(lines):
        options = {separator: cells(line, separator) for separator in _SEPARATORS}
        separator = max(options, key=lambda own: (known(options[own]), len(options[own])))
        row, above = options[separator], [cells(earlier, separator) for earlier in lines[:at]]
        # Right under lines that could be a header and its rows, one known name may be just a word in the data,
        # unless the row has nothing but usual names.
        in_table = above and above[-1] and any(len(own) >= len(row) and all(map(_NAME.fullmatch, own)) for own in above)
        is_widest = (len(row) > 1 or at == 1) and all(len(own) <= len(row) for own in above)
        is_header = is_widest and known_fields(row, chosen) and all(map(is_usual, row))
        if is_header or known(row) > bool(in_table or (first and any(map(_NUMBER.fullmatch, row)))):
            return at, separator
        if row and line.strip("\t,;| \n"):
            first = first or (at, separator)
        if line.count('"') % 2 and _OPENS_CELL.search(line):  # the next lines are inside a cell
            break
    return first or (0, ",")


def _has_bare_quotes(lines: Iterable[str]) -> bool:
    """Many programs write TSV without quoting, and a quote that opens a cell is then just text."""
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False
