"""What a corpus is laid out from: the tokens of one store, whole or with some of its documents left out."""

import hashlib
import itertools
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .store import Store

_WORTH_SKIPPING = 1024  # Reading over a gap of fewer tokens is quicker than starting another read behind it.


class Selection(NamedTuple):
    """Some documents of a corpus, each from an offset to its end. An offset of 0 selects the whole document."""

    documents: NDArray[np.int64]  # rising
    offsets: NDArray[np.int64]

    @classmethod
    def whole(cls, documents: NDArray[np.int64]) -> "Selection":
        return cls(documents, np.zeros_like(documents))

    def within(self, first: int, stop: int) -> "Selection":
        """Those among the documents from `first` up to `stop`, numbered from `first`."""
        low, high = self.documents.searchsorted([first, stop])
        return Selection(self.documents[low:high] - first, self.offsets[low:high])


class Stream:
    """One store as it is read: with the end token, which is not stored, after each document of text."""

    def __init__(self, store: Store, eos_id: int | None) -> None:
        self.store = store
        self.eos_id = eos_id if store.is_text else None
        self.gap = int(self.eos_id is not None)
        self.documents = len(store.offsets) - 1
        self.length = self.start_of(self.documents)

    @property
    def identity(self) -> list[str | int | None]:
        return [self.store.fingerprint, self.eos_id]

    def start_of(self, document: int) -> int:
        return self.store.offsets.item(document) + self.gap * document

    def starts_of(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.store.offsets[documents] + self.gap * documents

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


class Excerpt:
    """Pieces of a stream, laid end to end. A piece holds one or more documents, and may clip the first or the last."""

    def __init__(
        self,
        stream: Stream,
        starts: NDArray[np.int64],
        stops: NDArray[np.int64],
        first_documents: NDArray[np.int64],
        stop_documents: NDArray[np.int64],
    ) -> None:
        """The arrays give each piece's range of tokens and of documents in `stream`. Empty pieces are dropped."""
        filled = starts < stops
        self.store, self._stream = stream.store, stream
        self._starts, self._stops, self._stream_documents = starts[filled], stops[filled], first_documents[filled]
        # Where each piece begins in the excerpt, and then where the excerpt ends.
        self._first_tokens = np.append(0, np.cumsum((stops - starts)[filled]))
        self._first_documents = np.append(0, np.cumsum((stop_documents - first_documents)[filled]))
        # What takes a position in each piece to the same token in `stream`.
        self._shifts: NDArray[np.int64] = self._starts - self._first_tokens[:-1]
        self.length, self.documents = int(self._first_tokens[-1]), int(self._first_documents[-1])

    @classmethod
    def only(cls, stream: Stream, selection: Selection) -> "Excerpt":
        documents, offsets = selection
        # A whole document that follows another selected one continues that one's piece.
        opens = (np.diff(documents, prepend=-2) > 1) | (offsets > 0)
        firsts, stops = documents[opens], documents[np.roll(opens, -1)] + 1
        return cls(stream, stream.starts_of(firsts) + offsets[opens], stream.starts_of(stops), firsts, stops)

    @classmethod
    def without(cls, stream: Stream, selection: Selection) -> "Excerpt":
        documents, offsets = selection
        firsts, stops = np.append(0, documents + 1), np.append(documents + (offsets > 0), stream.documents)
        cuts = np.append(stream.starts_of(documents) + offsets, stream.length)
        return cls(stream, stream.starts_of(firsts), cuts, firsts, stops)

    @property
    def identity(self) -> list[str | int | None]:
        spans = np.stack([self._starts, self._stops]).astype("<i8")
        return [*self._stream.identity, hashlib.sha256(spans.data).hexdigest()]

    def start_of(self, document: int) -> int:
        if document == self.documents:
            return self.length
        piece = int(self._first_documents.searchsorted(document, "right")) - 1
        original = self._stream_documents.item(piece) + document - self._first_documents.item(piece)
        return int(max(self._stream.start_of(original), self._starts.item(piece)) - self._shifts.item(piece))

    def starts_of(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        pieces = self._first_documents.searchsorted(documents, "right") - 1
        originals = self._stream_documents[pieces] + documents - self._first_documents[pieces]
        starts: NDArray[np.int64] = np.maximum(self._stream.starts_of(originals), self._starts[pieces])
        return starts - self._shifts[pieces]

    def document_at(self, position: int) -> int:
        piece = self._piece_at(position)
        original = self._stream.document_at(position + self._shifts.item(piece))
        return int(self._first_documents.item(piece) + original - self._stream_documents.item(piece))

    def read(self, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        first, last = self._piece_at(start), self._piece_at(start + length - 1)
        if first == last:
            ids, starts = self._stream.read(start + self._shifts.item(first), length)
        else:
            ids, starts = np.empty(length, dtype=np.int64), np.empty(length, dtype=np.bool_)
            for place, span, wanted in self._reads(start, length):
                ids[place], starts[place] = (values[wanted] for values in self._stream.read(*span))
            starts[self._first_tokens[first + 1 : last + 1] - start] = True
        if start == self._first_tokens.item(first):
            starts[0] = True
        return ids, starts

    def ignored(self, start: int, length: int) -> NDArray[np.bool_]:
        if not len(self.store.ignored):
            return np.zeros(length, dtype=np.bool_)
        return np.concatenate([self._stream.ignored(*span)[wanted] for _, span, wanted in self._reads(start, length)])

    def _piece_at(self, position: int) -> int:
        return int(self._first_tokens.searchsorted(position, "right")) - 1

    def _reads(self, start: int, length: int) -> Iterator[tuple[slice, tuple[int, int], NDArray[np.int64]]]:
        """For each read of the stream: which of these tokens it gives, its start and length, and their places in it."""
        first, stop = self._piece_at(start), self._piece_at(start + length - 1) + 1
        edges, shifts = self._first_tokens[first : stop + 1] - start, self._shifts[first:stop]
        edges[0], edges[-1] = 0, length
        positions = np.arange(start, start + length) + shifts.repeat(edges[1:] - edges[:-1])
        far_apart = edges[1:-1][shifts[1:] - shifts[:-1] > _WORTH_SKIPPING]
        for low, high in itertools.pairwise([0, *far_apart.tolist(), length]):
            begin, end = positions.item(low), positions.item(high - 1) + 1
            yield slice(low, high), (begin, end - begin), positions[low:high] - begin
