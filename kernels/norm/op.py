"""RMSNorm's public functions.

`cpu.py` and `gpu.py` follow `runtime.Kernel`, with x, residual and gate (..., width) and no axis empty:

    forward(x, weight, residual, gate, eps, groups, save)
        -> y (x's type), total (x + residual in their promoted type; shape (0,) and x's type with no residual)
    backward(dy, dtotal, x, weight, residual, gate, eps, groups) -> dx, dweight, None, dgate

y = weight·v / sqrt(mean(v²) + eps) over each group of adjacent columns, with v = (x + residual)·silu(gate).
In backward `residual` is always None: if there was one, `x` is `total`, and `dtotal`, otherwise empty, adds to dx.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import Kernel, check_floats, check_rank, choose_backend
from ..runtime.peers import by_peer
from . import reference


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-5,
    gate: Tensor | None = None,
    groups: int = 1,
    backend: str | None = None,
) -> Tensor:
    """weight·v / sqrt(mean(v²) + eps), where v is x, or x·silu(gate).

    x, gate and the result, which has x's type: (..., width). weight: (width).
    The mean is taken over each of `groups` equal runs of the last axis.
    """
    return _norm(x, weight, None, gate, eps, groups, backend)[0]


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-5, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual), x + residual)` in one pass. The first has x's type, the second the promoted type."""
    check_rank("residual", residual, "...", "width")
    return _norm(x, weight, residual, None, eps, 1, backend)


def _norm(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    eps: float,
    groups: int,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    width = check_rank("x", x, "...", "width")[-1]
    check_rank("weight", weight, "width")
    check_floats(
        x.device, x=(x, x.shape), weight=(weight, (width,)), residual=(residual, x.shape), gate=(gate, x.shape)
    )
    if groups < 1 or width % groups:
        raise ValueError(f"groups must divide the width of {width}, and {groups} does not")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")

    if results := by_peer("norm", backend, x, weight, residual, gate, float(eps), groups):
        return results[0], x if residual is None else results[1]
    backend = choose_backend("norm", backend, x, weight, residual, gate)
    if backend == "reference" or x.numel() == 0:
        return reference.rms_norm(x, weight, residual, gate, eps, groups)
    y, total = KERNEL(backend, x, weight, residual, gate, float(eps), int(groups))
    return y, x if residual is None else total


class _Norm(Kernel):
    """Backward needs only the sum of x and the residual, which the next layer keeps anyway."""

    def kept(self, tensors: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        x, weight, residual, gate = tensors
        return x if residual is None else outputs[1], weight, None, gate

    def spread(self, gradients: list[Tensor | None], given: Sequence[bool]) -> list[Tensor | None]:
        dx, dweight, _, dgate = gradients
        return [dx, dweight, dx if given[2] else None, dgate]


def _fake(backend: str, x: Tensor, weight: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    if residual is None:
        return x.new_empty(x.shape), x.new_empty(0)
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))


KERNEL = _Norm(
    "norm",
    inputs="Tensor x, Tensor weight, Tensor? residual, Tensor? gate",
    options="float eps, int groups",
    outputs=2,
    fake=_fake,
)
