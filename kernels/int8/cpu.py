"""The native backend of the 8-bit product. Its library also holds the two ops that decoding runs."""

from pathlib import Path

from torch import Tensor

from ..runtime.memory import empty
from ..runtime.native import Library, matrix

LIBRARY = Library(Path(__file__).with_name("int8.cpp"), Path(__file__).with_name("dot.h"))


def product(x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
    y = empty((*x.shape[:-1], outputs))
    bias = None if bias is None else bias.contiguous()
    LIBRARY.call("int8_product", y.view(-1, outputs), matrix(x), packed, bias)
    return y.to(x.dtype)


def look_up(packed: Tensor, rows: Tensor, inputs: int) -> Tensor:
    y = empty((len(rows), inputs))
    LIBRARY.call("int8_rows", y, packed, rows.long())
    return y
