"""Settings that come as keys and values: from the file of --config, or from a function's arguments."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..models.formats.folder import read_json
from .cli import flag, flag_names, nearest, read_flags
from .errors import UserError


def read_config(file: Path) -> dict[str, Any]:
    readers: Any = {".yaml": yaml.safe_load, ".yml": yaml.safe_load, ".toml": _read_toml, ".json": None}
    if not file.is_file() or file.suffix.lower() not in readers:
        raise UserError(f"--config {file} must be a .yaml, .toml or .json file that exists, or a run's folder")
    if (read := readers[file.suffix.lower()]) is None:
        return read_json(file)
    try:
        values = read(file.read_bytes())
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(getattr(error, "problem", None) or error).split())
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(f"--config {file}{line}: {reason}") from None
    if not isinstance(values, dict | None):
        raise UserError(f"--config {file} must map the names of flags to values, as in `max_steps: 100`")
    return values or {}


def _read_toml(content: bytes) -> Any:
    return tomllib.loads(content.decode("utf-8-sig"))


def read_values(settings_class: Any, values: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """What `read_flags` gives for the same settings as flags. `set` may also be a mapping."""
    known, words, empty = flag_names(settings_class, aliases), list[str](), {}
    for key, value in values.items():
        if (name := flag(str(key).lstrip("-"))) not in known:
            raise UserError(f"there is no setting {key!r}{nearest(name[2:], [each[2:] for each in known])}")
        if name == "--set" and isinstance(value, Mapping):
            value = _assignments(value)
        if isinstance(value, Mapping):
            raise UserError(f"{key} takes a value or a list, not a mapping")
        if not isinstance(value, list | tuple):
            words.append(f"{name}={_word(value)}")
        elif value:
            words += [name, *map(_word, value)]
        elif name != "--import":
            empty[known[name]] = ()
    return empty | read_flags(settings_class, words, aliases)


def _assignments(values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A word for each leaf, so that a flag can change one of them."""
    words = []
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            words += _assignments(value, f"{prefix}{key}.")
        else:  # YAML takes 1e-5 for a word, which --set reads as a number
            words.append(f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value, default=str)}")
    return words


def _word(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
