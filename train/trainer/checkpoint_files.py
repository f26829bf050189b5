"""What ranks do together with one checkpoint: write it, and check it. models/formats/checkpoint.py reads it."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from ...models.formats.checkpoint import Checkpoint, StoredAdapter, crc32, without_ranks, write_manifest
from ...utils.ranks import Ranks


def open_checkpoint(folder: Path, ranks: Ranks) -> Checkpoint:
    """Checks every file, the ranks sharing the work."""
    checkpoint = ranks.on_main(lambda: Checkpoint(folder))
    ranks.each(lambda: checkpoint.verify(checkpoint.files[ranks.rank :: ranks.world_size]))
    return checkpoint


def write_checkpoint(
    folder: Path,
    tensors: dict[str, Tensor],
    progress: Mapping[str, int],
    ranks: Ranks,
    describe: Callable[[], object] = lambda: None,
    adapters: Mapping[str, StoredAdapter] | None = None,
) -> None:
    """All ranks write their tensors into `folder`, which the caller then publishes. Raises OSError on all or none.

    `describe` runs on rank 0, and adds the other files.
    """
    try:
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # type: ignore[attr-defined,unused-ignore]
        with without_ranks():
            dcp.save(tensors, storage_writer=writer, process_group=ranks.group, no_dist=ranks.world_size == 1)  # type: ignore[attr-defined,unused-ignore]
    except dcp.CheckpointException as failure:  # type: ignore[attr-defined,unused-ignore]
        error = next(iter(failure.failures.values()))[0]
        raise OSError(str(error.__context__ if isinstance(error.__context__, OSError) else error)) from None

    ranks.on_main(describe)
    names = ranks.on_main(lambda: sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()))
    own = names[ranks.rank :: ranks.world_size]
    checksums = {
        name: crc for part in ranks.each(lambda: {n: crc32(folder / n) for n in own}) for name, crc in part.items()
    }
    ranks.on_main(lambda: write_manifest(folder, progress, checksums, adapters or {}))
