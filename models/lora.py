"""LoRA (Hu et al. 2021): a frozen linear layer W gains a trained term, scale·B·A, of low rank."""

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..kernels.experts import expert_linear
from ..kernels.linear import linear
from .base import LanguageModel, named_weights
from .errors import ModelError
from .formats.checkpoint import StoredAdapter
from .layers import ExpertLinear
from .plan import ModelPlan, untied


class Adapter(NamedTuple):
    rank: int
    scale: float = 1.0


class AdaptedPlan(ModelPlan):
    """`base`, frozen but for the weights that are `trained`, with an adapter on each of the named linear layers."""

    def __init__(self, base: ModelPlan, adapters: Mapping[str, Adapter], trained: Collection[str] = ()) -> None:
        self._base, self._adapters, self._trained = base, adapters, trained
        self._folder, self.model = base._folder, self.construct()
        self.model.inherit(base.model)
        self._blanks = dict(named_weights(self.model))

    def weight(self, name: str) -> Tensor:
        """B starts at zero, so training starts from the base model."""
        if name in self._base._blanks:
            return self._base.weight(name)
        factor = self._blanks[name].new_zeros(self._blanks[name].shape, device="cpu")
        return factor.uniform_(-(bound := factor.shape[-1] ** -0.5), bound) if name.endswith("lora_A") else factor

    @property
    def pretrained(self) -> bool:
        return self._base.pretrained

    def digest(self) -> str | None:
        return self._base.digest()

    def describe(self) -> str | None:
        return self._base.describe()

    def _unfrozen_flops(self, length: int) -> float:
        adapted = [(layer, uses) for layer, uses in self._linears() if hasattr(layer, "lora_A")]
        factors = sum((layer.lora_A.numel() + layer.lora_B.numel()) * uses for layer, uses in adapted)
        return float(self._base._unfrozen_flops(length) + 6 * factors)

    def construct(self) -> LanguageModel:
        model = self._base.construct()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in self._trained)
        for name, (rank, scale) in self._adapters.items():
            layer: Any = model.get_submodule(name)
            experts = layer.weight.shape[:-2]  # each expert gets an adapter of its own
            layer.lora_A = nn.Parameter(layer.weight.new_empty(*experts, rank, layer.in_features))
            layer.lora_B = nn.Parameter(layer.weight.new_empty(*experts, layer.out_features, rank))
            layer.lora_scale, layer.forward = scale, MethodType(_adapted_experts if experts else _adapted, layer)
        if any(name != adapter.weight for name, adapter in stored_adapters(model).items()):
            # A frozen head can go on sharing the embeddings. Once merged it is a matrix of its own.
            model.config = untied(model.config)
        return model


def _adapted(layer: Any, x: Tensor) -> Any:
    return type(layer).forward(layer, x) + linear(linear(x, layer.lora_A) * layer.lora_scale, layer.lora_B)


def _adapted_experts(layer: Any, x: Tensor, chosen: Tensor, summed: bool = False) -> Any:
    low = expert_linear(x, layer.lora_A, chosen) * layer.lora_scale
    return type(layer).forward(layer, x, chosen, summed) + expert_linear(low, layer.lora_B, chosen, summed=summed)


def linear_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | ExpertLinear)}


def find_targets(model: LanguageModel, endings: Sequence[str]) -> list[str]:
    """The linear layers whose names, here or in a saved folder, have these `endings`. If none, all but the head."""
    layers, head = linear_layers(model), model.get_output_embeddings()
    if not endings:
        return [name for name, layer in layers.items() if layer is not head]
    names = {name: (name, model.export_name(f"{name}.weight").removesuffix(".weight")) for name in layers}
    found = {end: [name for name in layers if any(f".{n}".endswith(f".{end}") for n in names[name])] for end in endings}
    if unknown := [ending for ending, matches in found.items() if not matches]:
        known = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        close = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(unknown[0], known, 1))
        raise ModelError(f"no linear layer of this model is called {unknown[0]!r}{close} It has {', '.join(known)}")
    return [name for name in layers if any(name in matches for matches in found.values())]


def stored_adapters(model: LanguageModel, naming: Callable[[str], str] | None = None) -> dict[str, StoredAdapter]:
    """For each weight that merging gives, what it is made of. By default, in a checkpoint's names."""
    naming, first = naming or model.stored_name, {weight: name for name, weight in named_weights(model)}
    return {
        naming(f"{name}.weight"): StoredAdapter(
            naming(first[layer.weight]), naming(f"{name}.lora_A"), naming(f"{name}.lora_B"), layer.lora_scale
        )
        for name, layer in linear_layers(model).items()
        if hasattr(layer, "lora_scale")
    }


def merge_adapters(model: LanguageModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All of `model`'s weights, whole, as those of a model without adapters."""
    adapters = stored_adapters(model, str)
    factors = {name for adapter in adapters.values() for name in (adapter.A, adapter.B)}
    merged = {name: adapter.merged(weights.__getitem__) for name, adapter in adapters.items()}
    return {name: weight for name, weight in weights.items() if name not in factors} | merged
