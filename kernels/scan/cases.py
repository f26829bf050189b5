"""The calls of this op's self-check."""

from typing import Any

from ..runtime.selfcheck import Case, Draw
from .op import selective_scan


def _scan(draw: Draw, length: int = 70) -> dict[str, Any]:
    sequences = {name: draw.activation(1, length, 40) for name in ("u", "delta", "z")}
    return sequences | draw.documents(1, length) | {
        "A": -draw.parameter(40, 4).exp(), "B": draw.activation(1, length, 4), "C": draw.activation(1, length, 4),
        "D": draw.parameter(40), "delta_bias": draw.parameter(40) - 3, "delta_softplus": True,
        "initial_state": draw.parameter(1, 40, 4),
    }  # fmt: skip


CASES = [
    Case("selective scan", selective_scan, _scan),
    Case("selective scan, decoding", selective_scan, lambda draw: _scan(draw, 1), gradients=False),
]
