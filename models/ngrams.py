"""A mixer that looks up the last few tokens in hashed tables, as in the Byte Latent Transformer (Pagnoni et al. 2024).

On bytes the tables learn how words are spelt at almost no cost in FLOPs, which leaves the other layers free for more.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.conv import causal_conv1d
from .errors import ModelError
from .layers import Context, Linear, Mixer, register_mixer
from .layers.mixer import matrix_flops

PRIME, MULTIPLIER = 2**31 - 1, 950_706_376  # saved tables depend on both
LONGEST = 16


class RecentIds(NamedTuple):
    conv: Tensor  # (batch, longest, longest − 1): each row has the latest ids plus 1, oldest first, or 0 for none

    def memory_fields(self) -> tuple[str, ...]:
        return ()


@register_mixer("hashed_ngrams")
class HashedNgrams(Mixer):
    """Each of `orders` has a table of `rows` vectors, which fill an equal part of the width."""

    def __init__(self, d_model: int, orders: Sequence[int] = (2, 3, 4, 5), rows: int = 16384) -> None:
        super().__init__()
        self.orders, self.rows = tuple(orders), rows
        if not (self.orders and 1 < min(self.orders) <= max(self.orders) <= LONGEST and 0 < self.rows < PRIME):
            raise ModelError(f"orders must be from 2 to {LONGEST} and rows positive, not {orders} and {rows}")
        if d_model % len(self.orders):
            raise ModelError(f"{len(self.orders)} orders do not divide a width of {d_model}")
        self.tables = nn.Embedding(len(self.orders) * self.rows, d_model // len(self.orders))
        nn.init.normal_(self.tables.weight, std=0.02)
        self.gate = Linear(d_model, len(self.orders))

    def forward(self, x: Tensor, state: RecentIds, context: Context) -> tuple[Tensor, RecentIds]:
        if context.ids is None:
            raise ModelError("the mixer 'hashed_ngrams' reads input_ids, so it cannot take inputs_embeds")
        # A convolution with one-hot taps shifts the ids, exactly, and knows of documents and padding.
        taps = torch.eye(max(self.orders), device=x.device)
        ids = (context.ids + 1).float()[..., None].expand(-1, -1, len(taps))
        past = state.conv.float()
        recent, conv = causal_conv1d(ids, taps, initial_state=past, reset=context.reset, mask=context.mask)
        hashes = [torch.zeros_like(context.ids, dtype=torch.int64)]
        for older in reversed(recent.long().unbind(-1)):
            hashes.append((hashes[-1] + older) * MULTIPLIER % PRIME)
        places = torch.stack([hashes[n] % self.rows + i * self.rows for i, n in enumerate(self.orders)], -1)
        return (self.tables(places) * (2 * self.gate(x).sigmoid())[..., None]).flatten(2), RecentIds(conv)

    def zero_state(self, batch: int, device: torch.device) -> RecentIds:
        return RecentIds(torch.zeros(batch, max(self.orders), max(self.orders) - 1, device=device))

    def flops_per_token(self, length: int) -> float:
        return matrix_flops(self.gate)
