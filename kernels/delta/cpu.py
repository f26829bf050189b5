"""The gated delta rule on the CPU: shares out the work, allocates the results and calls delta.cpp."""

import functools
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import Library
from ..runtime.memory import empty, empty_like
from ..runtime.native import rows

LIBRARY = Library(Path(__file__).with_name("delta.cpp"))
CHECKPOINT_EVERY = 128  # Q·SPAN in delta.cpp
PAD = 16  # as in tiles.h
STATE_FLOATS_PER_PIECE = 1 << 14  # backward keeps several copies, which should stay in the cache
SHARED_WORK = 24  # what a piece costs whatever its width, in columns


class Plan(NamedTuple):
    """A head's columns never meet, so any block of them, a piece, is a recurrence of its own."""

    width: int  # of a piece
    run: int  # how many of a key head's pieces one task takes


def saved_shapes(batch: int, length: int, heads: int, K: int, V: int) -> list[tuple[int, ...]]:
    spans = (length + CHECKPOINT_EVERY - 1) // CHECKPOINT_EVERY
    return [(batch, heads, length, V), (batch, heads, spans, (V + PAD - 1) // PAD * PAD, (K + PAD - 1) // PAD * PAD)]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    scale: float,
    save: bool,
    keep: Tensor | None = None,
) -> tuple[Tensor, ...]:
    (batch, length, heads, V), K = v.shape, k.shape[3]
    o, state = empty(v.shape, v.dtype), empty((batch, heads, K, V))
    saved = [empty(shape if save else (0,)) for shape in saved_shapes(batch, length, heads, K, V)]
    if K % PAD or V % PAD:  # nothing reads the padding, but an op's outputs must be the same from call to call
        saved[1].zero_()
    inputs = (rows(q), rows(k), rows(v), log_decay, beta, keep, float(scale), *_plan(k, v))
    LIBRARY.call("delta_forward", *inputs, *(saved if save else (None, None)), rows(initial_state), o, state)
    return o, state, *saved


def backward(
    do: Tensor,
    dstate: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    scale: float,
    errors: Tensor,
    checkpoints: Tensor,
    keep: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    plan = _plan(k, v)
    blocks = math.ceil(v.shape[3] / plan.width)
    pieces = blocks * v.shape[2] // k.shape[2]
    dq, dk = (empty((math.ceil(pieces / plan.run), *x.shape), torch.float32 if pieces > 1 else x.dtype) for x in (q, k))
    dlog_decay, dbeta = (empty((blocks, *beta.shape)) for _ in range(2))
    dv, dinitial = empty_like(v), empty_like(initial_state)
    inputs = (rows(q), rows(k), v, log_decay, beta, keep, float(scale), *plan, errors, checkpoints)
    LIBRARY.call("delta_backward", *inputs, rows(do), rows(dstate), dq, dk, dv, dlog_decay, dbeta, dinitial)
    dq, dk, dlog_decay, dbeta = (parts[0] if len(parts) == 1 else parts.sum(0) for parts in (dq, dk, dlog_decay, dbeta))
    return dq, dk, dv, dlog_decay, dbeta, dinitial


def _plan(k: Tensor, v: Tensor) -> Plan:
    batch, _, key_heads, K = k.shape
    return _cheapest(batch * key_heads, v.shape[2] // key_heads, K, v.shape[3], torch.get_num_threads())


@functools.cache
def _cheapest(key_heads: int, sharing: int, K: int, V: int, threads: int) -> Plan:
    """Heads are cut only as far as the cache and an even load on the threads demand."""

    def time(plan: Plan) -> tuple[int, int]:
        tasks = key_heads * math.ceil(sharing * math.ceil(V / plan.width) / plan.run)
        return math.ceil(tasks / threads) * plan.run * (plan.width + SHARED_WORK), tasks

    widths = range(PAD, min(V + PAD - 1, max(PAD, STATE_FLOATS_PER_PIECE // K)) + 1, PAD)
    runs = range(1, sharing * math.ceil(V / PAD) + 1)
    return min(itertools.starmap(Plan, itertools.product(widths, runs)), key=time)
