"""Constant factors on a linear layer's input and output, as models that were tuned by μP have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..config import build_config
from ..errors import ModelError

Module = TypeVar("Module", bound=nn.Module)


def scaled(x: Tensor, factor: float) -> Tensor:
    """A factor of one costs nothing."""
    return x if factor == 1 else x * factor


@dataclass(frozen=True)
class Multipliers:
    input: float = 1.0
    output: float | tuple[tuple[int, float], ...] = 1.0  # or (channels, factor) for each section of the output


class Multiplied(nn.Module):
    """output ⊙ unscaled(input · x)"""

    def __init__(self, unscaled: nn.Linear, multipliers: Multipliers) -> None:
        super().__init__()
        self.unscaled, self.multipliers = unscaled, multipliers

    def forward(self, x: Tensor) -> Tensor:
        y = self.unscaled(scaled(x, self.multipliers.input))
        if not isinstance(output := self.multipliers.output, tuple):
            return scaled(y, output)
        sizes, factors = zip(*output, strict=True)
        return torch.cat([scaled(part, factor) for part, factor in zip(y.split(sizes, -1), factors, strict=True)], -1)


def with_multipliers(module: Module, multipliers: Mapping[str, Any] | None) -> Module:
    """`multipliers` maps the names of some of `module`'s linear layers to the fields of `Multipliers`."""
    for name, values in (multipliers or {}).items():
        if not isinstance(layer := getattr(module, name, None), nn.Linear) or not isinstance(values, Mapping):
            layers = ", ".join(name for name, child in module.named_children() if isinstance(child, nn.Linear))
            raise ModelError(f"multipliers.{name} must be the `input` and `output` factors of one of {layers}")
        own = build_config(Multipliers, values)
        sizes = [size for size, _ in own.output] if isinstance(own.output, tuple) else [layer.out_features]
        if sum(sizes) != layer.out_features or min(sizes) < 1:
            raise ModelError(f"the sections of multipliers.{name}.output must make up {layer.out_features} channels")
        if own != Multipliers():
            setattr(module, name, Multiplied(layer, own))
    return module
