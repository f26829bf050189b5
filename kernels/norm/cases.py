"""The calls of this op's self-check."""

from typing import Any

from ..runtime.selfcheck import Case, Draw
from .op import add_rms_norm, rms_norm


def _residual_norm(draw: Draw) -> dict[str, Any]:
    return {"x": draw.activation(9, 768), "residual": draw.parameter(9, 768), "weight": draw.parameter(768)}


def _gated_norm(draw: Draw) -> dict[str, Any]:
    return {"x": draw.activation(9, 400), "gate": draw.activation(9, 400), "weight": draw.parameter(400), "groups": 2}


CASES = [Case("RMSNorm with residual", add_rms_norm, _residual_norm), Case("gated RMSNorm", rms_norm, _gated_norm)]
