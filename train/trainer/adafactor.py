"""Adafactor (Shazeer and Stern 2018) with PaLM's dynamic weight decay, on whole parameters or FSDP2's shards."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .shards import Shard, local


def relative_rate(step: int, warmup_init: bool = False) -> float:
    """The size of update `step`, counted from 1, as a share of the weights' RMS."""
    return min(1e-6 * step if warmup_init else 1e-2, 1 / math.sqrt(step))


class Adafactor(torch.optim.Optimizer):
    """θ ← (1 − λα)θ − αU, where U is the gradient over the root of its factored second moment, clipped in RMS.

    α is `relative_rate`, or `lr` without `relative_step`; `scale_parameter` multiplies it by the tensor's RMS.
    λ is `weight_decay`, plus α² with `dynamic_weight_decay`. `beta1` keeps a moving average of αU.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        *,
        eps: tuple[float, float] = (1e-30, 1e-3),  # added to squared gradients; the least RMS that scales a step
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        dynamic_weight_decay: bool = True,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
    ) -> None:
        if relative_step == (lr is not None):
            raise ValueError("give lr together with relative_step=False, or neither")
        if warmup_init and not relative_step:
            raise ValueError("warmup_init needs relative_step")
        if not ((lr or 0) >= 0 and weight_decay >= 0 and clip_threshold > 0 and decay_rate <= 0):
            raise ValueError("Adafactor needs lr >= 0, weight_decay >= 0, clip_threshold > 0 and decay_rate <= 0")
        if not 0 <= (beta1 or 0) < 1:
            raise ValueError(f"beta1 must be from 0 to below 1, not {beta1}")
        defaults = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "dynamic_weight_decay": dynamic_weight_decay,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            if parameter.dtype not in (torch.float32, torch.float64):
                raise ValueError(f"small updates round away in {parameter.dtype}; keep float32 weights and autocast")

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, shard = self.state[parameter], Shard(parameter)
        weight, gradient = local(parameter), local(gradient)
        if not state:
            state["step"] = torch.zeros((), dtype=torch.int64)
            if parameter.dim() < 2:
                state["square"] = torch.zeros_like(parameter)
            else:  # small, so every rank keeps them whole
                state["row_square"] = weight.new_zeros(parameter.shape[:-1])
                state["column_square"] = weight.new_zeros((*parameter.shape[:-2], parameter.shape[-1]))
            if group["beta1"] is not None:
                state["momentum"] = torch.zeros_like(parameter)
        step = int(state["step"].add_(1))
        share = step ** group["decay_rate"]  # of this step in the moving averages

        squares = gradient.square().add_(group["eps"][0])
        if parameter.dim() < 2:
            update = gradient * local(state["square"]).lerp_(squares, share).rsqrt()
        else:
            columns = shard.sum(squares.sum(-2)) if parameter.dim() == 2 else shard.join(squares.sum(-2))
            columns = state["column_square"].lerp_(columns / parameter.shape[-2], share)
            rows = state["row_square"].lerp_(shard.join(squares.mean(-1)), share)
            # The roots are taken apart: for an unused row their product would underflow.
            row_factors = (rows.mean(-1, keepdim=True).sqrt() * rows.rsqrt())[shard.rows]
            column_factors = (columns if parameter.dim() == 2 else columns[shard.rows]).rsqrt()
            update = torch.mul(gradient, row_factors[..., None], out=squares).mul_(column_factors[..., None, :])

        norms = torch.stack((torch.linalg.vector_norm(weight), torch.linalg.vector_norm(update)))
        weight_rms, update_rms = (shard.sum(norms.square()) / parameter.numel()).sqrt()
        rate = relative_rate(step, group["warmup_init"]) if group["relative_step"] else group["lr"]
        size = rate * weight_rms.clamp_min(group["eps"][1]) if group["scale_parameter"] else rate
        update.mul_(size / (update_rms / group["clip_threshold"]).clamp_min(1.0))
        if group["beta1"] is not None:
            update = local(state["momentum"]).lerp_(update, 1 - group["beta1"])
        decay = group["weight_decay"] + (size**2 if group["dynamic_weight_decay"] else 0.0)
        weight.mul_(1 - decay * size).sub_(update)
