"""Attention sinks (Xiao et al. 2024): beside its window, a query sees the first tokens of its document.

As in StreamingLLM, positions are counted within the cache. The sinks stand right before the window, however far back
they really are, so no query meets a distance that a short text would not have. Each query therefore has two rotations:
one for its window and one for the sinks. Attention runs once with each, and the two results are weighted by their
shares of the softmax.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .attend import Spans, attend_spans, find_spans
from .cache import Timeline, WindowCache, keep_ends
from .rope import Rotation
from .split import Split


class SinkSpans(NamedTuple):
    """What all the layers of one call share."""

    window: Spans
    sinks: Spans  # only those that have left the window
    rotation: Rotation | None  # by the position in the document, which stops growing once the cache is full

    @classmethod
    def of(
        cls, timeline: Timeline, queries: int, slots: int, sinks: int, rope: Callable[[Tensor], Rotation] | None
    ) -> "SinkSpans":
        shape, device = timeline.positions.shape, timeline.positions.device
        window = find_spans(timeline, shape, queries, causal=True, window=slots - sinks, device=device)
        documents = (
            torch.zeros_like(window.counts) if timeline.documents is None else timeline.documents.cummax(1).values
        )
        starts = torch.searchsorted(documents, documents)  # the first key of each key's document
        before = (window.counts - (window.ranks >= 0).long()).gather(1, starts)  # the real tokens before that one
        first = starts[:, -queries:]
        stop = torch.searchsorted(window.counts, before[:, -queries:] + sinks, right=True).minimum(window.first)
        rotation = rope((window.counts - before - 1).clamp(0, slots)) if rope else None
        return cls(window, window._replace(first=first, stop=stop.maximum(first)), rotation)


def attend_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, spans: SinkSpans, rotation: Rotation | None, scale: float | None
) -> Tensor:
    """As `attend`. q and k are not yet rotated, and `rotation` is the window's."""

    def part(own: Spans, turn: Rotation | None) -> tuple[Tensor, Tensor]:
        return attend_spans(turn.apply(q) if turn else q, turn.apply(k) if turn else k, v, own, scale=scale)

    (near, near_lse), (far, far_lse) = part(spans.window, rotation), part(spans.sinks, spans.rotation)
    return near.lerp(far, (far_lse - near_lse).sigmoid()[..., None].to(near.dtype))


def caches_across_ranks(
    k: Tensor, v: Tensor, state: WindowCache, sinks: int, split: Split
) -> tuple[WindowCache, WindowCache]:
    """Under context parallelism: the cache before this rank's segment, and the one at the end of the row.

    Each rank sends the cache that its segment alone would leave. Both ends of a document are among both ends of its
    parts, so joining those caches in order loses nothing.
    """
    slots, unbroken, is_open = state.keys.shape[2], split.unbroken(), split.outer_documents()[1]
    is_open = torch.ones_like(k[:, 0, :, 0], dtype=torch.bool) if is_open is None else is_open
    own = keep_ends(k, v, is_open, slots, sinks)
    gathered = split.gather(own.keys, own.values, own.filled.float())
    caches = [state._replace(keys=state.keys.to(gathered[0].dtype), values=state.values.to(gathered[0].dtype))]
    ages = torch.arange(slots, 0, -1, device=k.device)
    for index, (keys, values, filled) in enumerate(zip(*gathered, strict=True)):
        past = caches[-1]
        carried = past.filled if unbroken is None else past.filled * unbroken[index, :, None]
        joined = torch.cat((past.keys, keys), 2), torch.cat((past.values, values), 2)
        caches.append(keep_ends(*joined, torch.cat((ages <= carried, ages <= filled), 1), slots, sinks))
    # Picked from a stack, so that even the first rank's result depends on the exchange, as backward needs.
    return WindowCache(*(torch.stack(parts)[split.index] for parts in zip(*caches, strict=True))), caches[-1]
