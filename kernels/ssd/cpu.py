"""SSD on the CPU: allocates the results and calls ssd.cpp."""

import math
from pathlib import Path

import torch
from torch import Tensor

from ..runtime import Library
from ..runtime.memory import empty, empty_like
from ..runtime.native import rows

LIBRARY = Library(Path(__file__).with_name("ssd.cpp"))
CHECKPOINT_EVERY = 128  # Q·SPAN in ssd.cpp
PAD = 16  # as in tiles.h
STATE_FLOATS_PER_TASK = 1 << 15  # backward keeps five copies, which should stay in the L2 cache


def checkpoint_shape(batch: int, length: int, heads: int, p: int, n: int) -> tuple[int, ...]:
    spans = (length + CHECKPOINT_EVERY - 1) // CHECKPOINT_EVERY
    return batch, spans, heads, (n + PAD - 1) // PAD * PAD, (p + PAD - 1) // PAD * PAD


def forward(
    x: Tensor,
    step: Tensor,
    A: Tensor | None,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial_state: Tensor | None,
    log_decay: Tensor | None,
    own_step: Tensor | None,
    reset: Tensor | None,
    save: bool,
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length, heads, p), n = x.shape, B.shape[3]
    y, state = empty(x.shape, x.dtype), step.new_empty(batch, heads, p, n)
    checkpoints = empty(checkpoint_shape(batch, length, heads, p, n) if save else (0,))
    inputs = (
        rows(x),
        rows(step),
        A,
        rows(B),
        rows(C),
        rows(D),
        log_decay,
        own_step,
        reset,
        keep,
        _heads_per_task(x, B),
    )
    LIBRARY.call("ssd_forward", *inputs, rows(initial_state), y, state, checkpoints if save else None)
    return y, state, checkpoints


def backward(
    dy: Tensor,
    dstate: Tensor,
    x: Tensor,
    step: Tensor,
    A: Tensor | None,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial_state: Tensor | None,
    log_decay: Tensor | None,
    own_step: Tensor | None,
    reset: Tensor | None,
    checkpoints: Tensor,
    keep: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    (batch, _, heads, p), per_task = x.shape, _heads_per_task(x, B)
    slices = math.ceil(heads // B.shape[2] / per_task)
    dx, dstep = empty(x.shape, x.dtype), step.new_empty(step.shape)
    dA, dD = step.new_empty(batch, heads), step.new_empty(batch, heads, p)
    dB, dC = ((B if slices == 1 else step).new_empty(slices, *B.shape) for _ in range(2))
    optional = empty_like(initial_state), empty_like(log_decay), empty_like(own_step)
    inputs = (rows(x), rows(step), A, rows(B), rows(C), rows(D), log_decay, own_step, reset, keep, per_task)
    LIBRARY.call("ssd_backward", *inputs, checkpoints, rows(dy), rows(dstate), dx, dstep, dA, dB, dC, dD, *optional)
    dB, dC = (parts[0] if slices == 1 else parts.sum(0) for parts in (dB, dC))
    return dx, dstep, dA.sum(0), dB, dC, None if D is None else dD.sum(0), *optional


def _heads_per_task(x: Tensor, B: Tensor) -> int:
    """A group's heads share C·Bᵀ, so it is cut only as far as the cache and an even load on the threads demand."""
    (batch, _, heads, p), (groups, n), threads = x.shape, B.shape[2:], torch.get_num_threads()
    per_group = heads // groups
    most = min(per_group, max(1, STATE_FLOATS_PER_TASK // (p * n)))

    def cost(size: int) -> int:  # in heads, counting a task's shared work as one
        return math.ceil(batch * groups * math.ceil(per_group / size) / threads) * (size + 1)

    return min(range(most, 0, -1), key=cost)
