"""Flash attention that visits only the tiles within the queries' spans. `op.py` states the contract.

Forward and dq go by tile of queries. dk and dv go by tile of keys, over the queries that reach it: spans never move
back, so those are adjacent. Scores are in units of log 2.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.gpu import (
    LN2,
    LOG2E,
    at,
    block_for,
    capability,
    cdiv,
    dot,
    has_tensor_cores,
    jit,
    launch,
    operand_bytes,
    peel,
    products,
    strided,
    vectors,
)
from ..runtime.tuning import tuned
from . import reference
from .op import allocate

NOTHING = tl.constexpr(reference.NOTHING)


class Tiles(NamedTuple):
    own: int  # the queries, or keys, that a program keeps
    other: int  # those that it takes at a turn
    warps: int


def tiles_for(q: Tensor) -> Tiles:
    row = block_for(q.shape[3], 16) * operand_bytes(q)  # in bytes
    if operand_bytes(q) == 4:
        # A card without tensor cores has 64 KiB of shared memory, which four tiles of 16 of the widest rows overfill.
        fewest = 16 if row <= 512 or has_tensor_cores(q.device) else 8
        usual = Tiles(32, 16, 8) if row <= 256 else Tiles(fewest, 16, 8)
    else:
        other = 64 if capability(q.device) == 90 else 32  # Hopper's matmuls need fewer registers
        usual = Tiles(64, other, 4) if row <= 128 else Tiles(64, other // 2, 4) if row <= 256 else Tiles(32, 16, 8)
    return tuned("attention tiles", q, usual) if q.shape[3] <= 128 else usual  # the size at which they are timed


def forward(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, ranks: Tensor | None, slopes: Tensor | None,
    out: Tensor | None, lse: Tensor | None, scale: float, save: bool, keep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, lse = allocate("triton", q)
    _run(_forward, q, (out, lse), q, k, v, first, stop, ranks, slopes, scale, keep)
    return out, lse


def backward(
    dout: Tensor, dlse: Tensor, q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, ranks: Tensor | None,
    slopes: Tensor | None, out: Tensor, lse: Tensor, scale: float, keep: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    dq, dk, dv, mean = (x.new_empty(x.shape) for x in (q, k, v, lse))
    inputs, upstream, tile = (q, k, v, first, stop, ranks, slopes, scale, keep), strided(dout), tiles_for(q).own
    _run(_backward_queries, q, (upstream, dlse.contiguous(), out, lse, mean, dq), *inputs)
    starts = torch.arange(0, k.shape[1], tile, dtype=first.dtype, device=q.device).repeat(len(q), 1)
    readers = torch.searchsorted(stop, starts, right=True), torch.searchsorted(first, starts + tile)
    _run(_backward_keys, k, (upstream, lse, mean, readers, dk, dv), *inputs)
    return dq, dk, dv


def _run(
    kernel: Any, by: Tensor, arguments: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor,
    ranks: Tensor | None, slopes: Tensor | None, scale: float, keep: Tensor | None,
) -> None:  # fmt: skip
    """A program for each tile of each head of `by`. A token that is not kept loses its rank, and is never read."""
    if keep is not None:
        ranks = torch.where(keep, 0 if ranks is None else ranks, -1).int()
    (batch, length, heads, d), tiles = by.shape, tiles_for(q)
    launch(
        kernel, batch * heads * cdiv(length, tiles.own), q.device, *arguments, *map(strided, (q, k, v)), first, stop,
        ranks, None if slopes is None else slopes.float().contiguous(), q.shape[1], k.shape[1], scale,
        HEADS=q.shape[2], GROUPS=k.shape[2], D=d, BLOCK_D=block_for(d, 16), OWN=tiles.own, OTHER=tiles.other,
        MASKED=keep is not None, num_warps=tiles.warps, num_stages=2,
    )  # fmt: skip


@jit
def _tile(length: tl.tensor, HEADS: tl.constexpr, OWN: tl.constexpr) -> tl.tuple:
    """This program's batch row, head, tile and tokens."""
    rest, tile = peel(tl.program_id(0), (length + OWN - 1) // OWN)
    batch, head = peel(rest, HEADS)
    return batch.to(tl.int64), head, tile, tile.to(tl.int32) * OWN + tl.arange(0, OWN)


@jit
def _spans(first: tl.tensor, stop: tl.tensor, batch: tl.tensor, i: tl.tensor, length: tl.tensor) -> tl.tuple:
    """A query past the end has an empty one."""
    places = batch * length + i
    return tl.load(first + places, i < length, 2**31 - 1), tl.load(stop + places, i < length, 0)


@jit
def _kept(
    ranks: tl.tensor, batch: tl.tensor, i: tl.tensor, length: tl.tensor, size: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """Which of the tokens `i` to read. They count along the last `length` of the `size` that have ranks."""
    present = i < length
    if MASKED:
        present = tl.load(ranks + batch * size + (size - length + i), present, -1) >= 0
    return present


@jit
def _scores(
    similarity: tl.tensor, i: tl.tensor, j: tl.tensor, low: tl.tensor, high: tl.tensor, ranks: tl.tensor,
    slopes: tl.tensor, batch: tl.tensor, head: tl.tensor, length: tl.tensor, size: tl.tensor, scale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Queries `i` and keys `j` lie along different axes, in either order."""
    scores, seen = similarity * (scale * LOG2E), (low <= j) & (j < high)
    if ranks is not None:
        rank = tl.load(ranks + batch * size + j, j < size, -1)
        seen &= rank >= 0
        if slopes is not None:
            distance = tl.abs(tl.load(ranks + batch * size + (size - length + i), i < length, 0) - rank)
            scores -= tl.load(slopes + head) * LOG2E * distance.to(tl.float32)
    return tl.where(seen, scores, float("-inf"))


@jit
def absorb(mixed: tl.tensor, top: tl.tensor, total: tl.tensor, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """One turn of a running softmax. `top` starts at NOTHING, so that scores of −∞ give no NaN."""
    higher = tl.maximum(top, tl.max(scores, 1))
    kept, shares = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
    return dot(shares.to(values.dtype), values, mixed * kept[:, None]), higher, total * kept + tl.sum(shares, 1)


@jit
def store_vectors(target: tl.tensor, rows: tl.tensor, live: tl.tensor, values: tl.tensor, D: tl.constexpr) -> None:
    d = tl.arange(0, values.shape[1])[None, :]
    tl.store(target + rows[:, None] * D + d, values, live[:, None] & (d < D))


@jit
def conclude(
    out: tl.tensor, lse: tl.tensor, rows: tl.tensor, live: tl.tensor, mixed: tl.tensor, top: tl.tensor,
    total: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    store_vectors(out, rows, live, mixed / tl.where(total == 0, 1.0, total)[:, None], D)
    tl.store(lse + rows, tl.where(total == 0, NOTHING, (top + tl.log2(total)) * LN2), live)


@jit
def mean_gradient(
    upstream: tl.tensor, out: tl.tensor, dlse: tl.tensor, rows: tl.tensor, live: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """A score's gradient is its share times (the share's gradient − this)."""
    result = vectors(out + rows * D, live, D, upstream.shape[1])
    return tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1) - tl.load(dlse + rows, live, 0.0)


@jit(do_not_specialize=["length", "size"])
def _forward(
    out: tl.tensor, lse: tl.tensor, q: tl.tuple, k: tl.tuple, v: tl.tuple, first: tl.tensor, stop: tl.tensor,
    ranks: tl.tensor, slopes: tl.tensor, length: tl.tensor, size: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr,
    OTHER: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, _, i = _tile(length, HEADS, OWN)
    low, high = _spans(first, stop, batch, i, length)
    queries = vectors(at(q, (batch, i, head)), _kept(ranks, batch, i, length, size, MASKED), D, BLOCK_D)
    group = head // (HEADS // GROUPS)
    mixed = tl.zeros((OWN, BLOCK_D), tl.float32)
    top, total = tl.full((OWN,), NOTHING, tl.float32), tl.zeros((OWN,), tl.float32)
    for base in range(tl.min(low), tl.max(high), OTHER):
        j = base + tl.arange(0, OTHER)
        present = _kept(ranks, batch, j, size, size, MASKED)
        keys = vectors(at(k, (batch, j, group)), present, D, BLOCK_D)
        values = vectors(at(v, (batch, j, group)), present, D, BLOCK_D)
        scores = _scores(
            products(queries, keys), i[:, None], j[None, :], low[:, None], high[:, None], ranks, slopes, batch, head,
            length, size, scale,
        )  # fmt: skip
        mixed, top, total = absorb(mixed, top, total, scores, values)
    conclude(out, lse, (batch * length + i) * HEADS + head, i < length, mixed, top, total, D)


@jit(do_not_specialize=["length", "size"])
def _backward_queries(
    dout: tl.tuple, dlse: tl.tensor, out: tl.tensor, lse: tl.tensor, means: tl.tensor, dq: tl.tensor,
    q: tl.tuple, k: tl.tuple, v: tl.tuple, first: tl.tensor, stop: tl.tensor,
    ranks: tl.tensor, slopes: tl.tensor, length: tl.tensor, size: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr,
    OTHER: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    """Also fills `means`."""
    batch, head, _, i = _tile(length, HEADS, OWN)
    low, high = _spans(first, stop, batch, i, length)
    rows, live, group = (batch * length + i) * HEADS + head, i < length, head // (HEADS // GROUPS)
    queries = vectors(at(q, (batch, i, head)), live, D, BLOCK_D)
    upstream = vectors(at(dout, (batch, i, head)), live, D, BLOCK_D)
    mean, log_total = mean_gradient(upstream, out, dlse, rows, live, D), tl.load(lse + rows, live, 0.0) * LOG2E
    tl.store(means + rows, mean, live)
    dqueries = tl.zeros((OWN, BLOCK_D), tl.float32)
    for base in range(tl.min(low), tl.max(high), OTHER):
        j = base + tl.arange(0, OTHER)
        present = _kept(ranks, batch, j, size, size, MASKED)
        keys = vectors(at(k, (batch, j, group)), present, D, BLOCK_D)
        values = vectors(at(v, (batch, j, group)), present, D, BLOCK_D)
        scores = _scores(
            products(queries, keys), i[:, None], j[None, :], low[:, None], high[:, None], ranks, slopes, batch, head,
            length, size, scale,
        )  # fmt: skip
        dscores = tl.exp2(scores - log_total[:, None]) * (products(upstream, values) - mean[:, None])
        dqueries = dot(dscores.to(keys.dtype), keys, dqueries)
    if MASKED:  # a query's row meets no other here, so it is dropped only now, which spares registers
        dqueries = tl.where(_kept(ranks, batch, i, length, size, MASKED)[:, None], dqueries, 0.0)
    store_vectors(dq, rows, live, dqueries * scale, D)


@jit(do_not_specialize=["length", "size"])
def _backward_keys(
    dout: tl.tuple, lse: tl.tensor, means: tl.tensor, readers: tl.tuple, dk: tl.tensor, dv: tl.tensor,
    q: tl.tuple, k: tl.tuple, v: tl.tuple, first: tl.tensor, stop: tl.tensor,
    ranks: tl.tensor, slopes: tl.tensor, length: tl.tensor, size: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr,
    OTHER: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    """`readers` are each tile's first query and the one after its last, (batch, tiles) each."""
    batch, group, tile, j = _tile(size, GROUPS, OWN)
    present = _kept(ranks, batch, j, size, size, MASKED)
    keys = vectors(at(k, (batch, j, group)), present, D, BLOCK_D)
    values = vectors(at(v, (batch, j, group)), present, D, BLOCK_D)
    dkeys, dvalues = tl.zeros((OWN, BLOCK_D), tl.float32), tl.zeros((OWN, BLOCK_D), tl.float32)
    tile += batch * ((size + OWN - 1) // OWN)
    start, end = tl.load(readers[0] + tile).to(tl.int32), tl.load(readers[1] + tile).to(tl.int32)
    for member in range(HEADS // GROUPS):
        head = group * (HEADS // GROUPS) + member
        for base in range(start, end, OTHER):
            i = base + tl.arange(0, OTHER)
            low, high = _spans(first, stop, batch, i, length)
            rows, live = (batch * length + i) * HEADS + head, _kept(ranks, batch, i, length, size, MASKED)
            queries = vectors(at(q, (batch, i, head)), live, D, BLOCK_D)
            upstream = vectors(at(dout, (batch, i, head)), live, D, BLOCK_D)
            scores = _scores(
                products(keys, queries), i[None, :], j[:, None], low[None, :], high[None, :], ranks, slopes, batch,
                head, length, size, scale,
            )  # fmt: skip
            shares = tl.exp2(scores - tl.load(lse + rows, live, 0.0)[None, :] * LOG2E)
            dvalues = dot(shares.to(keys.dtype), upstream, dvalues)
            dscores = shares * (products(values, upstream) - tl.load(means + rows, live, 0.0)[None, :])
            dkeys = dot(dscores.to(keys.dtype), queries, dkeys)
    places = (batch * size + j) * GROUPS + group
    store_vectors(dk, places, j < size, dkeys * scale, D)
    store_vectors(dv, places, j < size, dvalues, D)
