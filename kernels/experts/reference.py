"""The experts' linear map in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from ..runtime.autocast import matmul_dtype


def expert_linear(x: Tensor, weight: Tensor, chosen: Tensor, summed: bool) -> Tensor:
    """One matmul for each expert, on the slots that chose it."""
    x = x.to(matmul_dtype(x)).expand(*chosen.shape, -1)
    y = x.new_zeros(*chosen.shape, weight.shape[1])
    for expert, matrix in enumerate(weight.to(x.dtype).unbind()):
        own = chosen == expert
        y[own] = F.linear(x[own], matrix)
    return y.sum(-2) if summed else y
