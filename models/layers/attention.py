"""The one attention layer: grouped heads, RoPE or ALiBi or neither, a window with sinks, QK norm and an output gate."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...kernels.step import Program
from ...kernels.step.op import KEYS as MAX_SINKS
from ...kernels.step.op import Sinks
from ...kernels.tracing import Untraceable
from ..config import require_positive
from ..errors import ModelError
from .attend import alibi_slopes, attend, merge_heads, split_heads
from .cache import KVCache, RecordedCache, Timeline, WindowCache, append, empty_timeline, extend_timeline, keep_recent
from .linear import Linear
from .mixer import Context, Mixer, matrix_flops
from .norms import LayerNorm, RMSNorm, ZeroCenteredRMSNorm
from .rope import Rope, Rotation
from .sinks import SinkSpans, attend_with_sinks, caches_across_ranks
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
    scale: float | None = None  # multiplies the scores, in place of 1/√head_dim
    # An RMSNorm of each head (rms, zero_centered), or one norm over all the heads (wide_rms, layer).
    qk_norm: Literal["rms", "zero_centered", "wide_rms", "layer"] | None = None
    norm_epsilon: float = 1e-6  # of the RMSNorms
    # Multiply the heads' outputs by sigmoid(g_proj x). With "q_proj", that matrix gives each head [query | gate].
    gate: bool | Literal["q_proj"] = False
    bias: bool = False
    out_bias: bool = False
    projections: tuple[str, ...] = ("q", "k", "v")  # ("q", "kv") and ("qkv",) join them in fewer matrices
    sinks: int = 0  # the first tokens of a document, which stay visible when the window has moved past them

    def __post_init__(self) -> None:
        require_positive(self, "heads", "kv_heads", "head_dim", "window", "scale")
        require_positive(self, "norm_epsilon", or_zero=True)
        if self.heads % self.kv_heads:
            raise ModelError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if "".join(self.projections) != "qkv" or not all(self.projections):
            raise ModelError(f'projections must divide "qkv" in order, like ["q", "kv"], not {list(self.projections)}')
        if not 0 <= self.sinks <= MAX_SINKS:
            raise ModelError(f"sinks must be from 0 to {MAX_SINKS}, not {self.sinks}")
        if self.sinks and (self.window is None or not self.causal or self.positions == "alibi"):
            raise ModelError("sinks are for a causal window, with positions rope or none")
        if self.positions != "rope":
            return
        if not 0 < self.rope.fraction <= 1:
            raise ModelError(f"rope.fraction must be above 0 and at most 1, not {self.rope.fraction}")
        if (rotary_dim := self.rope.width(self.head_dim)) % 2 or not rotary_dim:
            raise ModelError(f"rotary positions need an even width, not {rotary_dim} of a head_dim of {self.head_dim}")

    @property
    def slots(self) -> int:
        """The tokens that a window's cache holds."""
        return 0 if self.window is None else self.sinks + self.window - 1


class Attention(Mixer):
    """Its state is a `KVCache`, which grows, or with a window a `WindowCache`, which does not."""

    context_parallel = True

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__()
        c = self.config = config
        q_width, kv_width = c.heads * c.head_dim, c.kv_heads * c.head_dim
        widths = {"q": 2 * q_width if c.gate == "q_proj" else q_width, "k": kv_width, "v": kv_width}
        self._splits = {f"{parts}_proj": [widths[part] for part in parts] for parts in c.projections}
        for name, split in self._splits.items():
            self.add_module(name, Linear(c.d_model, sum(split), bias=c.bias))
        self.g_proj = Linear(c.d_model, q_width, bias=c.bias) if c.gate is True else None
        self.o_proj = Linear(q_width, c.d_model, bias=c.out_bias)
        if c.qk_norm is not None:
            self.q_norm, self.k_norm = _qk_norm(c, q_width), _qk_norm(c, kv_width)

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
        """Attends over the cache and the new keys, and returns (batch, queries, heads × head_dim) and the next cache.

        If there are fewer queries than new keys, the queries are those of the last tokens.
        """
        c = self.config
        rope = partial(c.rope.at, head_dim=c.head_dim) if c.positions == "rope" else None
        timeline, rotary, slopes = context.once(c, lambda: self._positions(k.transpose(1, 2), state, context))
        if c.window is None:  # this cache holds rotated keys, so only the new ones are rotated
            k = rotary.apply(k) if rotary else k
            if not context.fresh:
                k, v = append(state.keys, k, 2), append(state.values, v, 2)
            state = KVCache(k, v, timeline)
        else:  # this one holds unrotated keys, so that positions can restart in every call and never grow large
            if not context.fresh:
                k, v = torch.cat((state.keys.to(k.dtype), k), 2), torch.cat((state.values.to(v.dtype), v), 2)
            state = keep_recent(k, v, timeline, c.slots, padded=context.mask is not None, sinks=c.sinks)
            if c.sinks:
                spans = context.once((c, "spans"), lambda: SinkSpans.of(timeline, q.shape[2], c.slots, c.sinks, rope))
                return merge_heads(attend_with_sinks(q, k, v, spans, rotary, c.scale)), state
            k = rotary.apply(k) if rotary else k
        q = rotary.apply(q) if rotary else q
        max_distance = None if c.window is None else c.window - 1
        y = merge_heads(attend(q, k, v, timeline, causal=c.causal, window=max_distance, slopes=slopes, scale=c.scale))
        return y, state

    def _attend_split(
        self, q: Tensor, k: Tensor, v: Tensor, state: Any, context: Context, split: Split
    ) -> tuple[Tensor, WindowCache | None]:
        """`_attend` on this rank's segment of the rows, under context parallelism.

        Full attention gathers the keys and values of all earlier segments, and returns no cache. A sliding window needs
        only the window − 1 tokens before the segment, its halo, which it reads as if they were a cache.
        """
        if self.config.sinks:
            incoming, final = caches_across_ranks(k, v, state, self.config.sinks, split)
            return self._attend(q, k, v, incoming, context)[0], final
        kv = _stack_kv(k, v)
        if (window := self.config.window) is None:
            k, v = _unstack_kv(split.whole(kv)[:, : split.stop])
            prefix_context = replace(context, reset=None if split.reset is None else split.reset[:, : split.stop])
            return self._attend(q, k, v, state, prefix_context)[0], None
        halos = split.halo(kv, _stack_kv(state.keys, state.values), state.filled)
        incoming, final = (
            WindowCache(*_unstack_kv(halo), split.open_tokens(place, state.filled).clamp(max=window - 1))
            for halo, place in zip(halos, (split.start, split.cuts[-1]), strict=True)
        )
        return self._attend(q, k, v, incoming, context)[0], final

    def _attend_recorded(self, q: Tensor, k: Tensor, v: Tensor, cache: RecordedCache) -> Tensor:
        """Stands in for `_attend` while the layer is traced for decoding.

        The cache grows with each token, so one traced call cannot be replayed. `_decode` adds the ops by hand instead.
        """
        if q.shape[2] != 1:
            raise Untraceable("it attends for several tokens at once")
        recorder, cache.uses = cache.recorder, cache.uses + 1
        with recorder.paused():
            y = recorder.program.buffer(len(q), q.shape[1], q.shape[3])
            recorder.by_hand(self._decode, cache.index, y, *(recorder.dense(x)[:, :, 0] for x in (q, k, v)))
            return recorder.wrap(recorder.variable(y.view(len(q), 1, -1)))  # type: ignore[no-any-return]

    def _decode(self, p: Program, extras: Any, index: int, y: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
        """`_attend` for one token, as ops of the decoding program `p`. y, q, k and v are (batch, heads, head_dim).

        The cache is extended now by `p.length` blank tokens, and each run of the program fills in one of them.
        """
        caches, context = extras
        c, state, sinks = self.config, caches[index], None
        if c.sinks:
            state = keep_recent(state.keys, state.values, state.timeline, c.slots, padded=False, sinks=c.sinks)
        blank = state.keys.new_zeros(()).expand(p.rows, c.kv_heads, p.length, c.head_dim)
        keys, values = (append(past, blank, 2) if past.shape[2] else blank.clone() for past in state[:2])
        timeline, rotary, slopes = context.once(c, lambda: self._positions(blank.transpose(1, 2), state, context))
        if isinstance(state, KVCache):
            caches[index] = KVCache(keys, values, timeline)
        else:  # a window's cache holds unrotated keys, so attention reads a rotated copy
            # With sinks it is cut back to its size when the next program begins, since only then are its keys known.
            dropped = 0 if c.sinks else p.length
            filled = (state.filled + p.length).clamp(max=keys.shape[2] - dropped)
            caches[index] = WindowCache(keys[:, :, dropped:], values[:, :, dropped:], filled)
            if c.sinks:
                sinks = self._decoding_sinks(p, q, c.slots - state.filled, timeline, context)
            if rotary:
                p.put(keys, k)
                keys = rotary.apply(keys).contiguous()
        if rotary:
            cos, sin = (
                p.take(table[:, 0, -p.length :])[:, None] for table in context.once((c, "cos_sin"), rotary.cos_sin)
            )
            q, k = p.rotate(q, cos, sin, rotary.adjacent), p.rotate(k, cos, sin, rotary.adjacent)
        p.put(keys, k)
        p.put(values, v)
        visible = None if timeline.documents is None else timeline.documents == timeline.open_document
        p.attend(q, keys, values, c.scale or c.head_dim**-0.5, c.window, visible, timeline.positions, slopes, y, sinks)

    def _decoding_sinks(self, p: Program, q: Tensor, first: Tensor, timeline: Timeline, context: Context) -> Sinks:
        """`first` (batch, 1) is the slot of each document's first token, which is also the position that it has."""
        c = self.config
        if c.positions == "rope":
            nearer = timeline.positions[:, -p.length :].minimum(first + c.slots)
            tables = context.once((c, "sinks"), lambda: c.rope.at(nearer, c.head_dim).cos_sin())
            cos, sin = (p.take(table[:, 0])[:, None] for table in tables)
            q = p.rotate(q, cos, sin, c.rope.adjacent)
        return Sinks(q, first[:, 0], c.sinks)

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
        if c.qk_norm in ("wide_rms", "layer"):
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (split_heads(part, c.head_dim) for part in (q, k, v))
        if c.qk_norm in ("rms", "zero_centered"):
            q, k = self.q_norm(q), self.k_norm(k)
        return q, k, v, gate

    def _positions(self, x: Tensor, state: Any, context: Context) -> tuple[Timeline, Rotation | None, Tensor | None]:
        """The positions of all keys, RoPE's tables for those that are not yet rotated, and ALiBi's slopes.

        Only the shape and device of `x`, (batch, new tokens, ...), are used.
        """
        c = self.config
        timeline = extend_timeline(None if context.fresh else state.timeline, x, reset=context.reset, mask=context.mask)
        if c.positions != "rope":
            return timeline, None, alibi_slopes(c.heads, x.device) if c.positions == "alibi" else None
        positions = timeline.positions[:1] if timeline.documents is None else timeline.positions
        rotated = 0 if c.window else positions.shape[1] - x.shape[1]
        return timeline, c.rope.at(positions[:, rotated:], c.head_dim), None

    def start_from(self, attention: "Attention") -> None:
        """Take over the weights of the attention that this replaces."""
        theirs, own = attention.state_dict(), self.state_dict()
        if unlike := [name for name, x in theirs.items() if name not in own or own[name].shape != x.shape]:
            raise ModelError(
                f"attention with other heads or projections cannot take over the trained {unlike[0]}; "
                "leave those options as they were"
            )
        self.load_state_dict(theirs, strict=False)

    def matrices(self, heads: int, key_dim: int, value_dim: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The weights of q, k, v and the output, as those of linear layers for `heads` heads of these sizes.

        Every head gets its own copy of the keys and values that it shared. Heads and channels are cut short, or
        repeated, to fit. Biases and norms are left out.
        """
        c, like = self.config, next(self.parameters())

        def columns(layer: nn.Module, inputs: int) -> Tensor:  # found by calling it, so that multipliers count
            return layer(torch.eye(inputs).to(like)) - layer(like.new_zeros(1, inputs))  # type: ignore[no-any-return]

        def fitted(x: Tensor, size: int) -> Tensor:  # (d_model, some heads, head_dim) -> (d_model, heads × size)
            x = x.repeat_interleave(c.heads // x.shape[1], 1)
            return x[:, torch.arange(heads) % c.heads][:, :, torch.arange(size) % c.head_dim].flatten(1)

        splits = [columns(getattr(self, name), c.d_model).split(split, -1) for name, split in self._splits.items()]
        q, k, v = (x.unflatten(1, (-1, c.head_dim)) for parts in splits for x in parts)
        q = q[:, ::2] if c.gate == "q_proj" else q
        out = columns(self.o_proj, c.heads * c.head_dim).T.unflatten(1, (c.heads, c.head_dim))
        return fitted(q, key_dim).T, fitted(k, key_dim).T, fitted(v, value_dim).T, fitted(out, value_dim)

    def zero_state(self, batch: int, device: torch.device) -> KVCache | WindowCache:
        c = self.config
        keys, values = (torch.zeros(batch, c.kv_heads, c.slots, c.head_dim, device=device) for _ in "kv")
        if c.window is None:
            return KVCache(keys, values, empty_timeline(batch, device))
        return WindowCache(keys, values, torch.zeros(batch, 1, dtype=torch.int64, device=device))

    @property
    def fixed_state(self) -> bool:
        return self.config.window is not None

    def flops_per_token(self, length: int) -> float:
        c = self.config
        window = length if c.window is None else min(c.window + c.sinks, length)
        keys = window - window**2 / (2 * length) if c.causal else window  # the mean number that a query sees
        return matrix_flops(self) + 12 * c.heads * c.head_dim * keys

    def shared_bytes(self, length: int, itemsize: int) -> int:
        c = self.config
        if c.sinks:
            return 4 * (2 * c.kv_heads * c.head_dim * c.slots + 1)
        return 2 * c.kv_heads * c.head_dim * (length * itemsize if c.window is None else 4 * min(length, c.window - 1))


def _qk_norm(c: AttentionConfig, width: int) -> nn.Module:
    if c.qk_norm == "layer":
        return LayerNorm(width)
    kind = ZeroCenteredRMSNorm if c.qk_norm == "zero_centered" else RMSNorm
    return kind(width if c.qk_norm == "wide_rms" else c.head_dim, c.norm_epsilon)


def _stack_kv(keys: Tensor, values: Tensor) -> Tensor:
    """Two of (batch, heads, length, head_dim) -> (batch, length, 2, heads, head_dim), for ranks to send at once."""
    return torch.stack((keys.transpose(1, 2), values.transpose(1, 2)), 2)


def _unstack_kv(kv: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = kv.permute(2, 0, 3, 1, 4)
    return keys, values
