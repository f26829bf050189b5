"""A run's checkpoints: publishing them atomically, keeping the newest few, and finding one to resume from."""

import contextvars
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from ...files import DRAFT, remove
from ...models.errors import ModelError
from ...models.formats.checkpoint import FROZEN, MANIFEST, Checkpoint, DamagedCheckpoint, list_checkpoints
from ...models.formats.folder import write_description
from ...models.limits import available_memory
from ...models.lora import stored_adapters
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from .checkpoint_files import open_checkpoint, write_checkpoint
from .engines import Engine
from .shards import local

Tensors = dict[str, Tensor]


def newest_checkpoint(run_folder: Path, ranks: Ranks) -> Checkpoint | None:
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
            ranks.say(f"warning: a checkpoint is damaged ({reason}). It is now {aside.name}; {folder.name} is intact")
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


class AsyncCheckpointer:
    """Writes one checkpoint at a time on another thread, from a copy in host memory, while training goes on."""

    def __init__(
        self, run_folder: Path, ranks: Ranks, engine: Engine, resumed: Checkpoint | None, sync_log: Callable[[], None]
    ) -> None:
        """`sync_log` puts the metrics on the disk. A checkpoint must never be newer than they are."""
        self._folder, self._ranks = run_folder, ranks.for_another_thread()
        self._engine, self._sync_log = engine, sync_log
        self._thread = ThreadPoolExecutor(1)
        self._latest: Future[Path] | None = None
        # A run with adapters writes its frozen weights once, beside its checkpoints. A trunk's lie in another folder.
        self._has_frozen_weights = resumed is not None and resumed.folder.parent.parent == run_folder

    def save(self, progress: dict[str, int], others: Tensors, keep: int) -> None:
        """Save the engine's state and `others`. If a machine has no room for the copy, training waits for the write."""
        self.wait()
        run, ranks, module = self._folder, self._ranks, self._engine.module
        tensors, description, adapters = self._engine.state() | others, module.description(), stored_adapters(module)
        frozen = {key: tensors.pop(key) for key in sorted(self._engine.frozen() & tensors.keys())} if adapters else {}
        writes_frozen, self._has_frozen_weights = bool(adapters) and not self._has_frozen_weights, True
        frozen = frozen if writes_frozen else {}
        size = sum(local(x).nbytes for x in (*tensors.values(), *frozen.values()))
        has_room = all(ranks.gather(2 * size * ranks.local_size < available_memory()))
        if has_room:
            tensors, frozen = ({key: x.to("cpu", copy=True) for key, x in own.items()} for own in (tensors, frozen))

        def describe(folder: Path) -> None:
            self._sync_log()
            write_description(folder, description)
            shutil.copyfile(run / "run.json", folder / "run.json")  # for a branch, wherever the checkpoint is moved

        def write(folder: Path) -> None:
            if writes_frozen:
                with ranks.publishing(run / FROZEN) as draft:
                    write_checkpoint(draft, frozen, {}, ranks)
            write_checkpoint(folder, tensors, progress, ranks, lambda: describe(folder), adapters)

        context = contextvars.copy_context()
        self._latest = self._thread.submit(context.run, publish_checkpoint, run, progress["step"], keep, ranks, write)
        if not has_room:
            self.wait()

    def has_failed(self) -> bool:
        return self._latest is not None and self._latest.done() and self._latest.exception() is not None

    def wait(self) -> Path | None:
        """The latest checkpoint, once it is written. Raises its error."""
        return self._latest.result() if self._latest else None

    def close(self) -> None:
        self._thread.shutdown()


def _holds_other_files(checkpoint: Path) -> bool:
    try:
        own = {MANIFEST, *Checkpoint(checkpoint).files}
    except ModelError:
        return True  # there is no telling
    files = (path.relative_to(checkpoint) for path in checkpoint.rglob("*") if not path.is_dir() or path.is_symlink())
    return any(str(path) not in own and not str(path).startswith(".") for path in files)
