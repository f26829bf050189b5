"""One native call goes forward and one backward, and a thread takes its rows through every op while they are in cache.

The op's tensors are the two parts of the stream, then the weights and states that `NAMES` lists.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..linear.op import narrow_matmul, own_matmul
from ..runtime import Kernel, check_flags
from ..runtime.autocast import matmul_dtype
from ..runtime.backend import constant_when_compiled, named_backend, unavailable
from ..runtime.checks import check_placement
from ..runtime.isolation import only
from ..runtime.memory import empty, empty_like
from ..runtime.native import Library, floats
from ..scan.cpu import checkpoint_shape

LIBRARY = Library(*(Path(__file__).parent.parent / op / f"{op}.cpp" for op in ("mamba", "conv", "norm", "scan")))
NAMES = ("norm", "in_proj", "taps", "tap_bias", "x_proj", "dt_proj", "dt_bias", "A_log", "D", "out_proj", "conv", "ssm")
PIECE = 256  # tokens that a thread takes at one time, unless a row is longer
SMALL = 1 << 19  # numbers in in_proj, up to which each task can afford its own copy of the gradients


def can_fuse(x: Tensor, residual: Tensor, weights: Sequence[Any]) -> bool:
    """Whether `mamba_block` takes these and is the fastest route. Wide matmuls are left to torch where it is faster.

    Under autocast the block's matmuls run in bfloat16, and all its activations stay float32.
    """
    narrow = torch.is_autocast_enabled("cpu")
    dtypes = (torch.float32, torch.bfloat16) if narrow else (torch.float32,)
    return (
        all(w is None or (w.is_cpu and w.dtype in dtypes) for w in (residual, *weights))
        and x.is_cpu
        and x.dim() == 3
        and x.numel() > 0
        and (narrow_matmul(matmul_dtype(x)) if narrow else x.dtype is torch.float32)
        and _chosen(weights[1].numel() <= SMALL)
    )


@constant_when_compiled
def _chosen(small: bool) -> bool:
    return (
        named_backend() in (None, "cpu")
        and (own_matmul() or (small and not os.environ.get("LONGZOO_MATMUL")))
        and unavailable("mamba", "cpu", torch.device("cpu")) is None
    )


def mamba_block(
    x: Tensor, residual: Tensor, tensors: Sequence[Any], reset: Tensor | None, mask: Tensor | None, eps: float,
    ratio: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    """mixer(norm(x + residual)), that sum, and the two new states."""
    (batch, length, width), (inner, taps, rank, n) = x.shape, _sizes(tensors)
    shapes = [x.shape, (width,), (2 * inner, width), (inner, 1, taps), (inner,), (rank + 2 * n, inner), (inner, rank)]
    shapes += [(inner,), (inner, n), (inner,), (width, inner), (batch, inner, taps - 1), (batch, inner, n)]
    for name, tensor, shape in zip(("residual", *NAMES), (residual, *tensors), shapes, strict=True):
        if tensor is not None and (tensor.shape != shape or not tensor.is_cpu):
            check_placement(name, tensor, shape, x.device)
    check_flags(x.device, (batch, length), reset=reset, mask=mask)
    if reset is not None and mask is not None:
        reset = reset & mask
    narrow = torch.is_autocast_enabled("cpu")
    if narrow:
        # The matrices and their gradients are rounded as autocast would round them. FSDP hands them over in bfloat16,
        # so this makes the result the same on every engine.
        tensors = [w.bfloat16() if name.endswith("_proj") else w for name, w in zip(NAMES, tensors, strict=True)]
    return KERNEL("cpu", x, residual, *tensors, reset, mask, float(eps), float(ratio), narrow)


def forward(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    tensors, settings, results = rest[:12], rest[12:17], _allocate("cpu", x, residual, *rest)
    inputs = *map(floats, (x, *tensors)), *settings, *_plan(x, tensors, 1 if rest[-1] else 4, most=16)
    LIBRARY.call("mamba_forward", *inputs, floats(residual), *results)
    return results


def backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    upstream, total, rest = arguments[:4], arguments[4], arguments[6:]
    tensors, settings, saved = rest[:12], rest[12:17], rest[17:]
    # The weights' gradients sum over the padding too, so it must hold no NaN.
    total, upstream = only(settings[1], total), (only(settings[1], upstream[0]), *upstream[1:])
    dtotal, *gradients = (empty_like(tensor, torch.float32) for tensor in (total, *tensors))
    inputs = *map(floats, (total, *tensors)), *settings, *_plan(total, tensors, 4, most=4)
    LIBRARY.call("mamba_backward", *inputs, *map(floats, (*upstream, *saved)), dtotal, *gradients)
    return dtotal, None, *gradients


def _sizes(tensors: Sequence[Tensor]) -> tuple[int, int, int, int]:
    """The inner width, the convolution's width, Δ's rank and the state's size."""
    return tensors[2].shape[0], tensors[2].shape[-1], tensors[5].shape[-1], tensors[7].shape[-1]


def _plan(x: Tensor, tensors: Sequence[Tensor], buffers: int, most: int) -> tuple[int, int, Tensor]:
    """The tasks, at `most` so many to a thread; the rows of a piece; and each thread's room for a piece.

    If the rows cannot be shared out, there is one task and the threads share each of its ops.
    """
    (batch, length, width), threads, (narrow, inner) = x.shape, torch.get_num_threads(), tensors[4].shape
    apart = tensors[1].numel() <= SMALL and (batch % threads == 0 or batch >= 8 * threads)
    rows = min(batch // threads, max(1, PIECE // length)) if apart else batch
    tasks = threads * min(most, batch // (rows * threads)) if apart and threads > 1 else 1
    return tasks, rows, empty((min(tasks, threads), rows * length, width + buffers * inner + 16 * (narrow // 8 + 1)))


def _allocate(backend: str, x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The outputs, then what is saved: in_proj's and x_proj's outputs, out_proj's input and the scan's checkpoints."""
    (batch, length, _), (inner, taps, rank, n) = x.shape, _sizes(rest)
    saved: list[Any] = [(batch, length, size) for size in (2 * inner, rank + 2 * n, inner)]
    saved = [*saved, checkpoint_shape(batch, length, inner, n)] if rest[-1] else [(0,)] * 4
    return tuple(map(empty, (x.shape, x.shape, (batch, inner, taps - 1), (batch, inner, n), *saved)))


class _Block(Kernel):
    """Backward needs only the sum of x and the residual."""

    def kept(self, tensors: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return outputs[1], None, *tensors[2:]

    def spread(self, gradients: list[Tensor | None], given: Sequence[bool]) -> list[Tensor | None]:
        return [gradients[0], gradients[0], *gradients[2:]]


KERNEL = _Block(
    "mamba",
    inputs=", ".join(["Tensor x", *(f"Tensor? {name}" for name in ("residual", *NAMES))]),
    constants="Tensor? reset, Tensor? mask",
    options="float eps, float ratio, bool narrow",
    outputs=4,
    saved=4,
    fake=_allocate,
)
