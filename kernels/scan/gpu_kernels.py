"""The selective scan's Triton kernels.

A program is one warp, with a channel in each lane. It takes its segment of the sequence a tile of STEPS steps at a
time, and within a tile one state index at a time. A lane thus holds a whole tile of its channel in registers: the
recurrence needs no exchange between lanes, backward needs one exp per state and step, and any n fits.

Between tiles the states rest in `carried`, (batch, segments, n, channels). `rates` is A·log2(e) as (n, channels).
`table` is (batch, groups, tiles, n + 1, 2, STEPS): what all lanes share, in 128 bytes per state index (see `pack`).
"""

import triton.language as tl

from ..runtime.gpu import LN2, LOG2E, at, dot, jit, only_if, peel, sigmoid, silu_and_slope, softplus, steps_ahead

STEPS = tl.constexpr(16)
LANES = tl.constexpr(32)
EVERY = tl.constexpr(4)  # tiles from one checkpoint to the next. A segment starts at one
# `lanes` is LANES in disguise: if Triton knew channels to be aligned, it would spread a tile's steps over the lanes.
_OPAQUE = ["length", "span", "lanes"]


@jit
def _columns(tile: tl.tensor) -> tl.tuple:
    """(LANES, STEPS) -> a vector per step. Like `_tile`, it only renames registers."""
    parts = (tl.reshape(tile, (LANES, 2, 2, 2, 2)),)
    for _ in tl.static_range(4):
        pairs = [tl.split(part) for part in parts]
        parts = [pair[0] for pair in pairs] + [pair[1] for pair in pairs]  # type: ignore[assignment]
    return parts


@jit
def _tile(parts: tl.tuple) -> tl.tensor:
    for level in tl.static_range(4):
        joined: tl.tuple = ()
        for i in tl.static_range(8 >> level):
            joined += (tl.join(parts[i], parts[i + (8 >> level)]),)
        parts = joined
    return tl.reshape(parts[0], (LANES, STEPS))


@jit
def _advance(state: tl.tensor, decay: tl.tensor, written: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """h_t = a_t·h_{t−1} + written_t along a tile. Returns every a_t·h_{t−1}, and the last h."""
    decays, writes = _columns(decay), _columns(written)
    kept: tl.tuple = ()
    for t in tl.static_range(STEPS):
        kept += (decays[t] * state,)
        state = kept[t] + writes[t]
    return _tile(kept), state


@jit
def _retreat(later: tl.tensor, decay: tl.tensor, read: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """g_t = read_t + a_{t+1}·g_{t+1} back along a tile. Returns every g_t, and the first a_t·g_t."""
    decays, reads = _columns(decay), _columns(read)
    gradients: tl.tuple = ()
    for t in tl.static_range(STEPS - 1, -1, -1):
        gradients = (reads[t] + later,) + gradients  # noqa: RUF005
        later = decays[t] * gradients[0]
    return _tile(gradients), later


@jit(do_not_specialize=["length"])
def pack(
    B: tl.tuple, C: tl.tuple, reset: tl.tensor, mask: tl.tensor, ratio: tl.tensor, table: tl.tensor, length: tl.tensor,
    GROUPS: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Rows below n hold B and C. Row n holds the term that resets add to log a, and Δ's factor, 0 on padding."""
    rest, tile = peel(tl.program_id(0), (length + STEPS - 1) // STEPS)
    batch, group = peel(rest, GROUPS)
    k = tl.arange(0, STEPS)
    t = tile * STEPS + k
    table += tl.program_id(0).to(tl.int64) * ((N + 1) * 2 * STEPS) + k
    real, cut = t < length, tl.zeros((STEPS,), tl.float32)
    if reset is not None:
        cut = tl.where(tl.load(at(reset, (batch,)) + t, real, 0) != 0, float("-inf"), cut)
    if mask is not None:
        real &= tl.load(at(mask, (batch,)) + t, real, 0) != 0
    for base in range(0, N, 16):
        i = base + tl.arange(0, 16)[:, None]
        inside = (i < N) & real[None, :]
        places = table[None, :] + i * (2 * STEPS)
        tl.store(places, tl.load(at(B, (batch, t, group))[None, :] + i, inside, 0.0), i < N)
        tl.store(places + STEPS, tl.load(at(C, (batch, t, group))[None, :] + i, inside, 0.0), i < N)
    tl.store(table + N * 2 * STEPS, cut)
    tl.store(table + N * 2 * STEPS + STEPS, tl.where(real, ratio, 0.0))


@jit
def _locate(
    length: tl.tensor, span: tl.tensor, lanes: tl.tensor, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tuple:
    """This program's batch row, segment (counted over the whole batch), tiles, group, block and channels."""
    segments = (length + span - 1) // span
    rest, block = peel(tl.program_id(0), (WIDTH // GROUPS + LANES - 1) // LANES)
    segment, group = peel(rest, GROUPS)
    first = segment % segments * (span // STEPS)
    stop = tl.minimum(first + span // STEPS, (length + STEPS - 1) // STEPS)
    lane = block.to(tl.int32) * lanes + tl.arange(0, LANES)
    live = lane < WIDTH // GROUPS
    if WIDTH // GROUPS // LANES * LANES == WIDTH // GROUPS:  # the usual case needs no mask
        live = tl.full((LANES,), 1, tl.int1)
    d = group.to(tl.int32) * (WIDTH // GROUPS) + lane
    return (segment // segments).to(tl.int64), segment.to(tl.int64), first, stop, group, block, d, live


@jit
def _window(batch: tl.tensor, tile: tl.tensor, length: tl.tensor, d: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Where a tile lies, for `_load` and `_store`."""
    start = tl.cast(tile, tl.int32) * STEPS
    return batch, start, d, live[:, None] & (tl.arange(0, STEPS) < length - start)[None, :]


@jit
def _pointers(source: tl.tuple, window: tl.tuple) -> tl.tensor:
    first = at(source, (window[0], window[1])) + window[2]
    return first[:, None] + steps_ahead(source, STEPS)[None, :]


@jit
def _load(source: tl.tuple, window: tl.tuple, factors: tl.tensor, N: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """Whatever padding holds, it reads as zeros."""
    values = tl.load(_pointers(source, window), window[3], 0.0).to(tl.float32)
    if MASKED:
        values = tl.where(_shared(factors, N, 1) != 0, values, 0.0)
    return values


@jit
def _store(target: tl.tuple, window: tl.tuple, values: tl.tensor) -> None:
    tl.store(_pointers(target, window), values, window[3])


@jit
def _shared(factors: tl.tensor, row: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (row * 2 + half) * STEPS + tl.arange(0, STEPS))[None, :]


@jit
def _per_channel(vector: tl.tensor, d: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.zeros(d.shape, tl.float32) if vector is None else tl.load(vector + d, live, 0.0).to(tl.float32)


@jit
def _checkpoint(
    checkpoints: tl.tensor, batch: tl.tensor, tile: tl.tensor, tiles: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return checkpoints + (batch * ((tiles + EVERY - 1) // EVERY) + tl.cast(tile, tl.int32) // EVERY) * SIZE


@jit(do_not_specialize=_OPAQUE)
def summarise(
    source: tl.tuple, z: tl.tuple, delta: tl.tuple, bias: tl.tensor, rates: tl.tensor, table: tl.tensor,
    carried: tl.tensor, decays: tl.tensor, length: tl.tensor, span: tl.tensor, lanes: tl.tensor,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr, MASKED: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    """Each segment's total decay, and what it adds to the state (`source` is u) or its gradient (REVERSE: dy)."""
    batch, segment, first, stop, group, _, d, live = _locate(length, span, lanes, WIDTH, GROUPS)
    table += (batch * GROUPS + group) * ((length + STEPS - 1) // STEPS) * ((N + 1) * 2 * STEPS)
    carried += segment * N * WIDTH + d
    shift = _per_channel(bias, d, live)[:, None]
    elapsed, cut_off = tl.zeros((LANES,), tl.float32), 0.0
    for visited in range(stop - first):
        tile = stop - 1 - visited if REVERSE else first + visited
        window, factors = _window(batch, tile, length, d, live), table + tile.to(tl.int64) * ((N + 1) * 2 * STEPS)
        raw, x, cut = (
            _load(delta, window, factors, N, MASKED) + shift,
            _load(source, window, factors, N, MASKED),
            _shared(factors, N, 0),
        )
        step = _shared(factors, N, 1) * (softplus(raw) if SOFTPLUS else raw)
        elapsed += tl.sum(step, 1)
        cut_off += tl.sum(cut)
        if not REVERSE:
            x *= step
        elif z is not None:
            gate = _load(z, window, factors, N, MASKED)
            x *= gate * sigmoid(gate)
        for i in range(N):
            row = tl.cast(i, tl.int64) * WIDTH
            rate, state = tl.load(rates + row + d, live, 0.0), tl.load(carried + row, only_if(visited > 0, live), 0.0)
            added = x * _shared(factors, i, 1 if REVERSE else 0)
            decay = tl.exp2(step * rate[:, None] + cut)
            _each, state = _retreat(state, decay, added) if REVERSE else _advance(state, decay, added)
            tl.store(carried + row, state, live)
        tl.debug_barrier()
    for i in range(N):
        row = tl.cast(i, tl.int64) * WIDTH + d
        tl.store(decays + segment * N * WIDTH + row, tl.exp2(elapsed * tl.load(rates + row, live, 0.0) + cut_off), live)


@jit(do_not_specialize=_OPAQUE)
def forward(
    u: tl.tuple, z: tl.tuple, delta: tl.tuple, bias: tl.tensor, rates: tl.tensor, table: tl.tensor, D: tl.tensor,
    carried: tl.tensor, y: tl.tuple, checkpoints: tl.tensor, length: tl.tensor, span: tl.tensor, lanes: tl.tensor,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    batch, segment, first, stop, group, _, d, live = _locate(length, span, lanes, WIDTH, GROUPS)
    tiles = (length + STEPS - 1) // STEPS
    table += (batch * GROUPS + group) * tiles * ((N + 1) * 2 * STEPS)
    carried += segment * N * WIDTH + d
    shift, skip = _per_channel(bias, d, live)[:, None], _per_channel(D, d, live)[:, None]
    for tile in range(first, stop):
        window = _window(batch, tile, length, d, live)
        factors = table + tl.cast(tile, tl.int64) * ((N + 1) * 2 * STEPS)
        raw, x, cut = (
            _load(delta, window, factors, N, MASKED) + shift,
            _load(u, window, factors, N, MASKED),
            _shared(factors, N, 0),
        )
        if z is not None:
            gate = _load(z, window, factors, N, MASKED)  # early, so that it arrives during the loop
        step = _shared(factors, N, 1) * (softplus(raw) if SOFTPLUS else raw)
        out, written, due = skip * x, step * x, window[1] % (EVERY * STEPS) == 0
        for i in range(N):
            row = tl.cast(i, tl.int64) * WIDTH
            rate, state = tl.load(rates + row + d, live, 0.0), tl.load(carried + row, live, 0.0)
            B, C = _shared(factors, i, 0), _shared(factors, i, 1)
            if checkpoints is not None:
                tl.store(_checkpoint(checkpoints, batch, tile, tiles, N * WIDTH) + row + d, state, only_if(due, live))
            kept, state = _advance(state, tl.exp2(step * rate[:, None] + cut), written * B)
            out += (kept + written * B) * C
            tl.store(carried + row, state, live)
        tl.debug_barrier()
        if z is not None:
            out *= gate * sigmoid(gate)
        _store(y, window, out)


@jit
def _sum_over_lanes(terms: tl.tensor, PIECES: tl.constexpr) -> tl.tensor:
    """(LANES, STEPS) -> (STEPS). A plain sum takes 80 shuffles, more than all the rest of backward; this takes 12.

    The tile is renamed into the (16, 32) operand that a warp's matrix instruction finds in these very registers,
    and multiplied by a matrix that picks each step's columns. A bfloat16 piece has 8 bits of a term; three are exact.
    """
    terms = tl.reshape(tl.permute(tl.reshape(terms, (8, 4, 2, 2, 4)), (2, 0, 3, 1, 4)), (16, 32))
    column = tl.arange(0, 32)[:, None]
    picker = (column // 16 * 4 + column % 4 == tl.arange(0, 8)[None, :]).to(tl.float32).to(tl.bfloat16)
    sums = tl.zeros((16, 8), tl.float32)
    for _ in tl.static_range(PIECES - 1):
        piece = (terms.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        sums = dot(piece.to(tl.bfloat16), picker, sums)
        terms -= piece
    sums = dot(terms.to(tl.bfloat16), picker, sums)
    return tl.reshape(tl.sum(tl.reshape(sums, (2, 8, 8)), 1), (STEPS,))


@jit
def _rebuild(
    before: tl.tensor, after: tl.tensor, window: tl.tuple, live: tl.tensor, u: tl.tuple, delta: tl.tuple,
    bias: tl.tensor, rates: tl.tensor, factors: tl.tensor, WIDTH: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:  # fmt: skip
    """Take the states through one tile."""
    raw = _load(delta, window, factors, N, MASKED) + _per_channel(bias, window[2], live)[:, None]
    step = _shared(factors, N, 1) * (softplus(raw) if SOFTPLUS else raw)
    written, cut = step * _load(u, window, factors, N, MASKED), _shared(factors, N, 0)
    for i in range(N):
        row = tl.cast(i, tl.int64) * WIDTH + window[2]
        decay = tl.exp2(step * tl.load(rates + row, live, 0.0)[:, None] + cut)
        _each, state = _advance(tl.load(before + row, live, 0.0), decay, written * _shared(factors, i, 0))
        tl.store(after + row, state, live)
    tl.debug_barrier()


@jit(do_not_specialize=_OPAQUE)
def backward(
    dout: tl.tuple, u: tl.tuple, z: tl.tuple, delta: tl.tuple, bias: tl.tensor, rates: tl.tensor, table: tl.tensor,
    D: tl.tensor, checkpoints: tl.tensor, rebuilt: tl.tensor, carried: tl.tensor, du: tl.tuple, ddelta: tl.tuple,
    dz: tl.tuple, dBC: tl.tensor, dparameters: tl.tensor, length: tl.tensor, span: tl.tensor, lanes: tl.tensor,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr, MASKED: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """`carried` holds the state's gradient. The caller adds up the partial sums, which have these shapes:

    dBC (batch, groups, blocks, tiles, n, 2, STEPS); dparameters (batch, segments, n + 2, channels): dA, dD, dbias.
    `rebuilt`, (batch, segments, up to EVERY − 1, n, channels), is room for the states between two checkpoints.
    """
    batch, segment, first, stop, group, block, d, live = _locate(length, span, lanes, WIDTH, GROUPS)
    tiles = (length + STEPS - 1) // STEPS
    table += (batch * GROUPS + group) * tiles * ((N + 1) * 2 * STEPS)
    carried += segment * N * WIDTH + d
    dparameters += segment * (N + 2) * WIDTH + d
    dBC += ((batch * GROUPS + group) * ((WIDTH // GROUPS + LANES - 1) // LANES) + block) * tiles * (2 * STEPS * N)
    # The inner loop needs every register. What mentions this hidden 0 is computed or read anew, rather than kept.
    zero = lanes - LANES
    for visited in range(stop - first):
        tile = (stop - 1 - visited).to(tl.int64)
        hidden = visited & zero
        entering = _checkpoint(checkpoints, batch + hidden, tile, tiles + hidden, N * WIDTH)
        past = tile.to(tl.int32) % EVERY
        room = rebuilt + (segment + hidden) * (tl.minimum(EVERY, tiles + hidden) - 1) * (N * WIDTH)
        for earlier in range(tl.where((visited == 0) | (past == EVERY - 1), past, 0)):
            before, entering = entering, room + earlier * (N * WIDTH)
            window = _window(batch, tile - past + earlier, length, d + hidden, live)
            factors = table + (tile - past + earlier) * ((N + 1) * 2 * STEPS)
            _rebuild(before, entering, window, live, u, delta, bias, rates, factors, WIDTH, N, SOFTPLUS, MASKED)
        if past > 0:
            entering = room + (past - 1) * (N * WIDTH)
        window = _window(batch, tile, length, d + hidden, live)
        factors = table + tile * ((N + 1) * 2 * STEPS)
        shift, skip = _per_channel(bias, window[2], live)[:, None], _per_channel(D, window[2], live)[:, None]
        raw, x, dy = (
            _load(delta, window, factors, N, MASKED) + shift,
            _load(u, window, factors, N, MASKED),
            _load(dout, window, factors, N, MASKED),
        )
        if z is not None:
            gate = _load(z, window, factors, N, MASKED)
            dy *= gate * sigmoid(gate)
        step = _shared(factors, N, 1) * (softplus(raw) if SOFTPLUS else raw)
        y, written = skip * x, step * x
        dwritten, dstep = tl.zeros_like(dy), tl.zeros_like(dy)
        for i in range(N):
            row = tl.cast(i, tl.int64) * WIDTH
            rate, later = tl.load(rates + row + d, live, 0.0), tl.load(carried + row, live, 0.0)
            state = tl.load(entering + row + d, live, 0.0)
            dA = tl.load(dparameters + row, only_if(visited > 0, live), 0.0)
            B, C = _shared(factors, i, 0), _shared(factors, i, 1)
            cut = _shared(factors, N + (i & zero), 0)
            decay = tl.exp2(step * rate[:, None] + cut)
            sums = dBC + (tile * N + i) * (2 * STEPS) + tl.arange(0, STEPS)
            kept, _last = _advance(state, decay, written * B)
            h = kept + written * B
            y += h * C
            dC = _sum_over_lanes(dy * h, PIECES)
            g, later = _retreat(later, decay, dy * C)
            dwritten += g * B
            dstep += g * kept * rate[:, None]
            tl.store(carried + row, later, live)
            tl.store(dparameters + row, dA + tl.sum(g * kept * step, 1), live)
            tl.store(sums, _sum_over_lanes(g * written, PIECES))
            tl.store(sums + STEPS, dC)
        tl.debug_barrier()

        window = _window(batch, tile + (tile & zero), length, d + ((stop - visited) & zero), live)
        shift, skip = _per_channel(bias, window[2], live)[:, None], _per_channel(D, window[2], live)[:, None]
        dD = tl.load(dparameters + N * WIDTH, only_if(visited > 0, live), 0.0)
        dbias = tl.load(dparameters + (N + 1) * WIDTH, only_if(visited > 0, live), 0.0)
        x = _load(u, window, factors, N, MASKED)
        dstep = (dstep * LN2 + dwritten * x) * _shared(factors, N, 1)
        if SOFTPLUS:
            dstep *= sigmoid(_load(delta, window, factors, N, MASKED) + shift)
        if z is not None:
            _store(
                dz,
                window,
                _load(dout, window, factors, N, MASKED) * y * silu_and_slope(_load(z, window, factors, N, MASKED))[1],
            )
        _store(du, window, dwritten * step + skip * dy)
        _store(ddelta, window, dstep)
        tl.store(dparameters + N * WIDTH, dD + tl.sum(dy * x, 1), live)
        tl.store(dparameters + (N + 1) * WIDTH, dbias + tl.sum(dstep, 1), live)


@jit
def one_step(
    u: tl.tuple, z: tl.tuple, delta: tl.tuple, bias: tl.tensor, A: tl.tuple, B: tl.tuple, C: tl.tuple, D: tl.tensor,
    initial: tl.tuple, reset: tl.tuple, mask: tl.tuple, ratio: tl.tensor, y: tl.tensor, final: tl.tensor,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr,
    CHANNELS: tl.constexpr, STATES: tl.constexpr,
) -> None:  # fmt: skip
    """Decoding: a single token, in one launch, on the arguments as they are."""
    rest, block = peel(tl.program_id(0), (WIDTH // GROUPS + CHANNELS - 1) // CHANNELS)
    batch, group = peel(rest, GROUPS)
    lane, i = block * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, STATES)[None, :]
    d, live = group * (WIDTH // GROUPS) + lane, lane < WIDTH // GROUPS
    inside = live[:, None] & (i < N)
    read, shared = live, i < N
    if mask is not None:  # padding reads as zeros
        real = tl.load(at(mask, (batch,))) != 0
        read, shared, ratio = only_if(real, read), only_if(real, shared), tl.where(real, ratio, 0.0)
    raw = _per_channel(at(delta, (batch,)), d, read) + _per_channel(bias, d, live)
    step, x = ratio * (softplus(raw) if SOFTPLUS else raw), _per_channel(at(u, (batch,)), d, read)
    state = (step * x)[:, None] * tl.load(at(B, (batch, 0, group)) + i, shared, 0.0).to(tl.float32)
    if initial is not None:
        decay = tl.exp2((step * LOG2E)[:, None] * tl.load(at(A, (d,))[:, None] + i, inside, 0.0).to(tl.float32))
        kept = decay * tl.load(at(initial, (batch, d))[:, None] + i, inside, 0.0).to(tl.float32)
        if reset is not None:
            kept = tl.where(tl.load(at(reset, (batch,))) != 0, 0.0, kept)
        state += kept
    out = tl.sum(state * tl.load(at(C, (batch, 0, group)) + i, shared, 0.0).to(tl.float32), 1)
    out += x * _per_channel(D, d, live)
    if z is not None:
        gate = _per_channel(at(z, (batch,)), d, read)
        out *= gate * sigmoid(gate)
    row = batch.to(tl.int64) * WIDTH + d
    tl.store(y + row, out, live)
    tl.store(final + row[:, None] * N + i, state, inside)
