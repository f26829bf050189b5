"""What ranks do together with one checkpoint: write it, and check it. models/formats/checkpoint.py reads it."""

from collections.abc import Mapping
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from ...models.base import LanguageModel
from ...models.formats.checkpoint import Checkpoint, crc32, without_ranks, write_manifest
from ...models.formats.folder import write_description
from ...utils.ranks import Ranks


def open_checkpoint(folder: Path, ranks: Ranks) -> Checkpoint:
    """Checks every file, the ranks sharing the work."""
    checkpoint = ranks.on_main(lambda: Checkpoint(folder))
    ranks.each(lambda: checkpoint.verify(checkpoint.files[ranks.rank :: ranks.world_size]))
    return checkpoint


def write_checkpoint(
    folder: Path, tensors: dict[str, Tensor], model: LanguageModel, progress: Mapping[str, int], ranks: Ranks
) -> None:
    """All ranks write their tensors into `folder`, which the caller then publishes. Raises OSError on all or none."""
    try:
        with without_ranks():
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), no_dist=ranks.world_size == 1)  # type: ignore[attr-defined,unused-ignore]
    except dcp.CheckpointException as failure:  # type: ignore[attr-defined,unused-ignore]
        error = next(iter(failure.failures.values()))[0]
        raise OSError(str(error.__context__ if isinstance(error.__context__, OSError) else error)) from None

    def describe() -> list[str]:
        write_description(folder, model.description())
        return sorted(file.name for file in folder.iterdir())

    own = ranks.on_main(describe)[ranks.rank :: ranks.world_size]
    parts = ranks.each(lambda: {name: crc32(folder / name) for name in own})
    ranks.on_main(lambda: write_manifest(folder, progress, {name: part[name] for part in parts for name in part}))
