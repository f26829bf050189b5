"""The engine interface, and its plainest form: a whole model on each rank, under DDP."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ....models.base import LanguageModel, named_weights
from ....models.lora import merge_adapters
from ....models.plan import ModelPlan
from ....utils.errors import UserError
from ....utils.ranks import Ranks
from ...config.settings import TrainSettings

Weights = Callable[[str], Tensor]  # a parameter's name -> its whole value
MakeOptimizer = Callable[[Iterable[tuple[str, nn.Parameter]]], torch.optim.Optimizer]


class Saved(Protocol):
    """A checkpoint's tensors: `model/<parameter>` and `optimizer/<parameter>/<key>`."""

    def shapes(self, prefix: str) -> dict[str, torch.Size]: ...
    def empty(self, key: str) -> Tensor: ...
    def read(self, key: str) -> Tensor: ...
    def read_into(self, tensors: Mapping[str, Tensor]) -> None: ...


class Engine:
    """One update is `begin`, then forward through `model` and `backward` in turns, then `step`."""

    model: nn.Module  # what training calls
    module: LanguageModel  # the model inside it, whose parameters may be shards
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        plan: ModelPlan,
        weights: Weights,
        make_optimizer: MakeOptimizer,
        settings: TrainSettings,
        ranks: Ranks,
        device: torch.device,
        saved: Saved | None = None,
    ) -> None:
        self.settings, self.ranks, self.device = settings, ranks, device
        self._remaining, self._stored = 0, plan.model.stored_name
        self._build(plan, weights, partial(_checked_optimizer, make_optimizer), saved)
        if settings.offload:
            self.module.compute_device = device
        self._rate_factors = _rate_factors(self.optimizer, settings.learning_rate)
        self._parameters = list(self.module.parameters())

    def begin(self, passes: int) -> None:
        """Announce the update's number of backward passes, so that only the last exchanges gradients."""
        self._remaining = passes
        self._exchange_gradients(passes == 1)

    def backward(self, loss: Tensor) -> None:
        """Accumulate the gradient of `loss`. Gradients are averaged over ranks."""
        self._backward(loss)
        self._remaining -= 1
        if self._remaining:
            self._exchange_gradients(self._remaining == 1)

    def step(self, learning_rate: float, rescale: float = 1.0) -> float:
        """Multiply the gradient by `rescale`, clip it and update. Returns its norm, which must be finite to update."""
        for group, factor in zip(self.optimizer.param_groups, self._rate_factors, strict=True):
            group["lr"] = learning_rate * factor
        return self._step(rescale)

    def state(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint, under names that do not depend on the engine."""
        tensors = {}
        for name, weight in self._stored_weights():
            tensors[f"model/{name}"] = weight.detach()
            for key, value in self.optimizer.state.get(weight, {}).items():
                tensors[f"optimizer/{name}/{key}"] = value
        return tensors

    def frozen(self) -> set[str]:
        """The keys in `state` of the parameters that do not learn."""
        return {f"model/{self._stored(name)}" for name, x in self.module.named_parameters() if not x.requires_grad}

    def export(self, folder: Path) -> None:
        """Gather the weights, one at a time, merge any adapters, and save a model folder. All ranks must call this."""
        weights = {}
        for name, weight in named_weights(self.module):
            whole = self._whole(weight) if isinstance(weight, nn.Parameter) else weight
            if self.ranks.is_main:
                weights[name] = whole.cpu()
        self.ranks.on_main(lambda: self.module.save_weights(folder, merge_adapters(self.module, weights)))

    def close(self) -> None:
        """Let go of what would outlive the process group."""

    # What engines differ in

    def _build(self, plan: ModelPlan, weights: Weights, make_optimizer: MakeOptimizer, saved: Saved | None) -> None:
        self.model = self.module = self._prepare(plan.build(lambda name: self._blank_or(name, weights, saved)))
        if self.ranks.world_size > 1:
            # Searching for unused parameters also stops DDP from re-ordering its buckets after the first update,
            # which would make the first sums after a resume round differently.
            self.model = DistributedDataParallel(
                _WithUnusedParameter(self.module, self.device),
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                init_sync=False,
            )
        self.optimizer = make_optimizer(self._trainable())
        if saved:
            self._restore(saved)

    def _exchange_gradients(self, now: bool) -> None:
        if isinstance(self.model, DistributedDataParallel):
            self.model.require_backward_grad_sync = now

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def _step(self, rescale: float) -> float:
        gradients = [x.grad for x in self._parameters if x.grad is not None]
        if rescale != 1:
            for gradient in gradients:
                gradient.mul_(rescale)
        total = self._whole(nn.utils.get_total_norm(gradients))
        norm = float(total)
        if math.isfinite(norm):
            if 0 < self.settings.grad_clip < norm + 1e-6:
                nn.utils.clip_grads_with_norm_(self._parameters, self.settings.grad_clip, total)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    # What they share

    def _stored_weights(self) -> list[tuple[str, Tensor]]:
        return [(self._stored(name), weight) for name, weight in named_weights(self.module)]

    def _trainable(self) -> list[tuple[str, nn.Parameter]]:
        return [(name, parameter) for name, parameter in self.module.named_parameters() if parameter.requires_grad]

    def _blank_or(self, name: str, weights: Weights, saved: Saved | None) -> Tensor:
        return (saved.empty(f"model/{self._stored(name)}") if saved else weights(name)).to(self.device)

    def _prepare(self, module: LanguageModel) -> LanguageModel:
        return prepare(module, self.settings, self.device.type, self.settings.compile)

    def _restore(self, saved: Saved) -> None:
        for name, parameter in self._stored_weights():
            prefix = f"optimizer/{name}/"
            for key, shape in saved.shapes(prefix).items():
                sharded_alike = shape == parameter.shape
                blank = torch.empty_like(parameter) if sharded_alike else saved.empty(key).to(parameter.device)
                self.optimizer.state[parameter][key.removeprefix(prefix)] = blank
        saved.read_into(self.state())


def _checked_optimizer(make: MakeOptimizer, named: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
    named = list(named)
    optimizer, known = make(named), {parameter for _, parameter in named}
    if any(parameter not in known for group in optimizer.param_groups for parameter in group["params"]):
        raise UserError(
            "the optimiser has a parameter that is not one of the model's, and that would be neither saved nor shared "
            "among ranks; make it a parameter of a mixer or of the model"
        )
    return optimizer


def _rate_factors(optimizer: torch.optim.Optimizer, peak: float) -> list[float]:
    """Each group's share of the scheduled rate, from the rates that it was built with.

    They are taken relative to --learning-rate if the optimiser's default or some group has that, and otherwise to the
    highest of them.
    """
    rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
    unit = peak if peak in (*rates, optimizer.defaults.get("lr")) else max(rates)
    return [rate / unit if unit else 1.0 for rate in rates]


class _WithUnusedParameter(nn.Module):
    """We need DDP's search for unused parameters. If that finds none, DDP warns the user to turn it off."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module, self.unused = module, nn.Parameter(torch.zeros(1, device=device))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def prepare(module: LanguageModel, settings: TrainSettings, device: str, compile: bool) -> LanguageModel:
    """Apply compilation, activation checkpointing and autocast. Methods are wrapped, so parameters keep their names."""
    parts: list[Any] = [module, *module.blocks()]
    for block in parts[1:]:
        if compile:
            block.forward = torch.compile(block.forward)
        if settings.activation_checkpointing:
            block.forward = partial(_recomputed, block.forward)
    if settings.precision == "bf16-mixed":
        parts[0].forward = torch.autocast(device, torch.bfloat16)(module.forward)
    return module.train()


def narrow_weights(block: nn.Module, settings: TrainSettings) -> set[Tensor]:
    """What FSDP2 gathers in bfloat16: the weights that autocast would round in any case."""
    mixed = settings.strategy == "fsdp" and settings.precision == "bf16-mixed"
    return {layer.weight for layer in block.modules() if mixed and isinstance(layer, nn.Linear)}


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
