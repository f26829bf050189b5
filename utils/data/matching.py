"""Finding the documents of a corpus that have the same tokens as given ones, without reading most of them.

A document's length and a few of its tokens make its key. After each token, the documents whose key so far is that of
no given one drop out. Those that are left are read, and compared by a 64-bit hash of all their tokens.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .corpus import Corpus
from .store import Store
from .streams import Selection

Indices = NDArray[np.int64]
Hashes = NDArray[np.uint64]

# Where a key's tokens lie, in thousandths of the document. Chats often begin alike, so the later ones come first.
_PROBES = (880, 1000, 500, 960, 750, 250, 920, 620, 370, 820, 120, 0)
_BLOCK = 1 << 18  # documents or tokens that are handled at once


class _Passages(NamedTuple):
    """Runs of one store's tokens."""

    store: Store
    starts: Indices
    lengths: Indices

    @classmethod
    def of(cls, store: Store, documents: Indices, eos_id: int | None) -> "_Passages":
        """Text is stored without its end token. Ids are compared without theirs, so that the two can be equal."""
        starts, stops = store.offsets[documents], store.offsets[documents + 1]
        if eos_id is not None and not store.is_text:
            stops -= (store.tokens[stops - 1] == eos_id) & (stops - starts > 1)
        return cls(store, starts, stops - starts)

    def at(self, places: Indices) -> "_Passages":
        return _Passages(self.store, self.starts[places], self.lengths[places])

    def extend(self, keys: Hashes, probe: int) -> Hashes:
        return _mix(keys + self.store.tokens[self.starts + (self.lengths - 1) * probe // 1000])

    def hashes(self) -> Hashes:
        """For each passage, the sum over its tokens of a hash of the token and its position."""
        sums, edges = np.zeros(len(self.starts), np.uint64), np.append(0, np.cumsum(self.lengths))
        for low in range(0, edges[-1], _BLOCK):
            high = min(low + _BLOCK, edges[-1])
            first, stop = edges.searchsorted(low, "right") - 1, edges.searchsorted(high)
            borders = edges[first : stop + 1].clip(low, high) - low
            positions = np.arange(low, high) - edges[first:stop].repeat(np.diff(borders))
            tokens = self.store.tokens[self.starts[first:stop].repeat(np.diff(borders)) + positions]
            sums[first:stop] += np.add.reduceat(_mix(_mix(positions.astype(np.uint64)) + tokens), borders[:-1])
        return sums


class Originals:
    """The documents to look for. One that is selected from an offset is looked for both whole and from there on.

    They are numbered in the order of `offsets`, which says from where on a copy of each holds what was selected.
    """

    def __init__(self, selected: Sequence[tuple[Corpus, Selection]]) -> None:
        """At least one document must be selected."""
        self._passages, offsets = zip(*(part for own in selected for part in _passages_of(*own)), strict=True)
        self.offsets: Indices = np.concatenate(offsets)
        self._firsts = np.cumsum([0, *map(len, offsets)])
        self._starts = np.concatenate([own.starts for own in self._passages])
        self._hashes, self._is_hashed = np.zeros(len(self._starts), np.uint64), np.zeros(len(self._starts), np.bool_)
        # One table for the lengths and one after each probe says which keys may be an original's.
        self._bits = max(16, (8 * len(self._starts)).bit_length())
        keys = [_mix(own.lengths.astype(np.uint64)) for own in self._passages]
        self._tables = [self._table(keys)]
        for probe in _PROBES:
            keys = [own.extend(key, probe) for own, key in zip(self._passages, keys, strict=True)]
            self._tables.append(self._table(keys))
        self._keys: Hashes = np.concatenate(keys)
        self._by_key = self._keys.argsort()
        self._sorted_keys = self._keys[self._by_key]

    def find(self, corpus: Corpus) -> tuple[Indices, Indices]:
        """The documents of `corpus.whole()` that are or equal an original, and for each the number of that original.

        Of equal originals it is always the same one, and one with the lowest offset.
        """
        documents, originals, first = [], [], 0
        for store in corpus.stores:
            count = len(store.offsets) - 1
            for low in range(0, count, _BLOCK):
                block = _Passages.of(store, np.arange(low, min(low + _BLOCK, count)), corpus.eos_id)
                places, keys = self._sift(block)
                found = self._compare(block.at(places), keys)
                documents.append(first + low + places[found >= 0])
                originals.append(found[found >= 0])
            first += count
        return np.concatenate(documents), np.concatenate(originals)

    def _table(self, keys: Sequence[Hashes]) -> NDArray[np.bool_]:
        table = np.zeros(1 << self._bits, np.bool_)
        table[self._slots(np.concatenate(keys))] = True
        return table

    def _slots(self, keys: Hashes) -> Indices:
        return (keys >> (64 - self._bits)).view(np.int64)

    def _sift(self, passages: _Passages) -> tuple[Indices, Hashes]:
        """Which passages pass every table, and their keys."""
        places, keys = np.arange(len(passages.starts)), _mix(passages.lengths.astype(np.uint64))
        for table, probe in zip(self._tables, [None, *_PROBES], strict=True):
            if probe is not None:
                keys = passages.at(places).extend(keys, probe)
            passing = np.flatnonzero(table[self._slots(keys)])
            places, keys = places[passing], keys[passing]
        return places, keys

    def _compare(self, passages: _Passages, keys: Hashes) -> Indices:
        """For each passage the original that it equals, or -1."""
        low, high = self._sorted_keys.searchsorted(keys), self._sorted_keys.searchsorted(keys, "right")
        candidates = self._by_key[low.clip(max=len(self._by_key) - 1)]
        # An original need not be read to know that it equals itself, and it may have billions of tokens.
        in_store = np.array([own.store.fingerprint == passages.store.fingerprint for own in self._passages])
        is_itself = (high - low == 1) & (self._starts[candidates] == passages.starts)
        is_itself &= in_store[self._firsts.searchsorted(candidates, "right") - 1]
        found = np.where(is_itself, candidates, -1)
        if len(unsure := np.flatnonzero((high > low) & ~is_itself)):
            rivals = np.flatnonzero(np.isin(self._keys, keys[unsure]))
            self._hash(rivals[~self._is_hashed[rivals]])
            rivals = rivals[np.lexsort([self.offsets[rivals], self._hashes[rivals]])]
            hashes = passages.at(unsure).hashes()
            nearest = rivals[self._hashes[rivals].searchsorted(hashes).clip(max=len(rivals) - 1)]
            found[unsure] = np.where(self._hashes[nearest] == hashes, nearest, -1)
        return found

    def _hash(self, originals: Indices) -> None:
        edges = originals.searchsorted(self._firsts)
        for at in np.flatnonzero(np.diff(edges)):
            own = originals[edges[at] : edges[at + 1]]
            self._hashes[own], self._is_hashed[own] = self._passages[at].at(own - self._firsts[at]).hashes(), True


def _passages_of(corpus: Corpus, selection: Selection) -> Iterator[tuple[_Passages, Indices]]:
    """By store: the selected documents with their offsets, and then the ends that those offsets cut off."""
    for stream, (documents, offsets) in corpus.by_store(selection):
        whole = _Passages.of(stream.store, documents, corpus.eos_id)
        yield whole, offsets
        is_cut = (offsets > 0) & (offsets < whole.lengths)
        ends = _Passages(stream.store, (whole.starts + offsets)[is_cut], (whole.lengths - offsets)[is_cut])
        yield ends, np.zeros_like(ends.starts)


def _mix(values: Hashes) -> Hashes:
    """SplitMix64's output function, which spreads every bit of a value over all 64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> 30
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> 27
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values
