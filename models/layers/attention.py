"""The one attention layer: grouped heads, RoPE or ALiBi or neither, a window, QK norm and an output gate."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ...kernels.step import Program
from ...kernels.tracing import Untraceable
from ..config import require_positive
from ..errors import ModelError
from .attend import alibi_slopes, attend, merge_heads, split_heads
from .cache import KVCache, RecordedCache, Timeline, WindowCache, append, empty_timeline, extend_timeline, keep_recent
from .linear import Linear
from .mixer import Context, Mixer, matrix_flops
from .norms import LayerNorm, RMSNorm, ZeroCenteredRMSNorm
from .rope import Rope, Rotation
from .split import Split


@dataclass(frozen=True)
class AttentionConfig:
    d_model: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: Literal["rope", "alibi", "none"] = "rope"
    rope: Rope = Rope()
    window: int | None = None  # the tokens that a query sees, its own included
    causal: bool = True
    scale: float | None = None  # of the scores, in place of 1/√head_dim
    qk_norm: Literal["rms", "zero_centered", "layer"] | None = None  # an RMSNorm of each head, or LayerNorm of all
    norm_epsilon: float = 1e-6  # of the RMSNorms
    # Multiply the heads' outputs by sigmoid(g_proj x). With "q_proj", that matrix gives each head [query | gate].
    gate: bool | Literal["q_proj"] = False
    bias: bool = False
    out_bias: bool = False
    projections: tuple[str, ...] = ("q", "k", "v")  # ("q", "kv") and ("qkv",) join them in fewer matrices

    def __post_init__(self) -> None:
        require_positive(self, "heads", "kv_heads", "head_dim", "window", "scale")
        require_positive(self, "norm_epsilon", or_zero=True)
        if self.heads % self.kv_heads:
            raise ModelError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.positions != "rope":
            return
        if not 0 < self.rope.fraction <= 1:
            raise ModelError(f"the share of a head that RoPE turns must be in (0, 1], not {self.rope.fraction}")
        if (turned := self.rope.width(self.head_dim)) % 2 or not turned:
            raise ModelError(f"rotary positions need an even width, not {turned} of a head's {self.head_dim} channels")


class Attention(Mixer):
    """Its state is a `KVCache`, which grows, or with a window a `WindowCache`, which does not."""

    context_parallel = True

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__()
        c = self.config = config
        inner, shared = c.heads * c.head_dim, c.kv_heads * c.head_dim
        widths = {"q": 2 * inner if c.gate == "q_proj" else inner, "k": shared, "v": shared}
        self._splits = {f"{parts}_proj": [widths[part] for part in parts] for parts in c.projections}
        for name, split in self._splits.items():
            self.add_module(name, Linear(c.d_model, sum(split), bias=c.bias))
        self.g_proj = Linear(c.d_model, inner, bias=c.bias) if c.gate is True else None
        self.o_proj = Linear(inner, c.d_model, bias=c.out_bias)
        if c.qk_norm is not None:
            rms = RMSNorm if c.qk_norm == "rms" else ZeroCenteredRMSNorm
            norms = (LayerNorm(n) if c.qk_norm == "layer" else rms(c.head_dim, c.norm_epsilon) for n in (inner, shared))
            self.q_norm, self.k_norm = norms

    def forward(self, x: Tensor, state: Any, context: Context) -> tuple[Tensor, KVCache | WindowCache]:
        q, k, v, gate = self._project(x)
        if isinstance(state, RecordedCache):
            y = self._attend_recorded(q, k, v, state)
        elif context.split:
            y, state = self._attend_split(q, k, v, state, context, context.split)
        else:
            y, state = self._attend(q, k, v, state, context)
        return self.o_proj(y if gate is None else y * gate.sigmoid().flatten(2)), state

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, state: Any, context: Context) -> tuple[Tensor, Any]:
        """The queries belong to the last of the new keys."""
        c = self.config
        timeline, turn, slopes = context.once(c, lambda: self._place(k.transpose(1, 2), state, context))
        if c.window is None:
            k = turn.apply(k) if turn else k
            if not context.fresh:
                k, v = append(state.keys, k, 2), append(state.values, v, 2)
            state = KVCache(k, v, timeline)
        else:
            if not context.fresh:
                k, v = torch.cat((state.keys.to(k.dtype), k), 2), torch.cat((state.values.to(v.dtype), v), 2)
            state = keep_recent(k, v, timeline, c.window - 1, padded=context.mask is not None)
            k = turn.apply(k) if turn else k
        q, reach = turn.apply(q) if turn else q, c.window and c.window - 1
        y = merge_heads(attend(q, k, v, timeline, causal=c.causal, window=reach, slopes=slopes, scale=c.scale))
        return y, state

    def _attend_split(
        self, q: Tensor, k: Tensor, v: Tensor, state: Any, context: Context, split: Split
    ) -> tuple[Tensor, WindowCache | None]:
        """A window needs a halo. Full attention needs all the keys so far, and keeps no cache."""
        pairs = _by_token(k, v)
        if (window := self.config.window) is None:
            k, v = _by_head(split.whole(pairs)[:, : split.stop])
            so_far = replace(context, reset=None if split.reset is None else split.reset[:, : split.stop])
            return self._attend(q, k, v, state, so_far)[0], None
        halos = split.halo(pairs, _by_token(state.keys, state.values), state.filled)
        entering, final = (
            WindowCache(*_by_head(halo), split.open_tokens(place, state.filled).clamp(max=window - 1))
            for halo, place in zip(halos, (split.start, split.cuts[-1]), strict=True)
        )
        return self._attend(q, k, v, entering, context)[0], final

    def _attend_recorded(self, q: Tensor, k: Tensor, v: Tensor, cache: RecordedCache) -> Tensor:
        """A cache grows, so decoding can't derive its ops from one call. `_decode` writes them."""
        if q.shape[2] != 1:
            raise Untraceable("it attends for several tokens at once")
        recorder, cache.uses = cache.recorder, cache.uses + 1
        with recorder.paused():
            y = recorder.program.buffer(len(q), q.shape[1], q.shape[3])
            recorder.by_hand(self._decode, cache.index, y, *(recorder.dense(x)[:, :, 0] for x in (q, k, v)))
            return recorder.wrap(recorder.variable(y.view(len(q), 1, -1)))  # type: ignore[no-any-return]

    def _decode(self, p: Program, extras: Any, index: int, y: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
        """`_attend` as ops of a program, on (batch, heads, head_dim). The cache gets room for all its tokens."""
        caches, context = extras
        c, state = self.config, caches[index]
        room = state.keys.new_zeros(()).expand(p.rows, c.kv_heads, p.length, c.head_dim)
        keys, values = (append(past, room, 2) if past.shape[2] else room.clone() for past in state[:2])
        timeline, turn, slopes = context.once(c, lambda: self._place(room.transpose(1, 2), state, context))
        if isinstance(state, KVCache):
            caches[index] = KVCache(keys, values, timeline)
        else:  # a window's state keeps its keys as they were before the rotation
            filled = (state.filled + p.length).clamp(max=state.keys.shape[2])
            caches[index] = WindowCache(keys[:, :, p.length :], values[:, :, p.length :], filled)
            if turn:
                p.put(keys, k)
                keys = turn.apply(keys).contiguous()
        if turn:
            cos, sin = (p.take(table[:, 0, -p.length :])[:, None] for table in context.once((c, "pairs"), turn.by_pair))
            q, k = p.rotate(q, cos, sin, turn.adjacent), p.rotate(k, cos, sin, turn.adjacent)
        p.put(keys, k)
        p.put(values, v)
        visible = None if timeline.documents is None else timeline.documents == timeline.open_document
        p.attend(q, keys, values, c.scale or c.head_dim**-0.5, c.window, visible, timeline.positions, slopes, out=y)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """q, k and v are (batch, heads, length, head_dim); the gate is (batch, length, ...)."""
        c, parts = self.config, list[Tensor]()
        for name, split in self._splits.items():
            projected = getattr(self, name)(x)
            parts += projected.split(split, -1) if len(split) > 1 else [projected]
        q, k, v = parts
        gate = None if self.g_proj is None else self.g_proj(x)
        if c.gate == "q_proj":
            q, gate = q.unflatten(-1, (c.heads, 2, c.head_dim)).unbind(-2)
            q = q.flatten(2)
        if c.qk_norm == "layer":
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (split_heads(part, c.head_dim) for part in (q, k, v))
        if c.qk_norm in ("rms", "zero_centered"):
            q, k = self.q_norm(q), self.k_norm(k)
        return q, k, v, gate

    def _place(self, x: Tensor, state: Any, context: Context) -> tuple[Timeline, Rotation | None, Tensor | None]:
        """Where the keys stand, the rotation of those that are not rotated yet, and ALiBi's slopes."""
        c = self.config
        timeline = extend_timeline(None if context.fresh else state.timeline, x, reset=context.reset, mask=context.mask)
        if c.positions != "rope":
            return timeline, None, alibi_slopes(c.heads, x.device) if c.positions == "alibi" else None
        positions = timeline.positions[:1] if timeline.documents is None else timeline.positions
        rotated = 0 if c.window else positions.shape[1] - x.shape[1]
        return timeline, c.rope.at(positions[:, rotated:], c.head_dim), None

    def zero_state(self, batch: int, device: torch.device) -> KVCache | WindowCache:
        c = self.config
        keys, values = (torch.zeros(batch, c.kv_heads, (c.window or 1) - 1, c.head_dim, device=device) for _ in "kv")
        if c.window is None:
            return KVCache(keys, values, empty_timeline(batch, device))
        return WindowCache(keys, values, torch.zeros(batch, 1, dtype=torch.int64, device=device))

    @property
    def fixed_state(self) -> bool:
        return self.config.window is not None

    def flops_per_token(self, length: int) -> float:
        c = self.config
        most = min(c.window or length, length)
        keys = most - most**2 / (2 * length) if c.causal else most  # that a query sees, on average
        return matrix_flops(self) + 12 * c.heads * c.head_dim * keys

    def shared_bytes(self, length: int, itemsize: int) -> int:
        c = self.config
        return 2 * c.kv_heads * c.head_dim * (length * itemsize if c.window is None else 4 * min(length, c.window - 1))


def _by_token(keys: Tensor, values: Tensor) -> Tensor:
    """-> (batch, length, 2, heads, head_dim)."""
    return torch.stack((keys.transpose(1, 2), values.transpose(1, 2)), 2)


def _by_head(pairs: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = pairs.permute(2, 0, 3, 1, 4)
    return keys, values
