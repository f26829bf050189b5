"""The linear layers, and the test of whether a fast path may read a module's weights instead of calling it."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ...kernels.experts import expert_linear
from ...kernels.linear import linear


class Linear(nn.Linear):
    """`nn.Linear`, computed with the fastest matmul on this processor."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class ExpertLinear(nn.Module):
    """A matrix for each of `experts`, of which every token uses `active`. Each starts as an `nn.Linear` does."""

    roles: ClassVar = {"weight": "matrix"}

    def __init__(self, experts: int, active: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self.active_share = in_features, out_features, active / experts
        bound = in_features**-0.5
        self.weight = nn.Parameter(torch.empty(experts, out_features, in_features).uniform_(-bound, bound))

    def forward(self, x: Tensor, chosen: Tensor, summed: bool = False) -> Tensor:
        """`chosen` (..., active) names each token's experts, and `x` is (..., active or 1, in_features).

        The result is (..., active, out_features), or if `summed` (..., out_features).
        """
        return expert_linear(x, self.weight, chosen, summed=summed)


def is_plain(module: nn.Module, kind: type[nn.Module] = Linear) -> bool:
    """Whether `module` is a `kind` that nothing has hooked, wrapped or patched, as probes, adapters and sharding do."""
    return (
        type(module) is kind
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
        and not (torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)
    )
