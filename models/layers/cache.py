"""Attention's KV caches. They are plain tensors, batch first, that no later call changes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from ...kernels.step import Recorder

PADDING = -1  # the document number of a padding token

# Each result of `append` is a view of the start of a longer buffer, and this maps the view to that buffer. The first
# append to a view removes its entry and writes into the spare capacity, which no existing tensor can see. A second
# append to the same view, as when generation branches, finds no entry and copies.
_BUFFERS = WeakIdKeyDictionary()


def append(past: Tensor, new: Tensor, dim: int) -> Tensor:
    """`torch.cat((past, new), dim)` in amortised O(new) time when no gradient is needed. Neither input changes."""
    if past.shape[dim] == 0:
        return new
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and (past.requires_grad or new.requires_grad)):
        return torch.cat((past, new), dim)
    dim %= past.dim()
    if new.shape[:dim] != past.shape[:dim] or new.shape[dim + 1 :] != past.shape[dim + 1 :]:
        raise ValueError(f"cannot append {tuple(new.shape)} to {tuple(past.shape)} along dimension {dim}")
    used, added = past.shape[dim], new.shape[dim]
    dtype = torch.promote_types(past.dtype, new.dtype)
    buffer: Tensor | None = _BUFFERS.pop(past, None)
    if (
        buffer is None
        or buffer.shape[dim] < used + added
        or buffer.dtype != dtype
        or (buffer.is_inference() and not torch.is_inference_mode_enabled())
    ):
        shape = list(past.shape)
        shape[dim] = (used + added) * 3 // 2 + 16
        buffer = past.new_empty(shape, dtype=dtype)
        buffer.narrow(dim, 0, used).copy_(past)
    # Through .data, because autograd would otherwise think that the shorter views it has saved were overwritten.
    buffer.data.narrow(dim, used, added).copy_(new)
    joined = buffer.narrow(dim, 0, used + added)
    _BUFFERS[joined] = buffer
    return joined


class Timeline(NamedTuple):
    """The position and the document of each cached token."""

    positions: Tensor  # (batch, tokens): the real tokens before this one in its document
    documents: Tensor | None  # (batch, tokens): a number or PADDING; None while each row is one unpadded document
    next_position: Tensor  # (batch, 1): the position that the next token gets, unless it starts a document
    open_document: Tensor  # (batch, 1): the number of the document that the next token continues


def empty_timeline(batch: int, device: torch.device) -> Timeline:
    zero = torch.zeros(batch, 1, dtype=torch.int64, device=device)
    return Timeline(zero[:, :0], None, zero, zero)


def extend_timeline(
    past: Timeline | None, tokens: Tensor, *, reset: Tensor | None = None, mask: Tensor | None = None
) -> Timeline:
    """Add `tokens` (batch, length, ...). `reset` marks the starts of documents and `mask` the real tokens."""
    batch, length = tokens.shape[:2]
    past = past or empty_timeline(batch, tokens.device)
    if length == 0:
        return past
    if reset is None and mask is None and past.documents is None:
        positions = past.next_position + torch.arange(length, device=tokens.device)
        return Timeline(append(past.positions, positions, 1), None, past.next_position + length, past.open_document)

    real = torch.ones(batch, length, dtype=torch.bool, device=tokens.device) if mask is None else mask.bool()
    starts = torch.zeros_like(real) if reset is None else reset.bool() & real
    before = past.next_position + real.cumsum(1) - real.long()
    positions = before - (before * starts).cummax(1).values
    documents = past.open_document + starts.cumsum(1)
    earlier = torch.zeros_like(past.positions) if past.documents is None else past.documents
    return Timeline(
        append(past.positions, positions, 1),
        append(earlier, documents.masked_fill(~real, PADDING), 1),
        positions[:, -1:] + real[:, -1:],
        documents[:, -1:],
    )


class KVCache(NamedTuple):
    """The keys and values of every token so far."""

    keys: Tensor  # (batch, kv_heads, tokens, head_dim), already rotated
    values: Tensor
    timeline: Timeline


class WindowCache(NamedTuple):
    """The current document's sinks and then its latest tokens, aligned right, as if they were the whole document.

    It holds no position, so a stream may be of any length.
    """

    keys: Tensor  # (batch, kv_heads, sinks + window − 1, head_dim), not rotated
    values: Tensor
    filled: Tensor  # (batch, 1): the slots in use. The others hold zeros

    @property
    def timeline(self) -> Timeline:
        """The empty slots are numbered as document 0 and the filled ones as 1, so attention masks the former."""
        slots, one = self.keys.shape[2], torch.ones_like(self.filled)
        positions = torch.arange(slots, device=one.device).expand(len(one), -1)
        return Timeline(positions, (positions >= slots - self.filled).long(), one * slots, one)


@dataclass
class RecordedCache:
    """A placeholder for a layer's `index`th cache while the layer is traced for decoding. Only attention can use it."""

    recorder: Recorder
    index: int
    uses: int = 0


def keep_recent(
    keys: Tensor, values: Tensor, timeline: Timeline, slots: int, padded: bool, sinks: int = 0
) -> WindowCache:
    """The open document's first `sinks` tokens, and its last ones. `padded` says whether there may be padding."""
    first, documents = max(0, keys.shape[2] - slots), timeline.documents
    if sinks or (padded and documents is not None):
        numbers = torch.zeros_like(timeline.positions) if documents is None else documents
        return keep_ends(keys, values, numbers == timeline.open_document, slots, sinks)
    keys, values = keys[:, :, first:], values[:, :, first:]
    filled = timeline.next_position.clamp(max=slots)
    if documents is not None:
        is_open = documents[:, first:] == timeline.open_document
        keys, values = (x.where(is_open[:, None, :, None], 0) for x in (keys, values))
        filled = is_open.sum(1, keepdim=True)
    # `pad` copies, so the state does not keep the whole call's keys alive.
    keys, values = (pad(x, (0, 0, slots - x.shape[2], 0)) for x in (keys, values))
    return WindowCache(keys, values, filled)


def keep_ends(keys: Tensor, values: Tensor, is_open: Tensor, slots: int, sinks: int) -> WindowCache:
    """Of the tokens that `is_open` (batch, tokens) marks, the first `sinks` and as many of the last as fill `slots`."""
    places = is_open.cumsum(1)  # counted from 1
    is_kept = is_open & ((places <= sinks) | (places > places[:, -1:] - (slots - sinks)))
    order = is_kept.byte().argsort(dim=1, stable=True)[:, max(0, keys.shape[2] - slots) :]  # the others go in front
    is_kept = is_kept.gather(1, order)

    def kept(x: Tensor) -> Tensor:
        x = x.take_along_dim(order[:, None, :, None], 2).where(is_kept[:, None, :, None], 0)
        return pad(x, (0, 0, slots - x.shape[2], 0))

    return WindowCache(kept(keys), kept(values), is_kept.sum(1, keepdim=True))
