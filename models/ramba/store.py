"""The growing memory of chunks: on the model's device, in host memory or in a memory-mapped file."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import ModelError
from .chunks import Slots


class Offload(NamedTuple):
    """Keys and values leave the device: for a nameless file in `folder`, or for host memory if that is None."""

    folder: str | None = None


class _Room:
    """Zeroed space, (capacity, batch, ...). Chunks come first, so that a file grows at its end and nothing moves."""

    def __init__(self, like: Tensor, batch: int, offload: Offload | None) -> None:
        self.space = torch.empty(0, batch, *like.shape[1:], dtype=like.dtype, device="cpu" if offload else like.device)
        self.folder = offload.folder if offload else None
        self.descriptor: int | None = None

    def reserve(self, chunks: int) -> None:
        if chunks <= len(self.space):
            return
        shape = (chunks * 3 // 2 + 16, *self.space.shape[1:])
        with torch.inference_mode(False):  # or a later call outside inference mode could not write here
            if self.folder is not None:
                self.space = self._map(math.prod(shape) * self.space.element_size()).view(shape)
            else:
                earlier, self.space = self.space, torch.zeros(shape, dtype=self.space.dtype, device=self.space.device)
                self.space[: len(earlier)] = earlier

    def _map(self, size: int) -> Tensor:
        try:
            if self.descriptor is None:
                folder = Path(str(self.folder)).expanduser()
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=folder) as file:
                    self.descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self.descriptor)
            os.ftruncate(self.descriptor, size)
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a bus error later
                os.posix_fallocate(self.descriptor, 0, size)
            return torch.frombuffer(mmap.mmap(self.descriptor, size), dtype=self.space.dtype)
        except OSError as error:
            raise ModelError(f"cannot keep {size:,} bytes in offload_dir {self.folder}: {error.strerror}") from error


_ROOMS = WeakIdKeyDictionary()  # a result of `_add` -> the room that it lies in, which the first to add to it takes


def _add(past: Tensor, new: Tensor, slots: Slots, offload: Offload | None) -> Tensor:
    """`past` (batch, chunks, ...), which does not change, with the chunks `new` (new chunks, ...) at `slots`."""
    (batch, count), total = past.shape[:2], max(slots.total, past.shape[1])
    tracked = torch.is_grad_enabled() and (new.requires_grad or past.requires_grad)
    if count == 0 and len(new) == batch * total and (tracked or offload is None or total == 0):
        return new.view(batch, total, *new.shape[1:])
    if len(new) == 0:
        return past
    if tracked:  # autograd keeps every chunk on the device in any case
        spare = new.new_zeros(batch, total - count, *new.shape[1:])
        return torch.cat((past.to(new), spare), 1).index_put((slots.rows, slots.columns), new)

    room = _ROOMS.pop(past, None)
    if room is None or int(slots.columns.min()) < count:  # a row that lags would write where `past` can see
        room = _Room(new, batch, offload)
        room.reserve(total)
        room.space[:count] = past.transpose(0, 1)
    room.reserve(total)
    # Through .data, because autograd would otherwise think that views it has saved were overwritten.
    room.space.data[slots.columns.to(room.space.device), slots.rows.to(room.space.device)] = new.to(room.space)
    joined: Tensor = room.space[:total].transpose(0, 1)
    _ROOMS[joined] = room
    return joined


class Fetched(NamedTuple):
    """The chunks that one selection needs, on the device."""

    chunks: Tensor | None = None  # (batch, fetched, groups): their numbers in the store, or −1; None for all of it
    keys: Any = None  # (batch, fetched, size, groups, head size)
    values: Any = None


class ChunkStore(NamedTuple):
    """Entries past a row's own count are zeros."""

    landmarks: Tensor  # (batch, chunks, ...), always on the device
    keys: Tensor  # (batch, chunks, size, groups, head size)
    values: Tensor

    def fetch(
        self, indices: Tensor, offload: Offload | None, previous: Fetched | None = None
    ) -> tuple[Fetched, Tensor]:
        """The chunks at `indices` (batch, length, groups, k), −1 meaning none, and those indices within the result.

        An offloaded chunk crosses to the device once however many tokens chose it, and none does if `previous`
        holds the same chunks.
        """
        if offload is None:
            return Fetched(None, self.keys.to(indices.device), self.values.to(indices.device)), indices
        batch, count, _, groups, _ = self.keys.shape
        by_head = indices.expand(-1, -1, groups, -1).transpose(1, 2)
        asked = by_head.flatten(2).long() + 1  # 0 now stands for an unused slot
        used = asked.new_zeros(batch, groups, count + 1).scatter_(2, asked, 1)
        used[..., 0] = 0
        places = used.cumsum(2) - 1
        local = places.gather(2, asked).view(by_head.shape).transpose(1, 2).to(indices.dtype)
        needed, order = (part[..., : int(places.max()) + 1] for part in used.sort(dim=2, descending=True, stable=True))
        chunks = (order * needed - 1).transpose(1, 2).cpu()
        if previous is not None and previous.chunks is not None and torch.equal(previous.chunks.cpu(), chunks):
            return previous, local
        rows, heads = torch.arange(batch, device="cpu")[:, None, None], torch.arange(groups, device="cpu")
        keys, values = (
            part[rows, chunks.clamp(min=0), :, heads].transpose(2, 3).to(indices.device)
            for part in (self.keys, self.values)
        )
        return Fetched(chunks, keys, values), local

    def extend(self, new: Sequence[Tensor], slots: Slots, offload: Offload | None) -> "ChunkStore":
        """Add the landmarks, keys and values of finished chunks, in amortised time independent of the store's size."""
        return ChunkStore(*map(_add, self, new, [slots] * 3, (None, offload, offload)))
