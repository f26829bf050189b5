"""Each kind of source as a sequence of blocks, or of jobs that make one."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from .records import FIELDS, Encoder, RecordError, convert_lines, convert_piece, convert_rows
from .sources import File, Split
from .store import Block, Store
from .text import BLOCK, Progress, as_document, read_bytes, read_text, whole_lines

Job = Callable[[Encoder], Block]
_NO_ENDS = np.empty(0, np.int64)
_ROWS = 128  # taken from a table at once


def size_of(source: File | Split | Store) -> int:
    """The bytes that reading `source` reports as progress."""
    if isinstance(source, Store):
        return source.tokens.nbytes
    return int(source.rows.data.nbytes) if isinstance(source, Split) else source.path.stat().st_size


def read_source(source: File | Split | Store, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    if isinstance(source, Store):
        return _read_store(source, encoder, progress)
    if isinstance(source, Split):
        return _read_split(source, encoder, progress)
    readers = {"text": _read_text, "raw": _read_raw, "jsonl": _read_jsonl, "parquet": _read_parquet}
    return readers.get(source.format, _read_tokens)(source, encoder, progress)


def _end_of_document(origin: str) -> Block:
    return Block(np.empty(0, np.uint8), np.zeros(1, np.int64), True, origin)


def _read_text(file: File, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    origin = str(file.path)
    tokenizer = encoder.for_text(origin)
    for context, piece in tokenizer.cut(as_document(read_text(file.path, progress))):
        if tokenizer.is_bytes:
            yield Block(np.frombuffer(piece.encode(), np.uint8), _NO_ENDS, True, origin)
        else:
            yield partial(convert_piece, origin, context, piece)
    yield _end_of_document(origin)


def _read_raw(file: File, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    origin = str(file.path)
    if not encoder.for_text(origin).is_bytes:
        raise UserError("--data-format raw needs --tokenizer bytes")
    for data in read_bytes(file.path, progress, decompress=False):
        yield Block(np.frombuffer(data, np.uint8), _NO_ENDS, True, origin)
    yield _end_of_document(origin)


def _read_jsonl(file: File, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    for first, text in whole_lines(read_text(file.path, progress)):
        yield partial(convert_lines, str(file.path), first, text)


def _read_parquet(file: File, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=BLOCK, pre_buffer=False) as table:
            column = _choose_column(str(file.path), table.schema_arrow, encoder.field)
            batches = table.iter_batches(_ROWS, columns=[column], use_threads=False)
            per_row = size_of(file) / max(1, table.metadata.num_rows)
            yield from _row_jobs(str(file.path), batches, per_row, progress)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"cannot read {file.path} as Parquet: {str(error).splitlines()[0]}") from error


def _read_split(split: Split, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    column = _choose_column(split.name, split.rows.data.schema, encoder.field)
    batches = split.rows.select_columns([column]).with_format("arrow").iter(_ROWS)
    yield from _row_jobs(split.name, batches, size_of(split) / max(1, len(split.rows)), progress)


def _choose_column(origin: str, schema: Any, field: str | None) -> str:
    names: Sequence[str] = schema.names
    for name in (field,) if field else FIELDS:
        if name in names:
            return name
    texts = [column.name for column in schema if "string" in str(column.type) and not column.type.num_fields]
    if not field and texts and texts[0] == names[0]:
        return names[0]
    wanted = field or " or ".join(FIELDS)
    raise UserError(f"{origin} has no column {wanted}; choose one of {', '.join(map(repr, names))} with --text-field")


def _row_jobs(origin: str, batches: Iterable[Any], bytes_per_row: float, progress: Progress) -> Iterator[Job]:
    import pyarrow

    done = 0
    for batch in batches:
        column = batch.column(0)
        # Arrays spare us a Python integer for each id.
        holds_ids = column.type.num_fields == 1 and pyarrow.types.is_integer(column.type.field(0).type)
        try:
            arrays = holds_ids and not pyarrow.types.is_struct(column.type)
            values = list(column.to_numpy(zero_copy_only=False)) if arrays else column.to_pylist()
        except UnicodeDecodeError as error:
            raise UserError(f"{origin}, rows {done + 1} to {done + len(column)}: text that is not UTF-8") from error
        if arrays and any(ids is not None and ids.dtype.kind == "f" for ids in values):  # one null makes all floats
            values = column.to_pylist()
        yield partial(convert_rows, origin, done + 1, values)
        progress(int((done + len(values)) * bytes_per_row) - int(done * bytes_per_row))
        done += len(values)


def _read_tokens(file: File, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    origin, dtype = str(file.path), np.dtype(file.format).newbyteorder("<")
    ends = np.cumsum(_read_lengths(file.lengths)) if file.lengths else _NO_ENDS
    done = 0
    for data in read_bytes(file.path, progress):
        if len(data) % dtype.itemsize:
            raise UserError(f"{origin} ends in the middle of a {file.format} id; check the file and --data-format")
        ids = np.frombuffer(data, dtype)
        try:
            checked = encoder.check_ids(ids)
        except RecordError as error:
            raise UserError(f"{origin}, token {done + int(ids.argmax()) + 1}: {error}") from None
        yield Block(checked, _ends_within(ends, done, len(ids)), False, origin)
        done += len(ids)
    if file.lengths and (listed := int(ends[-1]) if len(ends) else 0) != done:
        raise UserError(f"{file.lengths} lists {listed} tokens, but {origin} holds {done}")
    yield _end_of_document(origin)


def _read_store(store: Store, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    for start in range(0, len(store.tokens), BLOCK):
        ids = store.tokens[start : start + BLOCK]
        ends = _ends_within(store.offsets, start, len(ids))
        yield Block(ids.astype(encoder.dtype(store.is_text)), ends, store.is_text, str(store.folder))
        progress(ids.nbytes)


def _ends_within(ends: NDArray[np.int64], start: int, length: int) -> NDArray[np.int64]:
    first, last = np.searchsorted(ends, [start, start + length], side="right")
    return ends[first:last] - start


class _PlainUnpickler(pickle.Unpickler):
    """Builds lists and numbers, and can call nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {f'{module}.{name}'!r}")


def _read_lengths(path: Path) -> NDArray[np.int64]:
    content = b"".join(read_bytes(path))
    try:
        lengths = _PlainUnpickler(io.BytesIO(content)).load()
        if not isinstance(lengths, list | tuple) or not all(type(n) is int and 0 <= n < 1 << 48 for n in lengths):
            raise ValueError("it holds something else")
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} must be a pickled list of document lengths, as plain integers: {error}") from error
    return np.array(lengths, dtype=np.int64)
