"""Attention's native backend. `op.py` states the contract.

It computes in float32, except that bfloat16 tensors are multiplied as they are where the processor does that faster.
"""

import math
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..linear.op import narrow_matmul
from ..runtime.isolation import only
from ..runtime.memory import empty
from ..runtime.native import Library, floats, rows

LIBRARY = Library(Path(__file__).with_name("attention.cpp"))


def forward(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, ranks: Tensor | None, slopes: Tensor | None,
    out: Tensor | None, lse: Tensor | None, scale: float, save: bool, keep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, lse = empty(q.shape, q.dtype), empty(q.shape[:3])
    inputs = _inputs(q, k, v, first, stop, ranks, slopes, scale, keep, summed="v")
    LIBRARY.call("attention_forward", *inputs, out, lse)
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
    inputs = _inputs(q, k, v, first, stop, ranks, slopes, scale, keep, summed="k")
    LIBRARY.call("attention_backward", *inputs, rows(out), lse, rows(dout), dlse.float(), dq, *sums)
    dk, dv = (sums[:, 0] if parts == 1 else sums.sum(1)).transpose(2, 3)
    return dq, dk, dv


def _inputs(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, ranks: Tensor | None, slopes: Tensor | None,
    scale: float, keep: Tensor | None, summed: Literal["k", "v"],
) -> tuple[Any, ...]:  # fmt: skip
    """Keys and values are read once for each tile of queries, so they are first laid out by group.

    The one that is `summed` over the keys is given a second time. In bfloat16 its pairs are of keys, not of channels.
    """
    narrow = q.shape[3] % 2 == 0 and narrow_matmul(q.dtype)
    dtype = q.dtype if narrow else torch.float32
    k, v = (empty(x.transpose(1, 2).shape, dtype).copy_(only(keep, x).transpose(1, 2)) for x in (k, v))
    second = k if summed == "k" else v
    if narrow:
        by_pair = pad(second, (0, 0, 0, second.shape[2] % 2)).unflatten(2, (-1, 2))
        k, v, second = (x.view(torch.float32) for x in (k, v, torch.stack(by_pair.unbind(3), -1).flatten(3)))
    kept_queries = None
    if keep is not None:
        ranks, kept_queries = torch.where(keep, 0 if ranks is None else ranks, -1).int(), keep[:, -q.shape[1] :]
    return rows(q), k, v, second, first, stop, ranks, floats(slopes), kept_queries, scale, narrow
