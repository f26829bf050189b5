"""FSDP2: weights, gradients and optimiser state sharded over the ranks."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from ....models.base import LanguageModel, named_weights
from ....models.plan import ModelPlan
from ....utils.errors import UserError
from ..shards import Shard
from .base import Engine, MakeOptimizer, Saved, Weights, narrow_weights


class FsdpEngine(Engine):
    """Gradients are reduced after each backward pass. Putting that off would need whole ones on every rank."""

    def state(self) -> dict[str, Tensor]:
        self._reshard()
        return super().state()

    def export(self, folder: Path) -> None:
        self._reshard()
        super().export(folder)

    def _build(self, plan: ModelPlan, weights: Weights, make_optimizer: MakeOptimizer, saved: Saved | None) -> None:
        # FSDP warns that an in-place change to a block's output would drop its hook. No model here makes one.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        if scalars := [name for name, parameter in plan.model.named_parameters() if parameter.dim() == 0]:
            raise UserError(f"--strategy fsdp cannot shard the scalar {scalars[0]}; give it the shape (1,), or use ddp")
        blanks = dict(named_weights(plan.model))
        module = self._prepare(plan.build(lambda name: torch.empty_like(blanks[name])))
        self._shard(module)
        self.model = self.module = module.to_empty(device="cpu" if self.settings.offload else self.device)
        for part in module.modules():  # FSDP fetches offloaded parameters when they are used, but not buffers
            for name, buffer in part.named_buffers(recurse=False):
                setattr(part, name, buffer.to(self.device))
        self.optimizer = make_optimizer(self._trainable())
        if saved:
            self._restore(saved)
            return
        for name, weight in named_weights(module):
            own, whole = weight.detach(), weights(name)
            if isinstance(own, DTensor):  # a buffer is whole on every rank
                own, whole = own.to_local(), whole[Shard(own).rows]
            own.copy_(whole)

    def _shard(self, module: LanguageModel) -> None:
        """FSDP gathers all weights of one unit in one dtype. Under bf16-mixed each block is therefore a unit for its
        matrices alone, in bfloat16, and its other weights belong to the root unit, which stays in float32.
        """
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if self.settings.offload else OffloadPolicy()
        shard: Any = partial(fully_shard, mesh=self._mesh(), offload_policy=offload)
        # The inputs are left alone: they hold the float32 residual and states.
        halved = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        exact = nn.ParameterList()
        for block in module.blocks():
            if narrow := narrow_weights(block, self.settings):
                exact.extend(others := [x for x in block.parameters() if x not in narrow])
                shard(block, mp_policy=halved, ignored_params=set(others))
            else:
                shard(block)
        # Listed on the root as well, they look like tied weights, so FSDP also fills them in inside their blocks.
        module.exact_weights = exact
        shard(module)
        del module.exact_weights

    def _mesh(self) -> DeviceMesh:
        _clear_sharding_prop_cache()  # or DTensor would reuse an earlier run's equal mesh, whose groups are closed
        ranks, shards = self.ranks.world_size, self.settings.shards(self.ranks)
        if self.settings.hsdp and len(sizes := sorted({*self.ranks.gather(shards)})) > 1:
            raise UserError(
                f"--hsdp needs as many ranks on each machine, but some have {sizes[0]} and some {sizes[-1]}"
            )
        if shards == ranks:
            return init_device_mesh(self.device.type, (ranks,))
        return init_device_mesh(self.device.type, (ranks // shards, shards), mesh_dim_names=("replicate", "shard"))

    def _whole(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).full_tensor()

    def _reshard(self) -> None:
        """A forward pass with no backward leaves the root's parameters gathered."""
        cast(FSDPModule, self.module).reshard()
