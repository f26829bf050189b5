"""The calls of this op's self-check."""

from functools import partial
from typing import Any

from torch.nn.functional import normalize

from ..runtime.selfcheck import Case, Draw
from .op import gated_delta_rule


def _rule(length: int, draw: Draw) -> dict[str, Any]:
    q, k = normalize(draw.parameter(2, 1, length, 1, 128), dim=-1).to(draw.dtype)
    return draw.documents(1, length) | {
        "q": q, "k": k, "v": draw.activation(1, length, 2, 128), "log_decay": -draw.parameter(1, length, 2).abs() / 20,
        "beta": 2 * draw.parameter(1, length, 2).sigmoid(), "initial_state": draw.parameter(1, 2, 128, 128),
    }  # fmt: skip


CASES = [
    Case("gated delta rule", gated_delta_rule, partial(_rule, 75)),
    Case("gated delta step", gated_delta_rule, partial(_rule, 1), gradients=False),
]
