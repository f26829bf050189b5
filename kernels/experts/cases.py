"""The calls of this op's self-check."""

from typing import Any

from ..runtime.selfcheck import Case, Draw
from .op import expert_linear


def _arguments(draw: Draw, slots: int) -> dict[str, Any]:
    """The last expert gets no token, and some slots name no expert."""
    chosen = draw.integers(-1, 3, 150, 2)
    return {"x": draw.activation(150, slots, 72), "weight": draw.activation(4, 136, 72), "chosen": chosen}


CASES = [
    Case("tokens to their experts", expert_linear, lambda draw: _arguments(draw, 1)),
    Case("experts' outputs, summed", expert_linear, lambda draw: _arguments(draw, 2) | {"summed": True}),
]
