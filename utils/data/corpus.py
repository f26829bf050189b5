"""A stream of tokens over one or more stores."""

import hashlib
import itertools
import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .packs import Packs
from .store import Store
from .streams import Excerpt, Selection, Stream


class Corpus:
    """Documents laid end to end. A view: nothing is in memory until it is read."""

    def __init__(self, stores: Sequence[Store], eos_id: int | None, name: str) -> None:
        self.name = name
        self.stores, self.eos_id = stores, eos_id
        self._lay_out([Stream(store, eos_id) for store in stores])

    def _lay_out(self, streams: Sequence[Any], span: tuple[int, int] | None = None) -> None:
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
        streams = [stream.identity for stream in self._streams]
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

    def pack(self, size: int) -> Sequence[tuple[int, int]]:
        """Spans of at most `size` tokens that hold whole documents. One that is too long goes on in the next span."""
        passes = [(len(corpus), count) for corpus, count in self.passes()]
        return Packs(size, passes, lambda position: self.document_span(self.document_at(position))[0])

    def passes(self) -> list[tuple["Corpus", int]]:
        """The corpora that this one lays end to end, each with how many times in a row. None of them is empty.

        A mixture may repeat a source millions of times, so code that visits every document should visit these.
        """
        return [(self, 1)] if len(self) else []

    def document_bounds(self) -> NDArray[np.int64]:
        """Where each document starts, and then the corpus's length. A mixture has none: ask each of its sources."""
        starts = [
            first + stream.starts_of(np.arange(stream.documents))
            for first, stream in zip(self._first_tokens, self._streams, strict=False)
        ]
        own = np.concatenate([np.empty(0, np.int64), *starts])[self._first_document :][: self.document_count]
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

    def store_of(self, index: int) -> Store:
        """The store that holds a document."""
        store: Store = self._streams[self._stream_at(self._start + self.document_span(index)[0])].store
        return store

    def part(self, start: int, stop: int, name: str | None = None) -> "Corpus":
        """The tokens from `start` up to `stop` as a corpus. A document that the cut divides is clipped."""
        self._check_span(start, stop)
        return self._view(self._streams, name or self.name, (self._start + start, self._start + stop))

    def whole(self) -> "Corpus":
        """The corpus that this is a part of."""
        return Corpus(self.stores, self.eos_id, self.name)

    def only(self, selection: Selection, name: str) -> "Corpus":
        """What is selected, in its order. The selection numbers the documents of `whole()`."""
        return self._view([Excerpt.only(stream, own) for stream, own in self.by_store(selection)], name)

    def without(self, selection: Selection) -> "Corpus":
        """All of `whole()` that is not selected."""
        parts = self.by_store(selection)
        streams = [Excerpt.without(stream, own) if len(own.documents) else stream for stream, own in parts]
        return self._view(streams, self.name)

    def by_store(self, selection: Selection) -> Iterator[tuple[Stream, Selection]]:
        """Each store's stream, with the selected documents that it holds, by their numbers there."""
        first = 0
        for stream in (Stream(store, self.eos_id) for store in self.stores):
            yield stream, selection.within(first, first + stream.documents)
            first += stream.documents

    def _view(self, streams: Sequence[Any], name: str, span: tuple[int, int] | None = None) -> "Corpus":
        view = Corpus(self.stores, self.eos_id, name)
        view._lay_out([stream for stream in streams if stream.length], span)
        return view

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
