"""The integer tensors by which those libraries mark documents and rows of a cache. A negative index is padding."""

import itertools

import torch
from torch import Tensor

from ..runtime.checks import check_placement, check_rank


def documents(
    seq_idx: Tensor | None, shape: tuple[int, ...], device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Our `reset` and `mask`: where the document number changes, and where it is not padding."""
    if seq_idx is None:
        return None, None
    check_placement("seq_idx", seq_idx, shape, device)
    return seq_idx.diff(dim=1, prepend=seq_idx[:, :1]) != 0, seq_idx >= 0


def spans(cu_seqlens: Tensor, length: int) -> list[slice]:
    """The steps of each document. Those outside the bounds are padding."""
    check_rank("cu_seqlens", cu_seqlens, "documents + 1")
    bounds = cu_seqlens.tolist()
    if len(bounds) < 2 or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > length:
        raise ValueError(f"cu_seqlens must be two or more rising offsets between 0 and the length, {length}")
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def read_rows(states: Tensor, name: str, indices: Tensor | None, batch: int) -> Tensor:
    if indices is None:
        return states
    check_placement(name, indices, (batch,), states.device)
    return states[indices.clamp(min=0)]


def write_rows(states: Tensor, indices: Tensor | None, rows: Tensor, output: Tensor) -> Tensor:
    """Put back the rows that `read_rows` took, and return `output` with its padding cleared."""
    if indices is None:
        states.copy_(rows)
        return output
    real = indices >= 0
    states[indices[real]] = rows[real].to(states.dtype)
    return output.masked_fill(~real.view(-1, *[1] * (output.dim() - 1)), 0)
