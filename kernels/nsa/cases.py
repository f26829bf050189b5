"""The calls of this op's self-check."""

from typing import Any

from ..runtime.selfcheck import Case, Draw
from .op import block_attention


def _arguments(draw: Draw) -> dict[str, Any]:
    store, indices = (1, 3, 64, 1, 64), draw.integers(-1, 3, 1, 7, 1, 3)
    indices[..., 1] = indices[..., 1].abs()  # a token with no block would dwarf the others' log-sum-exp
    return {
        "q": draw.activation(1, 7, 16, 64), "k": draw.activation(*store), "v": draw.activation(*store),
        "indices": indices, "scale": 0.125,
    }  # fmt: skip


CASES = [Case("attention over blocks", block_attention, _arguments)]
