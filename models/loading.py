"""`load_model`: from a folder, a hub id or a preset name to a model."""

import importlib
import os
import pkgutil
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from .base import LanguageModel
from .config import override_config
from .errors import ModelError
from .folder import TOKENIZER_FILES, WEIGHT_FILES, ModelFolder


class ModelPlan:
    """A model on the meta device and the source of its weights, which can be fetched one at a time."""

    def __init__(self, model_class: type[LanguageModel], config: Any, folder: ModelFolder | None = None) -> None:
        with torch.device("meta"):
            self.model = model_class(config)
        self._shapes = {name: tuple(weight.shape) for name, weight in self.model.named_parameters()}
        self._folder = folder
        self._keys = self._match_keys(folder) if folder else {}

    @classmethod
    def fresh(cls, model_class: type[LanguageModel], config: Any) -> Self:
        return cls(model_class, config)

    @property
    def pretrained(self) -> bool:
        return self._folder is not None

    def weight(self, name: str) -> Tensor:
        """One parameter in float32 on the CPU: read from the folder, or drawn from torch's global generator."""
        weight = torch.empty(self._shapes[name], dtype=torch.float32, device="cpu")
        if self._folder is None:
            self.model.init_weight(name, weight)
            return weight
        key, *tied = self._keys[name]
        weight.copy_(self._folder.tensor(key))
        for other in tied:
            if not torch.equal(weight, self._folder.tensor(other).float()):
                raise ModelError(f"{self._folder.path}: the config ties {other} to {key}, but their values differ")
        return weight

    def build(self, weight: Callable[[str], Tensor] | None = None) -> LanguageModel:
        """A whole model, in eval mode. `weight` stands in for this plan's own weights."""
        with torch.device("meta"):
            model = type(self.model)(self.model.config)
        model.tokenizer_files = dict(self.model.tokenizer_files)
        replace_parameters(model, weight or self.weight)
        return model.eval()

    def _match_keys(self, folder: ModelFolder) -> dict[str, list[str]]:
        first_names = {id(weight): name for name, weight in self.model.named_parameters()}
        names = {name: first_names[id(w)] for name, w in self.model.named_parameters(remove_duplicate=False)}
        keys: dict[str, list[str]] = {}
        unexpected = []
        for key, shape in folder.shapes.items():
            if (name := self.model.import_name(key)) is None:
                continue
            if name not in names:
                unexpected.append(key)
            elif shape != self._shapes[names[name]]:
                raise ModelError(f"{key} has shape {shape}, but the config calls for {self._shapes[names[name]]}")
            else:
                keys.setdefault(names[name], []).append(key)
        missing = [name for name in self._shapes if name not in keys]
        if missing or unexpected:
            faults = [f"{kind} {_some(k)}" for kind, k in (("missing", missing), ("unexpected", unexpected)) if k]
            raise ModelError(f"the weights do not fit the config: {'; '.join(faults)}")
        return keys


def replace_parameters(model: nn.Module, weight: Callable[[str], Tensor]) -> None:
    """Give each parameter the tensor `weight(name)`, keeping ties."""
    named = list(model.named_parameters(remove_duplicate=False))
    made: dict[int, nn.Parameter] = {}
    for name, old in named:
        if id(old) not in made:
            new = weight(name)
            made[id(old)] = new if isinstance(new, nn.Parameter) else nn.Parameter(new)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[id(old)])


def load_model(source: str | os.PathLike[str], **overrides: Any) -> LanguageModel:
    """Load a folder, a hub id or a preset name (random weights), in float32 and eval mode.

    Keyword arguments override config fields: `load_model(folder, delta_ratio=0.5)`.
    """
    return plan_model(source, **overrides).build()


def plan_model(source: str | os.PathLike[str], *, weights: bool = True, **overrides: Any) -> ModelPlan:
    """Check `source` without allocating the model. With `weights=False` only its config and tokenizer are taken."""
    path = Path(source).expanduser()
    if not path.exists():
        for family in families().values():
            if str(source) in family.presets:
                return ModelPlan(family, override_config(family.presets[str(source)], overrides))
        path = _download(str(source), weights)
    folder = ModelFolder(path)
    if weights and not folder.shapes:
        raise ModelError(
            f"{source} holds no weights: expected model.safetensors or pytorch_model.bin, whole or sharded"
        )
    try:
        family = _family_of(folder)
        config = override_config(family.import_config(folder.config, folder.shapes), overrides)
        plan = ModelPlan(family, config, folder if weights else None)
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from error
    plan.model.tokenizer_files = folder.tokenizer_files
    return plan


def families() -> dict[str, type[LanguageModel]]:
    """Every imported model class that names a family, those of this package included."""
    _import_models()
    found: dict[str, type[LanguageModel]] = {}
    classes = LanguageModel.__subclasses__()
    for model_class in classes:
        classes.extend(model_class.__subclasses__())
        if "family" in vars(model_class):
            found[model_class.family] = model_class
    return found


@cache
def _import_models() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f".{module.name}", __package__)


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
