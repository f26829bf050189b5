"""Packing whole documents into rows, without visiting each repeat of a mixture's sources."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import overload

Span = tuple[int, int]


class Packs(Sequence[Span]):
    """Spans of at most `size` tokens. Each takes as many whole documents as fit, from where the one before stopped.

    A span depends on its start alone. So once two spans start at the same place of a repeated source, the spans between
    them recur until that source ends, and they are kept once.
    """

    def __init__(self, size: int, passes: Sequence[tuple[int, int]], document_start: Callable[[int], int]) -> None:
        """`passes` gives the length of each part of the corpus, and how many times in a row it is there.

        `document_start` takes a position to the start of the document that holds it.
        """
        self._size, self._document_start = size, document_start
        self._runs: list[tuple[list[Span], int]] = []  # spans, and how far they move on each time that they recur
        self._firsts = [0]  # the index of each run's first span, and then the number of spans
        start = stop = 0
        for period, count in passes:
            stop += period * count
            if count > 1:
                start = self._walk(start, stop, period)
            start = self._walk(start, stop, None)
        self._add([(start, stop)])

    def __len__(self) -> int:
        return self._firsts[-1]

    @overload
    def __getitem__(self, index: int) -> Span: ...
    @overload
    def __getitem__(self, index: slice) -> list[Span]: ...
    def __getitem__(self, index: int | slice) -> Span | list[Span]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        index = range(len(self))[index]  # counts a negative index from the end, and refuses one out of range
        run = bisect_right(self._firsts, index) - 1
        spans, stride = self._runs[run]
        times, place = divmod(index - self._firsts[run], len(spans))
        start, stop = spans[place]
        return start + times * stride, stop + times * stride

    def _walk(self, start: int, stop: int, period: int | None) -> int:
        """Add spans until one would reach `stop` or, with a `period`, until they recur. Returns the next start."""
        size, spans, seen = self._size, list[Span](), dict[int, int]()
        # The first span may begin in the part before, so it is not compared with the others.
        while start + size < stop:
            if period and spans and (first := seen.setdefault(start % period, len(spans))) < len(spans):
                stride = start - spans[first][0]
                more = (stop - size - start) // stride
                self._add(spans[:first])
                self._add(spans[first:], 1 + more, stride)
                return start + more * stride
            border = self._document_start(start + size)
            spans.append((start, border if border > start else start + size))
            start = border if border > start else start + size - 1  # its last token is the next span's first input
        self._add(spans)
        return start

    def _add(self, spans: list[Span], times: int = 1, stride: int = 0) -> None:
        if spans:
            self._runs.append((spans, stride))
            self._firsts.append(len(self) + times * len(spans))
