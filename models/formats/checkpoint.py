"""Reading a checkpoint: torch.distributed.checkpoint's files, a model's config and tokenizer, and a manifest."""

import contextlib
import dataclasses
import json
import pickle
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...files import write_json
from ..errors import ModelError, require_known_format

FORMAT_VERSION = 2  # which adds adapters. A checkpoint without them is still written as version 1
MANIFEST, LAYOUT = "manifest.json", ".metadata"
FROZEN = "frozen-weights"  # of a run with adapters: a folder like a checkpoint, which all its checkpoints draw on
_TO_FROZEN = f"../../{FROZEN}/"


class DamagedCheckpoint(ModelError):
    """Files are missing, cut short or altered."""


class StoredAdapter(NamedTuple):
    """The names of a frozen weight and of LoRA's two factors."""

    weight: str
    A: str
    B: str
    scale: float

    def merged(self, read: Callable[[str], Tensor]) -> Tensor:
        weight = read(self.weight)
        add_product = weight.addmm if weight.dim() == 2 else weight.baddbmm  # experts have an adapter each
        return add_product(read(self.B), read(self.A), alpha=self.scale)


class Checkpoint:
    """A finished checkpoint, whichever engine and however many ranks saved it. `verify` a file before using it."""

    def __init__(self, folder: Path) -> None:
        self.folder, manifest = folder, _read_manifest(folder)
        self.progress: dict[str, int] = manifest["progress"]
        self.files = sorted(manifest["files"])
        self.checksums: dict[str, int] = manifest["files"]
        self.adapters = {name: StoredAdapter(**parts) for name, parts in manifest.get("adapters", {}).items()}
        self._unverified = dict(self.checksums)

    def verify(self, files: Iterable[str]) -> None:
        for name in filter(self._unverified.__contains__, files):
            if not (self.folder / name).is_file() or crc32(self.folder / name) != self._unverified[name]:
                why = ", and a checkpoint of adapters needs it" if name.startswith(_TO_FROZEN) else ""
                raise DamagedCheckpoint(f"{self.folder / name} is missing, cut short or altered{why}")
            del self._unverified[name]

    def shapes(self, prefix: str) -> dict[str, torch.Size]:
        return {key: entry.size for key, entry in self._layout.state_dict_metadata.items() if key.startswith(prefix)}

    def forget(self, *prefixes: str) -> None:
        """Read on as though it lacked the tensors whose keys start so."""
        for prefix in prefixes:
            for key in self.shapes(prefix):
                del self._layout.state_dict_metadata[key]

    def empty(self, key: str) -> Tensor:
        entry = self._layout.state_dict_metadata[key]
        return torch.empty(entry.size, dtype=entry.properties.dtype)

    def read(self, key: str) -> Tensor:
        tensor = self.empty(key)
        self.read_into({key: tensor})
        return tensor

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill tensors or shards in place. Ranks read on their own, whatever their number was when saving."""
        from torch.distributed.checkpoint import filesystem, state_dict_loader  # slow to import

        reader: Any = filesystem.FileSystemReader(self.folder)
        reader.read_metadata = lambda *_, **__: self._layout  # its own would unpickle anything
        with without_ranks():
            state_dict_loader.load(dict(tensors), storage_reader=reader, no_dist=True)

    @cached_property
    def _layout(self) -> Any:
        layout = _read_layout(self.folder)
        if self.adapters:
            frozen = _read_layout(self.folder / _TO_FROZEN)
            layout.state_dict_metadata |= frozen.state_dict_metadata
            for index, place in frozen.storage_data.items():
                layout.storage_data[index] = dataclasses.replace(place, relative_path=_TO_FROZEN + place.relative_path)
        return layout


def _read_layout(folder: Path) -> Any:
    try:
        with (folder / LAYOUT).open("rb") as file:
            return _MetadataUnpickler(file).load()
    except pickle.UnpicklingError as error:
        raise ModelError(f"{folder / LAYOUT} is not a checkpoint's layout, so it is not opened: {error}") from None


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run_folder: Path) -> list[Path]:
    """A run's published checkpoints, oldest first."""
    found = [path for path in (run_folder / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of)


def write_manifest(
    folder: Path, progress: Mapping[str, int], checksums: Mapping[str, int], adapters: Mapping[str, StoredAdapter]
) -> None:
    manifest: dict[str, Any] = {"format": 1, "progress": dict(progress), "files": dict(checksums)}
    if adapters:
        manifest |= {"format": 2, "adapters": {name: adapter._asdict() for name, adapter in adapters.items()}}
        manifest["files"] |= {_TO_FROZEN + name: crc for name, crc in Checkpoint(folder / _TO_FROZEN).checksums.items()}
    write_json(folder / MANIFEST, {**manifest, "crc32": _digest(manifest)})


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest["format"]) <= FORMAT_VERSION and manifest.pop("crc32") != _digest(manifest):
            raise ValueError
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{folder / MANIFEST} is missing or damaged") from error
    require_known_format(folder, "checkpoint", version, FORMAT_VERSION)
    return manifest


class _MetadataUnpickler(pickle.Unpickler):
    """Builds the classes that describe a checkpoint's layout, and nothing else."""

    _ALLOWED = {  # noqa: RUF012
        "torch.distributed.checkpoint.metadata": {"Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"}
        | {"TensorStorageMetadata", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"},
        "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
        "torch.serialization": {"_get_layout"},
        "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    }

    def find_class(self, module: str, name: str) -> Any:
        if name in ("PosixPath", "WindowsPath") and module.partition(".")[0] == "pathlib":
            return Path
        if name not in self._ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


@contextlib.contextmanager
def without_ranks() -> Iterator[None]:
    """Silences the warning that a lone process saves or loads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield


def crc32(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


def _digest(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
