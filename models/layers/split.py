"""Context parallelism: each of several ranks holds one contiguous segment of every row. This is how they communicate.

All ranks must make the same collective calls in the same order, in the backward pass too. So every result here depends
on what was gathered, even on a rank that needs none of it, and nothing branches on what a rank's own segment holds.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.runtime import compute_dtype
from ...kernels.runtime.autocast import without_autocast
from ...kernels.runtime.isolation import only

Product = Callable[[Tensor, Tensor], Tensor]


class ContextGroup:
    """The process group of the ranks that share each row. Rank i holds segment i."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.process_group, self.rank, self.size = process_group, process_group.rank(), process_group.size()
        self.received = 0  # bytes so far. This rank has sent as many

    def count_traffic(self, piece: Tensor) -> None:
        """Note an exchange in which every other rank sent a tensor like `piece`."""
        self.received += (self.size - 1) * piece.nbytes


class Split:
    """How rows of `length` tokens are cut into segments. A mixer finds it as `context.split`.

    Its methods are differentiable. If a row has fewer tokens than there are ranks, some ranks are `spare`. They compute
    the last segment a second time, so that they make the same collective calls, and their results are thrown away.
    """

    def __init__(self, group: ContextGroup, length: int, reset: Tensor | None = None) -> None:
        count = min(group.size, length)
        self.group, self.reset = group, reset  # `reset` is (batch, length), for the whole rows
        self.cuts = [length * index // count for index in range(count + 1)]
        self.index, self.spare = min(group.rank, count - 1), group.rank >= count
        self.start, self.stop = self.cuts[self.index : self.index + 2]

    def own(self, rows: Tensor) -> Tensor:
        """This rank's segment of (batch, length, ...)."""
        return rows[:, self.start : self.stop]

    def with_resets(self, own: Tensor | None) -> "Split":
        """The same cuts, knowing where documents start in the whole rows. `own` says where they do in this segment."""
        return Split(self.group, self.cuts[-1], None if own is None else self.whole(own.byte()).bool())

    def gather(self, *tensors: Tensor, spare_too: bool = False) -> list[Tensor]:
        """Each tensor from every segment, (segments, ...), in one exchange. Shapes must be the same on all ranks."""
        packed = _Gather.apply(torch.cat([x.flatten() for x in tensors]), self.group)  # type: ignore[no-untyped-call]
        packed = packed if spare_too else packed[: len(self.cuts) - 1]
        parts = packed.split([x.numel() for x in tensors], 1)
        return [part.reshape(len(packed), *x.shape) for part, x in zip(parts, tensors, strict=True)]

    def chain(self, start: Tensor, decay: Tensor, added: Tensor, product: Product = torch.mul) -> tuple[Tensor, Tensor]:
        """The state that enters this segment and the one that ends the row, which began with `start`.

        This segment turns a state into `product(decay, state) + added`, so `added` is where it ends from zero. Rows
        come first in all three. Where a document starts in the segment, the state that enters it is dropped.
        """
        wide = compute_dtype(start, added)
        decays, added = self.gather(decay.to(wide), added.to(wide))
        states = fold(start, decays, added, product, self.unbroken())
        return states[self.index], states[-1].clone()

    def unbroken(self) -> Tensor | None:
        """(segments, batch): whether no document starts in a segment. None if there are no resets."""
        if self.reset is None:
            return None
        return torch.stack([~self.reset[:, start:stop].any(1) for start, stop in itertools.pairwise(self.cuts)])

    def outer_documents(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Which of this segment's tokens, (batch, length), come before its first reset, and which from its last on."""
        if self.reset is None:
            return None, None
        documents = self.own(self.reset).cumsum(1)
        return documents == 0, documents == documents[:, -1:]

    def halo(self, x: Tensor, past: Tensor, filled: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The tokens just before this segment, and those that end the row. Other documents' tokens are zeros.

        `x` is (batch, length, ...). `past` is (batch, slots, ...), like the results: what came before the row, of which
        the last `filled` (batch, 1) slots count, or all.
        """
        slots = past.shape[1]
        tails = self._tails(x, slots, torch.promote_types(x.dtype, past.dtype))
        line, first = torch.cat([past, *tails], 1), sum(tail.shape[1] for tail in tails[: self.index])
        ages = torch.arange(slots, 0, -1, device=x.device)
        filled = ages[None, :1] if filled is None else filled
        before, last = (
            line.narrow(1, at, slots).masked_fill(_by_row(ages > self.open_tokens(place, filled), line), 0)
            for at, place in ((first, self.start), (line.shape[1] - slots, self.cuts[-1]))
        )
        return before, last

    def whole(self, x: Tensor) -> Tensor:
        """The whole rows of which `x`, (batch, length, ...), is this rank's segment."""
        return torch.cat(self._tails(x, self.cuts[-1], x.dtype), 1)

    def open_tokens(self, place: int, at_first: Tensor) -> Tensor:
        """(batch, 1): how many tokens of the open document come before `place`, given how many came before the row."""
        if self.reset is None or not place:
            return at_first + place
        reset = self.reset[:, :place]
        return torch.where(
            reset.any(1, keepdim=True), reset.flip(1).byte().argmax(1, keepdim=True) + 1, at_first + place
        )

    def _tails(self, x: Tensor, most: int, dtype: torch.dtype) -> list[Tensor]:
        """The last `most` tokens of every segment. They are padded to one length for the exchange."""
        lengths = [min(most, stop - start) for start, stop in itertools.pairwise(self.cuts)]
        own = lengths[self.index]
        tail = x.narrow(1, x.shape[1] - own, own).to(dtype)
        tail = torch.cat((tail, tail.new_zeros(len(x), max(lengths) - own, *x.shape[2:])), 1)
        return [tail[:, :length] for tail, length in zip(self.gather(tail)[0], lengths, strict=True)]


def fold(
    start: Tensor, decays: Tensor, added: Tensor, product: Product = torch.mul, unbroken: Tensor | None = None
) -> Tensor:
    """(segments + 1, ...): `start`, and the state after each segment. A state crosses only `unbroken` segments."""
    states = [start.to(added.dtype)]
    with without_autocast(start.device):  # in 16 bits it would drift
        for index, (decay, own) in enumerate(zip(decays, added, strict=True)):
            crosses = None if unbroken is None else unbroken[index]
            states.append(product(only(crosses, decay), only(crosses, states[-1])) + own)
    return torch.stack(states)


def _by_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(*flags.shape, *[1] * (like.dim() - flags.dim()))


class _Gather(torch.autograd.Function):
    """An all-gather, whose backward sums each piece's gradient over the ranks and returns it to the piece's owner."""

    @staticmethod
    def forward(ctx: Any, piece: Tensor, group: ContextGroup) -> Tensor:
        ctx.group, pieces = group, piece.new_empty(group.size, len(piece))
        dist.all_gather(list(pieces), piece, group.process_group)
        group.count_traffic(piece)
        return pieces

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        own = gradients.new_empty(gradients.shape)  # each rank's gradient of this rank's piece
        dist.all_to_all_single(own, gradients.contiguous(), group=ctx.group.process_group)
        ctx.group.count_traffic(own[0])
        return own.sum(0), None
