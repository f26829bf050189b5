"""`load_model`: from a folder, a hub id or a preset name to a model."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .base import LanguageModel
from .config import override_config
from .conversion import plan_conversion
from .errors import ModelError
from .formats.folder import GENERATION_CONFIG, WEIGHT_FILES, ModelFolder, read_generation_config
from .formats.foreign import import_config
from .formats.hub import download
from .formats.json_file import read_json
from .formats.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from .formats.tokenizer_files import TOKENIZER_CONFIG, TOKENIZER_FILES, read_tokenizer_files, with_class_named
from .plan import Device, ModelPlan
from .registry import FAMILIES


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
            folder = self.folder if self.weights else None
            plan = plan_conversion(self.model_class, self.config, overrides, folder, is_preset=self.folder is None)
            plan = plan or ModelPlan(self.model_class, override_config(self.config, overrides), folder)
        except ModelError as error:
            hint = self.folder.code_hint() if self.folder and "--import" in str(error) else ""
            raise ModelError(f"{self.name}: {error}{hint}") from error
        if self.folder:
            files, kind = self.folder.tokenizer_files, self.folder.config.get("model_type")
            is_retyped = self.folder.family is None and kind not in (None, plan.model.export_config().get("model_type"))
            plan.model.tokenizer_files = with_class_named(files, self.folder.home) if is_retyped else files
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
    override config fields: `load_model(folder, delta_ratio=0.5)`. With other `layers` than it has, a trained model is
    converted: those mixers are replaced, and every other weight is kept. With `dtype="int8"` the matrices are stored
    in 8 bits, for inference on a CPU.
    """
    if "weights" in overrides:
        raise ModelError(
            "load_model always reads the weights; for random ones use plan_model(..., weights=False).build()"
        )
    kind = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype or torch.float32
    if not isinstance(kind, torch.dtype) or not (kind.is_floating_point or kind == torch.int8):
        raise ModelError(f"dtype must be a floating-point type such as torch.bfloat16, or int8, not {dtype!r}")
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
            return _read_with_adapter(name, path, weights, vet)
        return Source(name, presets[name], presets[name].presets[name])
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ModelError(f"{name} is not a folder, a hub id (owner/name) or a preset ({', '.join(presets)})")
    path = download(name, revision, [*TOKENIZER_FILES, ADAPTER_CONFIG])
    with contextlib.suppress(ModelError):  # a cache that is used offline may have been filled without it
        download(name, path.name, [GENERATION_CONFIG])
    if weights:
        if (path / ADAPTER_CONFIG).is_file():
            download(name, path.name, ADAPTER_WEIGHTS)
        if (path / "config.json").is_file():
            vet(_read_source(name, path / "config.json", weights=False))
        # Pickles are fetched only from a repository that has no safetensors.
        for pattern in ("model*.safetensors*", "pytorch_model*.bin*"):
            download(name, path.name, [pattern])
            if any((path / file).is_file() for file in WEIGHT_FILES):
                break
    return _read_with_adapter(name, path, weights, vet)


def _read_with_adapter(name: str, path: Path, weights: bool, vet: Callable[[Source], object]) -> Source:
    """A peft adapter applies to the weights beside it or, if there are none, to the base model that it names."""
    home = path.parent if path.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) else path
    if not (home / ADAPTER_CONFIG).is_file():
        return _read_source(name, path, weights)
    if (home / "config.json").is_file() and (not weights or any((home / file).is_file() for file in WEIGHT_FILES)):
        source = _read_source(name, home, weights)
    else:
        source = _find_base(name, home, weights, vet)
    if weights and source.folder:
        source.folder.adapt(home)
    return source


def _find_base(name: str, adapter: Path, weights: bool, vet: Callable[[Source], object]) -> Source:
    """With the tokenizer and the generation config that were saved beside the adapter, if any were."""
    config = read_json(adapter / ADAPTER_CONFIG)
    base, remedy = (
        str(config.get("base_model_name_or_path") or ""),
        f"set base_model_name_or_path in its {ADAPTER_CONFIG}",
    )
    if not base or (Path(base).expanduser() / ADAPTER_CONFIG).is_file():
        raise ModelError(f"{name} is a peft adapter that names no base model, or only an adapter; {remedy}")
    try:
        source = find_source(base, weights, None if Path(base).expanduser().exists() else config.get("revision"), vet)
    except ModelError as error:
        raise ModelError(f"{name} is a peft adapter whose base model does not load ({error}); {remedy}") from error
    if (folder := source.folder) is None or folder.changes:
        raise ModelError(f"{name} is a peft adapter whose base, {base}, is not a plain trained model; {remedy}")
    files = read_tokenizer_files(adapter)
    folder.tokenizer_files = files if TOKENIZER_CONFIG in files else folder.tokenizer_files | files
    folder.generation_config = read_generation_config(adapter) or folder.generation_config
    return source._replace(name=name)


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
