"""Muon (Jordan et al. 2024), scaled so that it shares AdamW's rate and weight decay (Liu et al. 2025).

torch.optim.Muon always iterates in bfloat16, which most CPUs emulate and which makes one rank's result differ from
two's. It also repeats all the work on every rank.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .shards import Shard, local

_QUINTIC = (3.4445, -4.7750, 2.0315)
_BATCH = 2**22  # numbers that a rank orthogonalises in one call, unless one matrix has more


class Muon(torch.optim.Optimizer):
    """Steps each matrix along its orthogonalised Nesterov momentum, on whole parameters or FSDP2's shards.

    `others` is the optimiser of the remaining parameters. Its groups and state become part of this one's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        dtype: torch.dtype = torch.float32,
        others: torch.optim.Optimizer | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._own, self._dtype, self._others = list(self.param_groups), dtype, others
        if others:
            self.param_groups += others.param_groups
            others.state = self.state

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        for group in self._own:
            alike: dict[torch.Size, list[Tensor]] = {}
            for matrix in group["params"]:
                if matrix.grad is not None:
                    alike.setdefault(matrix.shape, []).append(matrix)
            for shape, matrices in alike.items():
                size = ranks * max(1, _BATCH // shape.numel())
                for first in range(0, len(matrices), size):
                    self._update(matrices[first : first + size], group, ranks)
        if self._others:
            self._others.step()
        return loss

    def _update(self, matrices: Sequence[Tensor], group: dict[str, Any], ranks: int) -> None:
        """For matrices of one shape. Each rank orthogonalises its part of them, and sends that to the others."""
        shard, directions = Shard(matrices[0]), []
        for matrix in matrices:
            state, gradient = self.state[matrix], local(matrix.grad)
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            momentum = local(state["momentum"]).lerp_(gradient, 1 - group["momentum"])
            directions.append(shard.join(gradient.lerp(momentum, group["momentum"])).to(self._dtype).contiguous())
        updates = torch.stack(directions)
        parts = updates.flatten(0, -3).chunk(ranks)  # each expert's matrix is orthogonalised on its own
        if (rank := dist.get_rank() if ranks > 1 else 0) < len(parts):
            parts[rank].copy_(orthogonalise(parts[rank]))
        for owner, part in enumerate(parts if ranks > 1 else ()):
            dist.broadcast(part, owner)
        size = 0.2 * math.sqrt(max(updates.shape[-2:]))  # for an RMS of 0.2, about that of AdamW's updates
        for matrix, update in zip(matrices, updates, strict=True):
            weight = local(matrix).mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update[shard.rows], alpha=group["lr"] * size)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which take the singular values of each of (count, rows, columns) to about 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-7)
    a, b, c = _QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
