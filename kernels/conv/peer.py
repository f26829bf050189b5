"""causal-conv1d's convolution, in its channel-last layout. With resets it returns no state, so those stay with ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.peers import LONGEST_GRID_AXIS, Form, Peer
from ..runtime.selfcheck import Draw
from .op import causal_conv1d

ALIGNMENT = 8  # of the channels and of every stride, in elements
LONGEST_ROW = 64 * LONGEST_GRID_AXIS  # a program takes at least 64 steps


def _form(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial_state: Tensor | None, reset: Tensor | None,
    mask: Tensor | None, silu: bool,
) -> Form | None:  # fmt: skip
    channels, width = weight.shape
    fits = 2 <= width <= 4 and channels % ALIGNMENT == 0 and width <= x.shape[1] <= LONGEST_ROW
    return Form((channels, width)) if fits and reset is None and mask is None else None


def _run(
    kernel: Callable[..., Any], x: Tensor, weight: Tensor, bias: Tensor | None, initial_state: Tensor | None,
    reset: None, mask: None, silu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The peer's tensors are (batch, channels, length) with adjacent channels, and its states have x's type."""
    past = None if initial_state is None else _aligned(initial_state.mT.to(x.dtype)).mT
    y, state = kernel(
        _aligned(x).mT, weight.float(), None if bias is None else bias.float(), initial_states=past,
        return_final_states=True, activation="silu" if silu else None,
    )  # fmt: skip
    y = y.mT
    if y.requires_grad:
        y.register_hook(lambda dy: None if dy is None else _aligned(dy))
    return y, state.float()


def _aligned(x: Tensor) -> Tensor:
    """`x`, (batch, length, channels), or a copy if its rows are not contiguous and aligned."""
    is_aligned = x.stride(2) == 1 and all(step % ALIGNMENT == 0 for step in (*x.stride()[:2], x.storage_offset()))
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _arguments(draw: Draw, batch: int, length: int, form: Form) -> dict[str, Any]:
    channels, width = form.widths
    return {
        "x": draw.activation(batch, length, channels), "weight": draw.parameter(channels, width), "activation": "silu",
        "bias": draw.parameter(channels), "initial_state": draw.parameter(batch, channels, width - 1),
    }  # fmt: skip


PEER = Peer(
    package="causal-conv1d",
    kernel="causal_conv1d:causal_conv1d_fn",
    dtypes=(torch.bfloat16, torch.float16, torch.float32),
    form=_form,
    run=_run,
    function=causal_conv1d,
    arguments=_arguments,
    forms=[Form((4096, 4))],
    length=150,
)
