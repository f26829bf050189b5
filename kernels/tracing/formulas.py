"""Ops that torch treats as primitive, written with ops that `rules.py` has. Each is traced in its op's place."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .watch import Untraceable


def _asinh(x: Tensor) -> Tensor:
    """log(x + √(x² + 1)), in a form that keeps its digits near zero."""
    return x.sign() * (x.abs() + x * x / (1 + (x * x + 1).sqrt())).log1p()


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    half_turn = torch.where(x < 0, torch.where(y < 0, -math.pi, math.pi), 0.0)
    return torch.where(x == 0, y.sign() * (math.pi / 2), (y / x).atan() + half_turn)


def _first_extreme(extreme: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    return lambda x, dim=None, keepdim=False: extreme(x.flatten() if dim is None else x, dim or 0, keepdim)[1]


def _shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x.abs() > threshold, gradient, 0.0)


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], dilation: list[int],
    transposed: bool, _: list[int], groups: int,
) -> Tensor:  # fmt: skip
    """Of (batch, channels, length), as a mixer's own short convolution is when it is decoded."""
    if transposed or x.dim() != 3:
        raise Untraceable("only a plain convolution along one axis is supported")
    x = torch.nn.functional.pad(x, padding[:1] * 2) if padding[0] else x
    windows = x.unfold(2, (weight.shape[2] - 1) * dilation[0] + 1, stride[0])[..., :: dilation[0]]
    products = windows.unflatten(1, (groups, 1, -1)) * weight.unflatten(0, (groups, -1))[..., None, :]
    y: Tensor = products.sum((3, 5)).flatten(1, 2)
    return y if bias is None else y + bias[:, None]


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "exp2": lambda x: (x * math.log(2)).exp(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "erfc": lambda x: 1 - x.erf(),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "asin": lambda x: (x * ((1 - x) * (1 + x)).rsqrt()).atan(),
    "acos": lambda x: 2 * ((1 - x) / (1 + x)).sqrt().atan(),
    "asinh": _asinh,
    "acosh": lambda x: (x + ((x - 1) * (x + 1)).sqrt()).log(),
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "atan2": _atan2,
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "fmod": lambda a, b: a - b * (a / b).trunc(),
    "fmax": lambda a, b: torch.where((a >= b) | b.isnan(), a, b),
    "fmin": lambda a, b: torch.where((a <= b) | b.isnan(), a, b),
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "convolution": _convolution,
    "argmax": _first_extreme(torch.max),
    "argmin": _first_extreme(torch.min),
    "hardshrink_backward": _shrink_backward,
    "softshrink_backward": _shrink_backward,
}
