"""The gated delta rule's Triton kernels. They take Q steps at a time, with SSD's table of decays, whose step is β.

With M, e and w as in SSD, S the state that enters a chunk and G the gradient of the one that leaves:

    T = (I + J β)⁻¹, where J is M ⊙ K Kᵀ below the diagonal           P = scale·M ⊙ Q Kᵀ ⊙ β
    E  = T (V − e ⊙ K S)          O = scale·e ⊙ Q S + P E             S ← e_Q·S + Kᵀ (wβ ⊙ E)
    dV = Tᵀ (Pᵀ dO + wβ ⊙ K G)                                        G ← e_Q·G + Qᵀ (scale·e ⊙ dO) − Kᵀ (e ⊙ dV)

Whatever the sweeps write is contiguous. States are (batch, heads, K, V), with the chunks after the batch if there are
several.
"""

import triton.language as tl

from ..runtime.gpu import LOG2E, at, dot, jit, peel
from ..ssd.gpu_kernels import FIELDS, SINCE_START, STEP, UNTIL_END, WRITE, chunk_rows, decays, field, kept_steps


@jit
def _place(number: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, Q: tl.constexpr) -> tl.tuple:
    """A program's batch row, head and chunk, and their index in the table."""
    rest, chunk = peel(number, (length + Q - 1) // Q)
    batch, head = peel(rest, HEADS)
    return batch.to(tl.int64), head, chunk, number.to(tl.int64)


@jit
def _similarities(
    q: tl.tuple, k: tl.tuple, batch: tl.tensor, chunk: tl.tensor, real: tl.tensor, head: tl.tensor, K: tl.constexpr,
    Q: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Q Kᵀ and K Kᵀ."""
    qk, kk = tl.zeros((Q, Q), tl.float32), tl.zeros((Q, Q), tl.float32)
    for base in range(0, K, BLOCK):
        n = base + tl.arange(0, BLOCK)
        keys = chunk_rows(k, batch, chunk, real, head, n, K)
        qk = dot(chunk_rows(q, batch, chunk, real, head, n, K), tl.trans(keys), qk)
        kk = dot(keys, tl.trans(keys), kk)
    return qk, kk


@jit(do_not_specialize=["length"])
def invert(
    q: tl.tuple, k: tl.tuple, keep: tl.tensor, table: tl.tensor, squares: tl.tensor, scale: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, K: tl.constexpr, V: tl.constexpr, Q: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `squares`, (batch, heads, chunks, 2, Q, Q), with T and P.

    T comes by substitution, in float32: a series in powers of J β loses every digit when keys repeat.
    """
    batch, head, chunk, own = _place(tl.program_id(0), length, HEADS, Q)
    i, entry = tl.arange(0, Q), table + own * (FIELDS * Q)
    kept = kept_steps(keep, batch, chunk, length, i < length - chunk * Q)
    qk, kk = _similarities(q, k, batch, chunk, kept, head // SHARING, K, Q, BLOCK)
    weights = decays(entry, Q, False) * field(entry, STEP, Q)[None, :]
    cells = squares + own * (2 * Q * Q) + i[:, None] * Q + i[None, :]
    tl.store(cells + Q * Q, scale * weights * qk)
    lower = tl.where(i[:, None] > i[None, :], weights * kk, 0.0)
    T = (i[:, None] == i[None, :]).to(tl.float32)
    for row in range(1, Q):
        factors = tl.sum(tl.where(i[:, None] == row, lower, 0.0), 0)
        T -= tl.where(i[:, None] == row, tl.sum(factors[:, None] * T, 0)[None, :], 0.0)
    tl.store(cells, T)


@jit(do_not_specialize=["length"])
def sweep_delta(
    q: tl.tuple, k: tl.tuple, x: tl.tuple, keep: tl.tensor, table: tl.tensor, squares: tl.tensor, start: tl.tensor,
    solved: tl.tensor, states: tl.tensor, end: tl.tensor, scale: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, K: tl.constexpr, V: tl.constexpr, Q: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    """Take some columns of one head's state along the whole length. x is v; in REVERSE it is dO, and the state G.

    `start` is None for zeros. It fills `solved` with E or dV, and `states` as each chunk is entered.
    """
    own, block = peel(tl.program_id(0), (V + BLOCK_V - 1) // BLOCK_V)
    batch, head = peel(own, HEADS)
    own, batch, chunks = own.to(tl.int64), batch.to(tl.int64), (length + Q - 1) // Q
    i, n, p = tl.arange(0, Q), tl.arange(0, BLOCK_K), block.to(tl.int32) * BLOCK_V + tl.arange(0, BLOCK_V)
    cells, in_state = n[:, None] * V + p[None, :], (n < K)[:, None] & (p < V)[None, :]
    zeros = tl.zeros((Q, BLOCK_V), tl.float32)
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if start is not None:
        state = tl.load(start + own * (K * V) + cells, in_state, 0.0)
    for visited in range(chunks):
        chunk = tl.cast(chunks - 1 - visited if REVERSE else visited, tl.int64)
        tl.store(states + ((batch * chunks + chunk) * HEADS + head) * (K * V) + cells, state, in_state)
        entry, square = table + (own * chunks + chunk) * (FIELDS * Q), squares + (own * chunks + chunk) * (2 * Q * Q)
        square += i[:, None] + i[None, :] * Q if REVERSE else i[:, None] * Q + i[None, :]
        real, e = i < length - chunk * Q, field(entry, SINCE_START, Q)[:, None]
        corner, inside = ((batch * length + chunk * Q) * HEADS + head) * V, real[:, None] & (p < V)[None, :]
        rows = i[:, None] * (HEADS * V) + p[None, :]
        kept = kept_steps(keep, batch, chunk, length, real)
        keys, given = (
            chunk_rows(k, batch, chunk, kept, head // SHARING, n, K),
            chunk_rows(x, batch, chunk, kept, head, p, V),
        )
        write = field(entry, WRITE, Q)[:, None]
        read = dot(keys, state.to(keys.dtype), zeros)
        if REVERSE:
            read = dot(tl.load(square + Q * Q).to(keys.dtype), given, write * read)
        else:
            read = given.to(tl.float32) - e * read
        found = dot(tl.load(square), read, zeros)
        tl.store(solved + corner + rows, found, inside)
        state *= tl.load(entry + SINCE_START * Q + Q - 1)
        state = dot(tl.trans(keys), ((-e if REVERSE else write) * found).to(keys.dtype), state)
        if REVERSE:
            queries = chunk_rows(q, batch, chunk, kept, head // SHARING, n, K)
            state = dot(tl.trans(queries), (scale * e * given.to(tl.float32)).to(keys.dtype), state)
    tl.store(end + own * (K * V) + cells, state, in_state)


@jit(do_not_specialize=["length"])
def read_out(
    q: tl.tuple, errors: tl.tuple, keep: tl.tensor, table: tl.tensor, squares: tl.tensor, states: tl.tensor,
    o: tl.tuple, scale: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, K: tl.constexpr, V: tl.constexpr, Q: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of a chunk's O."""
    number, block = peel(tl.program_id(0), (V + BLOCK - 1) // BLOCK)
    batch, head, chunk, own = _place(number, length, HEADS, Q)
    i, p = tl.arange(0, Q), block.to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    t, slot = chunk * Q + i, ((batch * ((length + Q - 1) // Q) + chunk) * HEADS + head) * (K * V)
    kept, out = kept_steps(keep, batch, chunk, length, t < length), tl.zeros((Q, BLOCK), tl.float32)
    for base in range(0, K, BLOCK):
        n = base + tl.arange(0, BLOCK)
        S = tl.load(states + slot + n[:, None] * V + p[None, :], (n < K)[:, None] & (p < V)[None, :], 0.0)
        out = dot(chunk_rows(q, batch, chunk, kept, head // SHARING, n, K), S, out)
    out *= scale * field(table + own * (FIELDS * Q), SINCE_START, Q)[:, None]
    written = chunk_rows(errors, batch, chunk, kept, head, p, V)
    out = dot(tl.load(squares + (2 * own + 1) * (Q * Q) + i[:, None] * Q + i[None, :]).to(written.dtype), written, out)
    tl.store(at(o, (batch, t, head))[:, None] + p[None, :], out, (t < length)[:, None] & (p < V)[None, :])


@jit(do_not_specialize=["length"])
def within_chunk(
    q: tl.tuple, k: tl.tuple, do: tl.tuple, dv: tl.tuple, errors: tl.tuple, keep: tl.tensor, table: tl.tensor,
    dq: tl.tuple, dk: tl.tuple, dtiming: tl.tuple, scale: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, K: tl.constexpr, V: tl.constexpr, Q: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients that come from pairs of steps in one chunk.

    dq, dk: (batch, length, heads, K). dtiming: (batch, heads, 2, chunks · Q), for β and for the log-decay, whose
    gradient is the sum over the pairs that it separates.
    """
    batch, head, chunk, own = _place(tl.program_id(0), length, HEADS, Q)
    i, entry = tl.arange(0, Q), table + own * (FIELDS * Q)
    t = chunk * Q + i
    real = t < length
    kept = kept_steps(keep, batch, chunk, length, real)
    by_query, by_key = tl.zeros((Q, Q), tl.float32), tl.zeros((Q, Q), tl.float32)
    for base in range(0, V, BLOCK):
        p = base + tl.arange(0, BLOCK)
        written = tl.trans(chunk_rows(errors, batch, chunk, kept, head, p, V))
        by_query = dot(chunk_rows(do, batch, chunk, kept, head, p, V), written, by_query)
        by_key = dot(chunk_rows(dv, batch, chunk, kept, head, p, V), written, by_key)
    M, beta = decays(entry, Q, False), field(entry, STEP, Q)[None, :]
    by_query, by_key = scale * M * by_query, tl.where(i[:, None] > i[None, :], -M * by_key, 0.0)
    qk, kk = _similarities(q, k, batch, chunk, kept, head // SHARING, K, Q, BLOCK)
    pairs = by_query * qk + by_key * kk
    tl.store(at(dtiming, (batch, head, 0)) + t, tl.sum(pairs, 0))
    reaching = tl.cumsum(pairs, 0, reverse=True)  # [i, j]: from step j to i or later
    tl.store(at(dtiming, (batch, head, 1)) + t, tl.sum(tl.where(i[None, :] < i[:, None], reaching * beta, 0.0), 1))
    dtype: tl.constexpr = k[0].dtype.element_ty
    by_query, by_key = (by_query * beta).to(dtype), (by_key * beta).to(dtype)
    for base in range(0, K, BLOCK):
        n = base + tl.arange(0, BLOCK)
        inside, zeros = real[:, None] & (n < K)[None, :], tl.zeros((Q, BLOCK), tl.float32)
        keys = chunk_rows(k, batch, chunk, kept, head // SHARING, n, K)
        tl.store(at(dq, (batch, t, head))[:, None] + n[None, :], dot(by_query, keys, zeros), inside)
        # Turned by way of memory, since Triton may miscompile the transpose of a product for Hopper.
        queries, rows = chunk_rows(q, batch, chunk, kept, head // SHARING, n, K), at(dk, (batch, t, head))
        turned = dot(tl.trans(keys), by_key, dot(tl.trans(queries), by_query, tl.zeros((BLOCK, Q), tl.float32)))
        tl.store(rows[None, :] + n[:, None], turned, real[None, :] & (n < K)[:, None])
        tl.debug_barrier()
        dkeys = dot(by_key, keys, tl.load(rows[:, None] + n[None, :], inside, 0.0))
        tl.debug_barrier()
        tl.store(rows[:, None] + n[None, :], dkeys, inside)


@jit(do_not_specialize=["length"])
def through_states(
    q: tl.tuple, k: tl.tuple, do: tl.tuple, dv: tl.tuple, errors: tl.tuple, keep: tl.tensor, table: tl.tensor,
    states: tl.tensor, dstates: tl.tensor, dq: tl.tuple, dk: tl.tuple, dtiming: tl.tuple, scale: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, K: tl.constexpr, V: tl.constexpr, Q: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Adds what passes through S and G to `within_chunk`'s dq and dk. `dtiming` has a first axis for blocks of K."""
    number, block = peel(tl.program_id(0), (K + BLOCK - 1) // BLOCK)
    batch, head, chunk, own = _place(number, length, HEADS, Q)
    i, entry, n = tl.arange(0, Q), table + own * (FIELDS * Q), block.to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    t, slot = chunk * Q + i, ((batch * ((length + Q - 1) // Q) + chunk) * HEADS + head) * (K * V)
    real, zeros = t < length, tl.zeros((Q, BLOCK), tl.float32)
    kept = kept_steps(keep, batch, chunk, length, real)
    by_query, by_key, written, through = zeros, zeros, zeros, 0.0
    for base in range(0, V, BLOCK):
        p = base + tl.arange(0, BLOCK)
        cells, in_state = p[:, None] + n[None, :] * V, (p < V)[:, None] & (n < K)[None, :]
        S, G = tl.load(states + slot + cells, in_state, 0.0), tl.load(dstates + slot + cells, in_state, 0.0)
        by_query = dot(chunk_rows(do, batch, chunk, kept, head, p, V), S, by_query)
        by_key = dot(chunk_rows(dv, batch, chunk, kept, head, p, V), S, by_key)
        written = dot(chunk_rows(errors, batch, chunk, kept, head, p, V), G, written)
        through += tl.sum(S.to(tl.float32) * G.to(tl.float32))
    e, beta = field(entry, SINCE_START, Q)[:, None], field(entry, STEP, Q)
    by_query, by_key, written = scale * e * by_query, -e * by_key, field(entry, UNTIL_END, Q)[:, None] * written
    keys = chunk_rows(k, batch, chunk, kept, head // SHARING, n, K).to(tl.float32)
    queries = chunk_rows(q, batch, chunk, kept, head // SHARING, n, K).to(tl.float32)
    from_start, to_end = tl.sum(by_query * queries + by_key * keys, 1), tl.sum(written * keys, 1)
    separated = tl.sum(tl.where(i[None, :] < i[:, None], (to_end * beta)[None, :], from_start[None, :]), 1)
    tl.store(at(dtiming, (block, batch, head, 0)) + t, to_end)
    tl.store(at(dtiming, (block, batch, head, 1)) + t, separated + through * tl.load(entry + SINCE_START * Q + Q - 1))
    inside = real[:, None] & (n < K)[None, :]
    dqueries, dkeys = at(dq, (batch, t, head))[:, None] + n[None, :], at(dk, (batch, t, head))[:, None] + n[None, :]
    tl.store(dqueries, tl.load(dqueries, inside) + by_query, inside)
    tl.store(dkeys, tl.load(dkeys, inside) + by_key + beta[:, None] * written, inside)


@jit
def one_step(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, log_decay: tl.tensor, beta: tl.tensor, start: tl.tensor, o: tl.tensor,
    end: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """Decoding: the recurrence itself."""
    own, block = peel(tl.program_id(0), (V + BLOCK_V - 1) // BLOCK_V)
    batch, head = peel(own, HEADS)
    own, n, p = own.to(tl.int64), tl.arange(0, BLOCK_K), block.to(tl.int32) * BLOCK_V + tl.arange(0, BLOCK_V)
    cells, in_state = own * (K * V) + n[:, None] * V + p[None, :], (n < K)[:, None] & (p < V)[None, :]
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if start is not None:
        state = tl.load(start + cells, in_state, 0.0) * tl.exp2(tl.load(log_decay + own) * LOG2E)
    key = tl.load(at(k, (batch, 0, head // SHARING)) + n, n < K, 0.0).to(tl.float32)[:, None]
    query = tl.load(at(q, (batch, 0, head // SHARING)) + n, n < K, 0.0).to(tl.float32)[:, None]
    error = tl.load(at(v, (batch, 0, head)) + p, p < V, 0.0).to(tl.float32) - tl.sum(key * state, 0)
    state += key * (tl.load(beta + own) * error)[None, :]
    tl.store(end + cells, state, in_state)
    tl.store(o + own * V + p, scale * tl.sum(query * state, 0), p < V)
