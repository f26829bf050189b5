"""Gated DeltaProduct (Siems, Carstensen, Zela, Hutter, Pontil and Grazzi 2025): R steps of the delta rule a token.

    q, k₁ … k_R, v₁ … v_R = silu(conv(linear maps of x)), each (K), with q and the keys then scaled to length 1
    α = exp(−exp(A_log)·softplus(a linear map of x + dt_bias))      one for each head
    βᵢ = max_beta·sigmoid(a linear map of x)                        one for each head and step
    S = α·S, and then for i = 1 … R:  S = S + βᵢkᵢ (vᵢ − Sᵀkᵢ)ᵀ     (K, K)
    y = out_proj(RMSNorm(Sᵀq / √K) ⊙ silu(a linear map of x))

With β = 2 a step is a reflection, and two of them are a rotation. Values are as wide as keys, as in `gated_delta`;
flash-linear-attention's layer makes them twice as wide by default.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.pointwise import gated
from ..kernels.runtime import widened
from .config import count_heads
from .errors import ModelError
from .gated_delta import init_decay
from .layers import Attention, CausalConv1d, Context, Linear, Mixer, RMSNorm, recurrence, register_mixer
from .mixer_parts import ConvState, beta_option, init_normal, size_option, unit_length
from .state import state_bytes

MAX_STEPS = 16  # the kernel has code for each step


@recurrence
def delta_product(S: Tensor, v: Tensor, q: Tensor, k: Tensor, beta: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """S (K, K); v, k (R, K); q (K); beta (R); decay ()."""
    S = decay * S
    for i in range(len(k)):
        S = S + torch.outer(k[i], beta[i] * (v[i] - k[i] @ S))
    return q @ S, S


@register_mixer("delta_product")
class DeltaProduct(Mixer):
    """The state is the convolution's, and S, (batch, heads, K, K)."""

    context_parallel = True

    def __init__(
        self, d_model: int, head_dim: int = 32, steps: int = 2, d_conv: int = 4, max_beta: float = 2.0
    ) -> None:
        super().__init__()
        self.heads, self.K = count_heads(d_model, head_dim, "head_dim"), size_option("head_dim", head_dim)
        self.R, self.max_beta = size_option("steps", steps), beta_option(max_beta)
        if self.R > MAX_STEPS:
            raise ModelError(f"steps must be at most {MAX_STEPS}, not {steps}")
        width = (1 + 2 * self.R) * d_model  # for each head q, the R keys and the R values
        self.qkv_proj = Linear(d_model, width, bias=False)
        self.conv = CausalConv1d(width, size_option("d_conv", d_conv), bias=False)
        self.beta_proj = Linear(d_model, self.heads * self.R, bias=False)
        self.decay_proj = Linear(d_model, self.heads, bias=False)
        self.A_log, self.dt_bias = (nn.Parameter(torch.empty(self.heads)) for _ in range(2))
        self.gate_proj, self.out_proj = (Linear(d_model, d_model, bias=False) for _ in range(2))
        self.norm = RMSNorm(self.K)
        self.roles = {"A_log": "recurrence", "dt_bias": "recurrence"}
        init_normal(self, std=0.02)
        if not self.A_log.is_meta:
            init_decay(self.A_log.detach(), self.dt_bias.detach())

    def forward(self, x: Tensor, state: ConvState, context: Context) -> tuple[Tensor, ConvState]:
        conv, S = state
        qkv, conv = self.conv(self.qkv_proj(x), conv, context)
        q, k, v = qkv.unflatten(-1, (self.heads, -1, self.K)).split([1, self.R, self.R], 3)
        q, k = unit_length(q.squeeze(3)) * self.K**-0.5, unit_length(k)
        beta = self.max_beta * widened(self.beta_proj(x)).sigmoid().unflatten(-1, (self.heads, self.R))
        o, S = delta_product(S, v, q, k, beta, self.log_decay(x, state, context).exp(), context=context)
        return self.out_proj(gated(self.norm(o).flatten(2), self.gate_proj(x))), ConvState(conv, S)

    def start_from(self, attention: Attention) -> None:
        """Take the projections of the attention that this replaces in a converted model."""
        *qkv, out = attention.matrices(self.heads, self.K, self.K)
        q, k, v = (matrix.unflatten(0, (self.heads, self.K)) for matrix in qkv)
        self.qkv_proj.weight.copy_(torch.cat([q, *[k] * self.R, *[v] * self.R], 1).flatten(0, 1))
        self.out_proj.weight.copy_(out)
        self.conv.start_as_identity()

    def log_decay(self, x: Tensor, state: ConvState, context: Context) -> Tensor:
        return -widened(self.A_log).exp() * F.softplus(widened(self.decay_proj(x)) + self.dt_bias)

    def zero_state(self, batch: int, device: torch.device) -> ConvState:
        S = torch.zeros(batch, self.heads, self.K, self.K, device=device)
        return ConvState(self.conv.zero_state(batch, device), S)

    def flops_per_token(self, length: int) -> float:
        """Each step reads the state and writes it, and the query reads it once."""
        return super().flops_per_token(length) + (2 * self.R + 1) * 6 * self.heads * self.K**2

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """Every rank gets all of the step's arguments, of which only the values are not float32."""
        per_head = itemsize * self.R * self.K + 4 * (1 + self.R) * (self.K + 1)
        return state_bytes(self.blank_state.conv) + length * self.heads * per_head
