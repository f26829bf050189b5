"""Which rows of which chunk each update takes."""

import itertools
from bisect import bisect_left
from collections.abc import Sequence

from ....utils.errors import UserError


class Timetable:
    """Updates never straddle chunks. A chunk's last is short, or with `drop_remainder` left out."""

    def __init__(self, rows: Sequence[int], rows_per_step: int, drop_remainder: bool) -> None:
        self._batch = rows_per_step
        self.used = [count - count % rows_per_step if drop_remainder else count for count in rows]
        if 0 in self.used:
            chunk = self.used.index(0)
            raise UserError(
                f"chunk {chunk} has {rows[chunk]} rows, fewer than the {rows_per_step} of one update; "
                "lower --global-batch-size, or train on short updates with --no-drop-remainder"
            )
        self.dropped = sum(rows) - sum(self.used)
        self.last_steps = list(itertools.accumulate(-(-count // rows_per_step) for count in self.used))

    def place(self, step: int) -> tuple[int, range]:
        """The chunk of update `step`, and the positions that it takes in that chunk's shuffled order."""
        chunk = bisect_left(self.last_steps, step)
        first = (step - 1 - (self.last_steps[chunk - 1] if chunk else 0)) * self._batch
        return chunk, range(first, min(first + self._batch, self.used[chunk]))

    def rows_after(self, step: int) -> int:
        chunk, positions = self.place(step)
        return sum(self.used[:chunk]) + positions.stop

    def chunks_begun(self, step: int) -> int:
        return bisect_left(self.last_steps, step) + 1 if step else 0
