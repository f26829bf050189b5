"""The layers that every model shares, on this project's kernels."""

from typing import overload

import torch
from torch import Tensor, nn

from ..kernels.linear import linear
from ..kernels.norm import add_rms_norm, rms_norm


class Linear(nn.Linear):
    """`nn.Linear` by the fastest matmul on this processor."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class RMSNorm(nn.Module):
    """`norm(x)` is the normalised x; `norm(x, residual)` is the normalised x + residual, and that sum."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    @overload
    def forward(self, x: Tensor) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return rms_norm(x, self.weight, eps=self.eps)
        return add_rms_norm(x, residual, self.weight, eps=self.eps)
