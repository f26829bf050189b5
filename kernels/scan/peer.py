"""mamba-ssm's selective scan. It takes no state or resets, and its last state has no gradient, so it reads prompts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.peers import LONGEST_GRID_AXIS, Form, Peer
from ..runtime.registration import needs_grad
from ..runtime.selfcheck import Draw
from .op import selective_scan

LARGEST_STATE = 256


def _form(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, initial_state: Tensor | None, reset: Tensor | None, mask: Tensor | None, softplus: bool,
    ratio: float,
) -> Form | None:  # fmt: skip
    (_, length, channels), (groups, n) = u.shape, B.shape[2:]
    is_fresh = initial_state is None and reset is None and mask is None
    if not is_fresh or ratio != 1 or needs_grad(u, delta, A, B, C, D, z, delta_bias):
        return None
    is_uniform = all(x.dtype == u.dtype for x in (delta, B, C, z) if x is not None)
    fits = length > 1 and 0 < n <= LARGEST_STATE and channels <= LONGEST_GRID_AXIS
    return Form((channels, groups, n)) if is_uniform and fits else None


def _run(
    kernel: Callable[..., Any], u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    z: Tensor | None, delta_bias: Tensor | None, initial_state: None, reset: None, mask: None, softplus: bool,
    ratio: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The peer wants the length as the last axis, and float32 weights."""
    D, delta_bias = (None if x is None else x.float().contiguous() for x in (D, delta_bias))
    y, state = kernel(
        u.mT, delta.mT, A, B.movedim(1, -1), C.movedim(1, -1), D=D, z=None if z is None else z.mT,
        delta_bias=delta_bias, delta_softplus=softplus, return_last_state=True,
    )  # fmt: skip
    return y.mT, state


def _arguments(draw: Draw, batch: int, length: int, form: Form) -> dict[str, Any]:
    channels, groups, n = form.widths
    return {
        **{name: draw.activation(batch, length, channels) for name in ("u", "delta", "z")},
        **{name: draw.activation(batch, length, groups, n) for name in "BC"},
        "A": -draw.parameter(channels, n).exp(), "D": draw.parameter(channels),
        "delta_bias": draw.parameter(channels) - 3, "delta_softplus": True,
    }  # fmt: skip


PEER = Peer(
    package="mamba-ssm",
    kernel="mamba_ssm.ops.selective_scan_interface:selective_scan_fn",
    dtypes=(torch.bfloat16, torch.float16, torch.float32),
    form=_form,
    run=_run,
    function=selective_scan,
    arguments=_arguments,
    forms=[Form((2048, 1, 16))],
    length=70,
    gradients=False,
)
