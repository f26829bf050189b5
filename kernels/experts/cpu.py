"""The experts' native backend, which sums in float32 whatever it reads. `op.py` has the contract."""

from pathlib import Path

from torch import Tensor

from ..linear.op import narrow_matmul
from ..runtime.memory import empty
from ..runtime.native import Library, rows

LIBRARY = Library(Path(__file__).with_name("experts.cpp"))


def product(x: Tensor, weight: Tensor, chosen: Tensor, summed: bool) -> Tensor:
    y = empty((len(x), 1 if summed else chosen.shape[1], weight.shape[1]))
    weight = weight if 1 in weight.stride()[1:] else weight.contiguous()
    LIBRARY.call("experts_product", rows(x), weight, chosen, y, narrow_matmul(x.dtype))
    return y.to(x.dtype)


def outer(dy: Tensor, x: Tensor, chosen: Tensor, experts: int) -> Tensor:
    dweight = empty((experts, dy.shape[2], x.shape[2]))
    LIBRARY.call("experts_outer", rows(dy), rows(x), chosen, dweight, narrow_matmul(x.dtype))
    return dweight
