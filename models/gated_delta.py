"""Gated DeltaNet's mixer (Yang, Kautz and Hatamizadeh 2025), with the layout and the weight names of Qwen3.5.

There are Hk key heads of K channels and Hv value heads of V channels, and W = d_conv. Each token x goes through

    q, k, v = silu(conv1d(in_proj_qkv(x)))       causal, over the last W tokens: (Hk, K), (Hk, K) and (Hv, V)
    α = exp(−exp(A_log)·softplus(in_proj_a(x) + dt_bias))      (Hv)
    β = max_beta·sigmoid(in_proj_b(x))           (Hv)

and then each value head computes, with q and k scaled to length 1,

    S = α·S                                      (K, V)
    S = S + β·k·(v − Sᵀk)ᵀ
    o = Sᵀq / √K                                 (V)

The output is out_proj(norm(o)⊙silu(in_proj_z(x))).
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.norm import rms_norm
from ..kernels.pointwise import gated
from ..kernels.runtime import compute_dtype, widened
from .config import build_config, count_heads, require_multiple, require_positive
from .errors import ModelError
from .layers import Attention, CausalConv1d, Context, Linear, Mixer, register_mixer
from .layers.mixer import matrix_flops
from .layers.scans import run_delta_rule
from .mamba import SSMState, init_step_bias

L2_EPSILON = 1e-6  # added to the squared length of a query or key


@dataclass(frozen=True)
class GatedDeltaConfig:
    d_model: int
    key_dim: int
    key_heads: int
    value_dim: int
    value_heads: int  # adjacent ones share a key head
    d_conv: int = 4
    norm_epsilon: float = 1e-6
    max_beta: float = 1.0  # past 1 a write can flip the sign of what a key held, which parity needs

    def __post_init__(self) -> None:
        require_positive(self, "d_model", "key_dim", "key_heads", "value_dim", "value_heads", "d_conv")
        require_positive(self, "norm_epsilon", or_zero=True)
        require_multiple(self, "value_heads", "key_heads")
        if not 0 < self.max_beta <= 2:
            raise ModelError(f"max_beta must be positive and at most 2, or the state explodes; not {self.max_beta}")

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        """The channels of q, k and v, which pass through the convolution together."""
        return 2 * self.key_width + self.value_width


class HeadNorm(nn.Module):
    """The norm of each head, times silu(gate). The heads share a weight."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated(rms_norm(x, self.weight, eps=self.eps), gate)


class GatedDeltaMixer(Mixer):
    """Its state is the last W − 1 inputs of the convolution, and S, (batch, Hv, K, V)."""

    fixed_state = context_parallel = True

    def __init__(self, config: GatedDeltaConfig) -> None:
        super().__init__()
        self.config = c = config
        self.in_proj_qkv = Linear(c.d_model, c.conv_width, bias=False)
        self.in_proj_z = Linear(c.d_model, c.value_width, bias=False)
        self.in_proj_b = Linear(c.d_model, c.value_heads, bias=False)
        self.in_proj_a = Linear(c.d_model, c.value_heads, bias=False)
        self.conv1d = CausalConv1d(c.conv_width, c.d_conv, bias=False)
        self.dt_bias = nn.Parameter(torch.empty(c.value_heads))
        self.A_log = nn.Parameter(torch.empty(c.value_heads))
        self.norm = HeadNorm(c.value_dim, c.norm_epsilon)
        self.out_proj = Linear(c.value_width, c.d_model, bias=False)
        if not self.A_log.is_meta:
            init_decay(self.A_log.detach(), self.dt_bias.detach())

    def forward(self, x: Tensor, state: SSMState, context: Context) -> tuple[Tensor, SSMState]:
        c = self.config
        conv, S = (None, None) if context.fresh else state
        qkv, conv = self.conv1d(self.in_proj_qkv(x), conv, context)
        qk, v = qkv.split([2 * c.key_width, c.value_width], dim=-1)
        q, k = _unit_length(qk, c.key_dim).unflatten(-1, (2, c.key_heads, c.key_dim)).unbind(2)
        v = v.unflatten(-1, (c.value_heads, c.value_dim))
        log_decay, beta = self.log_decay(x, state, context), c.max_beta * widened(self.in_proj_b(x)).sigmoid()
        o, S = run_delta_rule(q, k, v, log_decay, beta, S, context)
        return self.out_proj(self.norm(o, self.in_proj_z(x).view_as(o)).flatten(2)), SSMState(conv, S)

    def start_from(self, attention: Attention) -> None:
        """Take the projections of the attention that this replaces in a converted model."""
        c = self.config
        q, k, _, _ = attention.matrices(c.key_heads, c.key_dim, c.value_dim)
        _, _, v, out = attention.matrices(c.value_heads, c.key_dim, c.value_dim)
        self.in_proj_qkv.weight.copy_(torch.cat((q, k, v)))
        self.out_proj.weight.copy_(out)
        self.conv1d.start_as_identity()

    def log_decay(self, x: Tensor, state: SSMState, context: Context) -> Tensor:
        wide = compute_dtype(self.A_log)
        return -self.A_log.to(wide).exp() * F.softplus(self.in_proj_a(x).to(wide) + self.dt_bias)

    def zero_state(self, batch: int, device: torch.device) -> SSMState:
        c = self.config
        conv = torch.zeros(batch, c.conv_width, c.d_conv - 1, device=device)
        return SSMState(conv, conv.new_zeros(batch, c.value_heads, c.key_dim, c.value_dim))

    def flops_per_token(self, length: int) -> float:
        """The rule counts as the least that it needs: reading the state by key, writing it, and reading it by query."""
        return matrix_flops(self) + 3 * 6 * self.config.value_width * self.config.key_dim

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """A head's decay is a matrix."""
        return super().shared_bytes(length, itemsize) + 4 * self.config.value_heads * self.config.key_dim**2


def _unit_length(x: Tensor, size: int) -> Tensor:
    """Each run of `size` channels scaled to length 1, which is a root mean square of 1/√size."""
    scale = x.new_full(x.shape[-1:], size**-0.5, dtype=compute_dtype(x))
    return rms_norm(x, scale, eps=L2_EPSILON / size, groups=x.shape[-1] // size)


def init_decay(A_log: Tensor, dt_bias: Tensor) -> None:
    """The authors' choice: rates uniform in (0, 16], and step sizes log-uniform in [0.001, 0.1]."""
    A_log.copy_((16 * (1 - torch.rand_like(A_log, dtype=torch.float32))).log())  # in float32 and never 0, so finite
    init_step_bias(dt_bias, 0.001, 0.1, 1e-4)


@register_mixer("gated_delta")
def gated_delta(d_model: int, key_dim: int = 32, key_heads: int | None = None, **options: Any) -> Mixer:
    """`options` are fields of `GatedDeltaConfig`. By default the keys fill `d_model`, and the values are like them."""
    key_heads = count_heads(d_model, key_dim, "key_dim") if key_heads is None else key_heads
    sizes = dict(d_model=d_model, key_dim=key_dim, key_heads=key_heads, value_dim=key_dim, value_heads=key_heads)
    return GatedDeltaMixer(build_config(GatedDeltaConfig, sizes | options))
