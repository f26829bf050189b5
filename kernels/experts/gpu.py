"""The experts' matmuls as grouped GEMMs. `op.py` states the contract.

The slots are sorted by expert on the device, and a program takes a tile of one expert's slots. How many tiles each
expert needs is never read back: enough programs are launched for the worst case, and the spare ones do nothing.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.gpu import at, block_for, cdiv, dot, jit, launch, operand_bytes, peel, strided


def product(x: Tensor, weight: Tensor, chosen: Tensor, summed: bool) -> Tensor:
    experts, outputs, inputs = weight.shape
    (order, starts), sizes = _sort(chosen, experts), _sizes(x, chosen, outputs, inputs)
    tile_ends = cdiv(starts.diff(), sizes["ROWS"]).cumsum(0)  # type: ignore[arg-type,attr-defined]
    tiles = chosen.numel() // sizes["ROWS"] + min(experts, chosen.numel())
    owners = torch.searchsorted(tile_ends, torch.arange(tiles, device=x.device), right=True)
    y, weight = x.new_zeros(*chosen.shape, outputs), weight.to(x.dtype)
    launch(
        _product, tiles * cdiv(outputs, sizes["BLOCK_N"]), x.device, _by_slot(x, chosen), weight, *weight.stride(), y,
        order, starts, tile_ends, owners, experts, **sizes,
    )  # fmt: skip
    return y.sum(1, keepdim=True, dtype=torch.float32).to(x.dtype) if summed else y


def outer(dy: Tensor, x: Tensor, chosen: Tensor, experts: int) -> Tensor:
    outputs, inputs = dy.shape[2], x.shape[2]
    sizes, dweight = _sizes(x, chosen, outputs, inputs), x.new_empty(experts, outputs, inputs, dtype=torch.float32)
    programs = experts * cdiv(outputs, sizes["BLOCK_N"]) * cdiv(inputs, sizes["BLOCK_K"])
    dy_rows, x_rows = _by_slot(dy.to(x.dtype), chosen), _by_slot(x, chosen)
    launch(_outer, programs, x.device, dy_rows, x_rows, dweight, *_sort(chosen, experts), **sizes)
    return dweight


def _sort(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The slots' numbers by expert, and (experts + 1) places in that order: where each expert's slots begin and end."""
    in_order, order = chosen.flatten().sort(stable=True)
    return order, torch.searchsorted(in_order, torch.arange(experts + 1, device=chosen.device))


def _by_slot(x: Tensor, chosen: Tensor) -> Any:
    return strided(x.expand(*chosen.shape, -1))


def _sizes(x: Tensor, chosen: Tensor, outputs: int, inputs: int) -> dict[str, Any]:
    most = 32 if operand_bytes(x) == 4 else 64  # a float32 product takes three passes, and so more registers
    return {
        "SLOTS": chosen.shape[1], "N": outputs, "K": inputs, "ROWS": most, "BLOCK_N": block_for(outputs, 16, 2 * most),
        "BLOCK_K": block_for(inputs, 16, most), "num_warps": 8, "num_stages": 2,
    }  # fmt: skip


@jit
def _rows(
    x: tl.tuple, numbers: tl.tensor, present: tl.tensor, columns: tl.tensor, SLOTS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """(slots, columns) of (tokens, SLOTS, WIDTH), for the slots with these numbers."""
    pointers = at(x, (numbers // SLOTS, numbers % SLOTS))[:, None] + columns[None, :]
    return tl.load(pointers, present[:, None] & (columns < WIDTH)[None, :], 0.0)


@jit(do_not_specialize=["experts"])
def _product(
    x: tl.tuple, weight: tl.tensor, expert_stride: tl.tensor, output_stride: tl.tensor, input_stride: tl.tensor,
    y: tl.tensor, order: tl.tensor, starts: tl.tensor, tile_ends: tl.tensor, owners: tl.tensor, experts: tl.tensor,
    SLOTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    tile, block = peel(tl.program_id(0), (N + BLOCK_N - 1) // BLOCK_N)
    expert = tl.load(owners + tile)
    if expert < experts:
        earlier_tiles = tl.load(tile_ends + expert - 1, expert > 0, 0)
        places = tl.load(starts + expert) + (tile - earlier_tiles) * ROWS + tl.arange(0, ROWS)
        present = places < tl.load(starts + expert + 1)
        numbers, n = tl.load(order + places, present, 0), block * BLOCK_N + tl.arange(0, BLOCK_N)
        matrix = weight + expert * expert_stride + n[None, :] * output_stride
        total = tl.zeros((ROWS, BLOCK_N), tl.float32)
        for base in range(0, K, BLOCK_K):
            k = base + tl.arange(0, BLOCK_K)
            inside = (k < K)[:, None] & (n < N)[None, :]
            weights = tl.load(matrix + k[:, None].to(tl.int64) * input_stride, inside, 0.0)
            total = dot(_rows(x, numbers, present, k, SLOTS, K), weights, total)
        tl.store(y + numbers[:, None] * N + n[None, :], total, present[:, None] & (n < N)[None, :])


@jit
def _outer(
    dy: tl.tuple, x: tl.tuple, dweight: tl.tensor, order: tl.tensor, starts: tl.tensor, SLOTS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one tile of an expert's gradient over all of that expert's slots."""
    rest, across = peel(tl.program_id(0), (K + BLOCK_K - 1) // BLOCK_K)
    expert, down = peel(rest, (N + BLOCK_N - 1) // BLOCK_N)
    n, k = down * BLOCK_N + tl.arange(0, BLOCK_N), across * BLOCK_K + tl.arange(0, BLOCK_K)
    first, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for done in range(0, (end - first).to(tl.int32), ROWS):
        places = first + done + tl.arange(0, ROWS)
        present = places < end
        numbers = tl.load(order + places, present, 0)
        upstream = tl.trans(_rows(dy, numbers, present, n, SLOTS, N))
        total = dot(upstream, _rows(x, numbers, present, k, SLOTS, K), total)
    cells = (expert.to(tl.int64) * N + n[:, None]) * K + k[None, :]
    tl.store(dweight + cells, total, (n < N)[:, None] & (k < K)[None, :])
