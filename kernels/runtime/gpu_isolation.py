"""The GPU's part of `isolation.py`."""

import triton.language as tl
from torch import Tensor

from .gpu import block_for, cdiv, jit, launch

TOKENS = 32  # for each program


def fill_nan(x: Tensor, flags: Tensor) -> None:
    """Write NaN over the flagged tokens of `x`, and touch no others. Both are contiguous, (batch, length, ...)."""
    count, width = flags.numel(), x.numel() // flags.numel()
    constants = {"WIDTH": width, "TOKENS": TOKENS, "BLOCK": block_for(width, 1, 128)}
    launch(_fill_nan, cdiv(count, TOKENS), x.device, x, flags, count, **constants, num_warps=4)


@jit(do_not_specialize=["count"])
def _fill_nan(
    x: tl.tensor, flags: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    flagged = tl.load(flags + token, token < count, 0) != 0
    if tl.max(flagged.to(tl.int32)) > 0:
        for base in range(0, WIDTH, BLOCK):
            column = base + tl.arange(0, BLOCK)[None, :]
            nan = tl.full((TOKENS, BLOCK), float("nan"), tl.float32)
            tl.store(x + token[:, None] * WIDTH + column, nan, flagged[:, None] & (column < WIDTH))
