"""FSDP2: weights, gradients and optimiser state sharded over the ranks."""

import warnings
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ....models.base import named_weights
from ....models.loading import ModelPlan
from ....utils.errors import UserError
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
        for name in (name for name, parameter in plan.model.named_parameters() if parameter.dim() == 0):
            raise UserError(f"--strategy fsdp cannot shard the scalar {name}; give it the shape (1,), or use ddp")
        blanks = dict(named_weights(plan.model))
        module = self._prepare(plan.build(lambda name: torch.empty_like(blanks[name])))
        mesh = init_device_mesh(self.device.type, (self.ranks.world_size,))
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if self.settings.offload else OffloadPolicy()
        for unit in [*module.blocks(), module]:
            fully_shard(unit, mesh=mesh, offload_policy=offload)
        self.model = self.module = module.to_empty(device="cpu" if self.settings.offload else self.device)
        self.optimizer = make_optimizer(self._trainable())
        if saved:
            self._restore(saved)
            return
        for name, weight in named_weights(module):
            own, whole = weight.detach(), weights(name)
            if isinstance(own, DTensor):  # a buffer is whole on every rank
                own, first = own.to_local(), self.ranks.rank * -(-len(whole) // self.ranks.world_size)
                whole = whole[first : first + len(own)]
            own.copy_(whole)

    def _whole(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).full_tensor()

    def _reshard(self) -> None:
        """A forward pass with no backward leaves the root's parameters gathered."""
        cast(FSDPModule, self.module).reshard()
