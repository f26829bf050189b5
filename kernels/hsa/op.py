"""The public attention function.

Besides the two functions that `select.py` describes, `cpu.py` and `gpu.py` follow `runtime.Kernel`. No axis is empty:

    saved_shape(batch, length, heads, K) -> the shape of `saved`, which is the backend's own and may be (0,)
    forward(q, k, v, weights, indices, softmax1, scale, save) -> out, saved (float32; shape (0,) unless `save`)
    backward(dout, q, k, v, weights, indices, softmax1, scale, saved) -> dq, dk, dv, dweights

    q, out, dout   (batch, length, heads, d), of one type; adjacent heads share a group
    k, v           (batch, chunks, chunk size, groups, d), of one type, which may not be q's when a cache holds them
    indices        (batch, length, groups, K) int32, contiguous, in any order; a negative one is an unused slot,
                   which adds nothing whatever its weight, and whose dweights is 0
    weights        the same shape, float32, contiguous

An index past the last chunk is never read: it raises, or gives NaN where raising would stall the device.
"""

from typing import Any

import torch
from torch import Tensor

from ..runtime import Kernel, check_floats, check_rank, choose_backend, compute_dtype
from ..runtime.backend import implementation
from ..runtime.checks import check_groups
from . import reference
from .select import check_integers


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
    """Attend inside each chosen chunk on its own and mix the results: Σ weight·softmax(scale·q·kᵀ)·v.

    q and the result, which has q's type: (batch, length, heads, d).
    k, v: (batch, chunks, chunk size, groups, d); a group serves adjacent heads. Only the chosen chunks are read.
    indices, weights: (batch, length, groups, K), or (batch, length, 1, K) for one choice shared by all groups.
        A negative index is an unused slot.
    softmax1: add 1 to each softmax's denominator, so that a head can take nothing from a chunk.
    scale: 1/√d by default.
    """
    batch, length, heads, d = check_rank("q", q, "batch", "length", "heads", "d")
    _, chunks, size, groups, _ = check_rank("k", k, "batch", "chunks", "chunk size", "groups", "d")
    _, _, choices, slots = check_rank("indices", indices, "batch", "length", "groups", "K")
    check_rank("v", v, "batch", "chunks", "chunk size", "groups", "d")
    check_rank("weights", weights, "batch", "length", "groups", "K")
    store, chosen = (batch, chunks, size, groups, d), (batch, length, 1 if choices == 1 else groups, slots)
    check_integers("indices", indices, chosen, q.device)
    check_floats(q.device, q=(q, q.shape), k=(k, store), v=(v, store), weights=(weights, chosen))
    check_groups(groups, heads, "groups of k and v", "heads of q")

    scale = max(d, 1) ** -0.5 if scale is None else float(scale)
    backend = choose_backend("hsa", backend, q, k, v, weights)
    if indices.dtype == torch.int64:
        indices = indices.clamp(-1, 2**31 - 1).int()
    weights = weights.to(compute_dtype(q, k, v, weights))
    indices, weights = (tensor.expand(-1, -1, groups, -1).contiguous() for tensor in (indices, weights))
    if backend == "reference" or q.numel() == 0 or k.numel() == 0 or slots == 0:
        return reference.attend(q, k, v, weights, indices, softmax1, scale)
    return KERNEL(backend, q, k, v.to(k.dtype), weights, indices, bool(softmax1), scale)[0]


def _fake(backend: str, q: Tensor, k: Tensor, v: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    saved = implementation("hsa", backend).saved_shape(*q.shape[:3], weights.shape[3]) if rest[-1] else (0,)
    return q.new_empty(q.shape), weights.new_empty(saved)


KERNEL = Kernel(
    "hsa",
    inputs="Tensor q, Tensor k, Tensor v, Tensor weights",
    constants="Tensor indices",
    options="bool softmax1, float scale",
    outputs=1,
    saved=1,
    fake=_fake,
)
