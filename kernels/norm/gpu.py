"""RMSNorm on a GPU. `op.py` states the contract.

A program holds a tile of rows of one group, so memory is read once. A group wider than WIDEST is shared among
several programs, each of which also reads the others' blocks for the sums.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.gpu import (
    at,
    block_for,
    cdiv,
    jit,
    launch,
    multiprocessors,
    peel,
    registers,
    sigmoid,
    silu_and_slope,
    strided,
)
from ..runtime.native import matrix
from ..runtime.tuning import tuned

WIDEST = 8192
SHARED_BLOCK = 4096  # of a group that is wider
SMALLEST_TILE = 1024
WARPS_WANTED = 32  # per multiprocessor, in backward


def forward(
    x: Tensor, weight: Tensor, residual: Tensor | None, gate: Tensor | None, eps: float, groups: int, save: bool
) -> tuple[Tensor, Tensor]:
    y, tiling, count = x.new_empty(x.shape), _tiling(x, groups), x.shape[:-1].numel()
    total = None if residual is None else x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    launch(
        _forward, cdiv(count, tiling["ROWS"]) * groups * tiling["BLOCKS"], x.device,
        _rows(x), _rows(residual), _rows(gate), weight.contiguous(), y, total, count, eps, **tiling,
    )  # fmt: skip
    return y, x.new_empty(0) if total is None else total


def backward(
    dy: Tensor, dtotal: Tensor, x: Tensor, weight: Tensor, residual: None, gate: Tensor | None, eps: float, groups: int
) -> tuple[Tensor | None, ...]:
    tiling, count = _tiling(x, groups), x.shape[:-1].numel()
    across = groups * tiling["BLOCKS"]
    wanted = tuned("norm warps wanted", x, WARPS_WANTED) * multiprocessors(x.device)
    stripes = cdiv(wanted, tiling["num_warps"] * across)
    stripes = min(stripes, cdiv(count, tiling["ROWS"]))
    dx, dgate = x.new_empty(x.shape), None if gate is None else gate.new_empty(x.shape)
    partial = x.new_empty((stripes, x.shape[-1]), dtype=torch.float32)
    launch(
        _backward, stripes * across, x.device, _rows(dy), _rows(dtotal) if dtotal.numel() else None,
        _rows(x), _rows(gate), weight.contiguous(), dx, dgate, partial, count, stripes, eps, **tiling,
    )  # fmt: skip
    return dx, partial.sum(0), None, dgate


def _rows(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return strided(matrix(tensor))


def _tiling(x: Tensor, groups: int) -> dict[str, Any]:
    size = x.shape[-1] // groups
    block = block_for(size, 16) if size <= WIDEST else SHARED_BLOCK
    rows = max(1, SMALLEST_TILE // block)
    warps = min(max(rows * block // 256, 1), 16)
    return {
        "SIZE": size, "GROUPS": groups, "BLOCKS": cdiv(size, block), "ROWS": rows, "BLOCK": block, "num_warps": warps,
    } | registers(x.device, 128)  # fmt: skip


@jit
def _columns(group: tl.tensor, block: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    within = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
    return group * SIZE + within, within < SIZE


@jit
def _load(source: tl.tuple, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at(source, (rows,)) + columns, inside, 0.0).to(tl.float32)


@jit
def _input(
    x: tl.tuple, residual: tl.tuple, gate: tl.tuple, total: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    inside: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """x + residual, rounded as backward will find it in `total`, and that times silu(gate)."""
    summed = _load(x, rows, columns, inside)
    if residual is not None:
        summed = (summed + _load(residual, rows, columns, inside)).to(total.dtype.element_ty).to(tl.float32)
    v = summed
    if gate is not None:
        z = _load(gate, rows, columns, inside)
        v = summed * (z * sigmoid(z))
    return summed, v


@jit(do_not_specialize=["count"])
def _forward(
    x: tl.tuple, residual: tl.tuple, gate: tl.tuple, weight: tl.tensor, y: tl.tensor, total: tl.tensor,
    count: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rest, block = peel(tl.program_id(0), BLOCKS)
    tile, group = peel(rest, GROUPS)
    rows = (tile.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns, live = _columns(group, block, SIZE, BLOCK)
    inside = (rows < count) & live
    summed, v = _input(x, residual, gate, total, rows, columns, inside)
    scale = tl.load(weight + columns, live, 0.0).to(tl.float32)
    squares = tl.sum(v * v, 1, keep_dims=True)
    for other in range(1, BLOCKS):
        far, far_live = _columns(group, (block + other) % BLOCKS, SIZE, BLOCK)
        far_v = _input(x, residual, gate, total, rows, far, (rows < count) & far_live)[1]
        squares += tl.sum(far_v * far_v, 1, keep_dims=True)
    offsets = rows * (GROUPS * SIZE) + columns
    tl.store(y + offsets, v * tl.rsqrt(squares / SIZE + eps) * scale, inside)
    if total is not None:
        tl.store(total + offsets, summed, inside)


@jit(do_not_specialize=["count", "stripes"])
def _backward(
    dy: tl.tuple, dtotal: tl.tuple, x: tl.tuple, gate: tl.tuple, weight: tl.tensor, dx: tl.tensor, dgate: tl.tensor,
    partial: tl.tensor, count: tl.tensor, stripes: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes every `stripes`-th tile, and leaves its sum for the weight in a row of `partial`."""
    rest, block = peel(tl.program_id(0), BLOCKS)
    stripe, group = peel(rest, GROUPS)
    columns, live = _columns(group, block, SIZE, BLOCK)
    scale = tl.load(weight + columns, live, 0.0).to(tl.float32)
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(stripe, (count + ROWS - 1) // ROWS, stripes):
        rows = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        inside = (rows < count) & live
        summed, upstream = _load(x, rows, columns, inside), _load(dy, rows, columns, inside)
        v = summed
        if gate is not None:
            silu, slope = silu_and_slope(_load(gate, rows, columns, inside))
            v, slope = summed * silu, summed * slope
        squares, along = tl.sum(v * v, 1, keep_dims=True), tl.sum(upstream * scale * v, 1, keep_dims=True)
        for other in range(1, BLOCKS):
            far, far_live = _columns(group, (block + other) % BLOCKS, SIZE, BLOCK)
            far_v = _input(x, None, gate, None, rows, far, (rows < count) & far_live)[1]
            far_dv = _load(dy, rows, far, (rows < count) & far_live) * tl.load(weight + far, far_live, 0.0)
            squares += tl.sum(far_v * far_v, 1, keep_dims=True)
            along += tl.sum(far_dv * far_v, 1, keep_dims=True)
        inverse = tl.where(rows < count, tl.rsqrt(squares / SIZE + eps), 0.0)  # eps may be 0
        dweight += upstream * v * inverse
        dv = inverse * (upstream * scale - v * (along * inverse * inverse / SIZE))
        offsets = rows * (GROUPS * SIZE) + columns
        if gate is not None:
            tl.store(dgate + offsets, dv * slope, inside)
            dv *= silu
        if dtotal is not None:
            dv += _load(dtotal, rows, columns, inside)
        tl.store(dx + offsets, dv, inside)
    tl.store(partial + stripe.to(tl.int64) * (GROUPS * SIZE) + columns, tl.sum(dweight, 0, keep_dims=True), live)
