"""Files of token ids: bare, or with the header of NumPy or llm.c, or with the index of Megatron or RAMba."""

import io
import itertools
import math
import pickle
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from .folders import File
from .records import Encoder, RecordError
from .store import Block
from .text import Progress, read_bytes

_LLMC = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}  # magic number, version
_OTHER = (b"PK\3\4", struct.pack("<i", 20240522))  # .npz and .pt are zip files; llm.c's multiple-choice tasks
_MEGATRON = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document bounds
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_AT_ONCE = 1 << 16  # document ends


class _Layout(NamedTuple):
    dtype: np.dtype[Any]
    header: int = 0  # bytes
    length: int | None = None  # of ids, if a header or an index says
    ends: Iterable[NDArray[np.int64]] = ()  # of documents, in rising runs


def read_tokens(file: File, encoder: Encoder, progress: Progress) -> Iterator[Block]:
    parts = read_bytes(file.path, progress)
    head = next(parts, b"")
    dtype, header, length, runs = _layout(file, head, encoder.vocab_size)
    done, ends, runs = 0, np.empty(0, np.int64), iter(runs)
    for data in itertools.chain([head[header:]], parts):
        if len(data) % dtype.itemsize:
            raise UserError(f"{file.path} ends in the middle of a {dtype.name} id; check the file and --data-format")
        ids = np.frombuffer(data, dtype)
        try:
            checked = encoder.check_ids(ids)
        except RecordError as error:
            at = ids.argmax() if ids.max() >= encoder.vocab_size else ids.argmin()
            raise UserError(f"{file.path}, token {done + int(at) + 1}: {error} (read as {dtype.name})") from None
        while (not len(ends) or ends[-1] <= done + len(ids)) and (run := next(runs, None)) is not None:
            ends = np.concatenate([ends, run])
        own, ends = np.split(ends, [np.searchsorted(ends, done + len(ids), side="right")])
        yield Block(checked, own - done, False, file.name)
        done += len(ids)
    if length not in (None, done):
        raise UserError(f"{file.index or 'the header'} lists {length} tokens, but {file.path} holds {done}")
    yield Block(np.empty(0, np.uint8), np.zeros(1, np.int64), False, file.name)


def _layout(file: File, head: bytes, vocab_size: int) -> _Layout:
    """A header or an index is believed before the file's name and before --data-format."""
    if file.index and file.index.suffix == ".idx":
        return _megatron_layout(file.index)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _numpy_layout(file.path, io.BytesIO(head))
    elif head[:8] in _LLMC:
        layout = _Layout(np.dtype(_LLMC[head[:8]]), 1024, int.from_bytes(head[8:12], "little"))
    elif head.startswith(_OTHER):
        raise UserError(f"{file.path} holds more than token ids; save them alone, with numpy.save")
    else:
        # 32-bit ids would pass for 16-bit ones with a near-zero between each two.
        halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2")
        looks_wide = len(halves) > 2 and halves[1::2].max() < 4 <= halves.max()
        if file.format == "auto" and (looks_wide or vocab_size > 1 << 16):
            raise UserError(f"{file.path} does not say how wide its ids are; give --data-format uint16 or uint32")
        layout = _Layout(np.dtype("<u4" if file.format == "uint32" else "<u2"))
    if file.index:
        lengths = _read_lengths(file.index)
        return layout._replace(length=int(lengths.sum()), ends=[np.cumsum(lengths)])
    return layout


def _numpy_layout(path: Path, head: io.BytesIO) -> _Layout:
    npy = np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(head)
    except ValueError as error:
        raise UserError(f"{path} has a damaged header; save it again") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        raise UserError(
            f"{path} holds {dtype} of shape {shape}{' in Fortran order' * by_column}; "
            "save token ids as integers in C order, in one stream or with a row for each document"
        )
    rows, width = shape if len(shape) == 2 else (0, 0)
    ends = (width * np.arange(row + 1, min(rows, row + _AT_ONCE) + 1) for row in range(0, rows, _AT_ONCE))
    return _Layout(dtype, head.tell(), math.prod(shape), ends)


def _megatron_layout(index: Path) -> _Layout:
    """After the header come each sequence's length and byte offset, then each document's first sequence."""
    with index.open("rb") as file:
        magic, version, code, sequences, bounds = _MEGATRON.unpack(file.read(_MEGATRON.size).ljust(_MEGATRON.size))
    offsets_at, bounds_at = _MEGATRON.size + 4 * sequences, _MEGATRON.size + 12 * sequences
    is_whole = index.stat().st_size >= bounds_at + 8 * bounds
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES or not is_whole:
        raise UserError(f"{index} is not a whole Megatron index of token ids (MMIDIDX, version 1); make it again")
    dtype = np.dtype(_MEGATRON_TYPES[code])

    def start_of(sequence: Any) -> Any:  # mapped anew each time, so that its pages do not add up
        return np.memmap(index, "<i8", "r", offsets_at, (sequences,))[sequence] // dtype.itemsize

    def ends() -> Iterator[NDArray[np.int64]]:
        for at in range(0, bounds, _AT_ONCE):
            firsts = np.fromfile(index, "<i8", min(_AT_ONCE, bounds - at), offset=bounds_at + 8 * at)
            yield start_of(firsts[(firsts > 0) & (firsts < sequences)])

    if not sequences:
        return _Layout(dtype, length=0)
    return _Layout(dtype, 0, int(start_of(-1)) + np.fromfile(index, "<i4", 1, offset=offsets_at - 4).item(), ends())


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
