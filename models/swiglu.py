"""The gated feed-forward layer (Shazeer 2020)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .layers import Linear


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), silu(gate).mul_(grad)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """SiLU(gate) ⊙ up, without keeping SiLU(gate) for backward."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return silu(gate) * up
    product: Tensor = _Gate.apply(gate, up)  # type: ignore[no-untyped-call]
    return product


class SwiGLU(nn.Module):
    def __init__(self, width: int, inner_width: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner_width, bias=bias)
        self.up_proj = Linear(width, inner_width, bias=bias)
        self.down_proj = Linear(inner_width, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
        return output
