"""A token stream cut into contiguous lanes, so that each row of a batch continues itself in the next update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...models.base import IGNORE
from ...utils.data import Corpus
from ...utils.data.cuts import describe_cuts, resets_documents
from ...utils.data.mixture import Mixture, sources_of
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from ...utils.shuffle import shuffled
from ..config.settings import TrainSettings
from .engines import Engine
from .mixed_lanes import MixedLanes
from .parts import Batch, Rows

CARRIED_TURN = 16  # the updates for which a lane that is shared by two sources stays with one, if it carries its state


class Lanes(Rows):
    """Lane i follows lane i − 1 with no gap. Only the corpus's end, less than one update's worth, is left out.

    Examples with loss masks are packed whole into shuffled rows instead, if they are reset and no state is carried.
    """

    honours_masks = thread_safe = True

    def __init__(
        self,
        data: Corpus,
        settings: TrainSettings,
        ranks: Ranks,
        *,
        epochs: int | None = None,
        resets: bool | None = None,
        carries: bool = False,
        rotate: bool = False,
        shuffle: bool = False,
    ) -> None:
        """`resets` marks where documents start; None does so if the data has loss masks. `carries` says that each lane
        keeps its state. With `rotate` the text moves on by one row in each update, while the states stay in place.
        With `shuffle` each row comes from anywhere in the corpus, so that a short run sees all parts of it.
        """
        self._data, self._ranks, self._seed = data, ranks, settings.seed
        self._lanes, self._length = settings.rows_per_step, settings.row_length
        self._epochs, self._carries, self._rotate, self._shuffle = epochs, carries, rotate, shuffle
        self._resets = resets_documents(data, resets)
        self._packs = data.pack(self._length + 1) if data.has_masks and self._resets and not carries else ()
        self.rows_per_epoch = len(self._packs) or max(0, len(data) - 1) // self._length
        self.updates = -(-self.rows_per_epoch // self._lanes) if self._packs else self.rows_per_epoch // self._lanes
        if isinstance(data, Mixture) and not self._packs:
            for name, source in data.sources.items():
                if len(source) <= self._length:
                    raise UserError(
                        f"the source {name} is too short for one row of {self._length} tokens; lower --seq-length"
                    )
            self._mixed = MixedLanes(data, self._lanes, self._length, turn=CARRIED_TURN if carries else 1)
            if self.updates and settings.whole_epochs:
                self.updates = self._mixed.updates_to_read_all(self.updates)

    def start(self, total_steps: int) -> None:
        super().start(total_steps)
        if self._packs:
            self._ranks.say(f"Whole documents are packed into {len(self._packs):,} rows, which are shuffled")
        if self._data.has_masks and not self._carries:
            self._ranks.say(describe_cuts(self._data, self._length + 1, None if self._packs else self._length))

    def batch(self, step: int, rows: range) -> Batch:
        """At update m a lane feeds its tokens [mL, mL + L) and predicts [mL + 1, mL + L]. Lanes wrap around."""
        data, length, update = self._data, self._length, step - 1
        lanes = [(row + update) % self._lanes for row in rows] if self._rotate else rows
        if self._packs:
            return self._packed_batch(update, rows)
        if isinstance(data, Mixture):
            return self._mixed_batch(update, lanes)
        if self._shuffle:
            places = shuffled([update * self._lanes + row for row in rows], self.rows_per_epoch, self._seed)
        else:
            places = [lane * self.updates + update % self.updates for lane in lanes]
        return read_rows([(data, at * length, (at + 1) * length + 1) for at in places], length, self._resets)

    def _packed_batch(self, update: int, rows: range) -> Batch:
        order = shuffled([update * self._lanes + row for row in rows], len(self._packs), self._seed)
        spans = [(self._data, *self._packs[index]) for index in order]
        batch = read_rows(spans, self._length, resets=True)
        if not isinstance(self._data, Mixture):
            return batch
        sources = torch.tensor([self._data.source_at(start) for _, start, _ in spans])
        return replace(batch, extra={"source": sources})

    def _mixed_batch(self, update: int, lanes: Sequence[int]) -> Batch:
        length, places = self._length, [self._mixed.place(lane, update) for lane in lanes]
        spans = [(self._mixed.sources[source], at * length, (at + 1) * length + 1) for source, at in places]
        batch = read_rows(spans, length, self._resets)
        reset = batch.reset
        if self._carries and update:  # a lane that has changed its source, or reached the end of one, starts from zero
            earlier = [self._mixed.place(lane, update - 1) for lane in lanes]
            jumps = torch.tensor([(source, at - 1) != was for (source, at), was in zip(places, earlier, strict=True)])
            reset = torch.zeros_like(batch.input_ids, dtype=torch.bool) if reset is None else reset
            reset[:, 0] |= jumps
        return replace(batch, reset=reset, extra={"source": torch.tensor([source for source, _ in places])})

    def continues(self, step: int) -> bool:
        wraps = not sources_of(self._data) and (step - 1) % self.updates == 0
        return not (self._rotate or self._shuffle or self._packs or wraps)

    def available_steps(self) -> int | None:
        return None if self._epochs is None and self.updates else self.updates * (self._epochs or 0)

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        if step == self.updates < self.total_steps:
            self._ranks.say(
                f"The data ran out after step {step}; the lanes start over, as they will every {step} steps"
            )
        return {}


def read_rows(spans: Sequence[tuple[Corpus, int, int]], length: int, resets: bool) -> Batch:
    """Rows that predict all but the first of each span's tokens, padded on the right to `length` predictions."""
    ids, opens = np.zeros((len(spans), length + 1), np.int64), np.zeros((len(spans), length + 1), np.bool_)
    ignored = np.ones_like(opens)
    for row, (corpus, start, stop) in enumerate(spans):
        ids[row, : stop - start], opens[row, : stop - start] = corpus.read(start, stop - start)
        ignored[row, : stop - start] = corpus.ignored(start, stop - start)
    inputs, targets = torch.from_numpy(ids[:, :-1]), torch.from_numpy(np.where(ignored, IGNORE, ids)[:, 1:])
    sizes = [stop - start for _, start, stop in spans]
    real = torch.arange(length) < torch.tensor(sizes)[:, None] if min(sizes, default=length) < length else None
    return Batch(inputs, targets, torch.from_numpy(opens[:, :-1]) if resets else None, real=real)
