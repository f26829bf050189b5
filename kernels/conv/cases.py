"""The calls of this op's self-check."""

from typing import Any

from ..runtime.selfcheck import Case, Draw
from .op import causal_conv1d


def _conv(draw: Draw) -> dict[str, Any]:
    return draw.documents(2, 37) | {
        "x": draw.activation(2, 37, 264), "weight": draw.parameter(264, 4), "bias": draw.parameter(264),
        "activation": "silu", "initial_state": draw.parameter(2, 264, 3),
    }  # fmt: skip


CASES = [Case("causal conv1d", causal_conv1d, _conv)]
