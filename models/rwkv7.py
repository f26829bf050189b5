"""RWKV-7's time mixing (Peng et al. 2025). A head has K channels, and every vector below is (K).

Each of r, k, v, w, a and g is a map of its own blend of x with the token before it. The last three maps have low rank.

    w = exp(−e^(−1/2)·sigmoid(…))       the decay, between 0.545 and 1
    a = sigmoid(…)                      the rate at which each channel is replaced
    κ = k ⊙ removal, scaled to length 1         k̃ = k ⊙ (1 + (a − 1) ⊙ replacement)
    S = (diag(w) − (a ⊙ κ) κᵀ)·S + k̃ vᵀ         (K, K)
    y = out_proj((LayerNorm(Sᵀr) + (r ⊙ bonus)·k̃ v) ⊙ g)

The transition has an eigenvalue near w − a, which is negative where a exceeds w, down to −0.455.

A mixer does not know its depth, so every layer is like the authors' first, which has no share of an earlier layer's
values, and starts as that of a model of one layer does.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..kernels.runtime import widened
from .config import count_heads
from .layers import Attention, Context, Linear, Mixer, recurrence, register_mixer
from .mixer_parts import ConvState, HeadLayerNorm, size_option, unit_length


@recurrence
def token_shift(previous: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return previous, x


@recurrence
def rwkv7(S: Tensor, v: Tensor, r: Tensor, k: Tensor, w: Tensor, kappa: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """S (K, K), and the rest (K)."""
    S = w[:, None] * S - torch.outer(a * kappa, kappa @ S) + torch.outer(k, v)
    return r @ S, S


class LowRank(nn.Module):
    """up(activation(down(x))). By default the rank is about `scale`·√width, as the authors suggest."""

    def __init__(self, width: int, rank: int | None, scale: float, activation: Callable[[Tensor], Tensor] | None):
        super().__init__()
        rank = max(32, 32 * round(scale * width**0.5 / 32)) if rank is None else size_option("rank", rank)
        self.down, self.up = Linear(width, rank, bias=False), Linear(rank, width, bias=False)
        self.activation = activation
        nn.init.zeros_(self.down.weight)
        _init_orthogonal(self.up, 0.1 * max(1, rank / width) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        low = self.down(x)
        return self.up(low if self.activation is None else self.activation(low))  # type: ignore[no-any-return]


@register_mixer("rwkv7")
class RWKV7(Mixer):
    """The state is the previous token, (batch, heads, K), and S, (batch, heads, K, K)."""

    context_parallel = True

    def __init__(self, d_model: int, head_dim: int = 32, rank: int | None = None) -> None:
        super().__init__()
        self.heads, self.K = count_heads(d_model, head_dim, "head_dim"), size_option("head_dim", head_dim, least=2)
        self.r_proj, self.k_proj, self.v_proj, self.out_proj = (Linear(d_model, d_model, bias=False) for _ in range(4))
        self.w_proj = LowRank(d_model, rank, 2.5 * self.K / 64, torch.tanh)
        self.a_proj = LowRank(d_model, rank, 2.5 * self.K / 64, None)
        self.g_proj = LowRank(d_model, rank, 5, torch.sigmoid)
        self.norm = HeadLayerNorm(d_model, eps=1e-5 * self.K, bias=True)
        for proj, gain in ((self.r_proj, 1), (self.k_proj, 0.1), (self.v_proj, 1)):
            _init_orthogonal(proj, gain)
        nn.init.zeros_(self.out_proj.weight)

        # The authors spread the first values over the channels by a ramp, and within each head by a signed square.
        ramp, place = torch.linspace(0, 1, d_model), torch.arange(d_model) / d_model
        zigzag = torch.linspace(-1, 1, self.K).repeat(self.heads)
        zigzag = zigzag * zigzag.abs()
        self.blends = nn.Parameter(torch.stack([1 - place**power for power in (0.2, 0.7, 0.7, 0.9, 0.9, 0.2)]))
        self.w_bias = nn.Parameter(6 * ramp - 5.5 + 2.5 * zigzag)
        self.a_bias = nn.Parameter(0.4 * ramp - 0.39 + 0.3 * zigzag)
        self.removal = nn.Parameter(0.76 - 0.1 * ramp)
        self.replacement = nn.Parameter(torch.full((d_model,), 1.02))
        self.bonus = nn.Parameter(torch.full((d_model,), -0.04))
        self.roles = {"blends": "vector", "w_bias": "recurrence", "a_bias": "recurrence"}

    def forward(self, x: Tensor, state: ConvState, context: Context) -> tuple[Tensor, ConvState]:
        (xr, xk, xv, xw, xa, xg), previous = self._blend(x, state[0], context)
        r, k, v = self.r_proj(xr), self.k_proj(xk), self.v_proj(xv)
        w, a = self._log_w(xw).exp(), (self.a_proj(xa) + self.a_bias).sigmoid()
        removed, k = k * self.removal, k * (1 + (a - 1) * self.replacement)
        r, k, v, w, a, removed, bonus = map(self._by_head, (r, k, v, w, a, removed, self.bonus))
        o, S = rwkv7(state[1], v, r, k, w, unit_length(removed, eps=1e-12), a, context=context)
        y = self.norm(o) + ((r * k * bonus).sum(-1, keepdim=True) * v).flatten(2)
        return self.out_proj(y * self.g_proj(xg)), ConvState(previous, S)

    def start_from(self, attention: Attention) -> None:
        """Take the projections of the attention that this replaces in a converted model."""
        layers = self.r_proj, self.k_proj, self.v_proj, self.out_proj
        for layer, matrix in zip(layers, attention.matrices(self.heads, self.K, self.K), strict=True):
            layer.weight.copy_(matrix)
        self.blends.zero_()  # so that they read the present token, as they did

    def _blend(self, x: Tensor, previous: Tensor, context: Context) -> tuple[list[Tensor], Tensor]:
        """The inputs of r, k, v, w, a and g, and the last token."""
        before, previous = token_shift(previous, self._by_head(x), context=context)
        change = before.flatten(2) - x
        return [x + share * change for share in self.blends.unbind()], previous

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], self.heads, self.K)

    def _log_w(self, xw: Tensor) -> Tensor:
        return -math.exp(-0.5) * (widened(self.w_proj(xw)) + self.w_bias).sigmoid()

    def log_decay(self, x: Tensor, state: ConvState, context: Context) -> Tensor:
        return self._log_w(self._blend(x, state[0], context)[0][3])

    def zero_state(self, batch: int, device: torch.device) -> ConvState:
        previous = torch.zeros(batch, self.heads, self.K, device=device)
        return ConvState(previous, torch.zeros(batch, self.heads, self.K, self.K, device=device))

    def flops_per_token(self, length: int) -> float:
        """The state is read by κ and by r, and written by each of two outer products."""
        return super().flops_per_token(length) + 4 * 6 * self.heads * self.K**2

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """Every rank gets x and all of the step's arguments, of which w and κ are float32."""
        return length * self.heads * self.K * (5 * itemsize + 2 * 4)


def _init_orthogonal(layer: nn.Linear, gain: float) -> None:
    """The factorisation that draws the matrix needs float32."""
    if not layer.weight.is_meta:
        drawn = nn.init.orthogonal_(torch.empty_like(layer.weight, dtype=torch.float32))
        layer.weight.detach().copy_(gain * drawn)
