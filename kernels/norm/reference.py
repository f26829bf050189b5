"""RMSNorm in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import compute_dtype


def rms_norm(
    x: Tensor, weight: Tensor, residual: Tensor | None, gate: Tensor | None, eps: float, groups: int
) -> tuple[Tensor, Tensor]:
    """The normalised x + residual, and that sum."""
    dtype = compute_dtype(x, weight, residual, gate)
    total = x if residual is None else x + residual
    v = total.to(dtype) if gate is None else total.to(dtype) * F.silu(gate.to(dtype))
    v = v.unflatten(-1, (groups, x.shape[-1] // groups))
    v = v * torch.rsqrt(v.square().mean(-1, keepdim=True) + eps)
    return (v.flatten(-2) * weight).to(x.dtype), total
