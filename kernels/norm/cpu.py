"""RMSNorm's native backend. `op.py` has the contract."""

from pathlib import Path

import torch
from torch import Tensor

from ..runtime.memory import empty, empty_like
from ..runtime.native import Library, floats, matrix

LIBRARY = Library(Path(__file__).with_name("norm.cpp"))


def forward(
    x: Tensor, weight: Tensor, residual: Tensor | None, gate: Tensor | None, eps: float, groups: int, save: bool
) -> tuple[Tensor, Tensor]:
    y = empty(x.shape, x.dtype)
    total = x.new_empty(0) if residual is None else empty(x.shape, torch.promote_types(x.dtype, residual.dtype))
    inputs = matrix(x), floats(weight), matrix(gate), float(eps), groups
    LIBRARY.call("norm_forward", *inputs, matrix(residual), matrix(y), None if residual is None else matrix(total))
    return y, total


def backward(
    dy: Tensor, dtotal: Tensor, x: Tensor, weight: Tensor, residual: None, gate: Tensor | None, eps: float, groups: int
) -> tuple[Tensor | None, ...]:
    dx, dweight, dgate = empty_like(x), empty(weight.shape), empty_like(gate)
    inputs = matrix(x), floats(weight), matrix(gate), float(eps), groups
    LIBRARY.call(
        "norm_backward",
        *inputs,
        matrix(dy),
        matrix(dtotal) if dtotal.numel() else None,
        matrix(dx),
        dweight,
        matrix(dgate),
    )
    return dx, dweight, None, dgate
