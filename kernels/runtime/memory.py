"""Allocation of the native kernels' results."""

from collections.abc import Sequence

import torch
from torch import Tensor


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """A contiguous CPU tensor, whatever torch's default type and device are."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def empty_like(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if tensor is None else empty(tensor.shape, dtype or tensor.dtype)
