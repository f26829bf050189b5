"""The rotation in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.isolation import isolate


def phases(rate: Tensor, step: Tensor, initial_phase: Tensor, reset: Tensor | None) -> tuple[Tensor, ...]:
    """Each token's phase, (batch, length, heads, angles), and the last one. All are within ±π.

    The sum is in float64. In float32, a million steps would leave it good to about a hundredth of a radian.
    """

    def run(rate: Tensor, step: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.cat((start[:, None], rate[:, :, None] * step[..., None]), 1).double().cumsum(1)
        if reset is not None:
            starts = F.pad(reset * torch.arange(1, total.shape[1], device=reset.device), (1, 0)).cummax(1).values
            total = total - F.pad(total, (0, 0, 0, 0, 1, 0)).take_along_dim(starts[..., None, None], 1)
        phase = within_half_turn(total).to(step.dtype)
        return phase[:, 1:], phase[:, -1].clone()

    return run(rate, step, initial_phase) if reset is None else isolate(run, (rate, step), initial_phase, reset, None)


def within_half_turn(phase: Tensor) -> Tensor:
    return phase - math.tau * (phase.detach() / math.tau).round()


def rotate(
    B: Tensor, C: Tensor, B_bias: Tensor, C_bias: Tensor, rate: Tensor, step: Tensor, initial_phase: Tensor,
    reset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Arguments as in a backend's `forward`. Computes in the dtype of `step`."""
    (phase, last), turning = phases(rate, step, initial_phase, reset), 2 * rate.shape[2]
    cos, sin = phase.cos(), phase.sin()

    def turn(shared: Tensor, bias: Tensor) -> Tensor:
        x = shared.to(step.dtype).repeat_interleave(len(bias) // shared.shape[2], 2) + bias
        u, v = x[..., 0:turning:2], x[..., 1:turning:2]
        turned = torch.stack((u * cos - v * sin, u * sin + v * cos), -1).flatten(-2)
        return torch.cat((turned, x[..., turning:]), -1).to(shared.dtype)

    return turn(B, B_bias), turn(C, C_bias), last
