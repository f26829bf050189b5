"""A run folder's identity: run.json, and the lock that keeps a second run out."""

import contextlib
import dataclasses
import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from ...files import adopt, claim
from ...models.errors import ModelError
from ...models.formats.checkpoint import FROZEN
from ...models.formats.folder import GENERATION_CONFIG, WEIGHT_FILES, read_generation_config, read_json
from ...models.formats.tokenizer_files import read_tokenizer_files
from ...utils.cli import flag
from ...utils.errors import UserError
from ...utils.finished_model import refuse_changed_model
from ...utils.metrics import last_line
from ...utils.plots import plot_files, plots_in
from .provenance import describe_code

if TYPE_CHECKING:
    from .recipe import Recipe

FORMAT_VERSION = 1
_KEYS = {"format", "script", "settings", "model", "data", "id"}
# What every run did before there was a choice.
_UNRECORDED = dict(
    keep_repeats=True, loss_masks=False, data_weights=[], optimizer="adamw", lora_rank=None, branch_from=None,
    zero_first_piece=False, primer_jitter=0,
)  # fmt: skip


def read_record(folder: Path) -> dict[str, Any] | None:
    """The run.json of a run that has made an update. Before that, there is nothing to keep."""
    metrics = folder / "metrics.jsonl"
    started = (metrics.is_file() and metrics.stat().st_size) or any(folder.glob("checkpoints/step-*"))
    if not started or not (folder / "run.json").is_file():
        return None
    if not is_record(read_json(folder / "run.json")):
        raise UserError(f"{folder / 'run.json'} is not a longzoo run's; choose another --output-dir")
    return read_run_file(folder / "run.json")


def is_record(values: Mapping[str, Any]) -> bool:
    return values.keys() >= _KEYS


def read_run_file(file: Path, script: str | None = None) -> dict[str, Any]:
    """A run.json, which must be of `script` if that is named."""
    if not is_record(record := read_json(file)):
        raise UserError(f"{file} is not a longzoo run's")
    if record["format"] > FORMAT_VERSION:
        raise UserError(f"{file.parent} has run format {record['format']}, from a newer longzoo; upgrade to open it")
    if script not in (None, record["script"]):
        raise UserError(f"{file} is of a run of {record['script']}, not of {script}; use that script")
    return {**record, "settings": _UNRECORDED | record["settings"]}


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


def describe_run(recipe: "Recipe[Any]", trunk: Mapping[str, Any] | None) -> dict[str, Any]:
    """What run.json will hold. Refuses a folder that belongs to a different run, naming what differs."""
    folder, model = recipe.settings.folder, recipe.plan.model
    record: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "script": recipe.name,
        "settings": dataclasses.asdict(recipe.settings),
        "model": {"family": model.family, **dataclasses.asdict(model.config)},
        "data": {"tokenizer": recipe.tokenizer.identity["fingerprint"], **recipe.fingerprints()},
        "total_steps": recipe.total_steps,
        "world_size": recipe.ranks.world_size,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trained_parameters": sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        "trunk": trunk,
        **(code := describe_code()),
    }
    record = json.loads(json.dumps(record, default=str))
    earlier = read_record(folder)
    if earlier is None:
        taken = [name for name in ("config.json", *WEIGHT_FILES) if (folder / name).exists()]
        if not (folder / "run.json").exists():
            taken += [name for name in ("metrics.jsonl", "checkpoints", FROZEN) if (folder / name).exists()]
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
    first, later = {key: earlier.get(key) for key in code}, earlier.get("resumed_with", [])
    later += [code] * (code not in (first, *later))
    return {**record, **first, "resumed_with": later, "id": earlier["id"]}


def claim_outputs(recipe: "Recipe[Any]") -> None:
    """Refuse now, and not after the training, to write over somebody else's file."""
    folder, own = recipe.settings.folder, recipe.plan.model.tokenizer_files
    names = ["run.json", "metrics.jsonl", "config.json", "model.safetensors"]
    names += [name for name, text in read_tokenizer_files(folder).items() if own.get(name, text) != text]
    files = [*(folder / name for name in names), *plot_files(recipe.tracker.picture), *recipe.outputs()]
    refuse_changed_model(folder)
    with contextlib.suppress(FileNotFoundError, ModelError):
        if is_record(read_json(files[0])):
            adopt(*files, *plots_in(folder))  # a recipe need not name its plots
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

    settings, model, data = (changes(old[part], new[part]).items() for part in ("settings", "model", "data"))
    flags = [f"{flag(key)} was {was}, now {now}" for key, (was, now) in settings if key not in free]
    sizes = [f"the model's {key} was {was}, now {now}" for key, (was, now) in model]
    # A run on token ids is the same with and without a tokenizer, which may be within reach on one day only.
    return flags + [f"the {key} has changed" for key, both in data if "none" not in both] + ([] if flags else sizes)


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """A key that only one side has comes from another release, whose default keeps the earlier behaviour."""
    return {key: (was, new[key]) for key, was in old.items() if new.get(key, was) != was}
