"""A model that has no weights yet, and where each of them will come from."""

import dataclasses
import hashlib
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .base import LanguageModel, named_weights
from .errors import ModelError
from .formats.folder import ModelFolder
from .formats.peft_adapter import Change
from .formats.pieces import Piece, fill
from .layers import ExpertLinear
from .limits import require_memory
from .quantization import build_int8, int8_bytes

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

    def untrained(self) -> set[str]:
        """In a trained model, the weights that have yet to learn what they are for. LoRA trains these in full."""
        return set()

    def describe(self) -> str | None:
        """What a command should say about where the weights come from, if that is not obvious."""
        return None

    def check_memory(self, dtype: torch.dtype | None = None, device: Device = None) -> None:
        if device is not None and torch.device(device).type == "mps":
            raise ModelError("the device mps is not supported, since it lacks float64; use cpu")
        count = sum(blank.numel() for blank in self._blanks.values())
        if dtype == torch.int8 and torch.device(device or "cpu").type != "cpu":
            raise ModelError(f"int8 weights run on a CPU only, not on {device}; choose the device cpu, or bfloat16")
        size = int8_bytes(self.model) if dtype == torch.int8 else count * (dtype or torch.float32).itemsize
        require_memory(size, f"{count:,} weights", "choose a smaller model or a narrower dtype", device)

    def load(self, dtype: torch.dtype | None = None, device: Device = None) -> LanguageModel:
        """`build`, if there is room. Each weight is cast and moved on its own, so no second copy of all is made."""

        def placed(name: str) -> Tensor:
            weight, (owner, _, own) = self.weight(name), name.rpartition(".")
            is_exempt = own in getattr(self.model.get_submodule(owner), "keeps_float32", ())
            return weight.to(device, dtype if weight.is_floating_point() and not is_exempt else None)

        self.check_memory(dtype, device)
        return build_int8(self.model, self.weight, self.build) if dtype == torch.int8 else self.build(placed)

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


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
