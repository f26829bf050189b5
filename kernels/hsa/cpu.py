"""Selection and attention on the CPU: allocates the results and calls select.cpp and attend.cpp."""

import math
from pathlib import Path

import torch
from torch import Tensor

from ..runtime import Library
from ..runtime.memory import empty
from ..runtime.native import rows
from .reference import check_indices

LIBRARY = Library(Path(__file__).with_name("attend.cpp"))
SELECTION = Library(Path(__file__).with_name("select.cpp"))
BLOCK_FLOATS = 1 << 18  # of a block's outputs; a larger block brings more rows to each chunk but leaves the cache
MOST_COPIES = 16  # of dk and dv, one for each task that shares a row and a group


def select(
    query: Tensor, landmarks: Tensor, first: Tensor, visible: Tensor, seeds: Tensor | None, top_k: int, scale: float
) -> tuple[Tensor, Tensor]:
    shape = (*query.shape[:3], top_k)
    indices, scores = query.new_empty(shape, dtype=torch.int32), query.new_empty(shape, dtype=torch.float32)
    inputs = (rows(query), rows(landmarks.float()), first, visible, seeds, float(scale))
    SELECTION.call("select_forward", *inputs, indices, scores)
    return indices, scores


def select_backward(
    dscores: Tensor, query: Tensor, landmarks: Tensor, indices: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    dquery, dlandmarks = empty(query.shape, query.dtype), dscores.new_zeros(landmarks.shape)
    inputs = (dscores, rows(query), rows(landmarks.float()), indices, float(scale))
    SELECTION.call("select_backward", *inputs, dquery, dlandmarks)
    return dquery, dlandmarks


def saved_shape(batch: int, length: int, heads: int, slots: int) -> tuple[int, ...]:
    return (0,)


def forward(
    q: Tensor, k: Tensor, v: Tensor, weights: Tensor, indices: Tensor, softmax1: bool, scale: float, save: bool
) -> tuple[Tensor, Tensor]:
    check_indices(indices, k.shape[1])
    out = empty(q.shape, q.dtype)
    inputs = (rows(q), rows(k), rows(v), weights, indices, softmax1, float(scale))
    LIBRARY.call("attend_forward", *inputs, *_divide(q, k, most=torch.get_num_threads()), out)
    return out, weights.new_empty(0)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    indices: Tensor,
    softmax1: bool,
    scale: float,
    saved: Tensor,
) -> tuple[Tensor, ...]:
    block, slices = _divide(q, k, most=MOST_COPIES)
    dq, dweights = empty(q.shape, q.dtype), weights.new_zeros(weights.shape)
    dk, dv = (weights.new_zeros(slices * k.shape[0], *k.shape[1:]) for _ in range(2))
    inputs = (rows(q), rows(k), rows(v), weights, indices, softmax1, float(scale))
    LIBRARY.call("attend_backward", *inputs, block, slices, rows(dout), dq, dk, dv, dweights)
    if slices > 1:
        dk, dv = (parts.unflatten(0, (slices, -1)).sum(0) for parts in (dk, dv))
    return dq, dk, dv, dweights


def _divide(q: Tensor, k: Tensor, most: int) -> tuple[int, int]:
    """The tokens in a block, and how many tasks share the blocks of one row and group."""
    (batch, length, heads, d), groups, threads = q.shape, k.shape[3], torch.get_num_threads()
    even_load = 1 if batch * groups >= 4 * threads else threads // math.gcd(threads, batch * groups)
    slices = min(even_load, most, length)
    longest = max(1, BLOCK_FLOATS // (heads // groups * max(d, 16)))
    return math.ceil(length / (slices * math.ceil(length / (slices * longest)))), slices
