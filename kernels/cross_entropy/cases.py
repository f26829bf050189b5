"""The calls of this op's self-check."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.selfcheck import Case, Draw
from .op import cross_entropy, linear_cross_entropy, linear_kl_divergence


def _labels(draw: Draw, rows: int, classes: int) -> Tensor:
    return draw.integers(0, classes, rows).index_fill_(0, torch.tensor([2], device="cpu"), -100)


def _cross_entropy(draw: Draw) -> dict[str, Any]:
    options = {"reduction": "none", "label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 10.0}
    return options | {"logits": 3 * draw.activation(5, 9000), "target": _labels(draw, 5, 9000)}


def _linear_cross_entropy(draw: Draw) -> dict[str, Any]:
    return {"hidden": draw.activation(21, 32), "weight": draw.activation(300, 32) / 8, "target": _labels(draw, 21, 300)}


def _from_teacher(hidden: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """The teacher, which gets no gradient, is made from the student's own tensors."""
    return linear_kl_divergence(hidden, weight, hidden[:, :24], weight[:, 8:], **options)


def _linear_kl(draw: Draw) -> dict[str, Any]:
    weight, mask = draw.activation(4200, 32) / 8, draw.integers(0, 5, 21) > 0
    return {"hidden": draw.activation(21, 32), "weight": weight, "mask": mask}


CASES = [
    Case("cross entropy", cross_entropy, _cross_entropy),
    Case("linear cross entropy", linear_cross_entropy, _linear_cross_entropy),
    Case("linear KL divergence", _from_teacher, _linear_kl),
]
