"""Loss by position in one streaming pass: weighted by token, in float32, with standard errors."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ...models.base import LanguageModel, device_of
from .sizes import NO_TEXT, Measured, TokenSource, ignored_in, size_table
from .slices import fitting_slice


@dataclass(frozen=True)
class Ids:
    """A `TokenSource` for ids in memory."""

    ids: Sequence[int] | NDArray[np.integer[Any]]

    def read(self, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        return np.asarray(self.ids[start : start + length], dtype=np.int64), np.zeros(length, dtype=np.bool_)


@dataclass(frozen=True)
class Row:
    """Tokens `start` to `stop` of a corpus, read from a fresh state, behind `bos_id` if there is one.

    A token's position is the number of ids before it in the row, so the first one scored has position 1.
    """

    source: TokenSource
    start: int
    stop: int
    bos_id: int | None = None
    scored_from: int = 1  # earlier positions are context only
    resets: bool = False  # each document in the row is read from a fresh state too
    scored_to: int | None = None  # positions from here on are filler

    def __len__(self) -> int:
        return self.stop - self.start + (self.bos_id is not None)

    def read(self, first: int, stop: int) -> NDArray[np.int64]:
        """The ids at positions `first` to `stop`, which lie inside the row."""
        shift = int(self.bos_id is not None)
        head = [self.bos_id] if first < shift else []
        first += len(head)
        ids = self.source.read(self.start + first - shift, stop - first)[0]
        return np.concatenate([np.array(head, dtype=np.int64), ids])

    def sizes(self, first: int, stop: int, table: NDArray[np.int64]) -> NDArray[np.int64]:
        """The bytes of text at those positions, from 1 on. `table` serves if the source does not know better."""
        if isinstance(self.source, Measured):
            return self.source.sizes(self.start + first - (self.bos_id is not None), stop - first)
        return table.take(self.read(first, stop), mode="clip")

    def scored(self, first: int, stop: int) -> NDArray[np.bool_]:
        """Whether the loss counts each of those positions, from 1 on."""
        positions = np.arange(first, stop)
        ignored = ignored_in(self.source, self.start + first - (self.bos_id is not None), stop - first)
        return (positions >= self.scored_from) & (positions < (self.scored_to or stop)) & ~ignored

    def starts(self, first: int, stop: int) -> NDArray[np.bool_]:
        """Whether the state is dropped before each of those positions."""
        flags = np.zeros(stop - first, dtype=np.bool_)
        shift = int(self.bos_id is not None)
        inner = max(first, 1 + shift)  # the row's own start is fresh already
        if self.resets and inner < stop:
            flags[inner - first :] = self.source.read(self.start + inner - shift, stop - inner)[1]
        return flags


class Score(NamedTuple):
    """Errors are standard errors between rows, and None when fewer than two rows took part."""

    loss: float  # nats per token
    loss_error: float | None
    bits_per_byte: float  # leaves out special tokens, which stand for no text
    bits_per_byte_error: float | None
    tokens: int
    bytes: int
    rows: int

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 709 else math.exp(self.loss)


class Tally:
    """Sums over rows for several buckets. `sums` is additive: add it over ranks to combine their shares."""

    def __init__(self, buckets: int = 1) -> None:
        # (bucket, per token or per byte, [rows, Σx, Σw, Σx², Σxw, Σw²]) for a row's nats x over w tokens or bytes
        self.sums = torch.zeros(buckets, 2, 6, dtype=torch.float64)

    def add(self, totals: Tensor) -> None:
        """Count rows, given as (rows, buckets, 4): nats, tokens, nats of the tokens that are text, bytes."""
        nats, weight = totals.to(self.sums).unflatten(-1, (2, 2)).unbind(-1)
        moments = [(weight > 0).double(), nats, weight, nats * nats, nats * weight, weight * weight]
        self.sums += torch.stack(moments, -1).sum(0)

    @property
    def totals(self) -> Tensor:
        """All rows as one, (buckets, 4), in the form that `add` takes."""
        return self.sums[..., 1:3].flatten(1)

    def score(self, bucket: int = 0) -> Score:
        by_token, by_byte = self.sums[bucket].tolist()
        loss, loss_error = _ratio(by_token, 1.0)
        bits, bits_error = _ratio(by_byte, 1 / math.log(2))
        return Score(loss, loss_error, bits, bits_error, round(by_token[2]), round(by_byte[2]), round(by_token[0]))

    def scores(self) -> list[Score]:
        return [self.score(bucket) for bucket in range(len(self.sums))]


def _ratio(moments: Sequence[float], scale: float) -> tuple[float, float | None]:
    """Σx / Σw and its standard error by the delta method, with rows as the independent units."""
    rows, x, w, xx, xw, ww = moments
    if w == 0:
        return math.nan, None
    mean = x / w
    if rows < 2 or not math.isfinite(mean):
        return scale * mean, None
    residual = max(xx - 2 * mean * xw + mean * mean * ww, 0.0)
    return scale * mean, scale * math.sqrt(residual * rows / (rows - 1)) / w


def position_buckets(length: int, first: int = 16) -> list[tuple[int, int]]:
    """Ranges [1, first), [first, 2·first), ... of positions that double up to `length`."""
    edges = [1, *itertools.takewhile(lambda edge: edge < length, (first << n for n in itertools.count())), length]
    return list(itertools.pairwise(edges))


class Slice(NamedTuple):
    """Predictions of the tokens at positions `first` onwards of a batch of rows."""

    first: int
    logits: Tensor  # (rows, width, vocabulary)
    targets: Tensor  # (rows, width)
    scored: Tensor  # (rows, width) bool

    def losses(self) -> Tensor:
        """Nats (rows, width) in float32, and 0 where nothing is scored."""
        nats = F.cross_entropy(self.logits.flatten(0, 1).float(), self.targets.flatten(), reduction="none")
        return nats.view_as(self.targets).masked_fill(~self.scored, 0.0)


@torch.no_grad()
def predict(model: LanguageModel, rows: Sequence[Row], slice_length: int = 4096) -> Iterator[Slice]:
    """Run a batch of rows through a causal model slice by slice, carrying its state."""
    device = device_of(model)
    slice_length = fitting_slice(model, len(rows), slice_length)
    longest, state = max(map(len, rows)), None
    for first in range(1, longest, slice_length):
        stop = min(first + slice_length, longest)
        ids = torch.zeros(len(rows), stop - first + 1, dtype=torch.int64)
        reset, scored = torch.zeros_like(ids, dtype=torch.bool), torch.zeros_like(ids[:, 1:], dtype=torch.bool)
        for index, row in enumerate(rows):
            if first < len(row):
                piece = row.read(first - 1, min(stop, len(row)))
                ids[index, : len(piece)] = torch.from_numpy(piece)
                reset[index, : len(piece)] = torch.from_numpy(row.starts(first - 1, first - 1 + len(piece)))
                scored[index, : len(piece) - 1] = torch.from_numpy(row.scored(first, first - 1 + len(piece)))
        ids = ids.to(device)
        # Filler follows all of a row's real tokens, so a causal model needs no mask.
        output = model(ids[:, :-1], state=state, reset=reset[:, :-1].to(device) if reset.any() else None)
        state = output.state
        yield Slice(first, output.logits, ids[:, 1:], scored.to(device))


def score_rows(
    model: LanguageModel,
    rows: Iterable[Row],
    token_bytes: NDArray[np.integer[Any]],
    buckets: Sequence[tuple[int, int]] | None = None,
    *,
    batch_size: int = 8,
    slice_length: int = 4096,
) -> Tally:
    """Tally the loss in each range [first, stop) of positions; ranges may overlap. Without any, over all positions.

    Memory does not grow with the number of rows, nor with their length unless the model's state does.
    `token_bytes` is the tokenizer's. A sharded model needs the same number and lengths of rows on every rank.
    """
    buckets = [(1, 2**62)] if buckets is None else buckets
    edges = sorted({edge for bucket in buckets for edge in bucket})
    lower, upper = torch.tensor([[bisect.bisect_left(edges, edge) for edge in bucket] for bucket in buckets]).T
    edge_positions = torch.tensor(edges)
    table, tally, remaining = size_table(token_bytes), Tally(len(buckets)), iter(rows)
    while batch := list(itertools.islice(remaining, batch_size)):
        between = torch.zeros(len(batch), len(edges) + 1, 4, dtype=torch.float64)  # totals between adjacent edges
        for piece in predict(model, batch, slice_length):
            nats, scored = piece.losses().cpu().double(), piece.scored.cpu().double()
            size = torch.zeros_like(nats)
            for index, row in enumerate(batch):
                if (count := min(nats.shape[1], len(row) - piece.first)) > 0:
                    size[index, :count] = torch.from_numpy(row.sizes(piece.first, piece.first + count, table))
            positions = torch.arange(piece.first, piece.first + nats.shape[1])
            values = torch.stack([nats, scored, nats.masked_fill(size == NO_TEXT, 0.0), size.clamp(min=0) * scored], -1)
            between.index_add_(1, torch.bucketize(positions, edge_positions, right=True), values)
        before = between.cumsum(1)  # totals of the positions before each edge
        tally.add(before[:, upper] - before[:, lower])
    return tally
