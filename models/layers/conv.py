"""The short convolution in front of a recurrence."""

import torch
from torch import Tensor, nn

from ...kernels.conv import causal_conv1d
from .mixer import Context
from .recompute import recomputable


class CausalConv1d(nn.Conv1d):
    """A depthwise convolution of (batch, length, channels), and then SiLU, or nothing if `activation` is None.

    Its state is the latest inputs, (batch, channels, width − 1). It handles resets, padding and split rows.
    """

    def __init__(self, channels: int, width: int, bias: bool = True, activation: str | None = "silu") -> None:
        super().__init__(channels, channels, width, groups=channels, bias=bias)
        self.activation = activation

    def zero_state(self, batch: int, device: torch.device) -> Tensor:
        return torch.zeros(batch, self.in_channels, self.kernel_size[0] - 1, device=device)

    def start_as_identity(self) -> None:
        """Let each token through as it is, but for the activation."""
        self.weight.zero_()[..., -1] = 1
        if self.bias is not None:
            self.bias.zero_()

    @recomputable
    def forward(self, x: Tensor, state: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        taps, reset, mask = self.weight.squeeze(1), context.reset, context.mask
        final = None
        if context.split:  # start from the previous segment's last tokens, and return the state at the row's end
            past = x.new_zeros(len(x), taps.shape[1] - 1, len(taps)) if state is None else state.mT
            state, final = (tokens.mT for tokens in context.split.halo(x, past))
        y, state = causal_conv1d(
            x, taps, self.bias, activation=self.activation, initial_state=state, reset=reset, mask=mask
        )
        return y, state if final is None else final
