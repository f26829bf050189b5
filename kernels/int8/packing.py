"""How a matrix is stored in 8 bits.

Every block of 32 adjacent weights of a row has a float16 scale, max |w| / 127, and each weight is the nearest whole
multiple of that. These are the numbers of llama.cpp's Q8_0, in an order that suits vector instructions.

A matrix (outputs, inputs) is padded with zeros to tiles of 16 rows and whole blocks, and becomes the int8 tensor
(tiles, blocks, 544). The 544 bytes are 512 weights, as (8 words, 16 rows, 4 bytes), and then the 16 rows' scales. Byte
b of word j is the block's input 8·b + j. So a kernel reads one stream, and each lane of a vector sums one output.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

TILE, BLOCK = 16, 32  # int8.cpp has the same
WEIGHT_BYTES = TILE * BLOCK
BLOCK_BYTES = WEIGHT_BYTES + 2 * TILE
_SLAB = 1 << 17  # the weights that are packed at one time, so that the temporaries stay in the cache


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    *experts, outputs, inputs = shape
    return *experts, -(-outputs // TILE), -(-inputs // BLOCK), BLOCK_BYTES


@torch.no_grad()
def pack(weight: Tensor, out: Tensor | None = None) -> Tensor:
    """A matrix, or one for each expert, in 8 bits. `out` is a contiguous int8 tensor of the `packed_shape`."""
    out = weight.new_empty(packed_shape(weight.shape), dtype=torch.int8) if out is None else out
    tiles = max(1, _SLAB // (TILE * weight.shape[-1]))
    for matrix, packed in zip(weight, out, strict=True) if weight.dim() == 3 else [(weight, out)]:
        for rows, place in zip(matrix.split(TILE * tiles), packed.split(tiles), strict=True):
            _pack_tiles(rows.float(), place)
    return out


def unpack(packed: Tensor, outputs: int, inputs: int) -> Tensor:
    """The float32 (..., outputs, inputs) that `packed` stands for."""
    values, scales = _fields(packed)
    blocks = values.movedim(-2, -4).mT.flatten(-2).float() * scales.mT[..., None]  # (..., tiles, 16, blocks, 32)
    return blocks.flatten(-2).flatten(-3, -2)[..., :outputs, :inputs]


def _pack_tiles(rows: Tensor, packed: Tensor) -> None:
    tiles, blocks, _ = packed.shape
    padded = F.pad(rows, (0, blocks * BLOCK - rows.shape[1], 0, tiles * TILE - len(rows))).reshape(-1, BLOCK)
    scale = padded.abs().amax(1, keepdim=True) / 127
    if not (narrow := scale.half()).isfinite().all():
        raise ValueError("8-bit weights must be finite, and below 8.3 million in size")
    steps = padded * scale.reciprocal().nan_to_num(posinf=0)
    nearest = (2 * steps).trunc_().sub_(steps.trunc_())  # a tie goes away from zero, as in Q8_0
    values, scales = _fields(packed)
    values.copy_(nearest.to(torch.int8).view(tiles, TILE, blocks, 4, 8).permute(0, 2, 4, 1, 3))
    scales.copy_(narrow.view(tiles, TILE, blocks).mT)


def _fields(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the weights, (..., tiles, blocks, 8, 16, 4), and of the scales, (..., tiles, blocks, 16)."""
    return packed[..., :WEIGHT_BYTES].unflatten(-1, (8, TILE, 4)), packed[..., WEIGHT_BYTES:].view(torch.float16)
