"""The public SSD function.

The time steps are a small tensor, so softplus, limits, ratio and mask are applied here, as is the rarely used gate.
A backend module (`cpu`, `gpu`) supplies the rest:

    forward(x, step, A, B, C, D, initial_state, reset, keep) -> y, state, checkpoints
    backward(dy, dstate, x, step, A, B, C, D, checkpoints, reset) -> dx, dstep, dA, dB, dC, dD, dinitial_state

    x, y, dy          (batch, length, heads, p), float32, bfloat16 or float16, all alike
    B, C              (batch, length, groups, n), in the dtype of x; consecutive heads share a group
    step              (batch, length, heads) float32, contiguous: the final Δ, 0 at padding
    A, D              (heads) and (heads, p) or None, float32, contiguous
    states, dstate    (batch, heads, p, n) float32, contiguous; `initial_state` may be None
    reset             (batch, length) bool, contiguous, or None: the decay of that step is 0
    checkpoints       (batch, ⌈length / CHECKPOINT_EVERY⌉ if keep else 0, heads, p, n) float32: the state that enters
                      each span, so the first is the initial state. CHECKPOINT_EVERY is a constant of the module

x, B, C and dy have any strides, and no size is 0. Results are new and contiguous; a gradient has its input's shape
and dtype, and dD and dinitial_state are returned even where the input was None.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference


def ssd(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    *,
    delta_limit: tuple[float, float] = (0.0, math.inf),
    delta_ratio: float = 1.0,
    initial_state: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    if B.dim() == 3:
        B, C = B[:, :, None], C[:, :, None]
    wide = torch.promote_types(x.dtype, torch.float32)
    step = delta.to(wide) if delta_bias is None else delta.to(wide) + delta_bias.to(wide)
    step = (F.softplus(step) if delta_softplus else step).clamp(*delta_limit) * delta_ratio
    if mask is not None:
        step = step.masked_fill(~mask[..., None], 0)
        reset = None if reset is None else reset & mask
    if D is not None:
        D = D.to(wide).reshape(x.shape[2], -1)
    with torch.autocast(x.device.type, enabled=False):
        y, state = reference.ssd(x, step, A.to(wide), B, C, D, initial_state, reset)
    return (y if z is None else y * F.silu(z)), state
