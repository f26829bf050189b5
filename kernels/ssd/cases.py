"""The calls of this op's self-check."""

from typing import Any

from ..runtime.selfcheck import Case, Draw
from .op import ssd


def _ssd(draw: Draw) -> dict[str, Any]:
    return draw.documents(1, 300) | {
        "x": draw.activation(1, 300, 2, 64), "delta": draw.activation(1, 300, 2) - 3, "A": -draw.parameter(2).exp(),
        "B": draw.activation(1, 300, 128) / 8, "C": draw.activation(1, 300, 128), "D": draw.parameter(2, 64),
        "delta_softplus": True, "initial_state": draw.parameter(1, 2, 64, 128),
    }  # fmt: skip


CASES = [Case("SSD", ssd, _ssd)]
