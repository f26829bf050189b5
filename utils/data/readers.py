"""Each kind of source as a sequence of blocks, or of jobs that make one."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ..errors import UserError
from .arrow import read_arrow, read_parquet, read_split
from .folders import File
from .hub import Split
from .json_records import read_json
from .records import Encoder, Job, convert_piece
from .sources import Source
from .store import Block, Store
from .tables import read_csv
from .text import BLOCK, Progress, as_document, read_bytes, read_text
from .tokens import read_tokens

_NO_ENDS = np.empty(0, np.int64)


def size_of(sources: Sequence[Source]) -> int | None:
    """The bytes that reading `sources` reports as progress. A dataset's are not known beforehand."""
    sizes = [
        s.tokens.nbytes if isinstance(s, Store) else s.path.stat().st_size for s in sources if not isinstance(s, Split)
    ]
    return sum(sizes) if len(sizes) == len(sources) else None


def read_source(source: Source, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    starts = source.source_starts if isinstance(source, Store) else (0,)
    yield Block(np.empty(0, np.uint8), _NO_ENDS, True, source.name, source_starts=starts)
    yield from _read_content(source, encoder, progress)


def _read_content(source: Source, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    if isinstance(source, Store):
        return _read_store(source, encoder, progress)
    if isinstance(source, Split):
        return read_split(source, encoder, progress)
    readers = {
        "text": _read_text, "raw": _read_raw, "jsonl": read_json, "csv": read_csv, "parquet": read_parquet,
        "arrow": read_arrow,
    }  # fmt: skip
    return readers.get(source.format, read_tokens)(source, encoder, progress)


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


def _read_store(store: Store, encoder: Encoder, progress: Progress) -> Iterator[Block | Job]:
    for start in range(0, len(store.tokens), BLOCK):
        ids = store.tokens[start : start + BLOCK]
        first, last = np.searchsorted(store.offsets, [start, start + len(ids)], side="right")
        ends = store.offsets[first:last] - start
        ignored = store.ignored_at(np.arange(start, start + len(ids))) if len(store.ignored) else None
        ids, is_chat = ids.astype(encoder.dtype(store.is_text)), bool(store.tokenizer) and not store.is_text
        yield Block(ids, ends, store.is_text, store.name, tuple(store.notes), ignored, is_chat)
        progress(len(ids) * store.tokens.itemsize)
