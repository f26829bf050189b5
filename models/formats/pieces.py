"""Weights that another program's files divide differently, such as with a tensor for each expert.

One list of pieces serves for reading and for writing, so that the two cannot disagree.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """weight[here] = tensor[there], where `tensor` is the file's, under `key`."""

    key: str
    shape: tuple[int, ...]  # of the file's tensor
    here: Any = ...
    there: Any = ...


def fill(weight: Tensor, pieces: Sequence[Piece], read: Callable[[str], Tensor]) -> Tensor:
    for piece in pieces:
        weight[piece.here] = read(piece.key)[piece.there].to(weight.dtype)
    return weight


def divide(weights: Mapping[str, Tensor], pieces_of: Callable[[str], Sequence[Piece]]) -> dict[str, Tensor]:
    """The file's tensors for these weights."""
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        for key, shape, here, there in pieces_of(name):
            if there is ...:
                tensors[key] = weight.detach()[here]
            else:  # several weights each fill a part of it
                if key not in tensors:
                    tensors[key] = weight.new_empty(shape)
                tensors[key][there] = weight.detach()[here]
    return tensors


def by_rows(keys: Mapping[str, int], shape: Sequence[int], expert: int | None = None) -> list[Piece]:
    """The pieces of a weight, or of one expert's part of it, that is these tensors one below the other.

    `keys` gives the rows of each, and `shape` is what each has after its rows.
    """
    pieces, first = [], 0
    for key, rows in keys.items():
        span = slice(first, first := first + rows)
        pieces.append(Piece(key, (rows, *shape), span if expert is None else (expert, span)))
    return pieces
