"""The mLSTM (Beck et al. 2024), in the layer of xLSTM 7B (Beck et al. 2025). A head has K key and V value channels.

    q, k, v, g = linear maps of x
    i = exp(cap(a linear map of x))     f = sigmoid(cap(a linear map of x))     one of each for a head
    C = f·C + i·k vᵀ    (K, V)          n = f·n + i·k    (K)
    h = Cᵀq / max(|n·q|, 1), with q divided by √K
    y = out_proj(LayerNorm(h) ⊙ sigmoid(g))

Here cap(z) = 15·tanh(z / 15). It keeps i below 3.3 million, which float32 holds with ease, so the state needs none of
the authors' rescaling by a running maximum, which does not change h. They also scale the first `out_proj` by the
model's depth; a mixer does not know that, so here it starts like the other matrices.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.runtime import widened
from .config import count_heads
from .layers import Attention, Context, Linear, Mixer, linear_attention, register_mixer
from .mixer_parts import HeadLayerNorm, init_normal, size_option

CAP = 15


@register_mixer("mlstm")
class MLSTM(Mixer):
    """The state is (batch, heads, K, V + 1): C, and n as its last column."""

    context_parallel = True

    def __init__(self, d_model: int, head_dim: int = 32, key_dim: int | None = None) -> None:
        super().__init__()
        self.heads, self.V = count_heads(d_model, head_dim, "head_dim"), size_option("head_dim", head_dim, least=2)
        self.K = size_option("key_dim", self.V // 2 if key_dim is None else key_dim)
        self.q_proj, self.k_proj = (Linear(d_model, self.heads * self.K, bias=False) for _ in range(2))
        self.v_proj, self.gate_proj, self.out_proj = (Linear(d_model, d_model, bias=False) for _ in range(3))
        self.input_proj, self.forget_proj = (Linear(d_model, self.heads, bias=False) for _ in range(2))
        self.input_bias = nn.Parameter(torch.full((self.heads,), -10.0))
        self.forget_bias = nn.Parameter(torch.linspace(3, 6, self.heads))
        self.norm = HeadLayerNorm(d_model, eps=1e-6)
        self.roles = {"input_bias": "recurrence", "forget_bias": "recurrence"}
        init_normal(self, std=(2 / (5 * d_model)) ** 0.5)
        for gate in (self.input_proj, self.forget_proj, self.gate_proj):
            nn.init.zeros_(gate.weight)

    def forward(self, x: Tensor, state: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        q, k, v = (widened(proj(x)).unflatten(-1, (self.heads, -1)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        i = _capped(self.input_proj(x), self.input_bias).exp()[..., None]
        written, log_f = torch.cat((i * v, i), -1), self.log_decay(x, state, context)
        o, state = linear_attention(q * self.K**-0.5, k, written, log_f, state, context=context)
        h = o[..., :-1] / o[..., -1:].abs().clamp(min=1)
        return self.out_proj(self.norm(h).to(x.dtype) * self.gate_proj(x).sigmoid()), state

    def start_from(self, attention: Attention) -> None:
        """Take the projections of the attention that this replaces in a converted model."""
        layers = self.q_proj, self.k_proj, self.v_proj, self.out_proj
        for layer, matrix in zip(layers, attention.matrices(self.heads, self.K, self.V), strict=True):
            layer.weight.copy_(matrix)

    def log_decay(self, x: Tensor, state: Tensor, context: Context) -> Tensor:
        return F.logsigmoid(_capped(self.forget_proj(x), self.forget_bias))

    def zero_state(self, batch: int, device: torch.device) -> Tensor:
        return torch.zeros(batch, self.heads, self.K, self.V + 1, device=device)

    def flops_per_token(self, length: int) -> float:
        """The state is written once and read once."""
        return super().flops_per_token(length) + 2 * 6 * self.heads * self.K * (self.V + 1)

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """A segment also sends how much each head decayed."""
        return super().shared_bytes(length, itemsize) + 4 * self.heads


def _capped(gate: Tensor, bias: Tensor) -> Tensor:
    return CAP * ((widened(gate) + bias) / CAP).tanh()
