"""The calls of this op's self-check."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.selfcheck import Case, Draw
from .op import span_attention


def _with_alibi(q: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
    return span_attention(q, **arguments, slopes=torch.tensor([0.1, 0.01], device=q.device))


def _arguments(draw: Draw) -> dict[str, Any]:
    stop, store = torch.arange(61, 131, device="cpu")[None], (1, 130, 1, 64)
    return {
        "q": draw.activation(1, 70, 2, 64), "k": draw.activation(*store), "v": draw.activation(*store),
        "first": (stop - 5) // 50 * 40, "stop": stop, "ranks": draw.integers(-1, 9, 1, 130),
    }  # fmt: skip


CASES = [Case("attention over spans", _with_alibi, _arguments)]
