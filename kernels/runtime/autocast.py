"""Autocast, for code that chooses the type of its matmuls itself."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def is_autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def matmul_dtype(x: torch.Tensor) -> torch.dtype:
    """The type in which torch would multiply `x`."""
    return torch.get_autocast_dtype(x.device.type) if is_autocasting(x.device) and x.itemsize < 8 else x.dtype
