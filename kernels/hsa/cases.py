"""The calls of this op's self-check."""

from typing import Any

from ..runtime.selfcheck import Case, Draw
from .op import hsa
from .select import select_chunks


def _select(draw: Draw) -> dict[str, Any]:
    # Small integers give exact scores, so that rounding cannot change the choice.
    query, landmarks = (draw.integers(-3, 4, 1, count, 1, 64).to(draw.dtype) for count in (20, 70))
    return {"query": query, "landmarks": landmarks, "top_k": 4, "visible": draw.integers(0, 71, 20)}


def _hsa(draw: Draw) -> dict[str, Any]:
    store = 1, 3, 64, 1, 64
    return {
        "q": draw.activation(1, 7, 16, 64), "k": draw.activation(*store), "v": draw.activation(*store),
        "indices": draw.integers(-1, 3, 1, 7, 1, 3), "weights": draw.parameter(1, 7, 1, 3).sigmoid(),
    }  # fmt: skip


CASES = [Case("chunk selection", select_chunks, _select), Case("sparse attention", hsa, _hsa)]
