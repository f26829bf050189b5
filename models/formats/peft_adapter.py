"""A LoRA adapter as peft saves it, which is merged into the base model's weights as they are read."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import ModelError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MERGE = "merge it with peft's merge_and_unload, and load the result"
# Keys that are read here, or that only say how the adapter was trained or which weights it has.
_UNDERSTOOD = frozenset(
    {"peft_type", "r", "lora_alpha", "use_rslora", "alpha_pattern", "use_dora", "init_lora_weights", "lora_bias"}
    | {"base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode", "bias"}
    | {"target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern", "rank_pattern"}
    | {"lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config", "fan_in_fan_out"}
    | {"ensure_weight_tying"}
)
_KEEP_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other initialisations, such as PiSSA's, change the base
_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


@dataclass
class Change:
    """What an adapter does to one weight."""

    where: str  # for errors
    scale: Callable[[int], float]  # by rank
    parts: dict[str, Callable[[], Tensor]] = field(default_factory=dict)

    def __call__(self, weight: Tensor) -> Tensor:
        parts = {name: read().to(weight.dtype) for name, read in self.parts.items()}
        if "whole" in parts:
            weight = self._like(weight, parts.pop("whole")).clone()
        if not parts:
            return weight
        if "B.bias" in parts:
            return weight + self.scale(len(parts["A.weight"])) * self._like(weight, parts["B.bias"])
        is_embedding = "embedding_A" in parts
        A, B = (parts.get(f"embedding_{name}" if is_embedding else f"{name}.weight") for name in "AB")
        if A is None or B is None or A.dim() != 2 or B.dim() != 2 or len(A) != B.shape[1]:
            raise ModelError(f"{self.where} is not a pair of LoRA's matrices; {_MERGE}")
        weight = weight + self.scale(len(A)) * self._like(weight, (B @ A).T if is_embedding else B @ A)
        if "magnitude_vector" in parts:  # DoRA sets the length of each output's weights
            norms = weight.norm(dim=0 if is_embedding else 1, keepdim=True)
            weight = weight * parts["magnitude_vector"].view_as(norms) / norms
        return weight

    def _like(self, weight: Tensor, other: Tensor) -> Tensor:
        if other.shape != weight.shape:
            raise ModelError(
                f"{self.where} has shape {tuple(other.shape)}, but the base model's has {tuple(weight.shape)}; "
                "the adapter was made for another model, or for a resized one"
            )
        return other


def read_changes(
    folder: Path, config: Mapping[str, Any], readers: Mapping[str, Callable[[], Tensor]]
) -> dict[str, Change]:
    """By the name of the base model's weight. `readers` give the tensors of the adapter's file."""
    if config.get("peft_type") != "LORA":
        raise ModelError(f"{folder} holds a peft adapter of type {config.get('peft_type')}, and not LoRA; {_MERGE}")
    unknown = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    if config.get("init_lora_weights", True) not in _KEEP_BASE:
        unknown.append("init_lora_weights")
    if unknown:
        raise ModelError(
            f"the adapter in {folder} has {unknown[0]}={config[unknown[0]]!r}, which is not supported; {_MERGE}"
        )

    changes: dict[str, Change] = {}

    def change_of(module: str, weight: str) -> Change:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha, root = next(own, config.get("lora_alpha", 8)), math.sqrt if config.get("use_rslora") else float
        name = f"{module}.{weight}"
        return changes.setdefault(name, Change(f"{name} of the adapter in {folder}", lambda rank: alpha / root(rank)))

    for key, read in readers.items():
        if not (factor := _FACTOR.fullmatch(name := key.removeprefix("base_model.model."))):
            module, _, weight = name.replace(".base_layer.", ".").rpartition(".")
            change_of(module, weight).parts["whole"] = read
        elif factor[2] == "B.bias":
            rank_from = readers[key.replace("lora_B.bias", "lora_A.weight")]
            change_of(factor[1], "bias").parts |= {"B.bias": read, "A.weight": rank_from}
        else:
            change_of(factor[1], "weight").parts[factor[2]] = read
    return changes
