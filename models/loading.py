"""`load_model`: from a folder, a hub id or a preset name to a model."""

import contextlib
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
from .formats.folder import GENERATION_CONFIG, TOKENIZER_FILES, WEIGHT_FILES, ModelFolder
from .formats.foreign import import_config
from .formats.hub import download
from .limits import require_memory
from .registry import FAMILIES

Device = torch.device | str | None


class ModelPlan:
    """A model on the meta device and the source of its weights, which can be fetched one at a time."""

    def __init__(self, model_class: type[LanguageModel], config: Any, folder: ModelFolder | None = None) -> None:
        try:
            with torch.device("meta"):
                self.model = model_class(config)
        except (RuntimeError, TypeError) as error:
            if "overflow" not in str(error).lower():
                raise
            raise ModelError("the config's sizes multiply to more than a tensor can hold; lower them") from error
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
        if self._folder is None:
            return self._drawn(name)
        key, *tied = self._keys[name]
        weight = self._empty(name).copy_(self._folder.tensor(key))
        for other in tied:
            if not torch.equal(weight, self._folder.tensor(other).to(weight)):
                raise ModelError(f"{self._folder.path}: the config ties {other} to {key}, but their values differ")
        return weight

    def check_memory(self, dtype: torch.dtype | None = None, device: Device = None) -> None:
        count = sum(blank.numel() for blank in self._blanks.values())
        size = count * (dtype or torch.float32).itemsize
        require_memory(size, f"{count:,} weights", "choose a smaller model or a narrower dtype", device)

    def load(self, dtype: torch.dtype | None = None, device: Device = None) -> LanguageModel:
        """`build`, if there is room. Each weight is cast and moved on its own, so no second copy of all is made."""

        def placed(name: str) -> Tensor:
            weight = self.weight(name)
            return weight.to(device, dtype if weight.is_floating_point() else None)

        self.check_memory(dtype, device)
        return self.build(placed)

    def build(self, weight: Callable[[str], Tensor] | None = None) -> LanguageModel:
        """A whole model, in eval mode. `weight` stands in for this plan's own weights."""
        if weight is None:
            return self.load()
        model = self._construct()
        model.inherit(self.model)
        made: dict[Tensor, Tensor] = {}  # so that tied weights stay one
        for name, old in list(named_weights(model, remove_duplicate=False)):
            if old not in made:
                new = weight(name)
                wrap = isinstance(old, nn.Parameter) and not isinstance(new, nn.Parameter)
                made[old] = nn.Parameter(new, old.requires_grad) if wrap else new
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[old])
        return model.eval()

    def flops_per_token(self, length: int) -> float:
        """Of training."""
        return self.model.flops_per_token(length)

    def _empty(self, name: str) -> Tensor:
        blank = self._blanks[name]
        return torch.empty(blank.shape, dtype=torch.float32 if blank.is_floating_point() else blank.dtype, device="cpu")

    def _drawn(self, name: str) -> Tensor:
        self.model.init_weight(name, weight := self._empty(name))
        return weight

    def _construct(self) -> LanguageModel:
        with torch.device("meta"):
            return type(self.model)(self.model.config)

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
        if self.folder:
            plan.model.tokenizer_files = self.folder.tokenizer_files
            plan.model.generation_config = self.folder.generation_config
        return plan


def load_model(
    source: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    device: Device = None,
    revision: str | None = None,
    **overrides: Any,
) -> LanguageModel:
    """Load a folder, a checkpoint, a run, a hub id or a preset name (random weights), in eval mode.

    By default in float32 on the CPU. `revision` is a hub model's branch, tag or commit. Other keyword arguments
    override config fields: `load_model(folder, delta_ratio=0.5)`.
    """
    if "weights" in overrides:
        raise ModelError(
            "load_model always reads the weights; for random ones use plan_model(..., weights=False).build()"
        )
    kind = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype or torch.float32
    if not isinstance(kind, torch.dtype) or not kind.is_floating_point:
        raise ModelError(f"dtype must be a floating-point type such as torch.bfloat16, not {dtype!r}")
    return plan_loading(source, overrides, kind, device, revision).load(kind, device)


def plan_model(
    source: str | os.PathLike[str], *, weights: bool = True, revision: str | None = None, **overrides: Any
) -> ModelPlan:
    """Check `source` without allocating the model. With `weights=False` only its config and tokenizer are taken."""
    return find_source(source, weights, revision, lambda found: found.plan(overrides)).plan(overrides)


def plan_loading(
    source: str | os.PathLike[str],
    overrides: dict[str, Any],
    dtype: torch.dtype | None = None,
    device: Device = None,
    revision: str | None = None,
) -> ModelPlan:
    """`plan_model` for a model that will be held whole: one that has no room is not even fetched."""
    found = find_source(source, True, revision, lambda found: found.plan(overrides).check_memory(dtype, device))
    return found.plan(overrides)


def find_source(
    source: str | os.PathLike[str],
    weights: bool = True,
    revision: str | None = None,
    vet: Callable[[Source], object] = lambda found: found.plan({}),
) -> Source:
    """A path wins over a preset, and a preset over the hub. A hub model's config must pass `vet` before its weights."""
    name, path = str(source), Path(source).expanduser()
    presets = {preset: family for family in families().values() for preset in family.presets}
    if path.exists() or name in presets:
        if revision is not None:
            raise ModelError(f"revision is for hub models, and {name} is a {'path' if path.exists() else 'preset'}")
        if path.exists():
            return _read_source(name, path, weights)
        return Source(name, presets[name], presets[name].presets[name])
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ModelError(f"{name} is not a folder, a hub id (owner/name) or a preset ({', '.join(presets)})")
    path = download(name, revision, TOKENIZER_FILES)
    with contextlib.suppress(ModelError):  # a cache that is used offline may have been filled without it
        download(name, path.name, [GENERATION_CONFIG])
    if weights:
        if (path / "config.json").is_file():
            vet(_read_source(name, path / "config.json", weights=False))
        # Pickles are fetched only from a repository that has no safetensors.
        for pattern in ("model*.safetensors*", "pytorch_model*.bin*"):
            download(name, path.name, [pattern])
            if any((path / file).is_file() for file in WEIGHT_FILES):
                break
    return _read_source(name, path, weights)


def _read_source(name: str, path: Path, weights: bool) -> Source:
    folder = ModelFolder(path)
    try:
        family = _family_of(folder)
        return Source(name, family, import_config(family, folder), folder, weights)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from error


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
    if not kind and not folder.shapes and (folder.path / "run.json").is_file():
        raise ModelError("this run has saved no checkpoint yet; wait for its first, or lower --save-every")
    found = f"model type {kind!r}" if kind else "its config.json" if folder.config else "a model with no config.json"
    raise ModelError(f"{found} is not recognised; longzoo loads {', '.join(sorted(known))}")


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
