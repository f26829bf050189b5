"""Sources whose rows are documents: JSON, CSV, Parquet and Hugging Face datasets."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError
from .folders import File
from .hub import Split
from .records import FIELDS, LABELS, MASK, TOOLS, Encoder, Job, convert_lines, convert_records, named
from .text import BLOCK, RECORD_LIMIT, Progress, read_lines, read_text, too_long

_Record = tuple[int, int, dict[str, Any]]  # its line, its size and its fields
_ROWS = 128  # the most that are taken from Arrow at once
_SEPARATORS = "\x1f\t,;|"  # the first is for a table of one column, whose commas need no quotes
_SPACE = re.compile(r"\s*")
_PROSE = re.compile(r"content|body|document|article|page|story|code|sentence", re.IGNORECASE)
_NOT_PROSE = re.compile(
    r"(.*[\W_])?(u?u?id|key|index|ur[li]|link|path|file(name)?|source|lang(uage)?|date|time(stamp)?|label|hash|meta)|",
    re.IGNORECASE,
)


def _choose_column(origin: str, names: Sequence[str], texts: Sequence[str], encoder: Encoder) -> str:
    """The column with a known name, else the one among `texts`, the columns of strings, that can be prose."""
    found = named(encoder.fields, names)
    if not found and not encoder.field:
        found = [name for name in texts if not _NOT_PROSE.fullmatch(name.strip())]
        if found and list(filter(_PROSE.fullmatch, found)) == [names[0]]:
            return names[0]
    if len(found) == 1:
        return found[0]
    problem = "several columns that may be the text" if found else f"no column {' or '.join(encoder.fields)}"
    choices = ", ".join(repr(name[:40]) for name in (found or names)[:30])
    raise UserError(f"{origin} has {problem}; choose one of {choices} with --text-field")


def _in_jobs(origin: str, records: Iterable[_Record], column: str | None = None) -> Iterator[Job]:
    batch, held = [], 0
    for line, size, record in records:
        batch.append((line, record))
        if (held := held + size + 200) >= BLOCK:  # a record costs memory, however short
            yield partial(convert_records, origin, "line", batch, column)
            batch, held = [], 0
    yield partial(convert_records, origin, "line", batch, column)


def read_json(file: File, encoder: Encoder, progress: Progress) -> Iterator[Job]:
    """One record to a line, or else an array of records, or records that are spread over lines."""
    start = next((part.lstrip() for part in read_text(file.path) if part.strip()), "")
    if re.match(r"\[|\{\s*\n", start):
        return _in_jobs(file.name, _JsonReader(file.path, progress).records(encoder.fields[-1]))
    return (partial(convert_lines, file.name, *lines) for lines in read_lines(file.path, progress))


class _JsonReader:
    """Decodes one value at a time, since `json.load` would hold the whole corpus."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self._path, self._parts, self._decoder = path, read_text(path, progress), json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    def records(self, field: str) -> Iterator[_Record]:
        """A value that is no object stands for the `field` of one."""
        in_array = self._take("[")
        while self._peek() not in ("", "]"):
            line, (size, value) = self._line, self._decode()
            yield line, size, value if isinstance(value, dict) else {field: value}
            if in_array and not self._take(","):
                break
        if (in_array and not self._take("]")) or self._peek():
            problem = f"unexpected {self._peek()!r}" if self._peek() else "it is cut short"
            raise UserError(f"{self._path}, line {self._line}: broken JSON ({problem}); expected one array of records")

    def _decode(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut and self._read_more():
                    continue
                self._advance(error.pos)
                raise UserError(f"{self._path}, line {self._line}: broken JSON ({error.msg}); mend it") from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self._path}, line {self._line}: unreadable JSON ({str(error)[:60]})") from None
            size = end - self._at
            self._advance(end)
            return size, value

    def _peek(self) -> str:
        """The next character that is not space."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """About as much again as is held, so that a long record is decoded only a few times."""
        held = len(self._text) - self._at
        if held > RECORD_LIMIT:
            raise too_long(f"{self._path}, line {self._line}")
        if more := list(itertools.islice(self._parts, 1 + min(held, RECORD_LIMIT - held) // BLOCK)):
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)


def read_csv(file: File, encoder: Encoder, progress: Progress) -> Iterator[Job]:
    before = csv.field_size_limit(RECORD_LIMIT // 4)  # csv takes four bytes for a character
    try:
        rows = _csv_rows(file.path, encoder, progress)
        if not (first := list(itertools.islice(rows, 2))):
            return
        names, sample = first[0][1], first[-1][1]
        texts = [name for name, cell in zip(names, sample, strict=False) if not re.fullmatch(r"[-+\d\s.,:/]+", cell)]
        dialogue = encoder.dialogue_fields(names)
        column = None if dialogue else _choose_column(file.name, names, texts, encoder)
        if (
            column is not None
            and not named(encoder.fields, [column])
            and not re.fullmatch(r"\s*[\w-]+( \w+)?\s*", column)
        ):
            raise UserError(f"{file.path} seems to have no header; add one, or read it with --data-format text")
        lists = [name for name in names if named([*FIELDS[:2], MASK, LABELS], [name])]

        def records() -> Iterator[_Record]:
            for line, cells in itertools.chain(first[1:], rows):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    problem = f"{len(cells)} cells under a header of {len(names)}"
                    raise UserError(f"{file.path}, line {line}: {problem}; quote cells with separators or line breaks")
                if cells != names:  # joined files keep their headers
                    record: dict[str, Any] = dict(zip(names, cells, strict=False))
                    record |= {name: _as_list(record[name]) for name in lists}
                    record |= {name: _as_turns(record[name]) for name in dialogue}
                    yield line, sum(map(len, cells)), record

        yield from _in_jobs(file.name, records(), column)
    finally:
        csv.field_size_limit(before)


def _as_list(cell: str) -> Any:
    """A cell of ids as pandas writes it. Whatever else it holds is left for the check of ids to refuse."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    return [cell]


def _as_turns(cell: str) -> Any:
    """A conversation as JSON or as pandas writes it. Any other cell is text."""
    for read in (json.loads, ast.literal_eval) if re.match(r"""\[\s*\{\s*["'](role|content|from)""", cell) else ():
        with contextlib.suppress(ValueError, SyntaxError, RecursionError):
            return read(cell)
    return cell


def _csv_rows(path: Path, encoder: Encoder, progress: Progress) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it that are not blank, each with its first line."""
    lines = (line + "\n" for _, text in read_lines(path, progress) for line in text.split("\n"))
    top = list(itertools.islice(lines, 1000))
    skipped, separator = _find_header(top[:20], encoder)
    top = top[skipped:]
    reader = csv.reader(
        itertools.chain(top, lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if separator != "\t" or _follows_quoting(top) else csv.QUOTE_NONE,
        skipinitialspace=f"{separator} " in "".join(top[:1]),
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


def _find_header(lines: Sequence[str], encoder: Encoder) -> tuple[int, str]:
    """Its index and its separator. Only a header that names the text's column is found below a title."""

    def cells(line: str, separator: str) -> list[str]:
        row = next(csv.reader([line[:9999]], delimiter=separator, skipinitialspace=True), [])
        return [] if line.startswith(("sep=", "# ")) and not named(encoder.fields, row) else list(filter(None, row))

    first = None
    for at, line in enumerate(lines):
        options = {separator: cells(line, separator) for separator in _SEPARATORS}
        separator = max(options, key=lambda own: (bool(named(encoder.fields, options[own])), len(options[own])))
        widths = [len(cells(above, separator)) for above in lines[:at]] or [0]
        if named(encoder.fields, options[separator]) and (not widths[-1] or max(widths) < len(options[separator])):
            return at, separator
        if options[separator] and line.strip("\t,;| \n"):
            first = first or (at, separator)
        if line.count('"') % 2:  # the next lines are inside a cell
            break
    return first or (0, ",")


def _follows_quoting(lines: Iterable[str]) -> bool:
    """Many programs write TSV without quoting, and a quote that opens a cell is then just text."""
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" not in str(error)
    return True


def read_parquet(file: File, encoder: Encoder, progress: Progress) -> Iterator[Job]:
    import pyarrow
    import pyarrow.parquet

    def batches(table: Any, columns: list[str]) -> Iterator[Any]:
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            own = [c for c in map(group.column, range(group.num_columns)) if c.path_in_schema.startswith(columns[0])]
            per_row = sum(column.total_uncompressed_size for column in own) // max(1, group.num_rows)
            if per_row > RECORD_LIMIT:  # known before it is unpacked
                raise too_long(f"{file.path}, row group {index + 1}")
            size = max(1, min(_ROWS, 4 * BLOCK // max(1, per_row)))
            yield from table.iter_batches(size, [index], columns, use_threads=False)
            progress(file.path.stat().st_size * group.num_rows // max(1, table.metadata.num_rows))

    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=BLOCK, pre_buffer=False) as table:
            columns = _arrow_columns(file.name, table.schema_arrow, encoder)
            yield from _arrow_jobs(file.name, batches(table, columns), columns, encoder)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"cannot read {file.path} as Parquet: {str(error).splitlines()[0]}") from error


def read_split(split: Split, encoder: Encoder, progress: Progress) -> Iterator[Job]:
    def batches() -> Iterator[Any]:
        for batch in split.batches(_ROWS):
            yield batch
            progress(batch.nbytes)

    if (first := next(rest := batches(), None)) is not None:
        columns = _arrow_columns(split.name, first.schema, encoder)
        yield from _arrow_jobs(split.name, itertools.chain([first], rest), columns, encoder)


def _arrow_columns(origin: str, schema: Any, encoder: Encoder) -> list[str]:
    """The column of text, or those of a dialogue, or that of ids and those that go with it."""
    if dialogue := encoder.dialogue_fields(schema.names):
        return dialogue + [TOOLS] * (TOOLS in schema.names)
    texts = [column.name for column in schema if "string" in str(column.type) and not column.type.num_fields]
    column = _choose_column(origin, schema.names, texts, encoder)
    return [column, *(name for name in (MASK, LABELS) if name in schema.names and column not in (name, *texts))]


def _arrow_jobs(origin: str, batches: Iterable[Any], columns: Sequence[str], encoder: Encoder) -> Iterator[Job]:
    row, field = 1, None if encoder.dialogue_fields(columns) else columns[0]
    for batch in batches:
        if missing := set(columns) - set(batch.schema.names):
            raise UserError(f"{origin}, row {row}: the column {min(missing)!r} is missing from here on")
        if batch[columns[0]].nbytes > RECORD_LIMIT:
            for at in range(len(batch)):
                if batch[columns[0]].slice(at, 1).nbytes > RECORD_LIMIT:
                    raise too_long(f"{origin}, row {row + at}")
        try:
            values = zip(*(_values(batch[name]) for name in columns), strict=True)
        except UnicodeDecodeError as error:
            raise UserError(f"{origin}, rows {row} to {row + len(batch) - 1}: text that is not UTF-8") from error
        records = [(number, dict(zip(columns, own, strict=True))) for number, own in enumerate(values, row)]
        yield partial(convert_records, origin, "row", records, field)
        row += len(batch)


def _values(column: Any) -> Any:
    """Lists of integers come as arrays, which spares us a Python integer for each id."""
    from pyarrow import types

    if column.type.num_fields == 1 and not types.is_struct(column.type) and types.is_integer(column.type.field(0).type):
        arrays = column.to_numpy(zero_copy_only=False)
        if all(ids is None or ids.dtype.kind != "f" for ids in arrays):  # one null makes all floats
            return arrays
    return column.to_pylist()
