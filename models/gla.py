"""Gated linear attention (Yang, Wang, Shen, Panda and Kim 2024). A head has keys of K channels and values of V.

    q, k, v, g = linear maps of x
    α = sigmoid(a map of x of low rank)^(1/16)      (K), a decay for each key channel
    S = diag(α)·S + k vᵀ                            (K, V)
    y = out_proj(RMSNorm(Sᵀq / √K) ⊙ silu(g))

As in the paper, keys are half as wide as values. Its models have 4 heads at any width; here `head_dim` sets the count.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.pointwise import gated
from ..kernels.runtime import widened
from .config import count_heads
from .layers import Attention, Context, Linear, Mixer, RMSNorm, linear_attention, register_mixer
from .mixer_parts import init_normal, size_option

TEMPERATURE = 16  # the root that is taken of the gate, so that a new layer forgets slowly


@register_mixer("gla")
class GatedLinearAttention(Mixer):
    """The state is S, (batch, heads, K, V)."""

    context_parallel = True

    def __init__(self, d_model: int, head_dim: int = 32, key_dim: int | None = None, gate_rank: int = 16) -> None:
        super().__init__()
        self.heads, self.V = count_heads(d_model, head_dim, "head_dim"), size_option("head_dim", head_dim)
        self.K = size_option("key_dim", max(1, self.V // 2) if key_dim is None else key_dim)
        keys, rank = self.heads * self.K, size_option("gate_rank", gate_rank)
        self.q_proj, self.k_proj = (Linear(d_model, keys, bias=False) for _ in range(2))
        self.v_proj, self.gate_proj = (Linear(d_model, d_model, bias=False) for _ in range(2))
        self.decay_down, self.decay_up = Linear(d_model, rank, bias=False), Linear(rank, keys, bias=False)
        self.decay_bias = nn.Parameter(torch.zeros(keys))
        self.norm, self.out_proj = RMSNorm(self.V), Linear(d_model, d_model, bias=False)
        self.roles = {"decay_bias": "recurrence"}
        init_normal(self, std=0.02)

    def forward(self, x: Tensor, state: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        parts = self.q_proj(x), self.k_proj(x), self.v_proj(x), self.gate_proj(x), self.log_decay(x, state, context)
        q, k, v, gate, log_decay = (part.unflatten(-1, (self.heads, -1)) for part in parts)
        o, state = linear_attention(q * self.K**-0.5, k, v, log_decay, state, context=context)
        return self.out_proj(gated(self.norm(o), gate).flatten(2)), state

    def start_from(self, attention: Attention) -> None:
        """Take the projections of the attention that this replaces in a converted model."""
        layers = self.q_proj, self.k_proj, self.v_proj, self.out_proj
        for layer, matrix in zip(layers, attention.matrices(self.heads, self.K, self.V), strict=True):
            layer.weight.copy_(matrix)

    def log_decay(self, x: Tensor, state: Tensor, context: Context) -> Tensor:
        return F.logsigmoid(widened(self.decay_up(self.decay_down(x))) + self.decay_bias) / TEMPERATURE

    def zero_state(self, batch: int, device: torch.device) -> Tensor:
        return torch.zeros(batch, self.heads, self.K, self.V, device=device)

    def flops_per_token(self, length: int) -> float:
        """The state is written once and read once."""
        return super().flops_per_token(length) + 2 * 6 * self.heads * self.K * self.V

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """A segment also sends how much each key channel decayed."""
        return super().shared_bytes(length, itemsize) + 4 * self.heads * self.K
