"""Decoding reads each weight once, so Python between the ops would take as long as the ops.

The reference for this kernel is the model itself, which runs whenever `mamba_step` declines.
"""

import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import unavailable
from ..runtime.memory import empty
from ..runtime.native import Library
from ..runtime.registration import PLAIN, untraced

LIBRARY = Library(Path(__file__).with_name("step.cpp"))


class Layer(NamedTuple):
    """One block's parameters and state, in the order of step.cpp's struct."""

    norm: Tensor
    in_proj: Tensor
    in_bias: Tensor | None
    conv: Tensor
    conv_bias: Tensor | None
    x_proj: Tensor
    dt_proj: Tensor
    dt_bias: Tensor
    A_log: Tensor
    D: Tensor
    out_proj: Tensor
    out_bias: Tensor | None
    conv_state: Tensor
    ssm_state: Tensor


def mamba_step(
    stream: Tensor, layers: Sequence[Layer], eps: float, delta_ratio: float
) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]] | None:
    """The (batch, width) residual stream after `layers`, and their new conv and scan states. Nothing is differentiable.

    None unless the native backend is in use and every tensor is contiguous float32 of the expected shape.
    """
    if os.environ.get("LONGZOO_BACKEND", "") not in ("", "cpu") or os.environ.get("LONGZOO_MATMUL") == "torch":
        return None
    if not untraced(stream) or torch.is_autocast_enabled("cpu") or unavailable("step", "cpu", stream.device):
        return None
    first = layers[0]
    if stream.dtype != torch.float32 or not stream.numel() or first.A_log.dim() != 2:
        return None
    (batch, width), (inner, n), taps, rank = (
        stream.shape,
        first.A_log.shape,
        first.conv.shape[-1],
        first.dt_proj.shape[-1],
    )
    shapes = (
        *((width,), (2 * inner, width), (2 * inner,), (inner, 1, taps), (inner,), (rank + 2 * n, inner)),
        *((inner, rank), (inner,), (inner, n), (inner,), (width, inner), (width,)),
        *((batch, inner, taps - 1), (batch, inner, n)),
    )
    pointers = array("q")
    for layer in layers:
        for x, shape in zip(layer, shapes, strict=True):
            if x is None:
                pointers.append(0)
            elif type(x) in PLAIN and x.shape == shape and x.dtype is torch.float32 and x.is_cpu and x.is_contiguous():
                pointers.append(x.data_ptr())
            else:
                return None

    out = empty(stream.shape).copy_(stream)
    conv, ssm = (empty((len(layers), *shape)) for shape in shapes[-2:])
    LIBRARY.call("mamba_step", out, conv, ssm, pointers.buffer_info()[0], rank, float(eps), float(delta_ratio))
    return out, conv.unbind(), ssm.unbind()
