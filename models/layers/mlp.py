"""The usual feed-forward layers, and the registration of others."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from ...kernels.linear import linear
from ...kernels.pointwise import gated, gated_gradients
from ..registry import MLPS
from .linear import Linear, is_plain
from .mixer import Context, matrix_flops
from .multipliers import with_multipliers

Activation = Literal["swiglu", "gelu", "relu2"]
Builder = TypeVar("Builder", bound=Callable[..., nn.Module])


class _GateAndProject(torch.autograd.Function):
    """Projects SiLU(gate) ⊙ up. Backward recomputes that product, which halves the activations that are saved."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(gated(up, gate), weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        grad_product = linear(grad, weight.T.to(grad.dtype))
        grad_up, grad_gate, product = gated_gradients(grad_product, up, gate, with_result=ctx.needs_input_grad[2])
        if product is None:
            return grad_gate, grad_up, None
        return grad_gate, grad_up, linear(grad.reshape(-1, grad.shape[-1]).T, product.reshape(-1, up.shape[-1]).T)


class MLP(nn.Module):
    """down(f(x)), where f is SiLU(gate x) ⊙ up x for `swiglu` (Shazeer 2020), GELU(up x) for `gelu`, and ReLU(up x)²
    for `relu2` (So et al. 2021).

    If a SwiGLU is `joined`, one matrix gives both gate and up, in the order that the value names.
    """

    def __init__(
        self,
        width: int,
        inner_width: int,
        bias: bool = False,
        activation: Activation = "swiglu",
        joined: Literal["gate_up", "up_gate"] | None = None,
    ) -> None:
        super().__init__()
        self.activation, self.joined = activation, joined if activation == "swiglu" else None
        if self.joined:
            self.joined_proj = Linear(width, 2 * inner_width, bias=bias)
        else:
            if activation == "swiglu":
                self.gate_proj = Linear(width, inner_width, bias=bias)
            self.up_proj = Linear(width, inner_width, bias=bias)
        self.down_proj = Linear(inner_width, width, bias=bias)

    def forward(self, x: Tensor, context: Context | None = None) -> Any:
        down = self.down_proj
        if self.activation != "swiglu":
            return down(activate(self.activation, self.up_proj(x)))
        if self.joined:
            first, second = self.joined_proj(x).chunk(2, -1)
            gate, up = (first, second) if self.joined == "gate_up" else (second, first)
        else:
            gate, up = self.gate_proj(x), self.up_proj(x)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and is_plain(down) and down.bias is None:
            return _GateAndProject.apply(gate, up, down.weight)
        return down(gated(up, gate))

    def flops_per_token(self, length: int) -> float:
        return matrix_flops(self)


def activate(activation: Activation, x: Tensor) -> Tensor:
    """For `swiglu`, the first half of the channels is the gate."""
    if activation == "swiglu":
        gate, up = x.chunk(2, -1)
        return gated(up, gate)
    return gelu(x) if activation == "gelu" else x.relu().square()


def register_mlp(name: str) -> Callable[[Builder], Builder]:
    """Let hybrids use, as `name`, a module's class or a function that builds one from `d_model`, `width` and options.

    It is called as `mlp(x, context)`, and must treat each token of (batch, length, d_model) on its own.
    """
    return MLPS.decorator(name, "register_mlp")


@register_mlp("swiglu")
def swiglu(
    d_model: int, width: int, bias: bool = False, joined: bool = False, multipliers: dict[str, Any] | None = None
) -> nn.Module:
    return with_multipliers(MLP(d_model, width, bias, joined="gate_up" if joined else None), multipliers)


@register_mlp("gelu")
def gelu_mlp(d_model: int, width: int, bias: bool = False) -> nn.Module:
    return MLP(d_model, width, bias, "gelu")


@register_mlp("relu2")
def relu2_mlp(d_model: int, width: int, bias: bool = False) -> nn.Module:
    return MLP(d_model, width, bias, "relu2")
