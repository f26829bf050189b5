"""Cross entropy on a GPU. `op.py` states the contract.

Forward reads a row once, with a running maximum and sum. Backward is elementwise, so it may overwrite the logits.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.gpu import LOG2E, at, block_for, cdiv, jit, launch, peel, sigmoid, strided
from ..runtime.tuning import tuned
from .options import Options

TILE = 4096  # logits; a small vocabulary puts several rows in one


def forward(logits: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    loss, lse = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    settings = _settings(logits, options)
    launch(_forward, cdiv(len(logits), settings["ROWS"]), logits.device, strided(logits), target, loss, lse, **settings)
    return loss, lse


def backward(dloss: Tensor, logits: Tensor, target: Tensor, lse: Tensor, options: Options, out: Tensor) -> None:
    settings = _settings(logits, options)
    programs = cdiv(len(logits), settings["ROWS"]) * cdiv(logits.shape[1], settings["BLOCK"])
    launch(_backward, programs, logits.device, dloss, strided(logits), target, lse, strided(out), **settings)


def divergence(
    dloss: Tensor | None, logits: Tensor, teacher: Tensor, target: Tensor, lses: tuple[Tensor, Tensor], options: Options
) -> Tensor:
    loss, settings = torch.empty_like(lses[0]), _settings(logits, options)
    used = {name: settings[name] for name in ("count", "ignore_index", "CLASSES", "ROWS", "BLOCK", "num_warps")}
    programs = cdiv(len(logits), settings["ROWS"])
    launch(_divergence, programs, logits.device, dloss, strided(logits), strided(teacher), target, *lses, loss, **used)
    return loss


def _settings(logits: Tensor, options: Options) -> dict[str, Any]:
    count, classes = logits.shape
    tile, warps = tuned("cross_entropy tile", logits, TILE), tuned("cross_entropy warps", logits, 8)
    block = block_for(classes, 16, tile)
    return {
        "count": count, "ignore_index": options.ignore_index, "scale": options.scale, "cap": options.cap or None,
        "smoothing": options.smoothing or None, "z_loss": options.z_loss or None,
        "CLASSES": classes, "ROWS": tile // block, "BLOCK": block, "num_warps": warps,
    }  # fmt: skip


@jit
def _shaped(logits: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scaled and capped logits, and their derivative."""
    v, slope = logits.to(tl.float32) * scale, scale
    if cap is not None:
        # tanh from the sigmoid loses a small argument's digits, so those take its series.
        x = v * (1 / cap)
        q = x * x
        series = x + x * q * (-1 / 3 + q * (2 / 15 + q * (-17 / 315 + q * (62 / 2835))))
        tanh = tl.where(q < 0.0625, series, 2 * sigmoid(2 * x) - 1)
        v, slope = cap * tanh, scale * (1 - tanh * tanh)
    return v, slope


@jit(do_not_specialize=["count", "ignore_index"])
def _forward(
    logits: tl.tuple, target: tl.tensor, loss: tl.tensor, lse: tl.tensor, count: tl.tensor, ignore_index: tl.tensor,
    scale: tl.tensor, cap: tl.tensor, smoothing: tl.tensor, z_loss: tl.tensor,
    CLASSES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    label = tl.load(target + rows, rows < count, 0)
    kept, source = (rows < count) & (label != ignore_index), at(logits, (rows,))
    top = tl.full((ROWS, 1), -2e38, tl.float32)  # finite, so that a first block of −inf gives no NaN
    exps, sums = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in tl.range(0, CLASSES, BLOCK, num_stages=3):
        columns = (start + tl.arange(0, BLOCK))[None, :]
        v = _shaped(tl.load(source + columns, kept & (columns < CLASSES), 0.0), scale, cap)[0]
        sums += v
        v = tl.where(columns < CLASSES, v, float("-inf"))
        higher = tl.maximum(top, tl.max(v, 1, keep_dims=True))
        exps = exps * tl.exp2((top - higher) * LOG2E) + tl.exp2((v - higher) * LOG2E)
        top = higher
    total = top + tl.log(tl.sum(exps, 1, keep_dims=True))
    known = (label >= 0) & (label < CLASSES)
    chosen = _shaped(tl.load(source + label, kept & known, 0.0), scale, cap)[0]
    if smoothing is not None:
        chosen = (1 - smoothing) * chosen + smoothing * tl.sum(sums, 1, keep_dims=True) / CLASSES
    value = total - chosen
    if z_loss is not None:
        value += z_loss * total * total
    tl.store(loss + rows, tl.where(kept, tl.where(known, value, float("nan")), 0.0), rows < count)
    tl.store(lse + rows, tl.where(kept, total, 0.0), rows < count)


@jit(do_not_specialize=["count", "ignore_index"])
def _backward(
    dloss: tl.tensor, logits: tl.tuple, target: tl.tensor, lse: tl.tensor, out: tl.tuple, count: tl.tensor,
    ignore_index: tl.tensor, scale: tl.tensor, cap: tl.tensor, smoothing: tl.tensor, z_loss: tl.tensor,
    CLASSES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tile, block = peel(tl.program_id(0), (CLASSES + BLOCK - 1) // BLOCK)
    rows = (tile.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (block.to(tl.int32) * BLOCK + tl.arange(0, BLOCK))[None, :]
    label, total = tl.load(target + rows, rows < count, 0), tl.load(lse + rows, rows < count, 0.0)
    inside, kept = (rows < count) & (columns < CLASSES), label != ignore_index
    v, slope = _shaped(tl.load(at(logits, (rows,)) + columns, inside & kept, 0.0), scale, cap)
    gradient = tl.exp2((v - total) * LOG2E)
    if z_loss is not None:
        gradient *= 1 + 2 * z_loss * total
    if smoothing is None:
        gradient -= tl.where(columns == label, 1.0, 0.0)
    else:
        gradient -= tl.where(columns == label, 1 - smoothing, 0.0) + smoothing / CLASSES
    gradient *= tl.load(dloss + rows, rows < count, 0.0) * slope
    tl.store(at(out, (rows,)) + columns, tl.where(kept, gradient, 0.0), inside)


@jit(do_not_specialize=["count", "ignore_index"])
def _divergence(
    dloss: tl.tensor, logits: tl.tuple, teacher: tl.tuple, target: tl.tensor, lse: tl.tensor, teacher_lse: tl.tensor,
    loss: tl.tensor, count: tl.tensor, ignore_index: tl.tensor, CLASSES: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    present = rows < count
    kept = present & (tl.load(target + rows, present, 0) != ignore_index)
    own_total, teacher_total = tl.load(lse + rows, present, 0.0), tl.load(teacher_lse + rows, present, 0.0)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        columns = (start + tl.arange(0, BLOCK))[None, :]
        inside, own = kept & (columns < CLASSES), at(logits, (rows,)) + columns
        log_q = tl.load(own, inside, 0.0).to(tl.float32) - own_total
        log_p = tl.load(at(teacher, (rows,)) + columns, inside, 0.0).to(tl.float32) - teacher_total
        p = tl.exp2(log_p * LOG2E)
        sums += tl.where(inside, p * (log_p - log_q), 0.0)
        if dloss is not None:
            gradient = (tl.exp2(log_q * LOG2E) - p) * tl.load(dloss + rows, present, 0.0)
            tl.store(own, tl.where(inside, gradient, 0.0), present & (columns < CLASSES))
    tl.store(loss + rows, tl.sum(sums, 1, keep_dims=True), present)
