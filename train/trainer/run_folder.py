"""A run's folder: its lock, its record, its copy of the user's code, and the care that nothing in it is overwritten."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...files import adopt, claim, spelled, write_file, write_json
from ...models.base import LanguageModel
from ...models.errors import ModelError
from ...models.formats.checkpoint import FROZEN
from ...models.formats.folder import CODE, GENERATION_CONFIG, WEIGHT_FILES, read_generation_config
from ...models.formats.json_file import read_json
from ...models.formats.tokenizer_files import read_tokenizer_files
from ...utils.errors import UserError
from ...utils.flags import declarations
from ...utils.metrics import last_line
from ...utils.plots import plots_in
from ...utils.run_record import UNKNOWN, Record, is_record, read_record
from ..config.settings import TrainSettings
from .finished_model import refuse_changed_model
from .identity import changed_settings, changes, differences, edits

_SOFTWARE = ("versions", "git_commit", "project_commit")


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


def refuse_other_contents(record: Record, settings: TrainSettings, model: LanguageModel) -> None:
    """The folder must hold this very run, or nothing that a run would write. The error names what differs."""
    folder = settings.folder
    if (earlier := read_record(folder)) is None:
        taken = [name for name in ("config.json", *WEIGHT_FILES) if (folder / name).exists()]
        if not (folder / "run.json").exists():
            taken += [name for name in ("metrics.jsonl", "checkpoints", FROZEN) if (folder / name).exists()]
        # Any part of another tokenizer would be read as the model's.
        tokenizer_files = read_tokenizer_files(folder)
        taken += [name for name, text in tokenizer_files.items() if text != model.tokenizer_files.get(name)]
        if taken:
            raise UserError(
                f"{folder} holds {taken[0]} from something other than this run; choose another --output-dir"
            )
    elif found := differences(earlier, record, settings):
        raise UserError(
            f"{folder} holds a different run: {'; '.join(found)}.\n"
            "To resume it, leave out what differs. For a new run, choose another --output-dir."
        )
    elif (files := edits(earlier, record)) and not settings.accept_edits:
        raise UserError(
            f"{folder} holds a run of other code: {', '.join(files)} changed, was added or is no longer imported.\n"
            f"Choose another --output-dir, or give --accept-edits if the results stay the same. "
            f"The run's own copies are in {folder / CODE}."
        )


def continue_record(record: Record, settings: TrainSettings, step: int) -> Record:
    """What run.json is to hold, when the command that `record` describes goes on from `step`.

    What the run began with stays, and `history` says what was changed at which step. A command that has no update left
    to make leaves the settings as they were, since nothing was trained with its own.
    """
    if (earlier := read_record(settings.folder)) is None:
        return record | {"id": uuid.uuid4().hex[:12], "history": [], "finished": False}
    changed = {"code": (earlier["code"], record["code"])} if edits(earlier, record) else {}
    if step == record["total_steps"] == earlier["total_steps"]:
        if "decay_steps" in changed_settings(earlier, settings):
            raise UserError(
                f"{settings.folder} has made all its updates, so --decay-steps would change nothing. "
                "Raise --max-steps, or give --branch-from one of its checkpoints and another --output-dir"
            )
        record = earlier | {"code": record["code"]} if changed else earlier
    else:
        declared = declarations(type(settings))
        for name, both in changed_settings(earlier, settings).items():
            if declared[name].kept_by != "none" or name == "device":
                changed[name] = both
        changed |= changes({key: earlier.get(key) for key in ("total_steps", "world_size")}, record)
        if earlier["code"] == UNKNOWN and record["code"]:  # its code is known from this step on
            changed["code"] = (UNKNOWN, record["code"])
        first, software = ({key: own.get(key) for key in _SOFTWARE} for own in (earlier, record))
        later = earlier.get("resumed_with", [])
        record = record | first | {"id": earlier["id"], "start": earlier["start"], "finished": False}
        record["resumed_with"] = later if software in (first, *later) else [*later, software]
    return record | {"history": _extend_history(earlier["history"], step, changed)}


def _extend_history(history: list[Record], step: int, changed: Mapping[str, Any]) -> list[Record]:
    """`history` with an entry for what is `changed` at `step`, as pairs of the old and the new value.

    An earlier resume from this step or a later one has saved no update. Its entry is therefore merged into the new one,
    and a change that is now undone leaves no trace.
    """
    net = {name: list(both) for name, both in changed.items()}
    for entry in reversed(history):
        if entry["step"] >= step:
            for name, (was, then) in entry["changed"].items():
                net[name] = [was, net[name][1] if name in net else then]
    net = {name: both for name, both in net.items() if both[0] != both[1]}
    kept = [entry for entry in history if entry["step"] < step]
    return [*kept, {"step": step, "changed": net}] if net and step else kept


def write_record(folder: Path, record: Record) -> None:
    write_json(folder / "run.json", spelled(record))


def keep_code(folder: Path, record: Record, sources: Mapping[str, bytes]) -> None:
    """Copy the user's files into the run. Edits that were accepted later go beside the first copies, by their step."""
    steps = [entry["step"] for entry in record["history"] if "code" in entry["changed"]]
    home = folder / CODE / (f"from-step-{steps[-1]}" if steps else "")
    for name, content in sources.items():
        if record["code"] != UNKNOWN and not ((home / name).is_file() and (home / name).read_bytes() == content):
            write_file(home / name, content)


def claim_outputs(folder: Path, model: LanguageModel, others: Sequence[Path]) -> list[Path]:
    """Refuse now, and not after the training, to write over somebody else's file. Returns all of the run's files."""
    names = ["run.json", "metrics.jsonl", "config.json", "model.safetensors"]
    names += [
        name for name, text in read_tokenizer_files(folder).items() if model.tokenizer_files.get(name, text) != text
    ]
    files = [*(folder / name for name in names), *others]
    refuse_changed_model(folder)
    with contextlib.suppress(FileNotFoundError, ModelError):
        if is_record(read_json(folder / "run.json")):
            adopt(*files, *plots_in(folder))  # a recipe need not name its plots
    differs = read_generation_config(folder) != model.generation_config
    claim(*files, folder / GENERATION_CONFIG if differs else None)
    return files


def refuse_lesser_model(folder: Path, step: int, total_steps: int) -> None:
    """A finished model gives way only to one that goes on from a checkpoint, at `step`, to at least as many steps."""
    if (record := read_record(folder)) is None or not (folder / "model.safetensors").exists():
        return
    logged = last_line(folder)[0].get("step", 0)
    if not step or total_steps < logged == record["total_steps"]:
        raise UserError(
            f"{folder} holds a finished model, but not its last checkpoint, and training again would replace it. "
            "Choose another --output-dir; the model can be that run's starting point"
        )
