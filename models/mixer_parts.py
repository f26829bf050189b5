"""Small pieces that several of the mixers in this folder share."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.norm import rms_norm
from ..kernels.runtime import widened
from .errors import ModelError
from .limits import MAX_WIDTH


class ConvState(NamedTuple):
    """The state of a recurrence behind a short convolution or a token shift."""

    conv: Tensor  # the latest inputs
    memory: Any  # the recurrence's own state: a tensor or a tuple of tensors, each (batch, heads, ...)

    def memory_fields(self) -> tuple[str, ...]:
        return ("memory",)


def size_option(key: str, size: int, least: int = 1) -> int:
    """The option `key` if it is in range, or an error that names it. The hybrid has already checked its type."""
    if not least <= size <= MAX_WIDTH:
        raise ModelError(f"{key} must be from {least} to {MAX_WIDTH:,}, not {size}")
    return size


def beta_option(max_beta: float) -> float:
    """The option `max_beta`. A delta step has the eigenvalue 1 − β, which must not fall below −1."""
    if not 0 < max_beta <= 2:
        raise ModelError(f"max_beta must be positive and at most 2, or the state explodes; not {max_beta}")
    return max_beta


def init_normal(
    module: nn.Module, std: float, kinds: tuple[type[nn.Linear | nn.Conv1d], ...] = (nn.Linear, nn.Conv1d)
) -> None:
    """Draw the weights of every layer of these `kinds` from a normal distribution, and zero their biases."""
    for layer in module.modules():
        if isinstance(layer, kinds) and not layer.weight.is_meta:
            nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def unit_length(x: Tensor, eps: float = 1e-6) -> Tensor:
    """x / √(‖x‖² + eps) along the last axis, in float32: a key that 16 bits round past 1 would grow the state."""
    x, size = widened(x), x.shape[-1]
    return rms_norm(x, x.new_full((size,), size**-0.5), eps=eps / size)


class HeadLayerNorm(nn.Module):
    """Normalises each head of (..., heads, head_dim) to mean 0 and variance 1, and joins the heads."""

    def __init__(self, width: int, eps: float, bias: bool = False) -> None:
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = F.layer_norm(x, x.shape[-1:], eps=self.eps).flatten(-2) * self.weight
        return y if self.bias is None else y + self.bias
