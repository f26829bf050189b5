"""One checkpoint: torch.distributed.checkpoint's files, a model's config and tokenizer, and a manifest."""

import contextlib
import json
import pickle
import warnings
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from ...files import write_json
from ...models.base import LanguageModel
from ...models.formats.folder import write_description
from ...models.loading import plan_model
from ...utils.errors import UserError
from ...utils.ranks import Ranks

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(UserError):
    """Files are missing, cut short or altered."""


class Checkpoint:
    """A finished checkpoint folder. Opening it checks every file, the ranks sharing the work."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder = folder
        manifest = ranks.on_main(self._read_manifest)
        self.progress: dict[str, int] = manifest["progress"]
        own = sorted(manifest["files"].items())[ranks.rank :: ranks.world_size]
        ranks.each(lambda: self._verify(dict(own)))

    def shapes(self, prefix: str) -> dict[str, torch.Size]:
        return {key: entry.size for key, entry in self._entries.items() if key.startswith(prefix)}

    def empty(self, key: str) -> Tensor:
        return torch.empty(self._entries[key].size, dtype=self._entries[key].properties.dtype)

    def read(self, key: str) -> Tensor:
        tensor = self.empty(key)
        self.read_into({key: tensor})
        return tensor

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill tensors or shards in place. Ranks read on their own, whatever their number was when saving."""
        with _quiet():
            dcp.load(dict(tensors), storage_reader=self._reader, no_dist=True)  # type: ignore[attr-defined,unused-ignore]

    @cached_property
    def _reader(self) -> "_Reader":
        return _Reader(self.folder)

    @cached_property
    def _entries(self) -> dict[str, TensorStorageMetadata]:
        entries = self._reader.read_metadata().state_dict_metadata
        if not all(isinstance(entry, TensorStorageMetadata) for entry in entries.values()):
            raise DamagedCheckpoint(f"{self.folder} holds objects other than tensors")
        return entries  # type: ignore[return-value]

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads((self.folder / MANIFEST).read_bytes())
            if (version := manifest["format"]) <= FORMAT_VERSION and manifest.pop("crc32") != _digest(manifest):
                raise ValueError
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{self.folder / MANIFEST} is missing or damaged") from error
        if version > FORMAT_VERSION:
            raise UserError(f"{self.folder} has checkpoint format {version}, from a newer longzoo; upgrade to open it")
        return manifest

    def _verify(self, files: Mapping[str, int]) -> None:
        for name, expected in files.items():
            if not (self.folder / name).is_file() or _crc32(self.folder / name) != expected:
                raise DamagedCheckpoint(f"{self.folder / name} is missing, cut short or altered")


def write_checkpoint(
    folder: Path, tensors: dict[str, Tensor], model: LanguageModel, progress: Mapping[str, int], ranks: Ranks
) -> None:
    """All ranks write their tensors into `folder`, which the caller then publishes. Raises OSError on all or none."""
    try:
        with _quiet():
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), no_dist=ranks.world_size == 1)  # type: ignore[attr-defined,unused-ignore]
    except dcp.CheckpointException as failure:  # type: ignore[attr-defined,unused-ignore]
        error = next(iter(failure.failures.values()))[0]
        raise OSError(str(error.__context__ if isinstance(error.__context__, OSError) else error)) from None

    def describe() -> list[str]:
        write_description(folder, model.family, model.export_config(), model.tokenizer_files)
        return sorted(file.name for file in folder.iterdir())

    own = ranks.on_main(describe)[ranks.rank :: ranks.world_size]
    parts = ranks.each(lambda: {name: _crc32(folder / name) for name in own})
    manifest = {"format": FORMAT_VERSION, "progress": dict(progress), "files": {k: p[k] for p in parts for k in p}}
    ranks.on_main(lambda: write_json(folder / MANIFEST, {**manifest, "crc32": _digest(manifest)}))


def read_model(folder: Path) -> LanguageModel:
    """The whole model in a checkpoint, whichever engine and however many ranks saved it."""
    checkpoint, plan = Checkpoint(Path(folder), Ranks()), plan_model(folder, weights=False)
    return plan.build(lambda name: checkpoint.read(f"model/{plan.model.stored_name(name)}"))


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


class _Reader(dcp.FileSystemReader):  # type: ignore[name-defined,misc,unused-ignore]
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self._metadata: Metadata = _MetadataUnpickler(file).load()
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{folder / '.metadata'} is not a checkpoint's layout, so it is not opened: {error}"
            ) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield


def _crc32(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


def _digest(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
