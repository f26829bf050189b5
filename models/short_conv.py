"""The gated short convolution of LFM2 (Liquid AI 2025). Every vector has d_model channels.

    B, C, u = linear maps of x
    y = out_proj(C ⊙ conv(B ⊙ u))

The convolution is causal and depthwise, with no activation, so the layer sees the last `d_conv` tokens and no more.
"""

import torch
from torch import Tensor

from .layers import CausalConv1d, Context, Linear, Mixer, register_mixer
from .mixer_parts import init_normal, size_option


@register_mixer("short_conv")
class ShortConv(Mixer):
    """The state is the latest values of B ⊙ u, (batch, d_model, d_conv − 1)."""

    context_parallel = True

    def __init__(self, d_model: int, d_conv: int = 3, bias: bool = False) -> None:
        super().__init__()
        self.in_proj, self.out_proj = Linear(d_model, 3 * d_model, bias=bias), Linear(d_model, d_model, bias=bias)
        self.conv = CausalConv1d(d_model, size_option("d_conv", d_conv, least=2), bias=bias, activation=None)
        init_normal(self, std=0.02)

    def forward(self, x: Tensor, state: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        B, C, u = self.in_proj(x).chunk(3, -1)
        y, state = self.conv(B * u, state, context)
        return self.out_proj(C * y), state

    def zero_state(self, batch: int, device: torch.device) -> Tensor:
        return self.conv.zero_state(batch, device)


register_mixer("lfm2_conv")(ShortConv)  # for LFM2's checkpoints, since a user's own copy may take the other name
