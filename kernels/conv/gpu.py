"""The causal convolution on a GPU. `op.py` states the contract.

A program walks a span of tokens for a block of channels and keeps the window in registers, so each input is read
once. With a mask it walks the real tokens only, and `order` says where each one lies.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.gpu import (
    at,
    block_for,
    cdiv,
    dense,
    jit,
    launch,
    multiprocessors,
    only_if,
    peel,
    registers,
    sigmoid,
    silu_and_slope,
    strided,
)  # fmt: skip
from ..runtime.tuning import tuned

WARPS = 2
PROGRAMS_WANTED = 16  # per multiprocessor
SHORTEST_SPAN, LONGEST_SPAN = 16, 128


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial_state: Tensor | None, reset: Tensor | None,
    mask: Tensor | None, silu: bool, save: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch, _, channels = x.shape
    y = x.new_empty(x.shape) if mask is None else x.new_zeros(x.shape)
    state = x.new_empty((batch, channels, weight.shape[1] - 1), dtype=torch.float32)
    programs, _, shared, constants = _plan(x, weight, bias, initial_state, reset, mask, silu)
    launch(_forward, programs, x.device, y, state, *shared, **constants)
    return y, state


def backward(
    dy: Tensor, dstate: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, initial_state: Tensor | None,
    reset: Tensor | None, mask: Tensor | None, silu: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    batch, width, channels = len(x), weight.shape[1], x.shape[2]
    programs, spans, shared, constants = _plan(x, weight, bias, initial_state, reset, mask, silu)
    dx = x.new_empty(x.shape) if mask is None else x.new_zeros(x.shape)
    dinitial = None if initial_state is None else dstate.new_empty(batch, width - 1, channels)
    partial = dstate.new_empty(batch * spans, width + 1, channels)
    launch(_backward, programs, x.device, strided(dy), dense(dstate), dx, dinitial, partial, *shared, **constants)
    dweight, dbias = partial[:, :width].sum(0).T, None if bias is None else partial[:, width].sum(0)
    return dx, dweight, dbias, None if dinitial is None else dinitial.mT


def _plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial_state: Tensor | None, reset: Tensor | None,
    mask: Tensor | None, silu: bool,
) -> tuple[int, int, tuple[Any, ...], dict[str, Any]]:  # fmt: skip
    """The number of programs and of spans in a row, and the arguments and constants that both kernels take."""
    (batch, length, channels), width = x.shape, weight.shape[1]
    warps, wanted = tuned("conv warps", x, WARPS), tuned("conv programs wanted", x, PROGRAMS_WANTED)
    block = 32 * warps * (4 if width <= 4 else 2 if width <= 8 else 1)
    across = batch * cdiv(channels, block)
    longest = tuned("conv longest span", x, LONGEST_SPAN)
    span = block_for(length * across // (wanted * multiprocessors(x.device)), SHORTEST_SPAN, longest)
    order, counts = (None, None) if mask is None else (torch.argsort(~mask, dim=1, stable=True), mask.sum(1))
    shared = strided(x), *map(dense, (weight, bias, initial_state, reset, order)), counts, length, span
    constants = {"CHANNELS": channels, "WIDTH": width, "SILU": silu, "BLOCK": block, "num_warps": warps}
    return across * cdiv(length, span), cdiv(length, span), shared, constants | registers(x.device, 255)


@jit
def _locate(
    counts: tl.tensor, length: tl.tensor, span: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """This program's batch row, span (counted over the whole batch), first token and channels; the row's tokens."""
    number, block = peel(tl.program_id(0), (CHANNELS + BLOCK - 1) // BLOCK)
    batch, index = peel(number, (length + span - 1) // span)
    count = length if counts is None else tl.load(counts + batch).to(tl.int32)
    d = block.to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    return batch.to(tl.int64), number.to(tl.int64), index.to(tl.int32) * span, d, count


@jit
def _columns(matrix: tl.tensor, rows: tl.tensor, present: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Some rows of a (rows, COUNT) matrix as a vector per column; zeros if the matrix is None."""
    columns: tl.tuple = ()
    for k in tl.static_range(COUNT):
        if matrix is None:
            columns += (tl.zeros(rows.shape, tl.float32),)
        else:
            columns += (tl.load(matrix + rows * COUNT + k, present, 0.0).to(tl.float32),)
    return columns


@jit
def _position(order: tl.tensor, row: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.int64) if order is None else tl.load(order + row + index, index >= 0, 0)


@jit
def _fresh(reset: tl.tensor, row: tl.tensor, t: tl.tensor) -> tl.tensor:
    """Whether a document starts here. Never a constant: Triton does not prefetch in a loop that only shifts values."""
    return t < 0 if reset is None else tl.load(reset + row + t) != 0


@jit
def _convolve(
    window: tl.tuple, newest: tl.tensor, fresh: tl.tensor, taps: tl.tuple, total: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """The inputs that the taps meet, and their weighted sum."""
    met: tl.tuple = ()
    for k in tl.static_range(len(window)):
        met += (tl.where(fresh, 0.0, window[k]),)
    met += (newest,)
    for k in tl.static_range(len(met)):
        total += met[k] * taps[k]
    return met, total


@jit
def _without_first(vectors: tl.tuple) -> tl.tuple:
    rest: tl.tuple = ()
    for k in tl.static_range(1, len(vectors)):
        rest += (vectors[k],)
    return rest


@jit(do_not_specialize=["length", "span"])
def _forward(
    y: tl.tensor, final: tl.tensor, x: tl.tuple, weight: tl.tensor, bias: tl.tensor, initial: tl.tensor,
    reset: tl.tensor, order: tl.tensor, counts: tl.tensor, length: tl.tensor, span: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    batch, _, start, d, count = _locate(counts, length, span, CHANNELS, BLOCK)
    live, row = d < CHANNELS, batch * length
    first = tl.maximum(tl.minimum(start, count) - (WIDTH - 1), 0)
    taps, offset = _columns(weight, d.to(tl.int64), live, WIDTH), _columns(bias, d, live, 1)[0]
    window = _columns(initial, batch * CHANNELS + d, only_if(first == 0, live), WIDTH - 1)
    for j in tl.range(first, tl.minimum(start + span, count), num_stages=4):
        t = _position(order, row, j)
        newest = tl.load(at(x, (batch, t)) + d, live, 0.0).to(tl.float32)
        met, out = _convolve(window, newest, _fresh(reset, row, t), taps, offset)
        window = _without_first(met)
        tl.store(y + (row + t) * CHANNELS + d, out * sigmoid(out) if SILU else out, only_if(j >= start, live))
    for k in tl.static_range(WIDTH - 1):
        tl.store(final + (batch * CHANNELS + d) * (WIDTH - 1) + k, window[k], only_if(start + span >= length, live))


@jit
def _spread(
    dout: tl.tensor, counted: tl.tensor, age: tl.tensor, met: tl.tuple, taps: tl.tuple, pending: tl.tuple,
    dtaps: tl.tuple,
) -> tuple[tl.tuple, tl.tuple]:  # fmt: skip
    """Add one output's share to the gradients of the inputs in its own document, and to those of the taps."""
    dmet: tl.tuple = ()
    dweight: tl.tuple = ()
    for k in tl.static_range(len(pending)):
        dmet += (pending[k] + tl.where(age >= len(pending) - k, dout, 0.0) * taps[k],)
    dmet += (dout * taps[len(pending)],)
    for k in tl.static_range(len(taps)):
        dweight += (dtaps[k] + counted * met[k],)
    return dmet, dweight


@jit
def _emit(
    gradient: tl.tensor, index: tl.tensor, wanted: tl.tensor, dx: tl.tensor, dinitial: tl.tensor, order: tl.tensor,
    row: tl.tensor, start: tl.tensor, span: tl.tensor, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the gradient of a token of this span, or of the initial state, whose columns count up to −1."""
    owned = (index >= start) & (index < start + span)
    tl.store(dx + (row + _position(order, row, index)) * CHANNELS, gradient, only_if(owned, wanted))
    if dinitial is not None:
        tl.store(dinitial + tl.cast(index, tl.int64) * CHANNELS, gradient, only_if((start == 0) & (index < 0), wanted))


@jit(do_not_specialize=["length", "span"])
def _backward(
    dy: tl.tuple, dfinal: tl.tensor, dx: tl.tensor, dinitial: tl.tensor, partial: tl.tensor,
    x: tl.tuple, weight: tl.tensor, bias: tl.tensor, initial: tl.tensor,
    reset: tl.tensor, order: tl.tensor, counts: tl.tensor, length: tl.tensor, span: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Walks forward too: an input's gradient is complete when it leaves the window, WIDTH − 1 tokens later.

    dinitial: (batch, WIDTH − 1, channels). partial: (batch · spans, WIDTH + 1, channels), for weight and bias.
    """
    batch, number, start, d, count = _locate(counts, length, span, CHANNELS, BLOCK)
    live, row = d < CHANNELS, batch * length
    first, stop = tl.maximum(start - (WIDTH - 1), 0), tl.minimum(start + span + (WIDTH - 1), count)
    taps, offset = _columns(weight, d.to(tl.int64), live, WIDTH), _columns(bias, d, live, 1)[0]
    window = _columns(initial, batch * CHANNELS + d, only_if(first == 0, live), WIDTH - 1)
    pending, dtaps = _columns(None, d, live, WIDTH - 1), _columns(None, d, live, WIDTH)
    dbias, age = tl.zeros((BLOCK,), tl.float32), tl.full((), WIDTH, tl.int32)  # tokens since the document began
    dx += d
    if dinitial is not None:
        dinitial += (batch + 1) * (WIDTH - 1) * CHANNELS + d
    for j in tl.range(first, stop, num_stages=4):
        t = _position(order, row, j)
        newest = tl.load(at(x, (batch, t)) + d, live, 0.0).to(tl.float32)
        dout = tl.load(at(dy, (batch, t)) + d, live, 0.0).to(tl.float32)
        age = tl.where(_fresh(reset, row, t), 0, age)
        met, out = _convolve(window, newest, age == 0, taps, offset)
        if SILU:
            dout *= silu_and_slope(out)[1]
        counted = tl.where((j >= start) & (j < start + span), dout, 0.0)
        dmet, dtaps = _spread(dout, counted, age, met, taps, pending, dtaps)
        _emit(dmet[0], j - (WIDTH - 1), live, dx, dinitial, order, row, start, span, CHANNELS)
        window, pending = _without_first(met), _without_first(dmet)
        dbias += counted
        age += 1

    if stop == count:
        dlast = _columns(dfinal, batch * CHANNELS + d, live, WIDTH - 1)
        for k in tl.static_range(WIDTH - 1):
            gradient = pending[k] + tl.where(age >= WIDTH - 1 - k, dlast[k], 0.0)
            _emit(gradient, count - (WIDTH - 1) + k, live, dx, dinitial, order, row, start, span, CHANNELS)
    partial += number * (WIDTH + 1) * CHANNELS + d
    for k in tl.static_range(WIDTH):
        tl.store(partial + k * CHANNELS, dtaps[k], live)
    tl.store(partial + WIDTH * CHANNELS, dbias, live)
