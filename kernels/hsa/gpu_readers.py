"""Turns "which chunks does a token read" into "which tokens read a chunk", so that backward needs no atomics.

A popular chunk may be read by every token, so each chunk's readers are cut into pieces of at most PIECE. One program
sums a piece, and `add_up` adds each chunk's pieces in order. Nothing here waits for the device.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.gpu import cdiv, jit, launch, peel

PIECE = 256


class Readers(NamedTuple):
    """A list is one (batch, chunk, group), and a slot one (batch, token, group, k), each counted in that order."""

    slots: Tensor  # all slots, sorted by the list that they read
    bounds: Tensor  # (lists + 1): where each list's slots begin
    first_piece: Tensor  # (lists + 1)
    owners: Tensor  # (pieces): the list of each piece, or the number of lists for the spare ones at the end


def find_readers(indices: Tensor, chunks: int) -> Readers:
    batch, _, groups, _ = indices.shape
    lists = batch * chunks * groups
    counter = torch.arange(max(lists + 1, lists + indices.numel() // PIECE), device=indices.device)
    read = (counter[:batch, None, None, None] * chunks + indices) * groups + counter[:groups, None]
    read, slots = read.masked_fill_((indices < 0) | (indices >= chunks), lists).flatten().sort(stable=True)
    bounds = torch.searchsorted(read, counter[: lists + 1])
    ends = ((bounds.diff() + (PIECE - 1)) // PIECE).cumsum(0)
    pieces = min(lists + indices.numel() // PIECE, indices.numel())
    owners = torch.searchsorted(ends, counter[:pieces], right=True)
    return Readers(slots, bounds, torch.nn.functional.pad(ends, (1, 0)), owners)


@jit
def piece_of(readers: tl.tuple, piece: tl.tensor, lists: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    """A piece's list, where its slots begin, and how many it has: none if it is spare."""
    owner = tl.load(readers[3] + piece)
    first = tl.load(readers[1] + owner) + (piece - tl.load(readers[2] + owner)) * PIECE
    stop = tl.load(readers[1] + owner + 1, owner < lists, 0)
    return owner, first, tl.where(owner < lists, tl.minimum(stop - first, PIECE), 0).to(tl.int32)


def add_up(readers: Readers, partial: Tensor, like: Tensor) -> Tensor:
    """(pieces, rows, width) float32 -> a tensor like `like`, (batch, chunks, rows, groups, width)."""
    (batch, chunks, rows, groups, width), total = like.shape, like.new_empty(like.shape)
    launch(
        _add_up, batch * chunks * groups * cdiv(rows * width, 1024), like.device, partial, readers.first_piece, total,
        ROWS=rows, GROUPS=groups, WIDTH=width, BLOCK=1024, num_warps=4,
    )  # fmt: skip
    return total


@jit
def _add_up(
    partial: tl.tensor, first_piece: tl.tensor, total: tl.tensor,
    ROWS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    owner, block = peel(tl.program_id(0), (ROWS * WIDTH + BLOCK - 1) // BLOCK)
    chunk, group = peel(owner, GROUPS)
    i = block.to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    first, summed = tl.load(first_piece + owner), tl.zeros((BLOCK,), tl.float32)
    for piece in range((tl.load(first_piece + owner + 1) - first).to(tl.int32)):
        summed += tl.load(partial + (first + piece) * (ROWS * WIDTH) + i, i < ROWS * WIDTH, 0.0)
    row = chunk.to(tl.int64) * ROWS + i // WIDTH
    tl.store(total + (row * GROUPS + group) * WIDTH + i % WIDTH, summed, i < ROWS * WIDTH)
