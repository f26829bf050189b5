"""Attention inside the chosen chunks on a GPU. `op.py` states the contract.

Forward and dq go token by token, with the heads of a group as the rows of the matmuls, so a chunk is read once per
group. dk and dv go chunk by chunk, over the tokens that read each.
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from ..runtime.gpu import (
    LOG2E,
    at,
    block_for,
    cdiv,
    dot,
    jit,
    launch,
    only_if,
    operand_bytes,
    peel,
    products,
    sequence,
    strided,
    vectors,
)
from . import gpu_readers
from .gpu_readers import add_up, find_readers, piece_of

HEADS_PER_PROGRAM = 16
TILE_BYTES = 8192  # of the keys, or the queries, in one matmul


def saved_shape(batch: int, length: int, heads: int, slots: int) -> tuple[int, ...]:
    return (0,)


def forward(
    q: Tensor, k: Tensor, v: Tensor, weights: Tensor, indices: Tensor, softmax1: bool, scale: float, save: bool
) -> tuple[Tensor, Tensor]:
    out = q.new_empty(q.shape)
    by_token(_forward, (out, weights), q, k, v, indices, scale, SOFTMAX1=softmax1)
    return out, weights.new_empty(0)


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, weights: Tensor, indices: Tensor, softmax1: bool, scale: float,
    saved: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    dq = q.new_empty(q.shape)
    lse, dweights = (weights.new_empty(*weights.shape, q.shape[2] // k.shape[3]) for _ in range(2))
    by_token(_backward_queries, (strided(dout), dq, lse, dweights, weights), q, k, v, indices, scale, SOFTMAX1=softmax1)
    return dq, *backward_keys(dout, q, k, v, weights, indices, scale, lse, dweights), dweights.sum(-1)


def backward_keys(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, weights: Tensor, indices: Tensor, scale: float, lse: Tensor,
    dweights: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (batch, chunks, size, groups, d), sizes = k.shape, _sizes(q, k, indices)
    readers = find_readers(indices, chunks)
    dk, dv = (weights.new_empty(len(readers.owners), size, d) for _ in range(2))
    launch(
        _backward_keys, len(readers.owners) * cdiv(size, sizes["KEYS"]), q.device, *map(strided, (dout, q, k, v)),
        weights, lse, dweights, tuple(readers), dk, dv, q.shape[1], chunks, batch * chunks * groups, scale,
        **sizes, ROWS=_rows_in_tile(q), PIECE=gpu_readers.PIECE, num_warps=4, num_stages=2,
    )  # fmt: skip
    return add_up(readers, dk, k), add_up(readers, dv, v)


def _rows_in_tile(q: Tensor) -> int:
    return min(max(TILE_BYTES // (block_for(q.shape[3], 16) * operand_bytes(q)), 16), 128 // operand_bytes(q))


def _sizes(q: Tensor, k: Tensor, indices: Tensor) -> dict[str, Any]:
    size, groups, d = k.shape[2:]
    return {
        "GROUPS": groups, "SHARING": q.shape[2] // groups, "SLOTS": indices.shape[3], "SIZE": size, "D": d,
        "BLOCK_D": block_for(d, 16), "KEYS": block_for(size, 16, _rows_in_tile(q)),
    }  # fmt: skip


def by_token(
    kernel: Any, arguments: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, indices: Tensor, scale: float,
    **constants: Any,
) -> None:  # fmt: skip
    sizes, warps = _sizes(q, k, indices), 2 if operand_bytes(q) == 2 and q.shape[3] <= 64 else 4
    launch(
        kernel, indices.numel() // indices.shape[3] * cdiv(sizes["SHARING"], HEADS_PER_PROGRAM), q.device,
        *arguments, strided(q), sequence(k), sequence(v), indices, q.shape[1], k.shape[1], scale,
        **sizes, **constants, HEADS=HEADS_PER_PROGRAM, num_warps=warps, num_stages=3,
    )  # fmt: skip


@jit
def locate_token(length: tl.tensor, GROUPS: tl.constexpr, SHARING: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """This program's number among all (batch, token, group), those three, and its heads within the group."""
    number, block = peel(tl.program_id(0), (SHARING + HEADS - 1) // HEADS)
    rest, group = peel(number, GROUPS)
    batch, t = peel(rest, length)
    return number.to(tl.int64), batch, t, group, block.to(tl.int32) * HEADS + tl.arange(0, HEADS)


@jit
def _choice(weights: tl.tensor, indices: tl.tensor, slot: tl.tensor, chunks: tl.tensor) -> tl.tuple:
    """A slot's chunk, whether that exists, and its weight: 0 if unused and NaN past the last chunk."""
    chunk = tl.load(indices + slot)
    weight = tl.where(chunk >= chunks, float("nan"), tl.where(chunk < 0, 0.0, tl.load(weights + slot)))
    return chunk, (chunk >= 0) & (chunk < chunks), weight


@jit
def stored(
    store: tl.tuple, place: tl.tuple, base: tl.tensor, queries: tl.tensor,
    SIZE: tl.constexpr, D: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """KEYS keys or values in the type of the queries. `place` is batch, chunk, group, and whether the chunk exists."""
    j = base + tl.arange(0, KEYS)
    rows = at(store, (place[0], place[1], 0, place[2])) + j.to(tl.int64) * store[4] * store[1]
    return vectors(rows, only_if(place[3], j < SIZE), D, queries.shape[1]).to(queries.dtype)


@jit
def scores_of(queries: tl.tensor, keys: tl.tensor, base: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """In units of log 2."""
    real = (base + tl.arange(0, keys.shape[0]) < SIZE)[None, :]
    return tl.where(real, products(queries, keys) * (scale * LOG2E), float("-inf"))


@jit
def _normaliser(
    queries: tl.tensor, k: tl.tuple, place: tl.tuple, scale: tl.tensor,
    SIZE: tl.constexpr, D: tl.constexpr, KEYS: tl.constexpr, SOFTMAX1: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each head's highest score in a chunk, and 1 / Σ exp2(score − highest).

    Callers pass over the chunk again. Where it is one tile, as it usually is, the compiler merges the passes.
    """
    top = tl.full((queries.shape[0], 1), 0.0 if SOFTMAX1 else -3e38, tl.float32)
    total = tl.full((queries.shape[0], 1), 1.0 if SOFTMAX1 else 0.0, tl.float32)
    for base in range(0, SIZE, KEYS):
        scores = scores_of(queries, stored(k, place, base, queries, SIZE, D, KEYS), base, scale, SIZE)
        higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        total = total * tl.exp2(top - higher) + tl.sum(tl.exp2(scores - higher), 1, keep_dims=True)
        top = higher
    return top, 1 / total


@jit(do_not_specialize=["length", "chunks"])
def _forward(
    out: tl.tensor, weights: tl.tensor, q: tl.tuple, k: tl.tuple, v: tl.tuple, indices: tl.tensor,
    length: tl.tensor, chunks: tl.tensor, scale: tl.tensor,
    GROUPS: tl.constexpr, SHARING: tl.constexpr, SLOTS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, SOFTMAX1: tl.constexpr,
) -> None:  # fmt: skip
    number, batch, t, group, head = locate_token(length, GROUPS, SHARING, HEADS)
    queries = vectors(at(q, (batch, t, group * SHARING + head)), head < SHARING, D, BLOCK_D)
    mixed = tl.zeros((HEADS, BLOCK_D), tl.float32)
    for slot in range(SLOTS):
        chunk, exists, weight = _choice(weights, indices, number * SLOTS + slot, chunks)
        place = (batch, chunk, group, exists)
        top, inverse = _normaliser(queries, k, place, scale, SIZE, D, KEYS, SOFTMAX1)
        for base in range(0, SIZE, KEYS):
            scores = scores_of(queries, stored(k, place, base, queries, SIZE, D, KEYS), base, scale, SIZE)
            shares = tl.exp2(scores - top) * (inverse * weight)
            mixed = dot(shares.to(queries.dtype), stored(v, place, base, queries, SIZE, D, KEYS), mixed)
    d = tl.arange(0, BLOCK_D)[None, :]
    tl.store(out + (number * SHARING + head)[:, None] * D + d, mixed, (head < SHARING)[:, None] & (d < D))


@jit(do_not_specialize=["length", "chunks"])
def _backward_queries(
    dout: tl.tuple, dq: tl.tensor, lse: tl.tensor, dweights: tl.tensor, weights: tl.tensor,
    q: tl.tuple, k: tl.tuple, v: tl.tuple, indices: tl.tensor,
    length: tl.tensor, chunks: tl.tensor, scale: tl.tensor,
    GROUPS: tl.constexpr, SHARING: tl.constexpr, SLOTS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, SOFTMAX1: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves each slot's log2-sum-exp and weight gradient, per head: (batch, length, groups, K, SHARING)."""
    number, batch, t, group, head = locate_token(length, GROUPS, SHARING, HEADS)
    queries = vectors(at(q, (batch, t, group * SHARING + head)), head < SHARING, D, BLOCK_D)
    upstream = vectors(at(dout, (batch, t, group * SHARING + head)), head < SHARING, D, BLOCK_D)
    dqueries, live = tl.zeros((HEADS, BLOCK_D), tl.float32), (head < SHARING)[:, None]
    for slot in range(SLOTS):
        chunk, exists, weight = _choice(weights, indices, number * SLOTS + slot, chunks)
        place = (batch, chunk, group, exists)
        top, inverse = _normaliser(queries, k, place, scale, SIZE, D, KEYS, SOFTMAX1)
        dweight = tl.zeros((HEADS, 1), tl.float32)
        for base in range(0, SIZE, KEYS):
            scores = scores_of(queries, stored(k, place, base, queries, SIZE, D, KEYS), base, scale, SIZE)
            dshares = products(upstream, stored(v, place, base, queries, SIZE, D, KEYS))
            dweight += tl.sum(tl.exp2(scores - top) * dshares, 1, keep_dims=True) * inverse
        for base in range(0, SIZE, KEYS):
            keys = stored(k, place, base, queries, SIZE, D, KEYS)
            dshares = products(upstream, stored(v, place, base, queries, SIZE, D, KEYS))
            shares = tl.exp2(scores_of(queries, keys, base, scale, SIZE) - top) * (inverse * weight)
            dqueries = dot((shares * (dshares - dweight)).to(queries.dtype), keys, dqueries)
        kept = (number * SLOTS + slot) * SHARING + head[:, None]
        tl.store(lse + kept, top - tl.log2(inverse), live)
        tl.store(dweights + kept, dweight, live)
    d = tl.arange(0, BLOCK_D)[None, :]
    tl.store(dq + (number * SHARING + head)[:, None] * D + d, dqueries * scale, live & (d < D))


@jit(do_not_specialize=["length", "chunks", "lists"])
def _backward_keys(
    dout: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple, weights: tl.tensor, lse: tl.tensor, dweights: tl.tensor,
    readers: tl.tuple, dk: tl.tensor, dv: tl.tensor, length: tl.tensor, chunks: tl.tensor, lists: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr, SHARING: tl.constexpr, SLOTS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """One piece of a chunk's readers, ROWS pairs of reader and head at a time. dk, dv: (pieces, SIZE, D)."""
    piece, block = peel(tl.program_id(0), (SIZE + KEYS - 1) // KEYS)
    owner, first, count = piece_of(readers, piece, lists, PIECE)
    if count > 0:
        rest, group = peel(owner, GROUPS)
        batch, chunk = peel(rest, chunks)
        j = block * KEYS + tl.arange(0, KEYS)
        dtype: tl.constexpr = q[0].dtype.element_ty
        keys = vectors(at(k, (batch, chunk, j, group)), j < SIZE, D, BLOCK_D).to(dtype)
        values = vectors(at(v, (batch, chunk, j, group)), j < SIZE, D, BLOCK_D).to(dtype)
        dkeys, dvalues = tl.zeros((KEYS, BLOCK_D), tl.float32), tl.zeros((KEYS, BLOCK_D), tl.float32)
        for base in range(0, count * SHARING, ROWS):
            row = base + tl.arange(0, ROWS)
            live, head = row < count * SHARING, row % SHARING
            slot = tl.load(readers[0] + first + row // SHARING, live, 0)
            t = slot // (GROUPS * SLOTS) - batch * length
            queries = vectors(at(q, (batch, t, group * SHARING + head)), live, D, BLOCK_D)
            upstream = vectors(at(dout, (batch, t, group * SHARING + head)), live, D, BLOCK_D)
            scores = (
                products(keys, queries) * (scale * LOG2E) - tl.load(lse + slot * SHARING + head, live, 0.0)[None, :]
            )
            shares = tl.exp2(scores) * tl.load(weights + slot, live, 0.0)[None, :]
            dshares = products(values, upstream) - tl.load(dweights + slot * SHARING + head, live, 0.0)[None, :]
            dvalues = dot(shares.to(dtype), upstream, dvalues)
            dkeys += scale * dot((shares * dshares).to(dtype), queries, tl.zeros_like(dkeys))
        d = tl.arange(0, BLOCK_D)[None, :]
        places, inside = (piece.to(tl.int64) * SIZE + j)[:, None] * D + d, (j < SIZE)[:, None] & (d < D)
        tl.store(dk + places, dkeys, inside)
        tl.store(dv + places, dvalues, inside)
