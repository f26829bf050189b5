"""The sLSTM (Beck et al. 2024): an LSTM with an exponential input gate. A head has D channels, and every vector is (D).

    i, f = W·silu(conv(x)) + R·h + bias        z, o = W·x + R·h + bias        each gate has its own W and R, (D, D)
    c = sigmoid(f)·c + exp(i)·tanh(z)          n = sigmoid(f)·n + exp(i)
    h = sigmoid(o)·c / n
    y = LayerNorm(h), for each head

The state holds c and n divided by exp(m), where m is a running maximum, so that no exponential overflows. The layer has
no output projection, as its block's MLP follows. A mixer does not know its depth, so the forget gates start as those of
the authors' first block.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import count_heads
from .layers import CausalConv1d, Context, Mixer, recurrence, register_mixer
from .mixer_parts import ConvState, HeadLayerNorm, size_option
from .state import state_bytes

Cell = tuple[Tensor, Tensor, Tensor, Tensor]


@recurrence
def slstm(cell: Cell, gates: Tensor, *, R: Tensor, bias: Tensor) -> tuple[Tensor, Cell]:
    """h, c, n, m (D); gates, bias (4, D); R (4, D, D)."""
    h, c, n, m = cell
    i, f, z, o = (gates[g] + h @ R[g] + bias[g] for g in range(4))
    # An empty cell has nothing to keep. Its m of 0 must not count as a maximum, or a very negative i would give 0 / 0.
    kept = torch.where(n > 0, F.logsigmoid(f) + m, -math.inf)
    m = torch.maximum(kept, i)
    forget, write = (kept - m).exp(), (i - m).exp()
    c, n = forget * c + write * z.tanh(), forget * n + write
    h = o.sigmoid() * c / n
    return h, (h, c, n, m)


@register_mixer("slstm")
class SLSTM(Mixer):
    """The state is the convolution's, and h, c, n and m, each (batch, heads, D)."""

    context_parallel = True

    def __init__(self, d_model: int, head_dim: int = 32, d_conv: int = 4) -> None:
        super().__init__()
        self.heads, self.D = count_heads(d_model, head_dim, "head_dim"), size_option("head_dim", head_dim, least=2)
        self.conv = CausalConv1d(d_model, size_option("d_conv", d_conv))
        # The rows of W are those of the blocks for i, f, z and o of each head in turn.
        self.W = nn.Parameter(torch.randn(4 * d_model, self.D) * (2 / (5 * d_model)) ** 0.5)
        self.R = nn.Parameter(torch.zeros(self.heads, 4, self.D, self.D))
        self.bias = nn.Parameter(torch.zeros(self.heads, 4, self.D))
        self.bias.detach()[:, 1] = 5 - 12 * torch.linspace(0, 1, self.D) ** 0.3
        self.norm = HeadLayerNorm(d_model, eps=1e-5)
        self.roles = {"W": "matrix", "R": "recurrence", "bias": "recurrence"}

    def forward(self, x: Tensor, state: ConvState, context: Context) -> tuple[Tensor, ConvState]:
        smoothed, conv = self.conv(x, state[0], context)
        inputs = torch.stack([part.unflatten(-1, (self.heads, self.D)) for part in (smoothed, x)], 3)
        # Each of a head's two inputs feeds a pair of gates.
        pairs = torch.einsum("blhpd,hped->blhpe", inputs, self.W.view(self.heads, 2, 2 * self.D, self.D))
        gates = pairs.reshape(*x.shape[:2], self.heads, 4, self.D)
        h, cell = slstm(state[1], gates, R=self.R, bias=self.bias, context=context)
        return self.norm(h), ConvState(conv, cell)

    def zero_state(self, batch: int, device: torch.device) -> ConvState:
        cell = tuple(torch.zeros(batch, self.heads, self.D, device=device) for _ in range(4))
        return ConvState(self.conv.zero_state(batch, device), cell)

    def flops_per_token(self, length: int) -> float:
        return 6.0 * (self.W.numel() + self.R.numel() + self.conv.weight.numel())

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """Every rank gets the four gates' inputs for all tokens."""
        return state_bytes(self.blank_state.conv) + length * 4 * self.heads * self.D * itemsize
