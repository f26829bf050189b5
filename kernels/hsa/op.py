"""The public attention function.

A backend module (`cpu`, `gpu`) supplies, besides the two functions that `select.py` describes:

    forward(q, k, v, indices, weights, softmax1, scale) -> out
    backward(dout, q, k, v, indices, weights, softmax1, scale) -> dq, dk, dv, dweights

    q, out, dout   (batch, length, heads, d), float32, bfloat16 or float16; consecutive heads share a group
    k, v           (batch, chunks, chunk size, groups, d), in the dtype of q
    indices        (batch, length, groups, K) int32, contiguous, in any order; a negative one is an unused slot,
                   which adds nothing whatever its weight, and whose dweights is 0
    weights        the same shape, float32, contiguous

q, k, v and dout have any strides, and no size is 0. Results are new and contiguous; a gradient has its input's shape
and dtype. An index past the last chunk is never read: it raises, or gives NaN where raising would stall the device.
"""

import torch
from torch import Tensor

from . import reference


def hsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    weights: Tensor,
    *,
    softmax1: bool = False,
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    weights = weights.to(torch.promote_types(q.dtype, torch.float32))
    indices, weights = (tensor.expand(-1, -1, k.shape[3], -1) for tensor in (indices, weights))
    with torch.autocast(q.device.type, enabled=False):
        return reference.attend(q, k, v, indices, weights, softmax1, scale)
