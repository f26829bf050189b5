"""The native float32 matmul."""

from pathlib import Path

from torch import Tensor

from ..runtime.native import Library, floats

LIBRARY = Library(Path(__file__).with_name("linear.cpp"))


def matmul(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool = False) -> None:
    """Set the contiguous `out` to a·b + bias, or with `accumulate` add a·b to it. No axis is empty."""
    a, b = (x if 1 in x.stride() else x.new_empty(x.shape).copy_(x) for x in (a, b))
    LIBRARY.call("matmul", a, b, floats(bias), out, accumulate)
