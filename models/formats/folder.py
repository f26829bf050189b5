"""Reading and writing model folders: config.json, the weights and the tokenizer's files."""

import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...files import discard, publishing, spelled, write_file, write_json
from ..errors import ModelError, require_known_format
from .checkpoint import LAYOUT, Checkpoint, DamagedCheckpoint, list_checkpoints, step_of
from .json_file import read_json
from .peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Change, read_changes
from .tokenizer_files import read_tokenizer_files

FORMAT_VERSION = 1
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
GENERATION_CONFIG = "generation_config.json"
CODE = "code"  # the folder in which a run or an export keeps copies of the user's files

Shapes = Mapping[str, tuple[int, ...]]


class Description(NamedTuple):
    """All of a model folder but its weights."""

    family: str
    config: Mapping[str, Any]
    tokenizer_files: Mapping[str, bytes]
    generation_config: Mapping[str, Any]


class ModelFolder:
    """A folder, a checkpoint, a config file or a weights file, opened lazily: a tensor is read when it is asked for.

    A run that is not finished stands for its newest checkpoint, even if it holds the model of an earlier finish.
    """

    def __init__(self, path: Path) -> None:
        if (saved := list_checkpoints(path)) and not (_weight_files(path) and _is_finished(path, step_of(saved[-1]))):
            path = saved[-1]
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        if not _weight_files(path) and ((path / LAYOUT).is_file() or path in list_checkpoints(path.parent.parent)):
            self._open_checkpoint()
        self.home = folder = path if path.is_dir() else path.parent
        names_config = path.is_file() and path.suffix.lower() == ".json"
        config_file = path if names_config else folder / "config.json"
        self.config: dict[str, Any] = read_json(config_file) if config_file.is_file() else {}
        stamp = self.config.pop("longzoo", None) or {"format": FORMAT_VERSION}
        if not isinstance(stamp, dict) or not isinstance(stamp.get("format"), int | float):
            raise ModelError(f"{config_file}: the 'longzoo' key must hold the format's version, not {stamp!r}")
        require_known_format(path, "model", stamp["format"], FORMAT_VERSION)
        self.family: str | None = stamp.get("family")
        self.tokenizer_files = read_tokenizer_files(folder)
        self.generation_config = read_generation_config(folder)
        self.changes: dict[str, Change] = {}  # what a peft adapter does to the weights
        if not names_config:
            for file in _weight_files(path):
                self._open(file)

    def tensor(self, key: str) -> Tensor:
        return self._readers[key]()

    def code_hint(self) -> str:
        """Words to end an error about missing code with. The copies are only ever run at the user's request."""
        home = self.home.parent.parent if self.home.parent.name == "checkpoints" else self.home
        return f". There are copies in {home / CODE}" if any((home / CODE).glob("*.py")) else ""

    def adapt(self, folder: Path) -> None:
        """Have the weights read with the peft adapter in `folder` merged in."""
        file = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)
        if file is None:
            raise ModelError(
                f"{folder} has an {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS[0]}; add that, or remove the config"
            )
        self.changes = read_changes(folder, read_json(folder / ADAPTER_CONFIG), ModelFolder(file)._readers)

    def _open_checkpoint(self) -> None:
        checkpoint = Checkpoint(self.path)

        def verify(files: list[str]) -> None:
            try:
                checkpoint.verify(files)
            except DamagedCheckpoint as error:
                raise ModelError(f"{error}; name an earlier checkpoint of {self.path.parent}") from error

        def read(key: str) -> Tensor:
            verify(checkpoint.files)  # only now, as they are large and a plan does not need them
            return checkpoint.read(f"model/{key}")

        verify([name for name in checkpoint.files if not name.endswith(".distcp")])
        for key, shape in checkpoint.shapes("model/").items():
            self.shapes[key.removeprefix("model/")] = tuple(shape)
            self._readers[key.removeprefix("model/")] = partial(read, key.removeprefix("model/"))
        for key, adapter in checkpoint.adapters.items():
            self.shapes[key], self._readers[key] = self.shapes[adapter.weight], partial(adapter.merged, read)
            del self.shapes[adapter.A], self.shapes[adapter.B]

    def _open(self, file: Path) -> None:
        try:
            if file.suffix.lower() == ".safetensors":
                handle = safe_open(file, "pt")
                for key in handle.keys():  # noqa: SIM118 (not a dict)
                    self.shapes[key] = tuple(handle.get_slice(key).get_shape())
                    self._readers[key] = partial(handle.get_tensor, key)
                return
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except pickle.UnpicklingError as error:
            raise ModelError(f"{file} is damaged or holds objects other than tensors, so it is not opened") from error
        except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, MemoryError) as error:
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise ModelError(f"{file} does not fit in this process's memory; raise its limit") from error
            raise ModelError(f"{file} is missing, cut short or damaged ({error}); fetch or save it again") from error
        if not isinstance(tensors, Mapping) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise ModelError(f"{file} is not a state dict, which maps names to tensors")
        for key, tensor in tensors.items():
            self.shapes[key] = tuple(tensor.shape)
            self._readers[key] = tensor.detach


def _is_finished(run: Path, newest_step: int) -> bool:
    """Whether a run's model was saved after its newest checkpoint. A run.json of version 1 has only its length."""
    record = read_json(run / "run.json") if (run / "run.json").is_file() else {}
    return bool(record.get("finished", newest_step >= record.get("total_steps", 0)))


def _weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    for name in WEIGHT_FILES:
        if (path / name).is_file():
            if not name.endswith(".json"):
                return [path / name]
            return [path / shard for shard in sorted(set(read_json(path / name).get("weight_map", {}).values()))]
    return []


def read_generation_config(folder: Path) -> dict[str, Any]:
    return read_json(file) if (file := folder / GENERATION_CONFIG).is_file() else {}


def write_description(path: Path, description: Description) -> None:
    """config.json, which marks a folder as whole, comes last."""
    family, config, tokenizer_files, generation_config = description
    present, replaces = read_tokenizer_files(path), (path / "config.json").exists()
    changed = {name: content for name, content in tokenizer_files.items() if present.get(name) != content}
    if changed and replaces:  # what is left of the earlier model's tokenizer would be read
        discard(*(path / name for name in present.keys() - tokenizer_files.keys()))
    for name, content in changed.items():
        write_file(path / name, content)
    if generation_config and generation_config != read_generation_config(path):
        write_json(path / GENERATION_CONFIG, spelled(generation_config))
    elif replaces and not generation_config:
        discard(path / GENERATION_CONFIG)
    write_json(path / "config.json", spelled({**config, "longzoo": {"format": FORMAT_VERSION, "family": family}}))


def write_folder(folder: str | os.PathLike[str], description: Description, weights: Mapping[str, Tensor]) -> None:
    path = Path(folder)
    tensors = {key: weight.detach().cpu().contiguous() for key, weight in weights.items()}
    try:
        with publishing(path / "model.safetensors") as draft:
            save_file(tensors, draft, metadata={"format": "pt"})
        write_description(path, description)
        # safetensors creates private files; whoever may read the config may read the weights.
        (path / "model.safetensors").chmod((path / "config.json").stat().st_mode)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"could not save the model in {path}: {error}") from error
