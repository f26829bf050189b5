"""FSDP2: weights, gradients and optimiser state sharded over the ranks."""

import warnings
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ....models.loading import ModelPlan
from .base import Engine, MakeOptimizer, Saved, Weights


class FsdpEngine(Engine):
    """Each backward pass reduces its gradients: putting that off would need unsharded ones on every rank."""

    def state(self) -> dict[str, Tensor]:
        self._reshard()
        return super().state()

    def export(self, folder: Path) -> None:
        self._reshard()
        super().export(folder)

    def _build(self, plan: ModelPlan, weights: Weights, make_optimizer: MakeOptimizer, saved: Saved | None) -> None:
        # The danger is an in-place change to a block's output, which no model here makes.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        module = self._prepare(plan.build(lambda name: torch.empty_like(plan.model.get_parameter(name))))
        mesh = init_device_mesh(self.device.type, (self.ranks.world_size,))
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if self.settings.offload else OffloadPolicy()
        for unit in [*module.blocks(), module]:
            fully_shard(unit, mesh=mesh, offload_policy=offload)
        self.model = self.module = module.to_empty(device="cpu" if self.settings.offload else self.device)
        self.optimizer = make_optimizer(module.named_parameters())
        if saved:
            self._restore(saved)
            return
        for name, parameter in module.named_parameters():
            shard, whole = cast(DTensor, parameter.detach()).to_local(), weights(name)
            first = self.ranks.rank * -(-len(whole) // self.ranks.world_size)
            shard.copy_(whole[first : first + len(shard)])

    def _whole(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).full_tensor()

    def _reshard(self) -> None:
        """A forward pass with no backward leaves the root's parameters gathered."""
        cast(FSDPModule, self.module).reshard()
