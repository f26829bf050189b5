"""The growing memory of chunks: on the model's device, in host memory or in a memory-mapped file."""

import math
import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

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


class Shelf:
    """One tensor of chunks, (batch, chunks, ...), as a value. Entries past a row's own count mean nothing.

    The first `add` to a shelf writes into spare room and hands that room on. Another `add` to the same shelf, which
    is a second continuation of one state, finds no room and copies.
    """

    def __init__(self, chunks: Tensor, offloaded: bool = False, room: _Room | None = None) -> None:
        self.chunks, self.offloaded, self._room = chunks, offloaded, room

    def __reduce__(self) -> tuple[type["Shelf"], tuple[Tensor, bool]]:
        return Shelf, (self.chunks, self.offloaded)  # a copy must not share the room's file

    @staticmethod
    def add(shelf: "Shelf | None", new: Tensor, slots: Slots, batch: int, offload: Offload | None) -> "Shelf":
        """`shelf`, which may be None for an empty one, with the chunks `new` (new chunks, ...) at `slots`."""
        if shelf is not None and len(new) == 0:
            return shelf
        past = new.new_zeros(batch, 0, *new.shape[1:]) if shelf is None else shelf.chunks
        tracked = torch.is_grad_enabled() and (new.requires_grad or past.requires_grad)
        if shelf is None and len(new) == batch * slots.total and (tracked or offload is None or len(new) == 0):
            return Shelf(new.view(batch, slots.total, *new.shape[1:]))
        if tracked:  # autograd keeps every chunk on the device in any case
            spare = new.new_zeros(batch, slots.total - past.shape[1], *new.shape[1:])
            return Shelf(torch.cat((past.to(new), spare), 1).index_put((slots.rows, slots.columns), new))

        room = None
        if shelf is not None:
            room, shelf._room = shelf._room, None
        if room is None:
            room = _Room(new, batch, offload)
            room.reserve(slots.total)
            room.space[: past.shape[1]] = past.transpose(0, 1)
        room.reserve(slots.total)
        device = room.space.device
        # Through .data, because autograd would otherwise think that views it has saved were overwritten.
        room.space.data[slots.columns.to(device), slots.rows.to(device)] = new.to(room.space)
        return Shelf(room.space[: slots.total].transpose(0, 1), offload is not None, room)


class Fetched(NamedTuple):
    """The chunks that one selection needs, on the device."""

    chunks: Tensor | None  # (batch, fetched, groups): their numbers in the store, or −1; None for the whole store
    keys: Tensor  # (batch, fetched, size, groups, head size)
    values: Tensor


class ChunkStore(NamedTuple):
    landmarks: Shelf  # (batch, chunks, ...), always on the device
    keys: Shelf  # (batch, chunks, size, groups, head size)
    values: Shelf

    def fetch(self, indices: Tensor, previous: Fetched | None = None) -> tuple[Fetched, Tensor]:
        """The chunks at `indices` (batch, length, groups, k), −1 meaning none, and those indices within the result.

        An offloaded chunk crosses to the device once however many tokens chose it, and none does if `previous`
        holds the same chunks.
        """
        if not self.keys.offloaded:
            return Fetched(None, self.keys.chunks, self.values.chunks), indices
        batch, count, _, groups, _ = self.keys.chunks.shape
        by_head = indices.expand(-1, -1, groups, -1).transpose(1, 2)
        asked = by_head.flatten(2).long() + 1  # 0 now stands for an unused slot
        used = asked.new_zeros(batch, groups, count + 1).scatter_(2, asked, 1)
        used[..., 0] = 0
        places = used.cumsum(2) - 1
        local = places.gather(2, asked).view(by_head.shape).transpose(1, 2).to(indices.dtype)
        needed, order = (part[..., : int(places.max()) + 1] for part in used.sort(dim=2, descending=True, stable=True))
        chunks = (order * needed - 1).transpose(1, 2).cpu()
        if previous is not None and previous.chunks is not None and torch.equal(previous.chunks, chunks):
            return previous, local
        rows, heads = torch.arange(batch, device="cpu")[:, None, None], torch.arange(groups, device="cpu")
        keys, values = (
            shelf.chunks[rows, chunks.clamp(min=0), :, heads].transpose(2, 3).to(indices.device)
            for shelf in (self.keys, self.values)
        )
        return Fetched(chunks, keys, values), local


def extend_store(
    store: ChunkStore | None, new: tuple[Tensor, Tensor, Tensor], slots: Slots, batch: int, offload: Offload | None
) -> ChunkStore:
    """Add the landmarks, keys and values of finished chunks, in amortised time independent of the store's size."""
    shelves = store or (None, None, None)
    places = (None, offload, offload)
    return ChunkStore(
        *(Shelf.add(shelf, part, slots, batch, place) for shelf, part, place in zip(shelves, new, places, strict=True))
    )
