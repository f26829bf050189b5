"""A run's checkpoints: publishing them atomically, keeping the newest few, and finding one to resume from."""

import contextvars
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from torch import Tensor

from ...files import DRAFT, remove
from ...models.errors import ModelError
from ...models.formats.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint, list_checkpoints
from ...models.limits import available_memory
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from .checkpoint import open_checkpoint
from .shards import local

Tensors = dict[str, Tensor]


def newest_checkpoint(run_folder: Path, ranks: Ranks, say: Callable[[str], None]) -> Checkpoint | None:
    """The newest checkpoint that is whole. Damaged ones after it are set aside, never deleted."""
    damaged: dict[Path, str] = {}
    for folder in reversed(ranks.on_main(lambda: list_checkpoints(run_folder))):
        try:
            checkpoint = open_checkpoint(folder, ranks)
        except DamagedCheckpoint as error:
            damaged[folder] = str(error)
            continue
        for bad, reason in damaged.items():
            aside = bad.with_name(f"damaged-{bad.name}-{time.strftime('%Y%m%dT%H%M%S')}")
            ranks.on_main(lambda bad=bad, aside=aside: bad.rename(aside))  # type: ignore[misc]
            say(f"warning: a checkpoint is damaged ({reason}). It is now {aside.name}; {folder.name} is intact")
        return checkpoint
    if damaged:
        raise UserError(
            f"every checkpoint is damaged ({next(iter(damaged.values()))}); "
            f"restore one, or move {run_folder / 'checkpoints'} away to start again"
        )
    return None


def publish_checkpoint(run_folder: Path, step: int, keep: int, ranks: Ranks, write: Callable[[Path], None]) -> Path:
    """Have `write` fill a hidden folder, rename that into place, and only then drop the oldest checkpoints."""
    home = run_folder / "checkpoints"
    final = home / f"step-{step:08d}"

    def prune() -> None:
        for old in list_checkpoints(run_folder)[:-keep] if keep else []:
            if not _holds_other_files(old):
                remove(old.rename(home / f"{DRAFT}old"))  # so that no half-deleted checkpoint is ever visible

    try:
        ranks.on_main(lambda: remove(*home.glob(".partial*")))  # of a run that was killed
        with ranks.publishing(final) as draft:
            write(draft)
    except (OSError, ModelError) as error:
        free = shutil.disk_usage(run_folder).free / 1e6
        older = list_checkpoints(run_folder)
        kept = f"Nothing older is lost: {older[-1]} is intact" if older else "There is no older checkpoint"
        raise UserError(
            f"could not save step {step}, with {free:,.0f} MB free on the disk ({error}).\n"
            f"{kept}. Make room, then run the same command again."
        ) from error
    ranks.on_main(prune)
    return final


class Publisher:
    """Publishes one checkpoint at a time, from a copy in host memory, while training goes on."""

    def __init__(self, run_folder: Path, ranks: Ranks) -> None:
        self._folder, self._ranks = run_folder, ranks.aside()
        self._thread, self._latest = ThreadPoolExecutor(1), list[Future[Path]]()

    def start(self, step: int, keep: int, tensors: Tensors, write: Callable[[Tensors, Ranks, Path], None]) -> None:
        """If a machine has no room for the copy, training waits."""
        self.wait()
        ranks, size = self._ranks, sum(local(x).nbytes for x in tensors.values())
        has_room = all(ranks.gather(2 * size * ranks.local_size < available_memory()))
        staged = {key: x.to("cpu", copy=True) for key, x in tensors.items()} if has_room else tensors
        publish = partial(publish_checkpoint, self._folder, step, keep, ranks, partial(write, staged, ranks))
        self._latest = [self._thread.submit(contextvars.copy_context().run, publish)]
        if not has_room:
            self.wait()

    def has_failed(self) -> bool:
        return any(job.done() and job.exception() for job in self._latest)

    def wait(self) -> Path | None:
        """The latest checkpoint, or its error."""
        return self._latest[0].result() if self._latest else None

    def close(self) -> None:
        self._thread.shutdown()


def _holds_other_files(checkpoint: Path) -> bool:
    try:
        own = {MANIFEST, *Checkpoint(checkpoint).files}
    except ModelError:
        return True  # there is no telling
    files = (path.relative_to(checkpoint) for path in checkpoint.rglob("*") if not path.is_dir() or path.is_symlink())
    return any(str(path) not in own and not str(path).startswith(".") for path in files)
