"""Reading run.json, the record of what a run is. An earlier release's record is migrated here, and nowhere else."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..models.formats.checkpoint import list_checkpoints
from ..models.formats.json_file import read_json
from .errors import UserError
from .metrics import last_line

FORMAT_VERSION = 2
UNKNOWN = "unknown"  # in place of a digest that a record of version 1 lacks
_KEYS = {"format", "script", "settings", "model", "data", "id"}

Record = dict[str, Any]


def is_record(values: Mapping[str, Any]) -> bool:
    return values.keys() >= _KEYS


def read_record(folder: Path) -> Record | None:
    """The record of a run that has made an update. Before that there is nothing to keep, and the folder is free."""
    file = folder / "run.json"
    if not file.is_file() or not (last_line(folder)[0].get("step") or list_checkpoints(folder)):
        return None
    if not is_record(read_json(file)):
        raise UserError(f"{file} is not a longzoo run's; choose another --output-dir")
    return read_run_file(file)


def read_run_file(file: Path, script: str | None = None) -> Record:
    """A run.json in today's format. It must be of `script`, if that is named."""
    if not is_record(record := read_json(file)):
        raise UserError(f"{file} is not a longzoo run's")
    if record["format"] > FORMAT_VERSION:
        raise UserError(f"{file.parent} has run format {record['format']}, from a newer longzoo; upgrade to open it")
    if script not in (None, record["script"]):
        raise UserError(f"{file} is of a run of {record['script']}, not of {script}; use that script")
    return _from_version_1(record) if record["format"] == 1 else record


def training_settings(folder: Path) -> dict[str, Any]:
    """Those of a run folder. Any other folder has none."""
    file = folder / "run.json"
    return read_run_file(file)["settings"] if file.is_file() and is_record(read_json(file)) else {}


def digest(value: Any) -> str:
    """Of bytes, or of anything that JSON can hold."""
    content = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:32]


def _from_version_1(record: Record) -> Record:
    """Say in today's settings what the run did, so that it resumes with the same losses."""
    model, trunk = record["model"], record.get("trunk")
    # The earliest records lack these settings, and this is what every run did before there was a choice.
    settings: dict[str, Any] = dict(keep_repeats=True, loss_masks=False, data_weights=[], optimizer="adamw")
    if record["script"] == "ramba_passkey":
        settings |= dict(zero_first_piece=False, primer_jitter=0, decoys=0)
    settings |= record["settings"]

    settings["split_rule"] = "end-with-repeats" if settings.pop("keep_repeats") else "end"
    settings |= dict(weight_decay_rule="paper", ignores_masks=True, whole_epochs=False)
    settings.setdefault("document_resets", False)
    if "task" in record["data"]:  # generated rows have no documents
        settings["document_resets"] = None
    # A preset's vocabulary was fitted to the tokenizer by other rules, and a config's dropout was never applied.
    ids = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")
    no_dropout = dict(attention_dropout=0, dropout=0)
    settings["stored_config"] = {key: model[key] for key in ids if key in model} | no_dropout
    if record["script"] == "ramba_passkey":  # its preset `robust` has become `demo`
        settings["softmax_retrieval"] = settings["preset"] == "robust"
        settings["preset"] = "demo" if settings["preset"] == "robust" else settings["preset"]

    return record | {
        "format": FORMAT_VERSION,
        "settings": settings,
        "model": {key: no_dropout.get(key, value) for key, value in model.items()},
        "start": UNKNOWN,
        "code": UNKNOWN,
        "frozen": UNKNOWN,
        "trunk": trunk and trunk | {"experiment": trunk["id"]},  # its settings are not known, so it stands alone
        "history": [],
        "incidental": ["set", "sample_tokens", "log_loss", "save", "stored_config"],
    }
