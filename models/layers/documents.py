"""Unpacks packed rows into batches of documents, so that attention needs no mask and skips pairs across documents."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .cache import PADDING

_CACHE = WeakIdKeyDictionary()  # by a timeline's `documents`, which all the layers of one call share


class Buckets(NamedTuple):
    """Documents of similar length form a bucket, which is run as one batch.

    Shorter ones are padded on the right with copies of their last token, which causal attention never looks at.
    """

    shapes: list[tuple[int, int]]  # (documents, length) of each bucket
    source: Tensor  # (slots,): for each slot of the buckets, the index of its token in the flattened rows
    slot: Tensor  # (batch × length,): each token's slot. Padding points to an extra slot of zeros

    def apply(self, layer: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`layer` on each bucket. Inputs and results are (batch, heads, length, head_dim)."""
        sizes, outputs = [count * length for count, length in self.shapes], []
        gathered = (x.transpose(1, 2).flatten(0, 1).index_select(0, self.source).split(sizes) for x in inputs)
        for shape, *parts in zip(self.shapes, *gathered, strict=True):
            y = layer(*(part.unflatten(0, shape).transpose(1, 2) for part in parts))
            outputs.append(y.transpose(1, 2).flatten(0, 1))
        tokens = torch.cat([*outputs, torch.zeros_like(outputs[0][:1])]).index_select(0, self.slot)
        return tokens.view(len(inputs[0]), -1, *tokens.shape[1:]).transpose(1, 2)


def bucket_documents(documents: Tensor) -> Buckets | None:
    """The buckets for a timeline's `documents`, (batch, length), or None if it holds only padding."""
    if documents not in _CACHE:
        with torch.inference_mode(False):  # a later call that needs gradients may reuse the result
            _CACHE[documents] = _make_buckets(documents.cpu(), documents.device)
    return _CACHE[documents]  # type: ignore[no-any-return]


def _make_buckets(documents: Tensor, device: torch.device) -> Buckets | None:
    real = (documents.flatten() != PADDING).nonzero()[:, 0]
    if not len(real):
        return None
    document_ids = documents.flatten()[real] * len(documents) + real // documents.shape[1]
    lengths = document_ids.unique_consecutive(return_counts=True)[1]
    starts = lengths.cumsum(0) - lengths
    buckets = (3 * lengths.clamp(min=16).log2()).ceil()  # lengths in one bucket differ by a factor of 2^⅓ at most
    shapes, sources, used = [], [], []
    for bucket in buckets.unique():
        start, length = starts[buckets == bucket, None], lengths[buckets == bucket, None]
        offsets = torch.arange(int(length.max()), device=real.device)
        shapes.append((len(start), len(offsets)))
        sources.append(real[start + offsets.minimum(length - 1)].flatten())
        used.append((offsets < length).flatten())
    source, is_used = torch.cat(sources), torch.cat(used)
    slot = real.new_full((documents.numel(),), len(source)).index_put_((source[is_used],), is_used.nonzero()[:, 0])
    return Buckets(shapes, source.to(device), slot.to(device))
