"""The feed-forward layer."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from ...kernels.linear import linear
from .linear import Linear, is_plain


class _GateAndProject(torch.autograd.Function):
    """Projects SiLU(gate) ⊙ up. Backward recomputes that product, which halves the activations that are saved."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(silu(gate).mul_(up), weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        activated, grad_weight = silu(gate), None
        if ctx.needs_input_grad[2]:
            grad_weight = linear(grad.reshape(-1, grad.shape[-1]).T, (activated * up).reshape(-1, up.shape[-1]).T)
        grad_product = linear(grad, weight.T.to(grad.dtype))
        grad_up = activated.mul_(grad_product)
        return torch.ops.aten.silu_backward(grad_product.mul_(up), gate), grad_up, grad_weight


class MLP(nn.Module):
    """SwiGLU (Shazeer 2020), down(SiLU(gate x) ⊙ up x); or, if not `gated`, down(GELU(up x)).

    If `joined`, one matrix gives both gate and up, in the order that its value names.
    """

    def __init__(
        self,
        width: int,
        inner_width: int,
        bias: bool = False,
        gated: bool = True,
        joined: Literal["gate_up", "up_gate"] | None = None,
    ) -> None:
        super().__init__()
        self.joined = joined
        if self.joined:
            self.joined_proj = Linear(width, 2 * inner_width, bias=bias)
        else:
            self.gate_proj = Linear(width, inner_width, bias=bias) if gated else None
            self.up_proj = Linear(width, inner_width, bias=bias)
        self.down_proj = Linear(inner_width, width, bias=bias)

    def forward(self, x: Tensor) -> Any:
        down = self.down_proj
        if self.joined:
            first, second = self.joined_proj(x).chunk(2, -1)
            gate, up = (first, second) if self.joined == "gate_up" else (second, first)
        elif self.gate_proj is not None:
            gate, up = self.gate_proj(x), self.up_proj(x)
        else:
            return down(gelu(self.up_proj(x)))
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and is_plain(down) and down.bias is None:
            return _GateAndProject.apply(gate, up, down.weight)
        return down(silu(gate) * up)
