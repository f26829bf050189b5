"""The rotation on the CPU: allocates the results and calls rotary.cpp."""

import math
from pathlib import Path

import torch
from torch import Tensor

from ..runtime import Library
from ..runtime.memory import empty
from ..runtime.native import rows

LIBRARY = Library(Path(__file__).with_name("rotary.cpp"))


def forward(
    B: Tensor, C: Tensor, B_bias: Tensor, C_bias: Tensor, rate: Tensor, step: Tensor, initial_phase: Tensor,
    reset: Tensor | None, save: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    k, q = (empty((*step.shape, B.shape[3]), B.dtype) for _ in range(2))
    phase = empty(initial_phase.shape)
    inputs = (rows(B), rows(C), B_bias, C_bias, rate, step, initial_phase, reset, _slices(step))
    LIBRARY.call("rotary_forward", *inputs, k, q, phase)
    return k, q, phase


def backward(
    dk: Tensor, dq: Tensor, dphase: Tensor, B: Tensor, C: Tensor, B_bias: Tensor, C_bias: Tensor, rate: Tensor,
    step: Tensor, initial_phase: Tensor, reset: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    slices = _slices(step)
    dB, dC, drate = (step.new_zeros(slices, *tensor.shape) for tensor in (B, C, rate))
    dB_bias, dC_bias = (step.new_zeros(len(B), *B_bias.shape) for _ in range(2))
    dstep, dinitial, partial = empty(step.shape), empty(initial_phase.shape), (dB, dC, dB_bias, dC_bias, drate)
    inputs = (rows(B), rows(C), B_bias, C_bias, rate, step, initial_phase, reset, slices)
    LIBRARY.call("rotary_backward", *inputs, rows(dk), rows(dq), rows(dphase), *partial, dstep, dinitial)
    return *(parts.sum(0) for parts in partial), dstep, dinitial


def _slices(step: Tensor) -> int:
    """How many tasks share the heads of a row."""
    (batch, _, heads), threads = step.shape, torch.get_num_threads()
    return min(heads, math.ceil(threads / batch))
