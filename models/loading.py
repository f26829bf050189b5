"""`load_model`: from a folder, a hub id or a preset name to a model."""

import contextlib
import dataclasses
import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .base import LanguageModel, named_weights
from .config import override_config
from .errors import ModelError
from .formats.folder import GENERATION_CONFIG, WEIGHT_FILES, ModelFolder, read_generation_config
from .formats.foreign import import_config
from .formats.hub import download
from .formats.json_file import read_json
from .formats.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Change
from .formats.pieces import Piece, fill
from .formats.tokenizer_files import TOKENIZER_CONFIG, TOKENIZER_FILES, read_tokenizer_files, with_class_named
from .layers import ExpertLinear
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
        self._keys, self._pieces = self._match_keys(folder) if folder else ({}, {})
        self._changes = self._match_changes(folder) if folder else {}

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
        if name in self._pieces:
            return fill(self._empty(name), pieces, self._piece) if (pieces := self._pieces[name]) else self._drawn(name)
        key, *tied = self._keys[name]
        weight = self._empty(name).copy_(self._folder.tensor(key))
        for other in tied:
            if not torch.equal(weight, self._folder.tensor(other).to(weight)):
                raise ModelError(f"{self._folder.path}: the config ties {other} to {key}, but their values differ")
        return self._changes[name](weight) if name in self._changes else weight

    def digest(self) -> str | None:
        """Tells trained weights from any others, whatever files hold them. None if the weights are drawn at random."""
        if self._folder is None:
            return None
        read = [*self._keys, *(name for name, pieces in self._pieces.items() if pieces)]
        checksums = {self.model.stored_name(name): zlib.crc32(self.weight(name).numpy().data) for name in read}
        return hashlib.sha256(repr(sorted(checksums.items())).encode()).hexdigest()[:32]

    def check_memory(self, dtype: torch.dtype | None = None, device: Device = None) -> None:
        count = sum(blank.numel() for blank in self._blanks.values())
        size = count * (dtype or torch.float32).itemsize
        require_memory(size, f"{count:,} weights", "choose a smaller model or a narrower dtype", device)

    def load(self, dtype: torch.dtype | None = None, device: Device = None) -> LanguageModel:
        """`build`, if there is room. Each weight is cast and moved on its own, so no second copy of all is made."""

        def placed(name: str) -> Tensor:
            weight, (owner, _, own) = self.weight(name), name.rpartition(".")
            is_exempt = own in getattr(self.model.get_submodule(owner), "keeps_float32", ())
            return weight.to(device, dtype if weight.is_floating_point() and not is_exempt else None)

        self.check_memory(dtype, device)
        return self.build(placed)

    def build(self, weight: Callable[[str], Tensor] | None = None) -> LanguageModel:
        """A whole model, in eval mode. `weight` stands in for this plan's own. What is frozen here is frozen there."""
        if weight is None:
            return self.load()
        model = self.construct()
        model.inherit(self.model)
        model.pretrained = self.pretrained
        made: dict[Tensor, Tensor] = {}  # so that tied weights stay one
        for name, old in list(named_weights(model, remove_duplicate=False)):
            if old not in made:
                new = weight(name)
                wrap = isinstance(old, nn.Parameter) and not isinstance(new, nn.Parameter)
                made[old] = nn.Parameter(new, self._blanks[name].requires_grad) if wrap else new
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[old])
        return model.eval()

    def flops_per_token(self, length: int) -> float:
        """Of training. A frozen matrix needs no gradient of its own, which is a third of its cost."""
        frozen = (layer.weight.numel() * uses for layer, uses in self._linears() if not layer.weight.requires_grad)
        return self._unfrozen_flops(length) - 2 * sum(frozen)

    def construct(self) -> LanguageModel:
        """A new model on the meta device."""
        with torch.device("meta"):
            return type(self.model)(self.model.config)

    def _unfrozen_flops(self, length: int) -> float:
        return self.model.flops_per_token(length)

    def _linears(self) -> list[tuple[Any, float]]:
        """Each linear layer, and how often a weight of it is used for each token."""
        blocks = zip(self.model.blocks(), self.model.block_strides(), strict=True)
        strides = {module: stride for block, stride in blocks for module in block.modules()}
        layers = [module for module in self.model.modules() if isinstance(module, nn.Linear | ExpertLinear)]
        return [(layer, getattr(layer, "active_share", 1) / strides.get(layer, 1)) for layer in layers]

    def _empty(self, name: str) -> Tensor:
        blank = self._blanks[name]
        return torch.empty(blank.shape, dtype=torch.float32 if blank.is_floating_point() else blank.dtype, device="cpu")

    def _piece(self, key: str) -> Tensor:
        assert self._folder is not None
        tensor = self._folder.tensor(key)
        return self._changes[key](tensor.float()) if key in self._changes else tensor

    def _drawn(self, name: str) -> Tensor:
        self.model.init_weight(name, weight := self._empty(name))
        return weight

    def _names(self) -> dict[str, str]:
        """Every weight's name, by its stored name and, as in a `state_dict`, by itself. Tied weights keep theirs."""
        names = [name for name, _ in named_weights(self.model, remove_duplicate=False)]
        return {self.model.stored_name(name): name for name in names} | {name: name for name in names}

    def _first_names(self) -> dict[str, str]:
        """For each weight, the name of the first that it is tied to, or else its own."""
        firsts = {weight: name for name, weight in self._blanks.items()}
        return {name: firsts[weight] for name, weight in named_weights(self.model, remove_duplicate=False)}

    def _match_changes(self, folder: ModelFolder) -> dict[str, Change]:
        """By a weight's name, or for a piece of one by its key in the folder.

        An adapter on one of two tied weights leaves the other as it is, so the model is then built untied.
        """
        names, firsts, changes, of_pieces = self._names(), self._first_names(), {}, {}
        piece_keys = {self.model.import_name(x.key): x.key for pieces in self._pieces.values() for x in pieces}
        for key, change in folder.changes.items():
            if (stored := self.model.import_name(key)) in piece_keys:
                of_pieces[piece_keys[stored]] = change
            elif stored is not None:
                if stored not in names and key not in names:
                    raise ModelError(f"{change.where} is not among the base model's weights")
                changes[names.get(stored, key)] = change
        if {firsts[name] for name in changes} & {first for name, first in firsts.items() if name != first}:
            with torch.device("meta"):
                self.model = type(self.model)(untied(self.model.config))
            self._blanks = dict(named_weights(self.model))
            self._keys = {name: self._keys[firsts[name]] for name in self._blanks if firsts[name] in self._keys}
        return changes | of_pieces

    def _match_keys(self, folder: ModelFolder) -> tuple[dict[str, list[str]], dict[str, list[Piece]]]:
        """The keys of the weights that the folder holds whole, and the pieces of the others."""
        firsts = self._first_names()
        names = {stored: firsts[name] for stored, name in self._names().items()}
        keys: dict[str, list[str]] = {}
        others = {}  # by stored name
        for key in folder.shapes:
            if (stored := self.model.import_name(key)) in names:
                _require_shape(folder, key, self._blanks[names[stored]].shape)
                keys.setdefault(names[stored], []).append(key)
            elif stored is not None:
                others[stored] = key
        pieces = {name: list[Piece]() for name in self._blanks if name not in keys}
        missing, shapes = set(), {self.model.import_name(key): shape for key, shape in folder.shapes.items()}
        for name, found in pieces.items():
            other = self.model.other_pieces(name)
            is_other = other and all(shapes.get(self.model.import_name(x.key)) == x.shape for x in other)
            for piece in other if is_other else self.model.pieces(name):
                if (own := others.get(self.model.import_name(piece.key) or "")) is None:
                    missing.add(piece.key)
                else:
                    _require_shape(folder, own, piece.shape)
                    found.append(piece._replace(key=own))
        unexpected = {*others.values()} - {piece.key for found in pieces.values() for piece in found}
        if missing or unexpected:
            faults = [f"{kind} {_some(k)}" for kind, k in (("missing", missing), ("unexpected", unexpected)) if k]
            raise ModelError(f"the weights do not fit the config: {'; '.join(faults)}")
        return keys, pieces


def _require_shape(folder: ModelFolder, key: str, wanted: Sequence[int]) -> None:
    if folder.shapes[key] != tuple(wanted):
        raise ModelError(f"{key} has shape {folder.shapes[key]}, but the config calls for {tuple(wanted)}")


def untied(config: Any) -> Any:
    """`config` with a head that is a matrix of its own."""
    ties: Any = {field.name: False for field in dataclasses.fields(config) if field.name.startswith("tie_")}
    return dataclasses.replace(config, **ties)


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


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
