"""Where a rank keeps what its rows carry from one update to the next."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...models.formats.checkpoint import Checkpoint
from ...models.state import map_tensors, tensors


class CarryStore:
    """Held per micro-batch and saved per row of the global batch, so that any number of ranks can take it over."""

    def __init__(self, new: Callable[[int], Any], micro_batches: Sequence[range]) -> None:
        self._new, self._micro_batches = new, micro_batches
        self.clear()

    def clear(self) -> None:
        self._parts = {rows: self._new(len(rows)) for rows in self._micro_batches}

    def __getitem__(self, rows: range) -> Any:
        return self._parts[rows]

    def __setitem__(self, rows: range, value: Any) -> None:
        if self._parts[rows] is not None:
            self._parts[rows] = map_tensors(lambda old, new: new.detach().to(old.dtype), self._parts[rows], value)

    def joined(self) -> Any:
        """All of this rank's rows as one batch."""
        first, *rest = self._parts.values()
        return map_tensors(lambda *parts: torch.cat(parts), first, *rest) if rest else first

    def state(self) -> dict[str, Tensor]:
        """One vector per row: all of its tensors, flattened in order."""
        return {
            f"carry/{row}": torch.cat([_as_floats(leaf[index]) for leaf in leaves])
            for rows, part in self._parts.items()
            if (leaves := tensors(part))
            for index, row in enumerate(rows)
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        vectors = self.state()
        if not checkpoint.shapes("carry/"):  # a branch may have left them behind
            return
        checkpoint.read_into(vectors)
        for rows, part in self._parts.items():
            leaves = tensors(part)
            pieces = torch.stack([vectors[f"carry/{row}"] for row in rows]).split(
                [_as_floats(x[0]).numel() for x in leaves], 1
            )
            for leaf, piece in zip(leaves, pieces, strict=True):
                values = piece.flatten().clone().view(leaf.dtype) if leaf.dtype.itemsize >= 4 else piece
                leaf.copy_(values.reshape(leaf.shape))


def _as_floats(tensor: Tensor) -> Tensor:
    """Types that float32 cannot hold exactly, such as counts, keep their bits."""
    return tensor.flatten().contiguous().view(torch.float32) if tensor.dtype.itemsize >= 4 else tensor.flatten().float()
