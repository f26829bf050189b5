"""Allocates the results and calls pointwise.cpp. `op.py` has the shapes."""

from pathlib import Path

import torch
from torch import Tensor

from ..runtime.memory import empty
from ..runtime.native import Library, matrix, rows

LIBRARY = Library(Path(__file__).with_name("pointwise.cpp"))


def gated(x: Tensor, gate: Tensor) -> Tensor:
    y = empty(x.shape, torch.promote_types(x.dtype, gate.dtype))
    LIBRARY.call("gate", *map(matrix, (x, gate, y)), None, None, None)
    return y


def gated_gradients(dy: Tensor, x: Tensor, gate: Tensor, with_result: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    dx, dgate = empty(x.shape, x.dtype), empty(x.shape, gate.dtype)
    y = empty(x.shape, torch.promote_types(x.dtype, gate.dtype)) if with_result else None
    LIBRARY.call("gate", *map(matrix, (x, gate, y, dy, dx, dgate)))
    return dx, dgate, y


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The result lies in memory as a projection does, token by token."""
    by_token = x.transpose(1, 2)
    y = empty(by_token.shape, x.dtype)
    LIBRARY.call("rotate", rows(by_token), *(rows(table.expand(*by_token.shape[:2], -1)) for table in (cos, sin)), y)
    return y.transpose(1, 2)
