"""Norms. `norm(x)` is the normalised x; `norm(x, residual)` is the normalised x + residual, and that sum."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from ...kernels.norm import add_rms_norm, rms_norm
from ...kernels.pointwise import gated
from ...kernels.runtime import widened
from .recompute import recomputable


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return rms_norm(x, self.weight, eps=self.eps)
        return add_rms_norm(x, residual, self.weight, eps=self.eps)


class ZeroCenteredRMSNorm(nn.Module):
    """Scales by 1 + weight. The sum is never stored, since 16 bits would round most of the weight away."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        scale = 1 + widened(self.weight)
        return rms_norm(x, scale, eps=self.eps) if residual is None else add_rms_norm(x, residual, scale, eps=self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return super().forward(x)
        total = x + residual
        weight, bias = self.weight.to(total.dtype), self.bias.to(total.dtype)
        return layer_norm(total, self.normalized_shape, weight, bias, self.eps).to(x.dtype), total


class GatedRMSNorm(nn.Module):
    """The RMSNorm of x·silu(gate). The channels form `groups` equal groups, which are normalised separately."""

    def __init__(self, width: int, eps: float, groups: int) -> None:
        super().__init__()
        self.eps, self.groups = eps, groups
        self.weight = nn.Parameter(torch.ones(width))

    @recomputable
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps, gate=gate, groups=self.groups)


class GateAfterNorm(GatedRMSNorm):
    """The RMSNorm of x, times silu(gate)."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated(rms_norm(x, self.weight, eps=self.eps, groups=self.groups), gate)


class GateAlone(nn.Module):
    """x·silu(gate), in the place of a gated norm."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated(x, gate)
