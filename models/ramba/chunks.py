"""Which chunk each token falls in. Chunks count real tokens from the start of their document, row by row."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import Context


class Cursor(NamedTuple):
    """How far each row has read. Both are (batch,)."""

    position: Tensor  # real tokens in the open document
    chunks: Tensor  # finished chunks of all documents


class Slots(NamedTuple):
    """Where the chunks that a call finishes belong in the store."""

    rows: Tensor  # (new chunks,)
    columns: Tensor
    total: int  # chunks in the longest row afterwards


class ChunkPlan(NamedTuple):
    """The bookkeeping of one call. Tensors are (batch, length) unless stated."""

    size: int
    positions: Tensor  # in the token's document
    first: Tensor  # the first chunk of the token's document
    ranks: Tensor  # real tokens before this one in the call
    mask: Tensor | None
    slots: Slots
    ends: Tensor | None  # (new chunks,): the rank of each one's last token; None if all rows are fresh and plain
    cursor: Cursor  # after the call

    def extend(self, tail: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The last `size` − 1 real tokens of earlier calls, then the real ones of `tokens`; and the next such tail.

        The token of rank i is at i + `size` − 1 in the result, so the chunk that it ends starts at i.
        """
        batch, length = tokens.shape[:2]
        rows, tail = torch.arange(batch, device=tokens.device)[:, None], tail.to(tokens.dtype)
        if self.mask is None:
            history = torch.cat((tail, tokens), 1)
            return history, history[:, length:].clone()
        history = torch.cat((tail, tokens[rows, (~self.mask).byte().argsort(dim=1, stable=True)]), 1)
        return history, history[rows, self.mask.sum(1, keepdim=True) + torch.arange(self.size - 1, device=rows.device)]

    def finished(self, history: Tensor) -> Tensor:
        """The chunks that this call finishes, (new chunks, size, ...), from the result of `extend`."""
        if self.ends is None:
            whole = history.narrow(1, self.size - 1, self.slots.total * self.size)
            return whole.reshape(len(history) * self.slots.total, self.size, *history.shape[2:])
        return history[self.slots.rows[:, None], self.ends[:, None] + torch.arange(self.size, device=history.device)]


def plan_chunks(cursor: Cursor, length: int, size: int, context: Context) -> ChunkPlan:
    """A document's unfinished last chunk is dropped: no token may use it."""
    batch, device, reset, mask = len(cursor.position), cursor.position.device, context.reset, context.mask
    if context.fresh and reset is None and mask is None:  # every shape is known without reading a tensor
        total = length // size
        positions = torch.arange(length, device=device).expand(batch, -1)
        rows = torch.arange(batch, device=device)
        slots = Slots(rows.repeat_interleave(total), torch.arange(total, device=device).repeat(batch), total)
        after = Cursor(torch.full_like(rows, length), torch.full_like(rows, total))
        return ChunkPlan(size, positions, torch.zeros_like(positions), positions, None, slots, None, after)

    real = torch.ones(batch, length, dtype=torch.bool, device=device) if mask is None else mask
    ranks = F.pad(real.cumsum(1), (1, 0))  # one longer than the call: the extra entry is the next token's
    positions = cursor.position[:, None] + ranks
    if reset is not None:
        positions = positions - (positions * F.pad(reset, (0, 1))).cummax(1).values
    finishes = real & (positions[:, :-1] % size == size - 1)
    before = cursor.chunks[:, None] + F.pad(finishes.cumsum(1), (1, 0))
    rows, places = finishes.nonzero(as_tuple=True)
    slots = Slots(rows, before[rows, places], int(before.max()) if batch else 0)
    after = Cursor(positions[:, -1].clone(), before[:, -1].clone())
    first = before - positions // size
    return ChunkPlan(size, positions[:, :-1], first[:, :-1], ranks[:, :-1], mask, slots, ranks[rows, places], after)
