"""The SiLU gate and RoPE's rotation.

They are native only in eager mode on a CPU. Anywhere else torch's own ops compute them, which a compiler fuses and
which decoding can trace.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..runtime.backend import named_backend, unavailable
from ..runtime.registration import eager, needs_grad, refuse_second_order, untraced
from . import cpu

FEW = 1 << 12  # with fewer numbers, the call costs more than the passes that it saves
_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def runs_natively(*tensors: Tensor) -> bool:
    return (
        untraced(*tensors)
        and all(x.is_cpu and x.dtype in _TYPES for x in tensors)
        and tensors[0].numel() >= FEW
        and named_backend() in (None, "cpu")
        and unavailable("pointwise", "cpu", tensors[0].device) is None
    )


def gated(x: Tensor, gate: Tensor) -> Tensor:
    """x ⊙ SiLU(gate)."""
    if not runs_natively(x, gate) or x.shape != gate.shape:
        return silu(gate) * x
    y: Tensor = (_GATED if needs_grad(x, gate) else cpu.gated)(x, gate)
    return y


def gated_gradients(dy: Tensor, x: Tensor, gate: Tensor, with_result: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of x and of the gate, and if asked for, the result of `gated` again. `dy` may be overwritten."""
    if runs_natively(x, gate, dy):
        return cpu.gated_gradients(dy, x, gate, with_result)
    activated = silu(gate)
    result = activated * x if with_result else None
    dx = activated.mul_(dy)
    return dx, torch.ops.aten.silu_backward(dy.mul_(x), gate), result


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair of channels (i, i + n) by its angle, for i < n. Only for tensors that `runs_natively` accepts.

    x: (batch, heads, length, at least 2n). cos, sin: (batch or 1, length, n) in float32, and not differentiable.
    """
    y: Tensor = (_ROTATED if needs_grad(x) else cpu.rotate)(x, cos, sin)
    return y


def _differentiate_gate(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    refuse_second_order("pointwise")
    x, gate = ctx.saved_tensors
    if untraced(dy):
        return cpu.gated_gradients(dy, x, gate, False)[:2]
    return gated_gradients(dy.clone(), x, gate, False)[:2]


def _differentiate_rotation(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
    """The gradient is turned back by the same angles."""
    refuse_second_order("pointwise")
    cos, sin = ctx.saved_tensors
    return cpu.rotate(dy, cos, -sin), None, None


_GATED = eager("gated", cpu.gated, lambda ctx, inputs, _: ctx.save_for_backward(*inputs), _differentiate_gate)
_ROTATED = eager("rope", cpu.rotate, lambda ctx, inputs, _: ctx.save_for_backward(*inputs[1:]), _differentiate_rotation)
