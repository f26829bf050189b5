"""Packed rows taken apart, so that attention costs what the documents cost and needs no mask."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .cache import PADDING

_KNOWN = WeakIdKeyDictionary()  # the layers of one call share a timeline


class Batches(NamedTuple):
    """Documents of about one length make a batch. Each is filled up with its last token, again and again."""

    shapes: list[tuple[int, int]]  # (documents, length) of each batch
    source: Tensor  # for each slot of the batches, its token among the flattened rows
    slot: Tensor  # for each of those tokens, its slot. Padding has the one after the last

    def apply(self, layer: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`layer` on each batch. Inputs and results are (batch, heads, length, head_dim)."""
        sizes, outputs = [count * length for count, length in self.shapes], []
        gathered = (x.transpose(1, 2).flatten(0, 1).index_select(0, self.source).split(sizes) for x in inputs)
        for shape, *parts in zip(self.shapes, *gathered, strict=True):
            y = layer(*(part.unflatten(0, shape).transpose(1, 2) for part in parts))
            outputs.append(y.transpose(1, 2).flatten(0, 1))
        tokens = torch.cat([*outputs, torch.zeros_like(outputs[0][:1])]).index_select(0, self.slot)
        return tokens.view(len(inputs[0]), -1, *tokens.shape[1:]).transpose(1, 2)


def batches_of(documents: Tensor) -> Batches | None:
    """`documents` is a timeline's. None if it is all padding."""
    if documents not in _KNOWN:
        with torch.inference_mode(False):  # a later call with gradients may find it
            _KNOWN[documents] = _sort(documents.cpu(), documents.device)
    return _KNOWN[documents]  # type: ignore[no-any-return]


def _sort(documents: Tensor, device: torch.device) -> Batches | None:
    real = (documents.flatten() != PADDING).nonzero()[:, 0]
    if not len(real):
        return None
    names = documents.flatten()[real] * len(documents) + real // documents.shape[1]
    lengths = names.unique_consecutive(return_counts=True)[1]
    starts, kinds = lengths.cumsum(0) - lengths, (3 * lengths.clamp(min=16).log2()).ceil()  # within 2^⅓ of each other
    shapes, sources, used = [], [], []
    for kind in kinds.unique():
        start, length = starts[kinds == kind, None], lengths[kinds == kind, None]
        places = torch.arange(int(length.max()), device=real.device)
        shapes.append((len(start), len(places)))
        sources.append(real[start + places.minimum(length - 1)].flatten())
        used.append((places < length).flatten())
    source, is_used = torch.cat(sources), torch.cat(used)
    slot = real.new_full((documents.numel(),), len(source)).index_put_((source[is_used],), is_used.nonzero()[:, 0])
    return Batches(shapes, source.to(device), slot.to(device))
