"""MEGABYTE's two transformers: pre-norm layers of multi-query attention and GELU, with no final norm."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..attention import alibi_slopes, attend, merge_heads, split_heads
from ..cache import KVCache, Timeline, extend_cache, extend_timeline, keep_recent
from ..layers import Linear


class StackState(NamedTuple):
    caches: tuple[KVCache, ...]  # one per layer
    timeline: Timeline

    @property
    def tokens(self) -> int:
        return self.timeline.positions.shape[1]

    @property
    def in_step(self) -> bool:
        """Whether all rows stand at the same place, having seen no padding and no reset."""
        return self.timeline.documents is None


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.attention_norm = nn.LayerNorm(width)
        self.to_q = Linear(width, heads * self.head_dim, bias=False)
        self.to_kv = Linear(width, 2 * self.head_dim, bias=False)  # one key head and one value head
        self.to_out = Linear(heads * self.head_dim, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = Linear(width, 4 * width, bias=True)
        self.down = Linear(4 * width, width, bias=True)

    def forward(
        self, hidden: Tensor, timeline: Timeline, cache: KVCache | None, slopes: Tensor | None, window: int | None
    ) -> tuple[Tensor, KVCache]:
        normed = self.attention_norm(hidden)
        cache = extend_cache(cache, *self.to_kv(normed)[:, None].chunk(2, -1))
        q = split_heads(self.to_q(normed), self.head_dim)
        hidden = hidden + self.to_out(merge_heads(attend(q, *cache, timeline, slopes=slopes, window=window)))
        return hidden + self.down(nn.functional.gelu(self.up(self.mlp_norm(hidden)))), cache


class Stack(nn.Module):
    window: int | None = None

    def __init__(self, width: int, layers: int, heads: int, alibi: bool) -> None:
        super().__init__()
        self.width, self.heads, self.alibi = width, heads, alibi
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))

    def forward(
        self, hidden: Tensor, state: StackState | None, reset: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, StackState]:
        """`hidden` is (batch, length, width)."""
        timeline = extend_timeline(None if state is None else state.timeline, hidden, reset=reset, mask=mask)
        slopes = alibi_slopes(self.heads, hidden.device) if self.alibi else None
        caches = []
        for index, layer in enumerate(self.layers):
            hidden, cache = layer(hidden, timeline, None if state is None else state.caches[index], slopes, self.window)
            caches.append(cache)
        return hidden, StackState(tuple(caches), timeline)

    def products(self, length: float) -> float:
        """Multiply-adds per position of one forward pass."""
        head_dim = self.width // self.heads
        projections = self.width * (2 * (self.heads + 1) * head_dim + 8 * self.width)
        return len(self.layers) * (projections + self.heads * head_dim * length)


class LocalStack(Stack):
    """A stack whose attention stays inside each patch, and whose state holds the open patch alone."""

    def __init__(self, width: int, layers: int, heads: int, alibi: bool, patch_size: int) -> None:
        super().__init__(width, layers, heads, alibi)
        self.patch_size, self.window = patch_size, patch_size - 1

    def forward(
        self, hidden: Tensor, state: StackState | None, reset: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, StackState]:
        """Rows that are out of step give `reset`, true where a patch opens. Otherwise patches follow one another."""
        if reset is not None:  # a patch is then a packed document
            outputs, (caches, timeline) = super().forward(hidden, state, reset, mask)
            kept = [keep_recent(cache, timeline, self.patch_size) for cache in caches]
            return outputs, StackState(tuple(cache for cache, _ in kept), kept[0][1])
        room = 0 if state is None else self.patch_size - state.tokens
        if room == 0:
            return self._new_patches(hidden)
        finished, state = super().forward(hidden[:, :room], state)
        if hidden.shape[1] <= room:
            return finished, state
        outputs, state = self._new_patches(hidden[:, room:])
        return torch.cat((finished, outputs), 1), state

    def _new_patches(self, hidden: Tensor) -> tuple[Tensor, StackState]:
        """Run every patch as a row of its own."""
        batch, length, width = hidden.shape
        if length <= self.patch_size:
            return super().forward(hidden, None)
        filler = -length % self.patch_size
        patches = nn.functional.pad(hidden, (0, 0, 0, filler)) if filler else hidden
        outputs, state = super().forward(patches.reshape(-1, self.patch_size, width), None)
        used = self.patch_size - filler
        caches = tuple(
            KVCache(*(x.unflatten(0, (batch, -1))[:, -1, :, :used].clone() for x in cache)) for cache in state.caches
        )
        return outputs.reshape(batch, -1, width)[:, :length], StackState(
            caches, extend_timeline(None, hidden[:, :used])
        )
