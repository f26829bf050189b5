"""Argument checks. Native code trusts shapes, types and devices, so every op runs these first."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_rank(name: str, tensor: Tensor, *axes: str) -> torch.Size:
    """The shape of `tensor`, which must have the named axes. A first axis "..." stands for any number."""
    _check_tensor(name, tensor)
    if tensor.dim() < len(axes) - 1 if axes[0] == "..." else tensor.dim() != len(axes):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), not {tuple(tensor.shape)}")
    return tensor.shape


def check_floats(device: torch.device, **expected: tuple[Tensor | None, Sequence[int]]) -> None:
    """Each `name=(tensor, shape)` must be None or a floating-point tensor of that shape on `device`."""
    for name, (tensor, shape) in expected.items():
        if tensor is not None:
            check_placement(name, tensor, shape, device)
            if tensor.dtype not in FLOATS:
                raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")


def check_flags(device: torch.device, shape: Sequence[int], **flags: Tensor | None) -> None:
    """Each flag must be None or a boolean tensor of `shape` on `device`."""
    for name, tensor in flags.items():
        if tensor is not None:
            check_placement(name, tensor, shape, device)
            if tensor.dtype != torch.bool:
                raise TypeError(f"{name} must be torch.bool, not {tensor.dtype}")


def check_placement(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    _check_tensor(name, tensor)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {device}")


def check_groups(groups: int, count: int, shared: str = "groups of B and C", served: str = "heads") -> None:
    if groups == 0 or count % groups:
        raise ValueError(f"the {groups} {shared} must divide the {count} {served}")


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The type of sums and states: float32, unless an input is float64."""
    float64 = torch.float64 in [tensor.dtype for tensor in tensors if tensor is not None]
    return torch.float64 if float64 else torch.float32


def widened(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x))


def bounded_rates(A: Tensor) -> Tensor:
    """A recurrence's `A` in at least float32, kept a factor of 2²⁸ from overflow: above about −1.3e30.

    Kernels multiply it by log2(e) and by gradients before it meets a Δ that may be 0, and ∞·0 is NaN.
    """
    wide = compute_dtype(A)
    return A.to(wide).clamp(min=torch.finfo(wide).min / 2**28)


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")
