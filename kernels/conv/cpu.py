"""The causal convolution's native backend. `op.py` has the contract."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..runtime.memory import empty, empty_like
from ..runtime.native import Argument, Library, floats, rows

LIBRARY = Library(Path(__file__).with_name("conv.cpp"))


def forward(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    y, state = empty(x.shape, x.dtype), empty((x.shape[0], x.shape[2], weight.shape[1] - 1))
    LIBRARY.call("conv_forward", *_inputs(x, weight, *rest[:-1]), y, state)
    return y, state


def backward(dy: Tensor, dstate: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    gradients = empty_like(x), *(empty_like(tensor, torch.float32) for tensor in rest[:3])
    LIBRARY.call("conv_backward", *_inputs(x, *rest), rows(dy), floats(dstate), *gradients)
    return gradients


def _inputs(*inputs: Any) -> tuple[Argument, ...]:
    x, weight, bias, initial_state, reset, mask, silu = inputs
    return rows(x), floats(weight), floats(bias), floats(initial_state), reset, mask, silu
