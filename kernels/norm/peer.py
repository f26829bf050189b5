"""flash-attn's RMSNorm, with or without the residual. It has no gate and no groups."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.peers import Form, Peer
from ..runtime.selfcheck import Draw
from .op import add_rms_norm

WIDEST = 16384  # a row of float32 may take 64 KiB


def _form(
    x: Tensor, weight: Tensor, residual: Tensor | None, gate: Tensor | None, eps: float, groups: int
) -> Form | None:
    """The peer gives the sum the residual's type, which must therefore be the promoted one."""
    is_promoted = residual is None or residual.dtype in (x.dtype, torch.float32)
    return Form((len(weight),)) if gate is None and groups == 1 and is_promoted and len(weight) <= WIDEST else None


def _run(
    kernel: Callable[..., Any], x: Tensor, weight: Tensor, residual: Tensor | None, gate: None, eps: float, groups: int
) -> tuple[Tensor, ...]:
    if residual is None:
        return (kernel(x, weight, None, eps=eps),)
    return tuple(kernel(x, weight, None, residual=residual, eps=eps, prenorm=True))


def _arguments(draw: Draw, batch: int, length: int, form: Form) -> dict[str, Any]:
    shape = batch, length, *form.widths
    return {"x": draw.activation(*shape), "residual": draw.parameter(*shape), "weight": draw.parameter(*form.widths)}


PEER = Peer(
    package="flash-attn",
    kernel="flash_attn.ops.triton.layer_norm:rms_norm_fn",
    dtypes=(torch.bfloat16, torch.float16, torch.float32),
    form=_form,
    run=_run,
    function=add_rms_norm,
    arguments=_arguments,
    forms=[Form((2048,))],
    length=9,
)
