"""A run folder's identity: run.json, and the lock that keeps a second run out."""

import contextlib
import dataclasses
import json
import platform
import uuid
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from ... import __version__
from ...files import adopt, claim
from ...models.errors import ModelError
from ...models.formats.folder import (
    GENERATION_CONFIG,
    WEIGHT_FILES,
    read_generation_config,
    read_json,
    read_tokenizer_files,
)
from ...utils.cli import flag
from ...utils.errors import UserError
from ...utils.metrics import last_line

if TYPE_CHECKING:
    from .recipe import Recipe

FORMAT_VERSION = 1
_KEYS = {"format", "script", "settings", "model", "data", "id"}


def read_record(folder: Path) -> dict[str, Any] | None:
    """The run.json of a run that has made an update. Before that, there is nothing to keep."""
    metrics = folder / "metrics.jsonl"
    started = (metrics.is_file() and metrics.stat().st_size) or any(folder.glob("checkpoints/step-*"))
    if not started or not (folder / "run.json").is_file():
        return None
    record = read_json(folder / "run.json")
    if not record.keys() >= _KEYS:
        raise UserError(f"{folder / 'run.json'} is not a longzoo run's; choose another --output-dir")
    if record["format"] > FORMAT_VERSION:
        raise UserError(f"{folder} has run format {record['format']}, from a newer longzoo; upgrade to resume it")
    return record


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a killed run never blocks its own restart."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--output-dir {folder} cannot be made a folder: {error.strerror}") from error
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise UserError(
            f"another run is writing to {folder}; stop it or choose another --output-dir. "
            f"If none is, on any machine, delete {lock.lock_file}"
        ) from None
    try:
        yield
    finally:
        lock.release()


def describe_run(recipe: "Recipe[Any]") -> dict[str, Any]:
    """What run.json will hold. Refuses a folder that belongs to a different run, naming what differs."""
    folder, model = recipe.settings.folder, recipe.plan.model
    record: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "script": recipe.name,
        "settings": dataclasses.asdict(recipe.settings),
        "model": {"family": model.family, **dataclasses.asdict(model.config)},
        "data": {"tokenizer": recipe.tokenizer.fingerprint, **recipe.fingerprints()},
        "total_steps": recipe.total_steps,
        "world_size": recipe.ranks.world_size,
        "versions": {"longzoo": __version__, "python": platform.python_version()}
        | {package: metadata.version(package) for package in ("torch", "numpy")},
    }
    record = json.loads(json.dumps(record, default=str))
    earlier = read_record(folder)
    if earlier is None:
        taken = [name for name in ("config.json", *WEIGHT_FILES) if (folder / name).exists()]
        if not (folder / "run.json").exists():
            taken += [name for name in ("metrics.jsonl", "checkpoints") if (folder / name).exists()]
        # Any part of another tokenizer would be read as the model's.
        taken += [
            name for name, text in read_tokenizer_files(folder).items() if text != model.tokenizer_files.get(name)
        ]
        if taken:
            raise UserError(
                f"{folder} holds {taken[0]} from something other than this run; choose another --output-dir"
            )
        return {**record, "id": uuid.uuid4().hex[:12]}
    if differences := _differences(earlier, record, recipe.settings.free):
        raise UserError(
            f"{folder} holds a different run: {'; '.join(differences)}.\n"
            "Repeat its command to resume it, or choose another --output-dir."
        )
    return {**record, "id": earlier["id"]}


def claim_outputs(recipe: "Recipe[Any]") -> None:
    """Refuse now, and not after the training, to write over somebody else's file."""
    folder, own = recipe.settings.folder, recipe.plan.model.tokenizer_files
    names = ["run.json", "metrics.jsonl", "loss.png", "config.json", "model.safetensors"]
    names += [name for name, text in read_tokenizer_files(folder).items() if own.get(name, text) != text]
    files = [*(folder / name for name in names), *recipe.outputs()]
    with contextlib.suppress(FileNotFoundError, ModelError):
        if read_json(files[0]).keys() >= _KEYS:
            adopt(*files, *folder.glob("*.png"))  # a recipe need not name its plots
    differs = read_generation_config(folder) != recipe.plan.model.generation_config
    claim(*files, folder / GENERATION_CONFIG if differs else None)
    recipe.tracker.claim_loss_file([*files, *recipe.settings.named_files])


def refuse_lesser_model(recipe: "Recipe[Any]", step: int) -> None:
    """A finished model gives way only to one that goes on from a checkpoint to at least as many steps."""
    folder, record = recipe.settings.folder, read_record(recipe.settings.folder)
    if record is None or not (folder / "model.safetensors").exists():
        return
    logged = last_line(folder)[0].get("step", 0)
    if not step or recipe.total_steps < logged == record["total_steps"]:
        raise UserError(
            f"{folder} holds a finished model, but not its last checkpoint, and training again would replace it. "
            "Choose another --output-dir; the model can be that run's starting point"
        )


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], free: frozenset[str]) -> list[str]:
    if old["script"] != new["script"]:
        return [f"it was made by {old['script']}, not {new['script']}"]

    def changed(part: str) -> list[tuple[str, Any, Any]]:
        # A key that only one side has comes from another release, whose default keeps the earlier behaviour.
        return [(key, was, new[part][key]) for key, was in old[part].items() if new[part].get(key, was) != was]

    settings = [f"{flag(key)} was {was}, now {now}" for key, was, now in changed("settings") if key not in free]
    model = [f"the model's {key} was {was}, now {now}" for key, was, now in changed("model")]
    # A run on token ids is the same with and without a tokenizer, which may be within reach on one day only.
    data = [f"the {key} has changed" for key, was, now in changed("data") if "none" not in (was, now)]
    return settings + data + ([] if settings else model)
