"""HSA's division of the work, with one running softmax over a token's blocks. dk and dv come from HSA's own kernel."""

import triton.language as tl
from torch import Tensor

from ..attention.gpu import NOTHING, absorb, conclude, mean_gradient, store_vectors
from ..attention.op import allocate
from ..hsa.gpu_attend import backward_keys, by_token, locate_token, scores_of, stored
from ..runtime.gpu import LOG2E, at, dot, jit, products, strided, vectors


def forward(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, out: Tensor | None, lse: Tensor | None, scale: float, save: bool
) -> tuple[Tensor, Tensor]:
    out, lse = allocate("triton", q)
    by_token(_forward, (out, lse), q, k, v, indices, scale)
    return out, lse


def backward(
    dout: Tensor, dlse: Tensor, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, out: Tensor, lse: Tensor, scale: float
) -> tuple[Tensor, ...]:
    dq, mean = q.new_empty(q.shape), lse.new_empty(lse.shape)
    by_token(_backward_queries, (strided(dout), dlse.contiguous(), out, lse, mean, dq), q, k, v, indices, scale)
    *tokens, slots = indices.shape
    by_slot = (x.view(*tokens, 1, -1).repeat(1, 1, 1, slots, 1) for x in (lse * LOG2E.value, mean))
    return dq, *backward_keys(dout, q, k, v, lse.new_ones(indices.shape), indices, scale, *by_slot)


@jit(do_not_specialize=["length", "chunks"])
def _forward(
    out: tl.tensor, lse: tl.tensor, q: tl.tuple, k: tl.tuple, v: tl.tuple, indices: tl.tensor,
    length: tl.tensor, chunks: tl.tensor, scale: tl.tensor,
    GROUPS: tl.constexpr, SHARING: tl.constexpr, SLOTS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    number, batch, t, group, head = locate_token(length, GROUPS, SHARING, HEADS)
    queries = vectors(at(q, (batch, t, group * SHARING + head)), head < SHARING, D, BLOCK_D)
    mixed = tl.zeros((HEADS, BLOCK_D), tl.float32)
    top, total = tl.full((HEADS,), NOTHING, tl.float32), tl.zeros((HEADS,), tl.float32)
    for slot in range(SLOTS):
        chunk = tl.load(indices + number * SLOTS + slot)
        place = (batch, chunk, group, (chunk >= 0) & (chunk < chunks))
        for base in range(0, SIZE, KEYS):
            scores = scores_of(queries, stored(k, place, base, queries, SIZE, D, KEYS), base, scale, SIZE)
            scores = tl.where(place[3], scores, float("-inf"))
            mixed, top, total = absorb(mixed, top, total, scores, stored(v, place, base, queries, SIZE, D, KEYS))
    conclude(out, lse, number * SHARING + head, head < SHARING, mixed, top, total, D)


@jit(do_not_specialize=["length", "chunks"])
def _backward_queries(
    dout: tl.tuple, dlse: tl.tensor, out: tl.tensor, lse: tl.tensor, means: tl.tensor, dq: tl.tensor,
    q: tl.tuple, k: tl.tuple, v: tl.tuple, indices: tl.tensor, length: tl.tensor, chunks: tl.tensor, scale: tl.tensor,
    GROUPS: tl.constexpr, SHARING: tl.constexpr, SLOTS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Also fills `means`."""
    number, batch, t, group, head = locate_token(length, GROUPS, SHARING, HEADS)
    rows, live = number * SHARING + head, head < SHARING
    queries = vectors(at(q, (batch, t, group * SHARING + head)), live, D, BLOCK_D)
    upstream = vectors(at(dout, (batch, t, group * SHARING + head)), live, D, BLOCK_D)
    mean, log_total = mean_gradient(upstream, out, dlse, rows, live, D), tl.load(lse + rows, live, 0.0) * LOG2E
    tl.store(means + rows, mean, live)
    dqueries = tl.zeros((HEADS, BLOCK_D), tl.float32)
    for slot in range(SLOTS):
        chunk = tl.load(indices + number * SLOTS + slot)
        place = (batch, chunk, group, (chunk >= 0) & (chunk < chunks))
        for base in range(0, SIZE, KEYS):
            keys = stored(k, place, base, queries, SIZE, D, KEYS)
            scores = tl.where(place[3], scores_of(queries, keys, base, scale, SIZE), float("-inf"))
            dshares = products(upstream, stored(v, place, base, queries, SIZE, D, KEYS)) - mean[:, None]
            dqueries = dot((tl.exp2(scores - log_total[:, None]) * dshares).to(keys.dtype), keys, dqueries)
    store_vectors(dq, rows, live, dqueries * scale, D)
