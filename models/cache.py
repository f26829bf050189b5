"""What attention remembers between calls. All of it is plain tensors, batch first, that no later call changes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

PADDING = -1  # the document that padding belongs to

# A result of `append` -> the longer buffer that it is the start of. The first append to that result takes the entry
# and may fill the spare room, which no existing tensor can see. Any other append to it finds none and copies.
_ROOM = WeakIdKeyDictionary()


def append(past: Tensor | None, new: Tensor, dim: int) -> Tensor:
    """`torch.cat((past, new), dim)` in amortised O(new) time when no gradient is needed. Neither input changes."""
    if past is None:
        return new
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and (past.requires_grad or new.requires_grad)):
        return torch.cat((past, new), dim)
    dim %= past.dim()
    if new.shape[:dim] != past.shape[:dim] or new.shape[dim + 1 :] != past.shape[dim + 1 :]:
        raise ValueError(f"cannot append {tuple(new.shape)} to {tuple(past.shape)} along dimension {dim}")
    used, added = past.shape[dim], new.shape[dim]
    dtype = torch.promote_types(past.dtype, new.dtype)
    buffer: Tensor | None = _ROOM.pop(past, None)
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
    _ROOM[joined] = buffer
    return joined


class KVCache(NamedTuple):
    """One layer's keys and values, each (batch, kv_heads, tokens, head_dim)."""

    keys: Tensor
    values: Tensor


def extend_cache(past: KVCache | None, keys: Tensor, values: Tensor) -> KVCache:
    if past is None:
        return KVCache(keys, values)
    return KVCache(append(past.keys, keys, 2), append(past.values, values, 2))


class Timeline(NamedTuple):
    """Where each cached token stands. One timeline serves all the layers that cache the same tokens."""

    positions: Tensor  # (batch, tokens): the real tokens before this one in its document
    documents: Tensor | None  # (batch, tokens): a number or PADDING; None while each row is one unpadded document
    next_position: Tensor  # (batch, 1)
    open_document: Tensor  # (batch, 1)

    def latest(self, count: int) -> Tensor:
        """The positions of the last `count` tokens, (batch, count)."""
        return self.positions[:, self.positions.shape[1] - count :]


def extend_timeline(
    past: Timeline | None, tokens: Tensor, *, reset: Tensor | None = None, mask: Tensor | None = None
) -> Timeline:
    """Add `tokens` (batch, length, ...). `reset` marks the starts of documents and `mask` the real tokens."""
    batch, length = tokens.shape[:2]
    if past is None:
        zero = torch.zeros(batch, 1, dtype=torch.int64, device=tokens.device)
        past = Timeline(zero[:, :0], None, zero, zero)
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


def keep_recent(cache: KVCache, timeline: Timeline, count: int) -> tuple[KVCache, Timeline]:
    """Forget all but the last `count` real tokens of each row, as a sliding window may."""
    batch, tokens = timeline.positions.shape
    if tokens <= count:
        return cache, timeline
    if timeline.documents is None:
        kept = torch.arange(tokens - count, tokens, device=timeline.positions.device).expand(batch, -1)
    else:  # a stable sort moves the padding to the front
        kept = (timeline.documents != PADDING).byte().argsort(dim=1, stable=True)[:, tokens - count :]
        timeline = timeline._replace(documents=timeline.documents.gather(1, kept))
    keys, values = (tensor.take_along_dim(kept[:, None, :, None], 2) for tensor in cache)
    return KVCache(keys, values), timeline._replace(positions=timeline.positions.gather(1, kept))
