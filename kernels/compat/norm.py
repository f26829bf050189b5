"""mamba-ssm's two families of norms, whose names differ by an underscore.

`layernorm_fn` and `rmsnorm_fn` take a gate, as inside Mamba-2. `layer_norm_fn` and `rms_norm_fn` add a residual, as
between blocks. Inputs are (..., d), weights and biases (d), and results have the type of x.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from ..norm import add_rms_norm, rms_norm
from ..runtime import check_floats, check_rank, widened


def layernorm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor | None = None, eps: float = 1e-6,
    group_size: int | None = None, norm_before_gate: bool = True, is_rms_norm: bool = False,
) -> Tensor:  # fmt: skip
    """norm(x)·silu(z) with `norm_before_gate`, else norm(x·silu(z)), over each run of `group_size` columns."""
    width = check_rank("x", x, "...", "d")[-1]
    check_floats(x.device, bias=(bias, (width,)), z=(z, x.shape))
    if group_size is not None and (group_size < 1 or width % group_size):
        raise ValueError(f"group_size must divide the width of {width}, and {group_size} does not")
    groups = width // group_size if group_size else 1
    before, after = (None, z) if norm_before_gate else (z, None)
    if is_rms_norm and bias is None and after is None:
        return rms_norm(x, weight, eps=eps, gate=before, groups=groups)
    v = _gated(widened(x), before).unflatten(-1, (groups, -1))
    centred = v if is_rms_norm else v - v.mean(-1, keepdim=True)
    y = rms_norm(centred.flatten(-2), weight, eps=eps, groups=groups)
    return _gated(y if bias is None else y + bias, after).to(x.dtype)


def rmsnorm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor | None = None, eps: float = 1e-6,
    group_size: int | None = None, norm_before_gate: bool = True,
) -> Tensor:  # fmt: skip
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm=True)


def layer_norm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, x1: None = None,
    weight1: None = None, bias1: None = None, eps: float = 1e-6, dropout_p: float = 0.0, rowscale: None = None,
    prenorm: bool = False, residual_in_fp32: bool = False, is_rms_norm: bool = False, return_dropout_mask: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """norm(dropout(x) + residual), and with `prenorm` that sum too.

    The sum keeps the residual's type. `residual_in_fp32` chooses it for the first block, which has no residual.
    """
    extras = dict(x1=x1, weight1=weight1, bias1=bias1, rowscale=rowscale, return_dropout_mask=return_dropout_mask)
    if given := [name for name, value in extras.items() if value is not None and value is not False]:
        raise ValueError(f"the norms do not support {', '.join(given)}")
    check_floats(x.device, residual=(residual, x.shape))
    x = F.dropout(x, dropout_p) if dropout_p else x
    if is_rms_norm and bias is None and residual is not None:
        y, total = add_rms_norm(x, residual, weight, eps=eps)
    else:
        total = x if residual is None else x + residual
        y = layernorm_fn(total, weight, bias, eps=eps, is_rms_norm=is_rms_norm).to(x.dtype)
    dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
    return (y, total.to(dtype)) if prenorm else y


def rms_norm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, x1: None = None,
    weight1: None = None, bias1: None = None, eps: float = 1e-6, dropout_p: float = 0.0, rowscale: None = None,
    prenorm: bool = False, residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32, True,
        return_dropout_mask,
    )  # fmt: skip


class _Affine(nn.Module):
    """A norm's parameters."""

    def __init__(self, size: int, eps: float, bias: bool, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty_like(self.weight)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class RMSNorm(_Affine):
    """`rms_norm_fn` as a module."""

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, False, device, dtype)
        self.dropout_p = dropout_p

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, dropout_p=self.dropout_p * self.training,
            prenorm=prenorm, residual_in_fp32=residual_in_fp32,
        )  # fmt: skip


class LayerNorm(_Affine):
    """`layernorm_fn` as a module."""

    rms = False

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, norm_before_gate: bool = True,
        device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, not self.rms, device, dtype)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return layernorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate, self.rms)


class RMSNormGated(LayerNorm):
    """`rmsnorm_fn` as a module: mamba-ssm's second `RMSNorm`, by the name that its models import it as."""

    rms = True


def _gated(x: Tensor, z: Tensor | None) -> Tensor:
    return x if z is None else x * F.silu(z.to(x.dtype))
