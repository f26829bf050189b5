"""mamba-ssm's fused functions: all that a mixer does after its input projection."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..linear import linear
from ..norm import rms_norm
from ..runtime import check_floats, check_rank
from .conv import causal_conv1d_fn
from .norm import rmsnorm_fn
from .scan import selective_scan_fn
from .ssd import mamba_chunk_scan_combined


def mamba_inner_fn(
    xz: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, x_proj_weight: Tensor, delta_proj_weight: Tensor,
    out_proj_weight: Tensor, out_proj_bias: Tensor | None, A: Tensor, B: Tensor | None = None, C: Tensor | None = None,
    D: Tensor | None = None, delta_bias: Tensor | None = None, B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None, delta_softplus: bool = True, checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None, c_rms_weight: Tensor | None = None, dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:  # fmt: skip
    """Mamba's. xz: (b, 2d, l). conv1d_weight: (d, 1, w). The result: (b, l, model width).

    `x_proj_weight` gives the low-rank Δ, then B and C unless they are passed. `checkpoint_lvl` changes no value.
    """
    check_rank("xz", xz, "b", "2d", "l")
    rank, n = check_rank("delta_proj_weight", delta_proj_weight, "d", "rank")[1], check_rank("A", A, "d", "n")[1]
    size = 2 * n if A.is_complex() else n
    if len(x_proj_weight) < (rows := rank + size * ((B is None) + (C is None))):
        raise ValueError(f"x_proj_weight needs {rows} rows for Δ, B and C, not {len(x_proj_weight)}")
    if checkpoint_lvl not in (0, 1):
        raise ValueError(f"checkpoint_lvl must be 0 or 1, not {checkpoint_lvl}")

    def normed(v: Tensor, weight: Tensor | None) -> Tensor:
        return v if weight is None else rms_norm(v, weight, eps=b_c_dt_rms_eps)

    def factor(name: str, given: Tensor | None, v: Tensor, bias: Tensor | None, weight: Tensor | None) -> Tensor:
        if given is None:  # (b, l, n) -> (b, n, l), or if complex (b, l, 2n) -> (b, n, 2l)
            v = normed(v if bias is None else v + bias, weight)
            return torch.unflatten(v, 2, (n, -1)).transpose(1, 2).flatten(2)
        if bias is not None or weight is not None:
            raise ValueError(f"{name}_proj_bias and {name.lower()}_rms_weight need {name}=None")
        return given

    x, z = xz.chunk(2, 1)
    x = cast(Tensor, causal_conv1d_fn(x, conv1d_weight.squeeze(1), conv1d_bias, activation="silu"))
    projected = linear(x.mT, x_proj_weight)
    delta = normed(linear(projected[..., :rank], delta_proj_weight), dt_rms_weight)
    B = factor("B", B, projected[..., rank : rank + size], B_proj_bias, b_rms_weight)
    C = factor("C", C, projected[..., -size:], C_proj_bias, c_rms_weight)
    y, _ = selective_scan_fn(x, delta.mT, A, B, C, D, z, delta_bias, delta_softplus, return_last_state=True)
    return linear(y.mT, out_proj_weight, out_proj_bias)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, dt_bias: Tensor, A: Tensor, D: Tensor,
    chunk_size: int, initial_states: Tensor | None = None, seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf), return_final_states: bool = False, activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None, rmsnorm_eps: float = 1e-6, outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None, headdim: int | None = None, ngroups: int = 1, norm_before_gate: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Mamba-2's. zxbcdt: (b, l, 2m + hp + (hp + 2gn) + h), for a gated MLP of any width m, then z, xBC and dt.

    conv1d_weight: (hp + 2gn, w). D: (h, p), or (h) with `headdim`. States are SSD's, (b, h, p, n).
    Before `outproj_weight` the result is (b, l, m + hp).
    """
    if headdim is None and D.dim() != 2:
        raise ValueError("headdim is needed unless D has shape (h, p)")
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError("outproj_bias needs outproj_weight")
    heads, p = check_rank("A", A, "h")[0], headdim or D.shape[1]
    d, mixed = heads * p, check_rank("conv1d_weight", conv1d_weight, "hp + 2gn", "w")[0]
    if ngroups < 1 or mixed < d or (mixed - d) % (2 * ngroups):
        raise ValueError(f"conv1d_weight has {mixed} rows, which is not {d} for x plus B and C with ngroups={ngroups}")
    batch, length, width = check_rank("zxbcdt", zxbcdt, "b", "l", "columns")
    m = max(width - d - mixed - heads, 0) // 2
    check_floats(zxbcdt.device, zxbcdt=(zxbcdt, (batch, length, 2 * m + d + mixed + heads)))

    mlp_gate, mlp, z, xBC, dt = zxbcdt.split([m, m, d, mixed, heads], 2)
    xBC = cast(Tensor, causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation)).mT
    x, BC = xBC.split([d, mixed - d], 2)
    B, C = BC.unflatten(2, (2, ngroups, -1)).unbind(2)
    y, state = mamba_chunk_scan_combined(
        x.unflatten(2, (heads, p)), dt, A, B, C, chunk_size, D, None, dt_bias, initial_states, seq_idx,
        dt_softplus=True, dt_limit=dt_limit, return_final_states=True,
    )  # fmt: skip
    if rmsnorm_weight is None:
        y = y.flatten(2) * F.silu(z)
    else:
        y = rmsnorm_fn(y.flatten(2), rmsnorm_weight, None, z, rmsnorm_eps, d // ngroups, norm_before_gate)
    if m:
        y = torch.cat([mlp * F.silu(mlp_gate), y], 2)
    if outproj_weight is not None:
        y = linear(y, outproj_weight, outproj_bias)
    return (y, state) if return_final_states else y
