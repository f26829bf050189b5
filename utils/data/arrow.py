"""Tables in Arrow's layout, whose rows are documents: Parquet files, Arrow files and Hugging Face datasets."""

import datetime
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from ..errors import UserError
from . import text
from .fields import BESIDE_EXAMPLES, BESIDE_IDS, choose_column, example_fields, is_prose, named
from .folders import File
from .hub import Split
from .records import Encoder, Job, convert_records

_ROWS = 128  # the most that are taken from Arrow at once


def read_parquet(file: File, encoder: Encoder, progress: text.Progress) -> Iterator[Job]:
    import pyarrow
    import pyarrow.parquet

    def batches(table: Any, columns: list[str]) -> Iterator[Any]:
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            own = [c for c in map(group.column, range(group.num_columns)) if c.path_in_schema.startswith(columns[0])]
            per_row = sum(column.total_uncompressed_size for column in own) // max(1, group.num_rows)
            if per_row > text.RECORD_LIMIT:  # known before it is unpacked
                raise text.too_long(f"{file.path}, row group {index + 1}")
            size = max(1, min(_ROWS, 4 * text.BLOCK // max(1, per_row)))
            yield from table.iter_batches(size, [index], columns, use_threads=False)
            progress(file.path.stat().st_size * group.num_rows // max(1, table.metadata.num_rows))

    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=text.BLOCK, pre_buffer=False) as table:
            columns = _choose_columns(file.name, table.schema_arrow, encoder)
            yield from _jobs(file.name, batches(table, columns), columns, encoder)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"cannot read {file.path} as Parquet: {str(error).splitlines()[0]}") from error


def read_arrow(file: File, encoder: Encoder, progress: text.Progress) -> Iterator[Job]:
    """Either of Arrow's two formats: the stream, which datasets writes, or the file, also called Feather."""
    import pyarrow

    try:
        with pyarrow.OSFile(str(file.path)) as source:
            magic = source.read(6)
            source.seek(0)
            if magic == b"ARROW1":
                reader = pyarrow.ipc.open_file(source)
                batches: Iterable[Any] = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(source)
            slices = (batch.slice(at, _ROWS) for batch in batches for at in range(0, len(batch), _ROWS))
            yield from _read_batches(file.name, slices, encoder, progress)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"cannot read {file.path} as an Arrow file: {str(error).splitlines()[0]}") from error


def read_split(split: Split, encoder: Encoder, progress: text.Progress) -> Iterator[Job]:
    return _read_batches(split.name, split.batches(_ROWS), encoder, progress)


def _read_batches(origin: str, batches: Iterable[Any], encoder: Encoder, progress: text.Progress) -> Iterator[Job]:
    def counted() -> Iterator[Any]:
        for batch in batches:
            yield batch
            progress(batch.nbytes)

    if (first := next(rest := counted(), None)) is not None:
        columns = _choose_columns(origin, first.schema, encoder)
        yield from _jobs(origin, itertools.chain([first], rest), columns, encoder)


def _choose_columns(origin: str, schema: Any, encoder: Encoder) -> list[str]:
    """The columns of an example, or that of the text or the ids, and then those that go with them."""
    texts = [column.name for column in schema if "string" in str(column.type) and not column.type.num_fields]
    columns = example_fields(schema.names, encoder.field)
    if not columns:
        columns = [choose_column(origin, schema.names, texts, encoder.field)]
        if columns[0] in texts and (is_prose(columns[0]) or not encoder.chat):
            return columns
    beside = [name for names in BESIDE_EXAMPLES for name in named(names, schema.names)]
    return list(dict.fromkeys([*columns, *beside, *(name for name in BESIDE_IDS if name in schema.names)]))


def _jobs(origin: str, batches: Iterable[Any], columns: Sequence[str], encoder: Encoder) -> Iterator[Job]:
    row, field = 1, None if example_fields(columns, encoder.field) else columns[0]
    for batch in batches:
        if missing := set(columns) - set(batch.schema.names):
            raise UserError(f"{origin}, row {row}: the column {min(missing)!r} is missing from here on")
        if batch[columns[0]].nbytes > text.RECORD_LIMIT:
            for at in range(len(batch)):
                if batch[columns[0]].slice(at, 1).nbytes > text.RECORD_LIMIT:
                    raise text.too_long(f"{origin}, row {row + at}")
        try:
            values = zip(*(_values(batch[name]) for name in columns), strict=True)
        except (UnicodeDecodeError, json.JSONDecodeError) as error:
            problem = "text that is not UTF-8" if isinstance(error, UnicodeDecodeError) else "broken JSON"
            raise UserError(f"{origin}, rows {row} to {row + len(batch) - 1}: {problem}") from error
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
    return [_as_written(value, column.type) for value in column.to_pylist()]


def _as_written(value: Any, kind: Any) -> Any:
    """A value of the Arrow type `kind` as it stood in the JSON that the table was made from."""
    from pyarrow import types

    if value is None:
        return None
    if isinstance(value, str):
        return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if types.is_struct(kind):  # which has the keys of all rows, and nulls for those that this one lacks
        return {key: _as_written(own, kind.field(key).type) for key, own in value.items() if own is not None}
    if types.is_map(kind):
        return {key: _as_written(own, kind.item_type) for key, own in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(own, kind.value_type) for own in value]
    if isinstance(value, datetime.date):  # Arrow's JSON reader takes any text that looks like a date for one
        return value.isoformat().removesuffix("T00:00:00")
    return value
