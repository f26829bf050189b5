"""TTT-Linear (Sun et al. 2024): the state is a linear model that takes a gradient step on each token it reads.

A head has K channels. The layer is the authors' for their Mamba backbone, where q and k share a projection.

    q, k = two convolutions of one linear map of x        v = a linear map of x        all (K)
    η = learning_rate·sigmoid(a linear map of x) / K      one for each head
    f(u) = u + LayerNorm(Wᵀu + b)                         W (K, K), b (K)
    W, b = W, b − η·∇ ½‖f(k) − v‖²
    y = out_proj(LayerNorm(f(q) of all heads) ⊙ gelu(a linear map of x))

W and b start each document from the weights W₀ and b₀. The state holds how far they have moved, so it starts at zero.

The authors take the gradients of 16 tokens at one W, for the sake of a GPU's matmuls. This is their online form, with a
mini-batch of 1, so it has neither the RoPE nor the step sizes that they give to the places within a mini-batch.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import count_heads
from .errors import ModelError
from .layers import Attention, CausalConv1d, Context, LayerNorm, Linear, Mixer, recurrence, register_mixer
from .mixer_parts import ConvState, init_normal, size_option
from .state import state_bytes

EPSILON = 1e-6  # of every norm


def _standardise(z: Tensor) -> tuple[Tensor, Tensor]:
    """z with mean 0 and variance 1, and the factor that scaled it."""
    centred = z - z.mean()
    factor = (centred.square().mean() + EPSILON).rsqrt()
    return centred * factor, factor


@recurrence
def ttt_linear(
    moved: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, eta: Tensor, *, W0: Tensor, b0: Tensor,
    gain: Tensor, shift: Tensor,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:  # fmt: skip
    """dW, W0 (K, K); eta (); the rest (K). `gain` and `shift` are the inner norm's."""
    dW, db = moved
    z, factor = _standardise(k @ (W0 + dW) + b0 + db)
    error = gain * (k + gain * z + shift - v)  # the loss's gradient with respect to z
    step = eta * factor * (error - error.mean() - z * (error * z).mean())  # and to Wᵀk + b, times η
    dW, db = dW - torch.outer(k, step), db - step
    return q + gain * _standardise(q @ (W0 + dW) + b0 + db)[0] + shift, (dW, db)


@register_mixer("ttt_linear")
class TTTLinear(Mixer):
    """The state is the convolution's, W − W₀, (batch, heads, K, K), and b − b₀, (batch, heads, K)."""

    context_parallel = True

    def __init__(self, d_model: int, head_dim: int = 32, d_conv: int = 4, learning_rate: float = 1.0) -> None:
        super().__init__()
        self.heads, self.K = count_heads(d_model, head_dim, "head_dim"), size_option("head_dim", head_dim, least=2)
        self.learning_rate = learning_rate
        if not 0 < self.learning_rate < math.inf:
            raise ModelError(f"learning_rate must be positive and finite, not {learning_rate}")
        self.qk_proj, self.v_proj = (Linear(d_model, d_model, bias=False) for _ in range(2))
        self.conv = CausalConv1d(2 * d_model, size_option("d_conv", d_conv), activation=None)
        self.eta_proj = Linear(d_model, self.heads)
        self.W0 = nn.Parameter(0.02 * torch.randn(self.heads, self.K, self.K))
        self.b0, self.shift = (nn.Parameter(torch.zeros(self.heads, self.K)) for _ in range(2))
        self.gain = nn.Parameter(torch.ones(self.heads, self.K))
        self.norm = LayerNorm(d_model, eps=EPSILON)
        self.gate_proj, self.out_proj = (Linear(d_model, d_model, bias=False) for _ in range(2))
        self.roles = {"W0": "recurrence", "b0": "recurrence", "gain": "vector", "shift": "vector"}
        init_normal(self, std=0.02, kinds=(nn.Linear,))

    def forward(self, x: Tensor, state: ConvState, context: Context) -> tuple[Tensor, ConvState]:
        shared = self.qk_proj(x)
        qk, conv = self.conv(torch.cat((shared, shared), -1), state[0], context)
        q, k, v = (part.unflatten(-1, (self.heads, self.K)) for part in (*qk.chunk(2, -1), self.v_proj(x)))
        eta = self.eta_proj(x).sigmoid() * (self.learning_rate / self.K)
        weights = dict(W0=self.W0, b0=self.b0, gain=self.gain, shift=self.shift)
        o, moved = ttt_linear(state[1], q, k, v, eta, **weights, context=context)
        gate = F.gelu(self.gate_proj(x), approximate="tanh")
        return self.out_proj(self.norm(o.flatten(2)) * gate), ConvState(conv, moved)

    def start_from(self, attention: Attention) -> None:
        """Take the projections of the attention that this replaces in a converted model."""
        _, k, v, out = attention.matrices(self.heads, self.K, self.K)  # queries and keys share one matrix here
        for layer, matrix in ((self.qk_proj, k), (self.v_proj, v), (self.out_proj, out)):
            layer.weight.copy_(matrix)
        self.conv.start_as_identity()

    def zero_state(self, batch: int, device: torch.device) -> ConvState:
        moved = torch.zeros(batch, *self.W0.shape, device=device), torch.zeros(batch, *self.b0.shape, device=device)
        return ConvState(self.conv.zero_state(batch, device), moved)

    def flops_per_token(self, length: int) -> float:
        """W is read by the key, written, and read by the query. The count of the matrices already has it once."""
        return super().flops_per_token(length) + 2 * 6 * self.W0.numel()

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """Every rank gets q, k, v and η for all tokens."""
        return state_bytes(self.blank_state.conv) + length * self.heads * (3 * self.K + 1) * itemsize
