"""Kimi Delta Attention (Kimi Team 2025): the gated delta rule with a decay for each key channel. A head has K channels.

q, k, v = silu(conv(linear maps of x)), with q and k then scaled to length 1
α = exp(−exp(A_log)·softplus(a map of x of low rank + dt_bias))      (K), with one A_log for each head
β = max_beta·sigmoid(a linear map of x)                              one for each head
S = diag(α)·S        S = S + βk (v − Sᵀk)ᵀ                           (K, K)
y = out_proj(RMSNorm(Sᵀq / √K) ⊙ sigmoid(a map of x of low rank))
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.runtime import widened
from .config import count_heads
from .layers import Attention, CausalConv1d, Context, Linear, Mixer, RMSNorm, linear_attention, register_mixer
from .mamba import init_step_bias
from .mixer_parts import ConvState, beta_option, init_normal, size_option, unit_length


@register_mixer("kda")
class KimiDeltaAttention(Mixer):
    """The state is the convolution's, and S, (batch, heads, K, K)."""

    context_parallel = True

    def __init__(self, d_model: int, head_dim: int = 32, d_conv: int = 4, max_beta: float = 1.0) -> None:
        super().__init__()
        self.heads, self.K = count_heads(d_model, head_dim, "head_dim"), size_option("head_dim", head_dim)
        self.max_beta = beta_option(max_beta)
        self.qkv_proj = Linear(d_model, 3 * d_model, bias=False)
        self.conv = CausalConv1d(3 * d_model, size_option("d_conv", d_conv), bias=False)
        self.beta_proj = Linear(d_model, self.heads, bias=False)
        self.decay_down, self.gate_down = (Linear(d_model, self.K, bias=False) for _ in range(2))
        self.decay_up, self.gate_up = (Linear(self.K, d_model, bias=False) for _ in range(2))
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(self.heads)), nn.Parameter(torch.empty(d_model))
        self.norm, self.out_proj = RMSNorm(self.K), Linear(d_model, d_model, bias=False)
        self.roles = {"A_log": "recurrence", "dt_bias": "recurrence"}
        init_normal(self, std=0.02)
        if not self.A_log.is_meta:
            self.A_log.detach().uniform_(1, 16).log_()
            init_step_bias(self.dt_bias.detach(), 0.001, 0.1, 1e-4)

    def forward(self, x: Tensor, state: ConvState, context: Context) -> tuple[Tensor, ConvState]:
        (conv, S), by_head = state, (self.heads, self.K)
        qkv, conv = self.conv(self.qkv_proj(x), conv, context)
        q, k, v = qkv.unflatten(-1, (3, *by_head)).unbind(2)
        q, k = unit_length(q) * self.K**-0.5, unit_length(k)
        beta = self.max_beta * widened(self.beta_proj(x)).sigmoid()[..., None]
        log_decay = self.log_decay(x, state, context).unflatten(-1, by_head)
        o, S = linear_attention(q, k, beta * v, log_decay, S, erase=beta * k, context=context)
        gate = self.gate_up(self.gate_down(x)).sigmoid()
        return self.out_proj(self.norm(o).flatten(2).to(x.dtype) * gate), ConvState(conv, S)

    def start_from(self, attention: Attention) -> None:
        """Take the projections of the attention that this replaces in a converted model."""
        *qkv, out = attention.matrices(self.heads, self.K, self.K)
        self.qkv_proj.weight.copy_(torch.cat(qkv))
        self.out_proj.weight.copy_(out)
        self.conv.start_as_identity()

    def log_decay(self, x: Tensor, state: ConvState, context: Context) -> Tensor:
        step = F.softplus(widened(self.decay_up(self.decay_down(x))) + self.dt_bias)
        return (-widened(self.A_log).exp()[:, None] * step.view(*x.shape[:2], self.heads, self.K)).flatten(2)

    def zero_state(self, batch: int, device: torch.device) -> ConvState:
        S = torch.zeros(batch, self.heads, self.K, self.K, device=device)
        return ConvState(self.conv.zero_state(batch, device), S)

    def flops_per_token(self, length: int) -> float:
        """The state is read by the key, written, and read by the query."""
        return super().flops_per_token(length) + 3 * 6 * self.heads * self.K**2

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """A segment also sends the matrix that it multiplies each head's state by."""
        return super().shared_bytes(length, itemsize) + 4 * self.heads * self.K**2
