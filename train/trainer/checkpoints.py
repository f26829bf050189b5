"""A run's checkpoints: publishing them atomically, keeping the newest few, and finding one to resume from."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from ...files import DRAFT, remove
from ...models.errors import ModelError
from ...models.formats.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint, list_checkpoints
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from .checkpoint import open_checkpoint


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


def _holds_other_files(checkpoint: Path) -> bool:
    try:
        own = {MANIFEST, *Checkpoint(checkpoint).files}
    except ModelError:
        return True  # there is no telling
    return any(path.name not in own and not path.name.startswith(".") for path in checkpoint.iterdir())
