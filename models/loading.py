"""`load_model`: from a folder, a hub id or a preset name to a model."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .base import LanguageModel, named_weights
from .config import override_config
from .errors import ModelError
from .formats.folder import TOKENIZER_FILES, WEIGHT_FILES, ModelFolder
from .registry import FAMILIES


class ModelPlan:
    """A model on the meta device and the source of its weights, which can be fetched one at a time."""

    def __init__(self, model_class: type[LanguageModel], config: Any, folder: ModelFolder | None = None) -> None:
        with torch.device("meta"):
            self.model = model_class(config)
        self._blanks = dict(named_weights(self.model))
        self._folder = folder
        self._keys = self._match_keys(folder) if folder else {}

    @classmethod
    def fresh(cls, model_class: type[LanguageModel], config: Any) -> Self:
        return cls(model_class, config)

    @property
    def pretrained(self) -> bool:
        return self._folder is not None

    def weight(self, name: str) -> Tensor:
        """One weight on the CPU, real numbers in float32: read from the folder, or drawn from torch's generator."""
        blank = self._blanks[name]
        weight = torch.empty(
            blank.shape, dtype=torch.float32 if blank.is_floating_point() else blank.dtype, device="cpu"
        )
        if self._folder is None:
            self.model.init_weight(name, weight)
            return weight
        key, *tied = self._keys[name]
        weight.copy_(self._folder.tensor(key))
        for other in tied:
            if not torch.equal(weight, self._folder.tensor(other).to(weight)):
                raise ModelError(f"{self._folder.path}: the config ties {other} to {key}, but their values differ")
        return weight

    def build(self, weight: Callable[[str], Tensor] | None = None) -> LanguageModel:
        """A whole model, in eval mode. `weight` stands in for this plan's own weights."""
        with torch.device("meta"):
            model = type(self.model)(self.model.config)
        model.tokenizer_files = dict(self.model.tokenizer_files)
        made: dict[Tensor, Tensor] = {}  # so that tied weights stay one
        for name, old in list(named_weights(model, remove_duplicate=False)):
            if old not in made:
                new = (weight or self.weight)(name)
                wrap = isinstance(old, nn.Parameter) and not isinstance(new, nn.Parameter)
                made[old] = nn.Parameter(new, old.requires_grad) if wrap else new
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[old])
        return model.eval()

    def _match_keys(self, folder: ModelFolder) -> dict[str, list[str]]:
        first_names = {weight: name for name, weight in self._blanks.items()}
        names = {self.model.stored_name(name): first_names[w] for name, w in named_weights(self.model, False)}
        names |= {name: first_names[w] for name, w in named_weights(self.model, False)}  # as in a `state_dict`
        keys: dict[str, list[str]] = {}
        unexpected = []
        for key, shape in folder.shapes.items():
            if (stored := self.model.import_name(key)) is None:
                continue
            if stored not in names:
                unexpected.append(key)
            elif shape != (wanted := tuple(self._blanks[names[stored]].shape)):
                raise ModelError(f"{key} has shape {shape}, but the config calls for {wanted}")
            else:
                keys.setdefault(names[stored], []).append(key)
        missing = [self.model.export_name(name) for name in self._blanks if name not in keys]
        if missing or unexpected:
            faults = [f"{kind} {_some(k)}" for kind, k in (("missing", missing), ("unexpected", unexpected)) if k]
            raise ModelError(f"the weights do not fit the config: {'; '.join(faults)}")
        return keys


class Source(NamedTuple):
    """What a name stands for, before any model is built."""

    name: str
    model_class: type[LanguageModel]
    config: Any
    folder: ModelFolder | None = None  # None for a preset
    weights: bool = True  # whether to take the folder's

    def plan(self, overrides: dict[str, Any]) -> ModelPlan:
        if self.weights and self.folder and not self.folder.shapes:
            raise ModelError(
                f"{self.name} holds no weights: expected model.safetensors or pytorch_model.bin, whole or sharded"
            )
        try:
            plan = ModelPlan(
                self.model_class, override_config(self.config, overrides), self.folder if self.weights else None
            )
        except ModelError as error:
            raise ModelError(f"{self.name}: {error}") from error
        plan.model.tokenizer_files = self.folder.tokenizer_files if self.folder else {}
        return plan


def load_model(source: str | os.PathLike[str], **overrides: Any) -> LanguageModel:
    """Load a folder, a hub id or a preset name (random weights), in float32 and eval mode.

    Keyword arguments override config fields: `load_model(folder, delta_ratio=0.5)`.
    """
    if "weights" in overrides:
        raise ModelError(
            "load_model always reads the weights; for random ones use plan_model(..., weights=False).build()"
        )
    return plan_model(source, **overrides).build()


def plan_model(source: str | os.PathLike[str], *, weights: bool = True, **overrides: Any) -> ModelPlan:
    """Check `source` without allocating the model. With `weights=False` only its config and tokenizer are taken."""
    return find_source(source, weights).plan(overrides)


def find_source(source: str | os.PathLike[str], weights: bool = True) -> Source:
    """A path wins over a preset, and a preset over the hub, from which the weights are fetched only if asked for."""
    name, path = str(source), Path(source).expanduser()
    if not path.exists():
        for family in families().values():
            if name in family.presets:
                return Source(name, family, family.presets[name])
        path = _download(name, weights)
    folder = ModelFolder(path)
    try:
        family = _family_of(folder)
        return Source(name, family, family.import_config(folder.config, folder.shapes), folder, weights)
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from error


def families() -> dict[str, type[LanguageModel]]:
    """Every imported model class that names a family, those of this package included."""
    return FAMILIES.all()


def _family_of(folder: ModelFolder) -> type[LanguageModel]:
    known = families()
    if folder.family in known:
        return known[str(folder.family)]
    if folder.family is None:
        for family in known.values():
            if family.recognises(folder.config, folder.shapes):
                return family
    kind = folder.family or folder.config.get("model_type")
    found = f"model type {kind!r}" if kind else "its config.json" if folder.config else "a model with no config.json"
    raise ModelError(f"{found} is not recognised; longzoo loads {', '.join(sorted(known))}")


def _download(repository: str, weights: bool) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository):
        presets = ", ".join(name for family in families().values() for name in family.presets)
        raise ModelError(f"{repository} is not a folder, a hub id (owner/name) or a preset ({presets})")
    from huggingface_hub import snapshot_download

    # Pickles are fetched only from a repository that has no safetensors.
    for patterns in (["model*.safetensors*"], ["pytorch_model*.bin*"]) if weights else ([],):
        try:
            path = Path(snapshot_download(repository, allow_patterns=["config.json", *TOKENIZER_FILES, *patterns]))
        except Exception as error:  # the client raises its HTTP library's errors too
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise ModelError(f"{repository} is not a folder, and fetching it from the hub failed ({reason})") from error
        if any((path / name).is_file() for name in WEIGHT_FILES):
            break
    return path


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
