"""The product with an 8-bit matrix in plain PyTorch, which unpacks the matrix and does not round the input."""

import torch.nn.functional as F
from torch import Tensor

from ..runtime import widened
from .packing import unpack


def product(x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
    wide = widened(x)
    weight = unpack(packed, outputs, x.shape[-1]).to(wide.dtype)
    return F.linear(wide, weight, None if bias is None else bias.to(wide.dtype)).to(x.dtype)
