"""The selective scan's native backend. `op.py` has the contract."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..runtime.memory import empty, empty_like
from ..runtime.native import Argument, Library, floats, rows

LIBRARY = Library(Path(__file__).with_name("scan.cpp"))
CHUNK = 32  # steps between checkpoints, as in scan.cpp


def checkpoint_shape(batch: int, length: int, channels: int, n: int) -> tuple[int, ...]:
    return batch, (length + CHUNK - 1) // CHUNK, channels * n


def forward(u: Tensor, delta: Tensor, A: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *others, save = rest
    (batch, length, channels), n = u.shape, A.shape[1]
    y, state = empty(u.shape, u.dtype), empty((batch, channels, n))
    checkpoints = empty(checkpoint_shape(batch, length, channels, n) if save else (0,))
    LIBRARY.call("scan_forward", *_inputs(u, delta, A, *others), y, state, checkpoints if save else None)
    return y, state, checkpoints


def backward(dy: Tensor, dstate: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    *inputs, checkpoints = rest
    u, delta, A, B, C, D, z, delta_bias, initial_state = inputs[:9]
    dA, dB, dC, dD, dbias, dinitial = (empty_like(x, torch.float32) for x in (A, B, C, D, delta_bias, initial_state))
    gradients = empty_like(u), empty_like(delta), dA, dB, dC, dD, empty_like(z), dbias, dinitial
    LIBRARY.call("scan_backward", *_inputs(*inputs), floats(checkpoints), rows(dy), floats(dstate), *gradients)
    return gradients


def summarise(
    source: Tensor, delta: Tensor, A: Tensor, B: Tensor, z: Tensor | None, delta_bias: Tensor | None,
    reset: Tensor | None, softplus: bool, ratio: float, reverse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    added, elapsed = empty((len(source), *A.shape)), empty((len(source), len(A)))
    inputs = _inputs(source, delta, A, B, B, None, z, delta_bias, None, reset, None, softplus, ratio)
    LIBRARY.call("scan_summarise", *inputs, reverse, added, elapsed)
    decay = (elapsed[..., None] * A).exp()
    return decay if reset is None else decay.masked_fill(reset.any(1)[:, None, None], 0), added


def _inputs(*inputs: Any) -> tuple[Argument, ...]:
    u, delta, A, B, C, D, z, delta_bias, initial_state, reset, mask, softplus, ratio = inputs
    tensors = rows(u), rows(delta), floats(A), rows(B), rows(C), floats(D), rows(z), floats(delta_bias)
    return *tensors, floats(initial_state), reset, mask, softplus, float(ratio)
