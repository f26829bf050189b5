"""Which source of a mixture each lane reads in each update.

Lay the sources side by side over the interval [0, lanes), each as wide as its share. Lane i covers [i, i + 1). A lane
that lies within one source always reads that. One on a border takes its sources in turns, in proportion.
"""

import bisect
import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...utils.data.mixture import Mixture

# The point of a lane that each turn looks at: 0, 1/2, 1/4, 3/4, ... (the van der Corput sequence). However few turns a
# run has, they are spread evenly over the lane. The sequence repeats after this many.
_POINTS = sum(((np.arange(2**16) >> bit) & 1) / 2.0 ** (bit + 1) for bit in range(16)) + 2.0**-17


class _Turns(NamedTuple):
    """One cycle of a lane's turns."""

    source: NDArray[np.int64]  # of each turn
    earlier: NDArray[np.int64]  # for each turn, how many of the earlier ones had the same source


class MixedLanes:
    def __init__(self, mixture: Mixture, lanes: int, length: int, turn: int) -> None:
        """A *window* is `length` tokens of a source, and a turn lasts `turn` updates."""
        self.sources, self._turn = list(mixture.sources.values()), turn
        self._windows = [(len(source) - 1) // length for source in self.sources]
        self._borders = lanes * np.concatenate([[0], np.cumsum(mixture.shares)[:-1], [1]])
        self._lanes, self._turns = lanes, functools.cache(self._take_turns)
        self._turns_per_cycle = functools.cache(lambda lane, source: int((self._turns(lane).source == source).sum()))

    def place(self, lane: int, update: int) -> tuple[int, int]:
        """The source that a lane reads, and which of that source's windows."""
        turns = self._turns(lane)
        turn, within = divmod(update, self._turn)
        cycles, turn = divmod(turn, len(turns.source))
        source = int(turns.source[turn])
        read = (cycles * self._turns_per_cycle(lane, source) + int(turns.earlier[turn])) * self._turn + within
        return source, (self._first_window(lane, source) + read) % self._windows[source]

    def updates_to_read_all(self, at_least: int) -> int:
        """The length of an epoch. A source that shares a lane can fall behind, and must still be read whole."""
        sources = [index for index in range(len(self.sources)) if self._is_read_whole(index, 2**62)]

        def is_enough(updates: int) -> bool:
            return all(self._is_read_whole(source, updates) for source in sources)

        most = at_least
        while not is_enough(most):
            most *= 2
        return bisect.bisect_left(range(most), True, lo=at_least, key=is_enough)

    def _is_read_whole(self, source: int, updates: int) -> bool:
        first, stop = self._borders[source : source + 2]
        lanes = range(int(first), min(self._lanes, math.ceil(stop)) if first < stop else 0)
        starts = [self._first_window(lane, source) for lane in lanes]
        ends = [start + self._windows_read(lane, source, updates) for lane, start in zip(lanes, starts, strict=True)]
        covered = max(0, max(ends, default=0) - self._windows[source])  # a lane that passes the end starts over
        for start, end in zip(starts, ends, strict=True):
            if start <= covered:
                covered = max(covered, end)
        return covered >= self._windows[source]

    def _windows_read(self, lane: int, source: int, updates: int) -> int:
        """How many of the lane's first `updates` go to `source`."""
        is_source = self._turns(lane).source == source
        turn, within = divmod(updates, self._turn)
        cycles, turn = divmod(turn, len(is_source))
        return (cycles * int(is_source.sum()) + int(is_source[:turn].sum())) * self._turn + within * int(
            is_source[turn]
        )

    def _first_window(self, lane: int, source: int) -> int:
        """A source's lanes begin at even distances in it."""
        first, stop = self._borders[source : source + 2]
        return int(self._windows[source] * max(0.0, lane - first) / (stop - first))

    def _take_turns(self, lane: int) -> _Turns:
        lowest, highest = np.searchsorted(self._borders, [lane + 2.0**-17, lane + 1 - 2.0**-17], "right") - 1
        if lowest == highest:
            return _Turns(np.array([lowest]), np.array([0]))
        sources = np.searchsorted(self._borders, lane + _POINTS, "right") - 1
        earlier = sum((sources == source) * (np.cumsum(sources == source) - 1) for source in np.unique(sources))
        return _Turns(sources, np.asarray(earlier))
