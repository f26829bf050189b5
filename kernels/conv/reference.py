"""The causal convolution in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import compute_dtype
from ..runtime.isolation import only


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    reset: Tensor | None,
    mask: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(x, weight, bias, initial_state)
    (batch, length, channels), width = x.shape, weight.shape[1]
    past = x.new_zeros(batch, width - 1, channels) if initial_state is None else initial_state.mT
    extended = torch.cat([past.to(dtype), only(mask, x).to(dtype)], dim=1)

    # earlier[k][:, t] is what tap k meets at token t; t = length is the final state.
    if reset is None and mask is None:
        earlier = [extended[:, k : k + length + 1] for k in range(width - 1)]
    else:
        sources = window_sources(batch, length, width, reset, mask, x.device)
        padded = F.pad(extended, (0, 0, 1, 0))  # so that source −1 reads zeros
        earlier = [padded.gather(1, source[..., None].expand(-1, -1, channels) + 1) for source in sources.unbind(2)]

    y = extended[:, width - 1 :] * weight[:, -1]
    for k, tap in enumerate(earlier):
        y = y + tap[:, :length] * weight[:, k]
    if bias is not None:
        y = y + bias
    if silu:
        y = F.silu(y)
    state = torch.stack([tap[:, length] for tap in earlier], dim=2) if earlier else extended[:, :0].mT.clone()
    return only(mask, y).to(x.dtype), state


def window_sources(
    batch: int, length: int, width: int, reset: Tensor | None, mask: Tensor | None, device: torch.device
) -> Tensor:
    """(batch, length + 1, width − 1): where the inputs before each token, and before the end, are found.

    An index counts along the initial state's columns followed by x. −1 stands for a zero, from before a reset.
    """
    real = torch.ones(batch, length, dtype=torch.bool, device=device) if mask is None else mask
    real = F.pad(real, (width - 1, 0), value=True)
    positions = torch.argsort(~real, dim=1, stable=True)  # of the real inputs, in order
    before = F.pad(real.cumsum(1), (1, 0))[:, width - 1 :]  # how many real inputs come before each token
    ranks = before[..., None] + torch.arange(1 - width, 0, device=device)
    sources = positions.gather(1, ranks.flatten(1)).view(ranks.shape)
    if reset is None:
        return sources
    starts = F.pad(reset, (0, 1)) * torch.arange(width - 1, width + length, device=device)
    return sources.masked_fill(sources < starts.cummax(1).values[..., None], -1)
