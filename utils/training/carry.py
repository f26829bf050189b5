"""The state that a rank's rows carry from one update to the next."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .checkpoint import Checkpoint


class Carry:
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
            self._parts[rows] = tree_map(lambda leaf: leaf if leaf is None else leaf.detach(), value)

    def joined(self) -> Any:
        """All of this rank's rows as one batch."""
        first, *rest = self._parts.values()
        return (
            tree_map(lambda *leaves: None if leaves[0] is None else torch.cat(leaves), first, *rest) if rest else first
        )

    def state(self) -> dict[str, Tensor]:
        """One vector per row: all of its tensors, flattened in order."""
        return {
            f"carry/{row}": torch.cat([leaf[index].flatten().float() for leaf in leaves])
            for rows, part in self._parts.items()
            if (leaves := _tensors(part))
            for index, row in enumerate(rows)
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        vectors = self.state()
        if not vectors:
            return
        checkpoint.read_into(vectors)
        for rows, part in self._parts.items():
            leaves = _tensors(part)
            pieces = torch.stack([vectors[f"carry/{row}"] for row in rows]).split([x[0].numel() for x in leaves], 1)
            for leaf, piece in zip(leaves, pieces, strict=True):
                leaf.copy_(piece.reshape(leaf.shape))


def _tensors(part: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(part) if leaf is not None]
