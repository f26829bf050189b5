"""Several corpora in given proportions."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from .corpus import Corpus

_MOST_TOKENS = 2**62  # Positions must fit in 64 bits.


class Mixture(Corpus):
    """One source after another, each repeated until it has its share. One pass reads every source at least once.

    Rows that are drawn at random from it follow the shares. Without shares, each source is there once.
    """

    def __init__(self, sources: Mapping[str, Corpus], name: str, weights: Sequence[float] | None = None) -> None:
        self.sources, self.name = sources, name
        self.stores = [store for source in sources.values() for store in source.stores]
        sizes = [len(source) for source in sources.values()]
        self.shares = np.divide(weights or sizes, sum(weights or sizes) or 1)
        if weights:
            total = max(size / share for size, share in zip(sizes, self.shares, strict=True) if share)
            if total > _MOST_TOKENS:
                raise UserError(
                    f"--data-weights are so uneven that one pass would have {total:.0e} tokens; "
                    "bring them closer together, or give 0 for a source that is not to be trained on"
                )
            sizes = [math.ceil(total * share - 1e-6) for share in self.shares]
        self._lay_out([_Cycle(source, size) for source, size in zip(sources.values(), sizes, strict=True)])

    @property
    def fingerprint(self) -> str:
        parts = [[source.fingerprint for source in self.sources.values()], self._first_tokens]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    @property
    def description(self) -> str:
        shares = zip(self.sources.items(), self.shares, strict=True)
        return ", ".join(f"{share:.1%} {name} ({len(source):,} tokens)" for (name, source), share in shares)

    def source_at(self, position: int) -> int:
        return self._stream_at(position)

    def passes(self) -> list[tuple[Corpus, int]]:
        found = []
        for source, cycle in zip(self.sources.values(), self._streams, strict=True):
            count, rest = divmod(cycle.length, len(source))
            found += [(source, count), (source.part(0, rest), 1)]
        return [(corpus, count) for corpus, count in found if len(corpus) and count]


class _Cycle:
    """A corpus over and over, to `length` tokens, as one of a corpus's streams."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        self._corpus, self.length = corpus, length
        self.documents = self.document_at(length - 1) + 1 if length else 0

    def start_of(self, document: int) -> int:
        passes, document = divmod(document, self._corpus.document_count)
        return min(self.length, passes * len(self._corpus) + self._corpus.document_span(document)[0])

    def document_at(self, position: int) -> int:
        passes, position = divmod(position, len(self._corpus))
        return passes * self._corpus.document_count + self._corpus.document_at(position)

    def read(self, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        ids, starts = zip(*(self._corpus.read(*piece) for piece in self._pieces(start, length)), strict=True)
        return np.concatenate(ids), np.concatenate(starts)

    def ignored(self, start: int, length: int) -> NDArray[np.bool_]:
        return np.concatenate([self._corpus.ignored(*piece) for piece in self._pieces(start, length)])

    def _pieces(self, start: int, length: int) -> list[tuple[int, int]]:
        size, first = len(self._corpus), start % len(self._corpus)
        return [
            (max(at, first) - at, min(at + size, first + length) - max(at, first))
            for at in range(0, first + length, size)
        ]


def sources_of(corpus: Corpus) -> Mapping[str, Corpus]:
    """Empty, unless it is a mixture."""
    return corpus.sources if isinstance(corpus, Mixture) else {}
