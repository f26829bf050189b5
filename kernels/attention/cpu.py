"""Attention's native backend, which computes in float32 whatever it reads. `op.py` states the contract."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..runtime.isolation import only
from ..runtime.memory import empty
from ..runtime.native import Library, floats, rows

LIBRARY = Library(Path(__file__).with_name("attention.cpp"))


def forward(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, ranks: Tensor | None, slopes: Tensor | None,
    out: Tensor | None, lse: Tensor | None, scale: float, save: bool, keep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, lse = empty(q.shape, q.dtype), empty(q.shape[:3])
    LIBRARY.call("attention_forward", *_inputs(q, k, v, first, stop, ranks, slopes, scale, keep), out, lse)
    return out, lse


def backward(
    dout: Tensor, dlse: Tensor, q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, ranks: Tensor | None,
    slopes: Tensor | None, out: Tensor, lse: Tensor, scale: float, keep: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """A task sums the gradients of one group's keys and values. If there are too few groups to keep the threads evenly
    busy, several tasks share a group's queries, and each has sums of its own.
    """
    (batch, keys, groups, d), threads = k.shape, torch.get_num_threads()
    parts = 1 if batch * groups >= 4 * threads else threads // math.gcd(threads, batch * groups)
    dq, sums = empty(q.shape, q.dtype), empty((2, parts, batch, groups, keys, d))
    inputs = _inputs(q, k, v, first, stop, ranks, slopes, scale, keep)
    LIBRARY.call("attention_backward", *inputs, rows(out), lse, rows(dout), dlse.float(), dq, *sums)
    dk, dv = (sums[:, 0] if parts == 1 else sums.sum(1)).transpose(2, 3)
    return dq, dk, dv


def _inputs(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, ranks: Tensor | None, slopes: Tensor | None,
    scale: float, keep: Tensor | None,
) -> tuple[Any, ...]:  # fmt: skip
    """Keys and values are read once for each tile of queries, so they are first laid out by group, in float32."""
    k, v = (empty(x.transpose(1, 2).shape).copy_(only(keep, x).transpose(1, 2)) for x in (k, v))
    kept_queries = None
    if keep is not None:
        ranks, kept_queries = torch.where(keep, 0 if ranks is None else ranks, -1).int(), keep[:, -q.shape[1] :]
    return rows(q), k, v, first, stop, ranks, floats(slopes), kept_queries, scale
