"""SSD's Triton kernels. They take Q steps at a time, so that nearly all the work is matmuls.

With s the running sum of Δ·A inside a chunk, S the state that enters it and G the gradient of the one that leaves:

    M_ij = exp(s_i − s_j) for j ≤ i      e = exp(s)      w = exp(s_Q − s)
    Y  = (M ⊙ C Bᵀ)(Δx) + e ⊙ (C Sᵀ)       S ← e_Q·S + (wΔx)ᵀ B
    dX = (M ⊙ C Bᵀ)ᵀ dY + w ⊙ (B Gᵀ)       G ← e_Q·G + (e dY)ᵀ C       dx = Δ·dX

The last two lines mirror each other, and `sweep` computes either. The gradient of a step's log-decay is the sum over
the pairs of steps that it separates. Summing just those avoids the usual difference of nearly equal numbers.
"""

import triton.language as tl

from ..runtime.gpu import LOG2E, at, dot, jit, only_if, peel, steps_ahead

# The rows of `table`, (batch, heads, chunks, FIELDS, Q). s·log2(e) is COARSE + FINE; then come e, w and wΔ.
STEP, COARSE, FINE, SINCE_START, UNTIL_END, WRITE, FIELDS = (tl.constexpr(row) for row in range(7))


@jit(do_not_specialize=["length"])
def tabulate(
    step: tl.tensor, A: tl.tensor, log_decay: tl.tensor, reset: tl.tensor, table: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, Q: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A plain running sum would lose small steps after a huge one, so its multiples of 1/256 are summed apart, exactly.

    A reset, like any log-decay below −256, counts as −256, whose exp2 is 0.
    """
    chunks = (length + Q - 1) // Q
    rest, block = peel(tl.program_id(0), (HEADS + BLOCK - 1) // BLOCK)
    batch, chunk = peel(rest, chunks)
    batch, head, k = batch.to(tl.int64), (block * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, Q)[None, :]
    t = chunk * Q + k
    size = tl.load(step + (batch * length + t) * HEADS + head, (head < HEADS) & (t < length), 0.0)
    if A is not None:
        log = size * (tl.load(A + head, head < HEADS, 0.0) * LOG2E)
    else:
        log = tl.load(log_decay + (batch * length + t) * HEADS + head, (head < HEADS) & (t < length), 0.0) * LOG2E
    log = tl.where(log < -256, -256.0, log)
    if reset is not None:
        log = tl.where(tl.load(reset + batch * length + t, t < length, 0) != 0, -256.0, log)
    rounded = tl.floor(log * 256 + 0.5) * (1 / 256)
    coarse, fine = tl.cumsum(rounded, 1), tl.cumsum(log - rounded, 1)
    left = (tl.sum(rounded, 1, keep_dims=True) - coarse) + (tl.sum(log - rounded, 1, keep_dims=True) - fine)
    table += ((batch * HEADS + head) * chunks + chunk) * (FIELDS * Q) + k
    tl.store(table + STEP * Q, size, head < HEADS)
    tl.store(table + COARSE * Q, coarse, head < HEADS)
    tl.store(table + FINE * Q, fine, head < HEADS)
    tl.store(table + SINCE_START * Q, tl.exp2(coarse + fine), head < HEADS)
    tl.store(table + UNTIL_END * Q, tl.exp2(left), head < HEADS)
    tl.store(table + WRITE * Q, tl.exp2(left) * size, head < HEADS)


@jit
def field(entry: tl.tensor, FIELD: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    return tl.load(entry + FIELD * Q + tl.arange(0, Q))


@jit
def decays(entry: tl.tensor, Q: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """M, or its transpose."""
    k, coarse, fine = tl.arange(0, Q), field(entry, COARSE, Q), field(entry, FINE, Q)
    log = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    if TRANSPOSED:
        log = tl.where(k[:, None] <= k[None, :], -log, float("-inf"))
    else:
        log = tl.where(k[:, None] >= k[None, :], log, float("-inf"))
    return tl.exp2(log)


@jit
def kept_steps(keep: tl.tensor, batch: tl.tensor, chunk: tl.tensor, length: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Those of a chunk's `real` steps that `keep`, (batch, length) or None, does not leave out."""
    if keep is not None:
        real = tl.load(keep + batch * length + chunk * real.shape[0] + tl.arange(0, real.shape[0]), real, 0) != 0
    return real


@jit
def chunk_rows(
    source: tl.tuple, batch: tl.tensor, chunk: tl.tensor, real: tl.tensor, head: tl.tensor, columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A chunk's rows of one head or group, zero where they are not `real`."""
    offsets = steps_ahead(source, real.shape[0])[:, None] + columns[None, :]
    inside = real[:, None] & (columns < COLUMNS)[None, :]
    return tl.load(at(source, (batch, chunk * real.shape[0], head)) + offsets, inside, 0.0)


@jit
def _record(
    states: tl.tensor, cells: tl.tensor, state: tl.tensor, inside: tl.tensor, chunk: tl.tensor, wanted: tl.tensor,
    STRIDE: tl.constexpr, EVERY: tl.constexpr,
) -> None:  # fmt: skip
    if (chunk % EVERY == 0) & wanted:
        tl.store(states + (chunk // EVERY).to(tl.int64) * STRIDE + cells, state, inside)


@jit(do_not_specialize=["length", "span"])
def sweep(
    x: tl.tuple, written: tl.tuple, read: tl.tuple, keep: tl.tensor, table: tl.tensor, D: tl.tensor, starts: tl.tensor,
    y: tl.tensor, states: tl.tensor, ends: tl.tensor, totals: tl.tensor, length: tl.tensor, span: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, P: tl.constexpr, N: tl.constexpr, Q: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, EVERY: tl.constexpr, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    """Take a block of one head's state through a segment of `span` chunks. In REVERSE, x is dy and B and C swap.

    starts (None for zeros), ends: (batch, segments, heads, p, n). The results, each optional, are those ends and
    y (batch, length, blocks of n, heads, p); states (batch, ⌈chunks / EVERY⌉, heads, p, n), as a chunk is entered;
    totals (batch, segments, heads), each segment's decay.
    """
    BLOCKS_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    chunks = (length + Q - 1) // Q
    segments = (chunks + span - 1) // span
    rest, block_p = peel(tl.program_id(0), (P + BLOCK_P - 1) // BLOCK_P)
    rest, block_n = peel(rest, BLOCKS_N)
    segment, head = peel(rest, HEADS)
    batch, group = (segment // segments).to(tl.int64), head // (HEADS // GROUPS)
    first = segment % segments * span
    count = tl.minimum(span, chunks - first)
    p = block_p.to(tl.int32) * BLOCK_P + tl.arange(0, BLOCK_P)
    n = block_n.to(tl.int32) * BLOCK_N + tl.arange(0, BLOCK_N)
    cells, in_state = p[:, None] * N + n[None, :], (p < P)[:, None] & (n < N)[None, :]
    own, k = segment.to(tl.int64) * HEADS + head, tl.arange(0, Q)
    state, total = tl.zeros((BLOCK_P, BLOCK_N), tl.float32), 1.0
    if starts is not None:
        state = tl.load(starts + own * (P * N) + cells, in_state, 0.0)
    if D is not None:
        skip = tl.load(D + head * P + p, only_if(block_n == 0, p < P), 0.0)
    if states is not None:
        states += (batch * ((chunks + EVERY - 1) // EVERY) * HEADS + head) * (P * N)
        _record(states, cells, state, in_state, first + count - 1 if REVERSE else first, True, HEADS * P * N, EVERY)
    for visited in range(count):
        chunk = first + (count - 1 - visited if REVERSE else visited)
        entry = table + ((batch * HEADS + head) * chunks + chunk) * (FIELDS * Q)
        real, step = k < length - chunk * Q, field(entry, STEP, Q)
        kept, decay = kept_steps(keep, batch, chunk, length, real), tl.load(entry + SINCE_START * Q + Q - 1)
        # Channels are the rows of every product, so that the state and x stay in registers as left operands.
        values, keys = (
            tl.trans(chunk_rows(x, batch, chunk, kept, head, p, P)),
            chunk_rows(written, batch, chunk, kept, group, n, N),
        )
        if y is not None:
            queries = tl.trans(chunk_rows(read, batch, chunk, kept, group, n, N))
            mixing = dot(keys, queries, tl.zeros((Q, Q), tl.float32)) * decays(entry, Q, not REVERSE)
            mixing = (mixing * (step[None, :] if REVERSE else step[:, None])).to(values.dtype)
            out = dot(state.to(values.dtype), queries, tl.zeros((BLOCK_P, Q), tl.float32))
            out *= field(entry, WRITE if REVERSE else SINCE_START, Q)[None, :]
            out = dot(values, mixing, out)
            if D is not None:
                out += skip[:, None] * values.to(tl.float32)
            corner = y + (((batch * length + chunk * Q) * BLOCKS_N + block_n) * HEADS + head) * P
            tl.store(corner + (k[None, :] * (BLOCKS_N * HEADS * P) + p[:, None]), out, real[None, :] & (p < P)[:, None])
        weight = field(entry, SINCE_START if REVERSE else WRITE, Q)
        state = dot((values.to(tl.float32) * weight[None, :]).to(values.dtype), keys, state * decay)
        # A product left running into the next turn would make Hopper run every matmul one piece at a time.
        state = tl.where(in_state, state, 0.0)
        total *= decay
        if states is not None:
            following = chunk - 1 if REVERSE else chunk + 1
            _record(states, cells, state, in_state, following, visited + 1 < count, HEADS * P * N, EVERY)
    if ends is not None:
        tl.store(ends + own * (P * N) + cells, state, in_state)
    if totals is not None:
        tl.store(totals + own, total, (block_p == 0) & (block_n == 0))


@jit
def _team(
    number: tl.tensor, length: tl.tensor, team: tl.tensor, HEADS: tl.constexpr, GROUPS: tl.constexpr, Q: tl.constexpr
) -> tl.tuple:
    """A program's batch row, chunk and group, and which run of at most `team` of the group's heads it has."""
    rest, run = peel(number, (HEADS // GROUPS + team - 1) // team)
    rest, group = peel(rest, GROUPS)
    batch, chunk = peel(rest, (length + Q - 1) // Q)
    first = (group * (HEADS // GROUPS) + run * team).to(tl.int32)
    stop = tl.minimum(first + team, (group.to(tl.int32) + 1) * (HEADS // GROUPS))
    return batch.to(tl.int64), chunk, group, run, first, stop


@jit(do_not_specialize=["length", "team"])
def within_chunks(
    dy: tl.tuple, x: tl.tuple, B: tl.tuple, C: tl.tuple, keep: tl.tensor, table: tl.tensor,
    dB: tl.tuple, dC: tl.tuple, dtiming: tl.tuple, dD: tl.tensor, length: tl.tensor, team: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, P: tl.constexpr, N: tl.constexpr, Q: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients that come from pairs of steps in one chunk, as partial sums.

    dB, dC: (runs, batch, length, groups, n). dD: (batch · chunks, heads, p).
    dtiming: (batch, heads, 2, chunks · Q), for Δ where it scales x, and for the log-decay.
    """
    batch, chunk, group, run, first, stop = _team(tl.program_id(0), length, team, HEADS, GROUPS, Q)
    chunks, k = (length + Q - 1) // Q, tl.arange(0, Q)
    t = chunk * Q + k
    real = t < length
    kept = kept_steps(keep, batch, chunk, length, real)
    dtype: tl.constexpr = x[0].dtype.element_ty
    similarity, dsimilarity = tl.zeros((Q, Q), tl.float32), tl.zeros((Q, Q), tl.float32)
    for base in range(0, N, BLOCK_N):
        n = base + tl.arange(0, BLOCK_N)
        keys, queries = chunk_rows(B, batch, chunk, kept, group, n, N), chunk_rows(C, batch, chunk, kept, group, n, N)
        similarity = dot(queries, tl.trans(keys), similarity)
    onward = (k[None, :] >= k[:, None]).to(tl.float32).to(dtype)
    for head in range(first, stop):
        entry = table + ((batch * HEADS + head) * chunks + chunk) * (FIELDS * Q)
        pairs = tl.zeros((Q, Q), tl.float32)
        for base in range(0, P, BLOCK_P):
            p = base + tl.arange(0, BLOCK_P)
            upstream, values = (
                chunk_rows(dy, batch, chunk, kept, head, p, P),
                chunk_rows(x, batch, chunk, kept, head, p, P),
            )
            pairs = dot(upstream, tl.trans(values), pairs)
            if dD is not None:
                skipped = tl.sum(upstream.to(tl.float32) * values.to(tl.float32), 0)
                tl.store(dD + ((batch * chunks + chunk) * HEADS + head) * P + p, skipped, p < P)
        step = field(entry, STEP, Q)[None, :]
        pairs *= decays(entry, Q, False)
        dsimilarity += pairs * step
        pairs *= similarity
        tl.store(at(dtiming, (batch, head, 0)) + t, tl.sum(pairs, 0))
        reaching = dot(onward, pairs.to(dtype), tl.zeros((Q, Q), tl.float32))  # [k, j]: from step j to k or later
        tl.store(at(dtiming, (batch, head, 1)) + t, tl.sum(tl.where(k[None, :] < k[:, None], reaching * step, 0.0), 1))
    for base in range(0, N, BLOCK_N):
        n = base + tl.arange(0, BLOCK_N)
        inside, zeros = real[:, None] & (n < N)[None, :], tl.zeros((Q, BLOCK_N), tl.float32)
        keys, queries = chunk_rows(B, batch, chunk, kept, group, n, N), chunk_rows(C, batch, chunk, kept, group, n, N)
        tl.store(at(dC, (run, batch, t, group))[:, None] + n[None, :], dot(dsimilarity.to(dtype), keys, zeros), inside)
        # Transposed, since Triton may miscompile the transpose of a product for Hopper.
        dkeys = dot(tl.trans(queries), dsimilarity.to(dtype), tl.zeros((BLOCK_N, Q), tl.float32))
        tl.store(at(dB, (run, batch, t, group))[None, :] + n[:, None], dkeys, real[None, :] & (n < N)[:, None])


@jit(do_not_specialize=["length", "team"])
def across_chunks(
    dy: tl.tuple, x: tl.tuple, B: tl.tuple, C: tl.tuple, keep: tl.tensor, table: tl.tensor, states: tl.tensor,
    dstates: tl.tensor, dB: tl.tuple, dC: tl.tuple, dtiming: tl.tuple, length: tl.tensor, team: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, P: tl.constexpr, N: tl.constexpr, Q: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """As `within_chunks`, for what passes through S and G. `dtiming` has a first axis for the blocks of n."""
    number, block_n = peel(tl.program_id(0), (N + BLOCK_N - 1) // BLOCK_N)
    batch, chunk, group, run, first, stop = _team(number, length, team, HEADS, GROUPS, Q)
    chunks, k = (length + Q - 1) // Q, tl.arange(0, Q)
    t, n = chunk * Q + k, block_n.to(tl.int32) * BLOCK_N + tl.arange(0, BLOCK_N)
    real = t < length
    kept = kept_steps(keep, batch, chunk, length, real)
    keys, queries = chunk_rows(B, batch, chunk, kept, group, n, N), chunk_rows(C, batch, chunk, kept, group, n, N)
    dkeys, dqueries = tl.zeros((Q, BLOCK_N), tl.float32), tl.zeros((Q, BLOCK_N), tl.float32)
    for head in range(first, stop):
        entry = table + ((batch * HEADS + head) * chunks + chunk) * (FIELDS * Q)
        slot = ((batch * chunks + chunk) * HEADS + head) * (P * N)
        read, written, through = tl.zeros((Q, BLOCK_N), tl.float32), tl.zeros((Q, BLOCK_N), tl.float32), 0.0
        for base in range(0, P, BLOCK_P):
            p = base + tl.arange(0, BLOCK_P)
            cells, in_state = p[:, None] * N + n[None, :], (p < P)[:, None] & (n < N)[None, :]
            S, G = tl.load(states + slot + cells, in_state, 0.0), tl.load(dstates + slot + cells, in_state, 0.0)
            read = dot(chunk_rows(dy, batch, chunk, kept, head, p, P), S, read)
            written = dot(chunk_rows(x, batch, chunk, kept, head, p, P), G, written)
            through += tl.sum(S.to(tl.float32) * G.to(tl.float32))
        step = field(entry, STEP, Q)
        read *= field(entry, SINCE_START, Q)[:, None]
        written *= field(entry, UNTIL_END, Q)[:, None]
        dqueries += read
        dkeys += written * step[:, None]
        from_start, to_end = tl.sum(read * queries.to(tl.float32), 1), tl.sum(written * keys.to(tl.float32), 1)
        separated = tl.sum(tl.where(k[None, :] < k[:, None], (to_end * step)[None, :], from_start[None, :]), 1)
        tl.store(at(dtiming, (block_n, batch, head, 0)) + t, to_end)
        decay = tl.load(entry + SINCE_START * Q + Q - 1)
        tl.store(at(dtiming, (block_n, batch, head, 1)) + t, separated + through * decay)
    inside = real[:, None] & (n < N)[None, :]
    tl.store(at(dB, (run, batch, t, group))[:, None] + n[None, :], dkeys, inside)
    tl.store(at(dC, (run, batch, t, group))[:, None] + n[None, :], dqueries, inside)
