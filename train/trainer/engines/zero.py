"""DeepSpeed ZeRO, stages 0 to 3."""

import logging
import math
import os
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ....models.plan import ModelPlan
from ....utils.errors import UserError
from ....utils.extras import require
from .base import Engine, MakeOptimizer, Saved, Weights

_MOMENTS = ("exp_avg", "exp_avg_sq")


class ZeroEngine(Engine):
    """Checkpoints hold whole parameters and moments, not ZeRO's flat partitions, so any engine can resume them."""

    def state(self) -> dict[str, Tensor]:
        if not self.settings.zero_stage:
            return super().state()
        utils = require("deepspeed.utils")
        tensors: dict[str, Tensor] = {}
        step = next(iter(self.optimizer.state.values()))["step"]
        for index, (name, weight) in enumerate(self._stored_weights()):
            whole = {f"model/{name}": self._whole(weight)}
            if weight.requires_grad:
                whole[f"optimizer/{name}/step"] = step
                whole |= {f"optimizer/{name}/{k}": utils.safe_get_full_optimizer_state(weight, k) for k in _MOMENTS}
            if index % self.ranks.world_size == self.ranks.rank:  # the ranks take turns to keep one
                tensors |= {key: tensor.to("cpu", copy=True) for key, tensor in whole.items()}
        return tensors

    def close(self) -> None:
        self._zero.destroy()
        if not self.ranks.launched:
            del os.environ["LOCAL_RANK"]  # other libraries take it for the sign of a launcher
        require("deepspeed.utils.groups")._WORLD_GROUP = None  # else this process's next run would use the dead group

    def _build(self, plan: ModelPlan, weights: Weights, make_optimizer: MakeOptimizer, saved: Saved | None) -> None:
        os.environ["LOCAL_RANK"] = str(self.device.index or 0 if self.device.type == "cuda" else self.ranks.local_rank)
        os.environ.setdefault("DS_ACCELERATOR", self.device.type)
        deepspeed = require("deepspeed")
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "`torch.distributed.\\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
        # On a CPU it would spend a minute compiling an all-reduce that only its inference engine uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("nccl" if self.device.type == "cuda" else "gloo", dist_init_required=False)
        config, stage, planned = self._config(), self.settings.zero_stage, dict(plan.model.named_parameters())

        def parameter(name: str) -> Tensor:
            value = (saved.read(f"model/{self._stored(name)}") if saved else weights(name)).to(self.device)
            if name not in planned:  # a buffer
                return value
            holder = nn.ParameterList([nn.Parameter(value, planned[name].requires_grad)])
            if stage == 3:  # partition each weight as it arrives
                remote = "cpu" if self.settings.offload else None
                deepspeed.zero.Init(holder, remote_device=remote, config_dict_or_path=config, dtype=torch.float32)
            whole: Tensor = holder[0]
            return whole

        self.module = self._prepare(plan.build(parameter))
        self.optimizer = make_optimizer(self._trainable())
        if type(self.optimizer) is not torch.optim.AdamW:
            name = type(self.optimizer).__name__
            raise UserError(f"--strategy deepspeed works with AdamW only, not {name}; use --strategy ddp")
        if stage == 3:  # gather a block's weights together, since blocks use their children's without calling them
            deepspeed.utils.set_z3_leaf_modules(self.module, list({type(block) for block in self.module.blocks()}))
            for table in self.module.modules():
                if isinstance(table, nn.Embedding) and not table.weight.requires_grad:
                    # ZeRO-3 frees a block's weights once its input has a gradient, or at once if that needs none.
                    table.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
        self._zero = deepspeed.initialize(model=self.module, optimizer=self.optimizer, config=config)[0]
        self.model = self._zero
        for name, child in self.module.named_children():
            if name.endswith("head") and "forward" not in vars(child):
                # ZeRO-3's hooks would turn the fused loss off, and it gathers the head's weights without them too.
                child._forward_hooks.clear()
                child._forward_pre_hooks.clear()
        keys = saved.shapes("optimizer/") if saved else {}
        if stage:
            steps = [saved.read(key) for key in keys if saved and key.endswith("/step")]
            self._start_adam(max(steps, key=float, default=torch.zeros(())))
        if saved and stage:
            self._restore_moments(saved, keys)
        elif saved:
            self._restore(saved)

    def _config(self) -> dict[str, Any]:
        s = self.settings
        zero: dict[str, Any] = {"stage": s.zero_stage, "stage3_param_persistence_threshold": 10**4}
        zero |= {"stage3_max_live_parameters": 3 * 10**7, "stage3_prefetch_bucket_size": 3 * 10**7}
        zero |= {"reduce_bucket_size": 3 * 10**7, "allgather_bucket_size": 3 * 10**7}
        if s.offload:
            host = {"device": "cpu", "pin_memory": self.device.type == "cuda"}
            zero |= {"offload_optimizer": host} | ({"offload_param": host} if s.zero_stage == 3 else {})
        return {
            "train_micro_batch_size_per_gpu": s.rows_per_pass,
            "gradient_accumulation_steps": 1,  # `_exchange_gradients` marks the boundary, and the loop scales the loss
            "gradient_clipping": s.grad_clip if s.zero_stage else 0.0,
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
        }

    def _exchange_gradients(self, now: bool) -> None:
        self._zero.set_gradient_accumulation_boundary(now)

    def _backward(self, loss: Tensor) -> None:
        self._zero.backward(loss)
        if self._remaining > 1:
            self._zero.step()  # before the boundary this only counts the micro-step

    def _step(self, rescale: float) -> float:
        if not self.settings.zero_stage:  # gradients are whole, and DeepSpeed reports no norm
            return super()._step(rescale)
        # ZeRO divides its partitions of the gradient by the loss scale. It is set for the step, not for backward.
        self._zero.optimizer.override_loss_scale(1 / rescale)
        self._zero.step()  # skips the update by itself if the norm is not finite
        self._zero.optimizer.override_loss_scale(1.0)
        return math.nan if self._zero.optimizer.overflow else float(self._zero.get_global_grad_norm())

    def _whole(self, tensor: Tensor) -> Tensor:
        with require("deepspeed").zero.GatheredParameters([tensor]):  # which does nothing before stage 3
            return tensor.detach().clone()

    def _start_adam(self, step: Tensor) -> None:
        """Adam makes its state in its first step, which is too late to restore it or for ZeRO to map all of it."""
        zero, third = self._zero.optimizer, self.settings.zero_stage == 3
        for flat in zero.fp32_partitioned_groups_flat if third else zero.single_partition_of_fp32_groups:
            moments = {key: torch.zeros_like(flat) for key in _MOMENTS}
            self.optimizer.state[flat] = {"step": step.to(flat.device, copy=True), **moments}
        if not third:
            zero._lazy_init_hp_params_optimizer_state()

    def _restore_moments(self, saved: Saved, keys: Collection[str]) -> None:
        utils, ranks = require("deepspeed.utils"), self.ranks.world_size
        for name, parameter in self._stored_weights():
            for key in _MOMENTS:
                if (saved_key := f"optimizer/{name}/{key}") in keys:
                    moment = saved.read(saved_key).to(self.device)
                    if self.settings.zero_stage < 3:
                        utils.safe_set_full_optimizer_state(parameter, moment, key)
                    else:  # where that function fails on sizes that the ranks do not divide
                        parts = nn.functional.pad(moment.flatten(), (0, -moment.numel() % ranks)).view(ranks, -1)
                        utils.safe_set_local_optimizer_state(parameter, parts[self.ranks.rank], key)
