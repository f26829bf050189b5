"""A token stream cut into contiguous lanes, so that each row of a batch continues itself in the next."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...models.base import IGNORE
from ...utils.data import Corpus
from ...utils.data.cuts import describe_cuts
from ...utils.data.mixture import Mixture, sources_of
from ...utils.errors import UserError
from ...utils.shuffle import shuffled
from .engines import Engine
from .parts import Batch, Rows
from .recipe import Recipe


class Lanes(Rows[Any]):
    """Lane i follows lane i − 1 with no gap. Only the corpus's end, less than one update's worth, is left out.

    Data with loss masks is packed instead, if its documents are reset and no state is carried.
    """

    honours_masks = thread_safe = True
    _packs: Sequence[tuple[int, int]] = ()

    def __init__(
        self, recipe: Recipe[Any], epochs: int | None = None, resets: bool = False, rotate: bool = False
    ) -> None:
        """`resets` marks where documents start. With `rotate` the text moves on by one row each update."""
        super().__init__(recipe)
        self._epochs, self._resets, self._rotate = epochs, resets, rotate
        self._carries = getattr(recipe.settings, "initial_state", "zero") == "carried"

    def prepare(self) -> None:
        data, length = self.recipe.train_data, self.recipe.row_length
        if data.has_masks and self._resets and not self._carries:
            self._packs = data.pack(length + 1)
            self.recipe.say(f"Whole documents are packed into {len(self._packs):,} rows, which are shuffled")
        elif data.has_masks and not self._resets:
            self.recipe.say("warning: without --document-resets, each example is read after the ones before it")
        if data.has_masks and not self._carries:
            self.recipe.say(describe_cuts(data, length + 1, None if self._packs else length))
        for name, source in sources_of(data).items():
            if len(source) <= length and not self._packs:
                raise UserError(f"the source {name} is too short for one row of {length} tokens; lower --seq-length")

    @property
    def updates(self) -> int:
        """In one pass."""
        if self._packs:
            return -(-len(self._packs) // int(self.settings.rows_per_step))
        return int(max(0, len(self.recipe.train_data) - 1) // (self.settings.rows_per_step * self.recipe.row_length))

    def batch(self, step: int, rows: range) -> Batch:
        """At update m a lane feeds its tokens [mL, mL + L) and predicts [mL + 1, mL + L]. Lanes wrap around."""
        s, data, length, update = self.settings, self.recipe.train_data, self.recipe.row_length, step - 1
        lanes = [(row + update * self._rotate) % s.rows_per_step for row in rows]
        if self._packs:
            order = shuffled([update * s.rows_per_step + row for row in rows], len(self._packs), s.seed)
            spans = [(data, *self._packs[index]) for index in order]
            sources = [data.source_at(start) for _, start, _ in spans] if isinstance(data, Mixture) else None
        elif isinstance(data, Mixture):
            places = [self._mixed.place(lane, update) for lane in lanes]
            spans = [(self._mixed.sources[source], at * length, (at + 1) * length + 1) for source, at in places]
            sources = [source for source, _ in places]
        else:
            starts = [(lane * self.updates + update % self.updates) * length for lane in lanes]
            spans, sources = [(data, start, start + length + 1) for start in starts], None
        batch = read_rows(spans, length, self._resets)
        if sources is None:
            return batch
        reset = batch.reset
        if self._carries and update:  # a lane that has changed its source, or reached the end of one, starts afresh
            earlier = [self._mixed.place(lane, update - 1) for lane in lanes]
            jumps = torch.tensor([(source, at - 1) != was for (source, at), was in zip(places, earlier, strict=True)])
            reset = torch.zeros_like(batch.input_ids, dtype=torch.bool) if reset is None else reset
            reset[:, 0] |= jumps
        return Batch(batch.input_ids, batch.targets, reset, {"source": torch.tensor(sources)})

    def continues(self, step: int) -> bool:
        wraps = not sources_of(self.recipe.train_data) and (step - 1) % self.updates == 0
        return not (self._rotate or self._packs or wraps)

    def available_steps(self) -> int | None:
        return None if self._epochs is None and self.updates else self.updates * (self._epochs or 0)

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        if step == self.updates < self.recipe.total_steps:
            self.recipe.say(
                f"The data ran out after step {step}; the lanes start over, as they will every {step} steps"
            )
        return {}

    @functools.cached_property
    def _mixed(self) -> "MixedLanes":
        data: Any = self.recipe.train_data
        return MixedLanes(data, self.settings.rows_per_step, self.recipe.row_length, hold=16 if self._carries else 1)


class MixedLanes:
    """Each source has its share of the lanes. A lane on the border of two takes them in turns, for `hold` updates."""

    # Each turn's place within a lane: 0, 1/2, 1/4, 3/4, ..., of which any first few are spread evenly.
    _TURNS = sum(((np.arange(2**16) >> bit) & 1) / 2.0 ** (bit + 1) for bit in range(16)) + 2.0**-17

    def __init__(self, mixture: Mixture, lanes: int, length: int, hold: int) -> None:
        self.sources, self._hold = list(mixture.sources.values()), hold
        self._windows = [(len(source) - 1) // length for source in self.sources]
        self._borders = lanes * np.concatenate([[0], np.cumsum(mixture.shares)[:-1], [1]])
        self._turns = functools.cache(self._take_turns)

    def place(self, lane: int, update: int) -> tuple[int, int]:
        """The source that a lane reads, and which of that source's windows."""
        owners, earlier, totals = self._turns(lane)
        turn, within = divmod(update, self._hold)
        cycles, turn = divmod(turn, len(owners))
        source = int(owners[turn])
        first, stop = self._borders[source : source + 2]
        start = int(self._windows[source] * max(0.0, lane - first) / (stop - first))
        used = (cycles * int(totals[source]) + int(earlier[turn])) * self._hold + within
        return source, (start + used) % self._windows[source]

    def _take_turns(self, lane: int) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """Over one cycle: each turn's source, the earlier turns of that source, and each source's number of turns."""
        owners = np.searchsorted(self._borders, lane + self._TURNS, "right") - 1
        owners = owners[:1].copy() if owners.min() == owners.max() else owners
        earlier = sum((owners == source) * (np.cumsum(owners == source) - 1) for source in np.unique(owners))
        return owners, np.asarray(earlier), np.bincount(owners)


def read_rows(spans: Sequence[tuple[Corpus, int, int]], length: int, resets: bool) -> Batch:
    """Rows that predict all but the first of each span's tokens, padded on the right to `length` predictions."""
    ids, opens = np.zeros((len(spans), length + 1), np.int64), np.zeros((len(spans), length + 1), np.bool_)
    ignored = np.ones_like(opens)
    for row, (corpus, start, stop) in enumerate(spans):
        ids[row, : stop - start], opens[row, : stop - start] = corpus.read(start, stop - start)
        ignored[row, : stop - start] = corpus.ignored(start, stop - start)
    inputs, targets = torch.from_numpy(ids[:, :-1]), torch.from_numpy(np.where(ignored, IGNORE, ids)[:, 1:])
    return Batch(inputs, targets, torch.from_numpy(opens[:, :-1]) if resets else None)
