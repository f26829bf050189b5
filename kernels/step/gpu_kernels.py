"""The Triton kernels of one token. `reference.py` says what each computes. A tensor comes as (pointer, *strides)."""

import triton
import triton.language as tl

from ..runtime.gpu import jit, peel, sigmoid
from ..runtime.gpu_functions import apply, largest


@jit
def _at(x: tl.tuple, indices: tl.tuple) -> tl.tensor:
    pointer = x[0]
    for axis in tl.static_range(len(indices)):
        pointer = pointer + tl.cast(indices[axis], tl.int64) * x[1 + axis]
    return pointer


@jit
def _load(x: tl.tuple, indices: tl.tuple, inside: tl.tensor) -> tl.tensor:
    return tl.load(_at(x, indices), inside, 0.0).to(tl.float32)


@jit
def _function(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if NAME == "gate":
        y = a * b * sigmoid(b)
    elif NAME == "exp_of_product":
        y = tl.exp(a * b)
    elif NAME == "within_half_turn":  # 2π in two parts, of which the first multiplies exactly
        turns = tl.floor(a * 0.15915494309189535 + 0.5)
        y = (a - turns * 6.28125) - turns * 0.0019353071795864769
    else:
        y = apply(NAME, a, b, c)
    return y


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _word(text: str, index: int) -> str:
    """Triton 3.6 takes no tuple of strings."""
    return text.split()[index]


@jit
def elementwise(
    NAMES: tl.constexpr, links: tl.tuple, token: tl.tensor, rows: tl.tensor, middle: tl.tensor, n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Runs a chain of elementwise ops in order, so an op may read what an earlier one wrote.

    Each link is one op: (out, a, out_moves, a_moves), then the operands b and c if it has them. A tensor comes with its
    strides. The two numbers say by how many elements `out` and `a` advance with each token.
    """
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    indices, inside = (element // n // middle, element // n % middle, element % n), element // n // middle < rows
    done = tl.load(token)
    for i in tl.static_range(len(links)):
        a = tl.load(_at(links[i][1], indices) + done * links[i][3], inside, 0.0).to(tl.float32)
        b = _load(links[i][4], indices, inside) if len(links[i]) > 4 else a
        c = _load(links[i][5], indices, inside) if len(links[i]) > 5 else a
        result = _function(_word(NAMES, i), a, b, c)
        tl.store(_at(links[i][0], indices) + done * links[i][2], result, inside)
        tl.debug_barrier()


@jit
def _products(
    x: tl.tensor, matrix: tl.tensor, j: tl.tensor, wanted: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The `wanted` rows j of a contiguous (any, K) matrix, each times the vector x. Both come as pointers."""
    totals = tl.zeros((j.shape[0], BLOCK), tl.float32)
    for base in range(0, K, BLOCK):
        k = base + tl.arange(0, BLOCK)[None, :]
        weights = tl.load(matrix + j[:, None].to(tl.int64) * K + k, wanted[:, None] & (k < K), 0.0)
        totals += weights.to(tl.float32) * tl.load(x + k, k < K, 0.0)
    return tl.sum(totals, 1)


@jit
def linear(
    out: tl.tuple, x: tl.tuple, weight: tl.tuple, bias: tl.tuple, rows: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rows are the fastest index, so that their programs find the same weights in the cache."""
    block, row = peel(tl.program_id(0), rows)
    j = block * OUTPUTS + tl.arange(0, OUTPUTS)
    total = _products(_at(x, (row,)), weight[0], j, j < N, K, BLOCK)
    if bias is not None:
        total += _load(bias, (j,), j < N)
    tl.store(_at(out, (row, j)), total, j < N)


@jit
def experts(
    out: tl.tuple, x: tl.tuple, weight: tl.tuple, chosen: tl.tuple, SLOTS: tl.constexpr, EXPERTS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rest, block = peel(tl.program_id(0), (N + OUTPUTS - 1) // OUTPUTS)
    row, slot = peel(rest, SLOTS)
    j, expert = block * OUTPUTS + tl.arange(0, OUTPUTS), tl.load(_at(chosen, (row, slot))).to(tl.int32)
    wanted = j < tl.where((expert >= 0) & (expert < EXPERTS), N, 0)
    total = _products(_at(x, (row, slot)), _at(weight, (expert,)), j, wanted, K, BLOCK)
    tl.store(_at(out, (row, slot, j)), tl.where(wanted, total, 0.0), j < N)


@jit
def norm(
    out: tl.tuple, x: tl.tuple, weight: tl.tuple, eps: tl.tensor, CENTRED: tl.constexpr,
    HEADS: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, head = peel(tl.program_id(0), HEADS)
    c = tl.arange(0, BLOCK)
    v = _load(x, (row, head, c), c < N)
    if CENTRED:
        v = tl.where(c < N, v - tl.sum(v) / N, 0.0)
    v *= tl.rsqrt(tl.sum(v * v) / N + eps)
    if weight is not None:
        v *= _load(weight, (head, c), c < N)
    tl.store(_at(out, (row, head, c)), v, c < N)


@jit
def reduce(
    out: tl.tuple, x: tl.tuple, LARGEST: tl.constexpr, N: tl.constexpr, INNER: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    outer, block = peel(tl.program_id(0), (INNER + BLOCK - 1) // BLOCK)
    c = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    start = float("-inf") if LARGEST else 0.0
    totals = tl.full((BLOCK_N, BLOCK), start, tl.float32)
    for first in range(0, N, BLOCK_N):
        i = first + tl.arange(0, BLOCK_N)[:, None]
        values = tl.load(_at(x, (outer, i, c)), (i < N) & (c < INNER), start)
        totals = apply("maximum", totals, values) if LARGEST else totals + values
    total = (largest(totals, 0) if LARGEST else tl.sum(totals, 0))[None, :]
    tl.store(_at(out, (outer, 0, c)), total, c < INNER)


@jit
def gather(out: tl.tuple, x: tl.tuple, index: tl.tuple, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(_at(out, (i,)), _load(x, (tl.load(_at(index, (i,)), i < N, 0),), i < N), i < N)


@jit
def top(out: tl.tuple, x: tl.tuple, COUNT: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, c = tl.program_id(0), tl.arange(0, BLOCK)
    left = tl.where(c < N, tl.maximum(_load(x, (row, c), c < N), -3e38), float("-inf"))  # only what is out is −∞
    for rank in range(COUNT):
        place = tl.minimum(tl.argmax(left, 0), N - 1)
        tl.store(_at(out, (row, rank)), place.to(tl.float32))
        left = tl.where(c == place, float("-inf"), left)


@jit
def pick(
    out: tl.tuple, x: tl.tuple, places: tl.tuple, COUNT: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    place = _load(places, (row, i), i < COUNT).to(tl.int32)
    value = tl.load(_at(x, (row, place)), (i < COUNT) & (place >= 0) & (place < N), float("nan"))
    tl.store(_at(out, (row, i)), value, i < COUNT)


@jit
def convolve(
    out: tl.tuple, state: tl.tuple, x: tl.tuple, taps: tl.tuple,
    CHANNELS: tl.constexpr, PAST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, block = peel(tl.program_id(0), (CHANNELS + BLOCK - 1) // BLOCK)
    c = block * BLOCK + tl.arange(0, BLOCK)
    inside = c < CHANNELS
    newer = _load(x, (row, c), inside)
    total = newer * _load(taps, (c, PAST), inside)
    for k in tl.static_range(PAST - 1, -1, -1):
        older = _load(state, (row, c, k), inside)
        total += older * _load(taps, (c, k), inside)
        tl.debug_barrier()  # what is stored does not depend on what was loaded from there
        tl.store(_at(state, (row, c, k)), newer, inside)
        newer = older
    tl.store(_at(out, (row, c)), total, inside)


@jit
def _locate(HEADS: tl.constexpr, GROUPS: tl.constexpr, P: tl.constexpr, BLOCK_P: tl.constexpr) -> tl.tuple:
    """This program's row, head and group, and its share of the head's channels as a column."""
    rest, block = peel(tl.program_id(0), (P + BLOCK_P - 1) // BLOCK_P)
    row, head = peel(rest, HEADS)
    return row, head, head // (HEADS // GROUPS), block * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]


@jit
def recur(
    out: tl.tuple, state: tl.tuple, decay: tl.tuple, x: tl.tuple, B: tl.tuple, C: tl.tuple,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row, head, group, p = _locate(HEADS, GROUPS, P, BLOCK_P)
    n = tl.arange(0, BLOCK_N)[None, :]
    cells, inside = (row, head, p, n), (p < P) & (n < N)
    written = _load(x, (row, head, p), p < P) * _load(B, (row, group, n), n < N)
    after = _load(decay, cells, inside) * _load(state, cells, inside) + written
    read = tl.sum(after * _load(C, (row, group, n), n < N), 1, keep_dims=True)
    tl.debug_barrier()  # the compiler may load a tile twice, in two layouts
    tl.store(_at(state, cells), after, inside)
    tl.store(_at(out, (row, head, p)), read, p < P)


@jit
def delta_rule(
    out: tl.tuple, _: tl.tuple, state: tl.tuple, decay: tl.tuple, beta: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """P is the values' width and N the keys'."""
    row, head, group, p = _locate(HEADS, GROUPS, P, BLOCK_P)
    n = tl.arange(0, BLOCK_N)[None, :]
    cells, inside, key = (row, head, n, p), (p < P) & (n < N), _load(k, (row, group, n), n < N)
    kept = tl.load(_at(decay, (row, head))) * _load(state, cells, inside)
    error = _load(v, (row, head, p), p < P) - tl.sum(kept * key, 1, keep_dims=True)
    after = kept + tl.load(_at(beta, (row, head))) * error * key
    read = tl.sum(after * _load(q, (row, group, n), n < N), 1, keep_dims=True)
    tl.debug_barrier()
    tl.store(_at(state, cells), after, inside)
    tl.store(_at(out, (row, head, p)), read, p < P)


@jit
def rotate(
    out: tl.tuple, x: tl.tuple, cos: tl.tuple, sin: tl.tuple, ADJACENT: tl.constexpr,
    HEADS: tl.constexpr, N: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, head = peel(tl.program_id(0), HEADS)
    c = tl.arange(0, BLOCK)
    if ADJACENT:
        second, pair, other = c % 2 == 1, c // 2, c ^ 1
    else:
        second = c >= PAIRS
        pair, other = tl.where(second, c - PAIRS, c), tl.where(second, c - PAIRS, c + PAIRS)
    own, turns = _load(x, (row, head, c), c < N), c < 2 * PAIRS
    across = _load(x, (row, head, other), turns) * _load(sin, (row, head, pair), turns)
    turned = own * _load(cos, (row, head, pair), turns) + tl.where(second, across, -across)
    tl.store(_at(out, (row, head, c)), tl.where(turns, turned, own), c < N)


@jit
def _absorb(
    mixed: tl.tensor, best: tl.tensor, total: tl.tensor, scores: tl.tensor, values: tl.tensor, counts: tl.tensor
) -> tl.tuple:
    """One turn of a running softmax. `best` starts finite, so that scores of −∞ give no NaN."""
    top = tl.maximum(best, tl.max(scores))
    kept, weights = tl.exp(best - top), tl.exp(scores - top)
    return mixed * kept + tl.sum(weights * values, 0), top, total * kept + tl.sum(weights * counts)


@jit(do_not_specialize=["sinks", "reach", "length", "count", "slots"])
def attend(
    parts: tl.tuple, q: tl.tuple, keys: tl.tuple, values: tl.tuple, visible: tl.tuple, positions: tl.tuple,
    slopes: tl.tuple, sink_q: tl.tuple, first_sink: tl.tuple, sinks: tl.tensor, scale: tl.tensor, reach: tl.tensor,
    length: tl.tensor, count: tl.tensor, slots: tl.tensor, token: tl.tensor, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    D: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes KEYS keys for one query. Heads are the fastest index, so a group finds its keys in the cache."""
    rest, head = peel(tl.program_id(0), HEADS)
    row, part = peel(rest, count)
    own, group, c = slots - length + tl.load(token), head // (HEADS // GROUPS), tl.arange(0, BLOCK)
    earliest = tl.maximum(0, own + 1 - reach)
    start, stop, query = earliest + part * KEYS, own + 1, _load(q, (row, head, c), c < D)
    if sink_q is not None:  # noqa: SIM102 (this test is made when the kernel is compiled, and the next when it runs)
        if part == count - 1:
            start = tl.load(_at(first_sink, (row,)))
            stop, query = tl.minimum(start + sinks, earliest), _load(sink_q, (row, head, c), c < D)
    query = query[None, :] * scale
    mixed, best, total = tl.zeros((BLOCK,), tl.float32), tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    for first in range(0, tl.minimum(KEYS, stop - start).to(tl.int32), 32):
        slot = start + first + tl.arange(0, 32)[:, None]
        seen = slot < stop
        cells, inside = (row, group, slot, c[None, :]), seen & (c < D)[None, :]
        scores = tl.sum(query * _load(keys, cells, inside), 1, keep_dims=True)
        if slopes is not None:
            distance = tl.load(_at(positions, (row, own))) - tl.load(_at(positions, (row, slot)), seen, 0)
            scores -= tl.load(_at(slopes, (head,))) * distance.to(tl.float32)
        if visible is not None:
            seen &= tl.load(_at(visible, (row, slot)), seen, 0) != 0
        scores = tl.where(seen, scores, float("-inf"))
        mixed, best, total = _absorb(mixed, best, total, scores, _load(values, cells, inside & seen), 1.0)
    tl.store(_at(parts, (row, head, part, c)), mixed, c < D)
    tl.store(_at(parts, (row, head, part, D)), best)
    tl.store(_at(parts, (row, head, part, D + 1)), total)


@jit(do_not_specialize=["count"])
def merge(
    out: tl.tuple, parts: tl.tuple, count: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, head = peel(tl.program_id(0), HEADS)
    c = tl.arange(0, BLOCK)
    mixed, best, total = tl.zeros((BLOCK,), tl.float32), tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    for first in range(0, count, 16):
        part = first + tl.arange(0, 16)[:, None]
        scores = tl.load(_at(parts, (row, head, part, D)), part < count, float("-inf"))
        values = _load(parts, (row, head, part, c[None, :]), (part < count) & (c < D)[None, :])
        counts = _load(parts, (row, head, part, D + 1), part < count)
        mixed, best, total = _absorb(mixed, best, total, scores, values, counts)
    tl.store(_at(out, (row, head, c)), mixed / total, c < D)
