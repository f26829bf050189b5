"""The calls of this op's self-check: a linear step that is cut into blocks, and a nonlinear one of ragged sizes."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.selfcheck import Case, Draw
from .op import Recurrence


@Recurrence
def delta_step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Kimi delta attention: the delta rule with a decay for each channel."""
    S = decay[:, None] * S
    S = S + torch.outer(k, beta * (v - k @ S))
    return q @ S, S


@Recurrence
def nonlinear_step(state: tuple[Tensor, Tensor], k: Tensor, x: Tensor, *, W: Tensor) -> tuple[Tensor, Any]:
    (H, top), (v, gate) = state, x.chunk(2)
    H = torch.lerp((H @ W + torch.outer(k, v)).tanh(), H, gate.sigmoid())
    top = torch.maximum(0.9 * top, v)
    return torch.cat((k.softmax(0) @ H, (top - top.amax()).exp())), (H, top)


def run_delta(S: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, **options: Any) -> Any:
    return delta_step.run(S, (q, k, v, decay, beta), {}, **options)


def delta_arguments(draw: Draw, batch: int, length: int, heads: int, size: int) -> dict[str, Any]:
    shape = batch, length, heads, size
    q, k = F.normalize(draw.parameter(2, *shape), dim=-1).to(draw.dtype)
    return draw.documents(batch, length) | {
        "S": draw.parameter(batch, heads, size, size), "q": q, "k": k, "v": draw.activation(*shape),
        "decay": (3 + draw.parameter(*shape)).sigmoid(), "beta": draw.parameter(*shape[:3]).sigmoid(),
    }  # fmt: skip


def _run_nonlinear(H: Tensor, top: Tensor, k: Tensor, x: Tensor, W: Tensor, **options: Any) -> tuple[Tensor, ...]:
    y, state = nonlinear_step.run((H, top), (k, x), {"W": W}, **options)
    return y, *state


def _nonlinear_arguments(draw: Draw) -> dict[str, Any]:
    return draw.documents(1, 9) | {
        "H": draw.parameter(1, 2, 20, 24), "top": draw.parameter(1, 2, 24), "k": draw.activation(1, 9, 2, 20),
        "x": draw.activation(1, 9, 2, 48), "W": draw.parameter(2, 24, 24) / 5,
    }  # fmt: skip


CASES = [
    Case("generated delta rule", run_delta, partial(delta_arguments, batch=1, length=35, heads=1, size=64)),
    Case("generated nonlinear step", _run_nonlinear, _nonlinear_arguments),
]
