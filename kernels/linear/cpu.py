"""The native float32 matmul."""

from pathlib import Path

from torch import Tensor

from ..runtime.memory import empty
from ..runtime.native import Library, floats

LIBRARY = Library(Path(__file__).with_name("linear.cpp"))


def matmul(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    accumulate: bool = False,
) -> Tensor:
    """Set the contiguous `out` to a·b + bias, or with `accumulate` add a·b to it.

    Each tensor is a matrix whose rows are its leading axes. None is empty or has more than five axes.
    """
    a, b = _readable(a), _readable(b)
    LIBRARY.call("matmul", a, b, floats(bias), out, a.dim(), b.dim(), transpose_a, transpose_b, accumulate)
    return out


def _readable(x: Tensor) -> Tensor:
    if x.dim() != 2:
        if x.is_contiguous():
            return x
        x = x.reshape(-1, x.shape[-1])
    return x if 1 in x.stride() else empty(x.shape).copy_(x)
