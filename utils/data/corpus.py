"""A stream of tokens over one or more stores."""

import dataclasses
import hashlib
import itertools
import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .store import Store


class _Stream:
    """One store as it is read: with the end token, which is not stored, after each document of text."""

    def __init__(self, store: Store, eos_id: int | None) -> None:
        self.store = store
        self.eos_id = eos_id if store.is_text else None
        self.gap = int(self.eos_id is not None)
        self.documents = len(store.offsets) - 1
        self.length = self.start_of(self.documents)

    def start_of(self, document: int) -> int:
        return self.store.offsets.item(document) + self.gap * document

    def document_at(self, position: int) -> int:
        return bisect_right(range(self.documents), position, key=self.start_of) - 1

    def read(self, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        ids, starts = np.empty(length, dtype=np.int64), np.zeros(length, dtype=np.bool_)
        self._read_into(ids, starts, start)
        return ids, starts

    def ignored(self, start: int, length: int) -> NDArray[np.bool_]:
        """An end token goes with the token before it. An example's first follows from nothing, so it is ignored."""
        if not len(self.store.ignored):
            return np.zeros(length, dtype=np.bool_)
        first, positions = self.document_at(start), np.arange(start, start + length)
        stored = self.store.offsets[first : self.document_at(start + length - 1) + 2]
        bounds = stored + self.gap * np.arange(first, first + len(stored))
        at = np.searchsorted(bounds, positions, "right") - 1
        inner = positions - bounds[at]
        return self.store.ignored_at(np.minimum(stored[at] + inner, stored[at + 1] - 1)) | (inner == 0)  # type: ignore[no-any-return]

    def _read_into(self, ids: NDArray[np.int64], starts: NDArray[np.bool_], start: int) -> None:
        first, stop = self.document_at(start), start + len(ids)
        stored = self.store.tokens[start - self.gap * first :]
        if stop <= self.start_of(first + 1) - self.gap:  # inside one document
            ids[:] = stored[: len(ids)]
            starts[0] = self.start_of(first) == start
            return
        last = self.document_at(stop - 1)
        bounds = self.store.offsets[first : last + 2] + self.gap * np.arange(first, last + 2) - start
        starts[bounds[(bounds >= 0) & (bounds < len(ids))]] = True
        if self.eos_id is None:
            ids[:] = stored[: len(ids)]
            return
        is_stored = np.ones(len(ids), dtype=np.bool_)
        is_stored[bounds[(bounds > 0) & (bounds <= len(ids))] - 1] = False
        ids[:] = self.eos_id
        ids[is_stored] = stored[: np.count_nonzero(is_stored)]


class Corpus:
    """Documents laid end to end. A view: nothing is in memory until it is read."""

    def __init__(
        self, stores: Sequence[Store], eos_id: int | None, name: str, span: tuple[int, int] | None = None
    ) -> None:
        self.name = name
        self.stores, self._eos_id = stores, eos_id
        self._lay_out([_Stream(store, eos_id) for store in stores], span)

    def _lay_out(self, streams: Sequence[Any], span: tuple[int, int] | None) -> None:
        self._streams = streams
        self._first_tokens = [0, *itertools.accumulate(stream.length for stream in self._streams)]
        self._first_documents = [0, *itertools.accumulate(stream.documents for stream in self._streams)]
        self._start, self._stop = span or (0, self._first_tokens[-1])
        self._first_document = self._document_at(self._start) if len(self) else 0
        self.document_count = self._document_at(self._stop - 1) + 1 - self._first_document if len(self) else 0

    def __len__(self) -> int:
        return self._stop - self._start

    @property
    def is_text(self) -> bool:
        """False if any of it arrived as token ids."""
        return all(store.is_text for store in self.stores)

    @property
    def has_masks(self) -> bool:
        return any(len(store.ignored) for store in self.stores)

    @property
    def fingerprint(self) -> str:
        """Follows the tokens and the document boundaries, not where they came from."""
        streams = [(stream.store.fingerprint, stream.eos_id) for stream in self._streams]
        return hashlib.sha256(json.dumps([streams, self._start, self._stop]).encode()).hexdigest()[:32]

    @property
    def description(self) -> str:
        return (
            f"{self.name}: {len(self):,} tokens in {self.document_count:,} document{'s' * (self.document_count != 1)}"
        )

    def read(self, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """`length` ids from `start` on, and for each whether a document starts there."""
        start, length = int(start), int(length)
        self._check_span(start, start + length)
        ids, starts = np.empty(length, dtype=np.int64), np.zeros(length, dtype=np.bool_)
        for place, stream, first in self._across(start, length):
            ids[place], starts[place] = stream.read(first, place.stop - place.start)
        if start == 0:
            starts[:1] = True
        return ids, starts

    def ignored(self, start: int, length: int) -> NDArray[np.bool_]:
        """For each of those ids, whether a loss mask leaves it out."""
        flags = np.zeros(length, dtype=np.bool_)
        for place, stream, first in self._across(int(start), int(length)):
            flags[place] = stream.ignored(first, place.stop - place.start)
        return flags

    def pack(self, size: int) -> list[tuple[int, int]]:
        """Spans of at most `size` tokens that hold whole documents. One that is too long goes on in the next span."""
        spans, start = [], 0
        while start + size < len(self):
            border = self.document_span(self.document_at(start + size))[0]
            spans.append((start, border if border > start else start + size))
            start = border if border > start else start + size - 1  # its last token is the next span's first input
        return [*spans, (start, len(self))]

    def document_bounds(self) -> NDArray[np.int64]:
        """Where each document starts, and then the corpus's length. A mixture has none: ask each of its sources."""
        starts = np.concatenate(
            [
                first + stream.store.offsets[:-1] + stream.gap * np.arange(stream.documents)
                for first, stream in zip(self._first_tokens, self._streams, strict=False)
            ]
        )
        own = starts[self._first_document : self._first_document + self.document_count]
        return np.append((own - self._start).clip(0), len(self))

    def document_span(self, index: int) -> tuple[int, int]:
        """Where a document starts and stops, its end token included."""
        if not 0 <= index < self.document_count:
            raise IndexError(f"there is no document {index} among {self.document_count}")
        document = self._first_document + int(index)
        at = bisect_right(self._first_documents, document) - 1
        stream, document = self._streams[at], document - self._first_documents[at]
        shift = self._first_tokens[at] - self._start
        return max(0, shift + stream.start_of(document)), min(len(self), shift + stream.start_of(document + 1))

    def document_at(self, position: int) -> int:
        """The index of the document that holds a token."""
        self._check_span(position, position + 1)
        return self._document_at(self._start + position) - self._first_document

    def part(self, start: int, stop: int, name: str | None = None) -> "Corpus":
        """The tokens from `start` up to `stop` as a corpus. A document that the cut divides is clipped."""
        self._check_span(start, stop)
        return Corpus(self.stores, self._eos_id, name or self.name, (self._start + start, self._start + stop))

    def whole(self) -> "Corpus":
        """The corpus that this is a part of."""
        return Corpus(self.stores, self._eos_id, self.name)

    def without_masks(self) -> "Corpus":
        stores = [dataclasses.replace(store, ignored=store.ignored[:0]) for store in self.stores]
        return Corpus(stores, self._eos_id, self.name, (self._start, self._stop))

    def _across(self, start: int, length: int) -> Iterator[tuple[slice, Any, int]]:
        """For each stream that these tokens lie in: which of them, the stream, and where they start in it."""
        done = 0
        while done < length:
            index = self._stream_at(position := self._start + start + done)
            end = min(length, done + self._first_tokens[index + 1] - position)
            yield slice(done, end), self._streams[index], position - self._first_tokens[index]
            done = end

    def _stream_at(self, position: int) -> int:
        return bisect_right(self._first_tokens, position) - 1

    def _document_at(self, position: int) -> int:
        at = self._stream_at(position)
        return self._first_documents[at] + int(self._streams[at].document_at(position - self._first_tokens[at]))

    def _check_span(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= len(self):
            raise IndexError(f"tokens {start} to {stop} lie outside a corpus of {len(self)}")
