"""The ops on an 8-bit matrix in plain PyTorch. They unpack the matrix, and do not round the input."""

import torch.nn.functional as F
from torch import Tensor

from ..runtime import widened
from .packing import TILE, unpack


def product(x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
    wide = widened(x)
    weight = unpack(packed, outputs, x.shape[-1]).to(wide.dtype)
    return F.linear(wide, weight, None if bias is None else bias.to(wide.dtype)).to(x.dtype)


def look_up(packed: Tensor, rows: Tensor, inputs: int) -> Tensor:
    tiles, places = (rows // TILE).unique(return_inverse=True)
    return unpack(packed[tiles], len(tiles) * TILE, inputs)[places * TILE + rows % TILE]
