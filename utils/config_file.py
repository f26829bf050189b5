"""Settings that come as keys and values: from the file of --config, from --set, or from a function's arguments."""

import ast
import contextlib
import itertools
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..models.formats.json_file import read_json
from .errors import UserError
from .flags import declarations, flag, flag_names, nearest, value_types
from .user_code import import_files

# Limits on settings, far beyond what people write. YAML's aliases count as often as they are used.
MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 16, 100_000
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
# A TOML key such as a.b.c nests by its dots, and tomllib takes quadratic time over a long one.
_LONG_DOTTED_KEY = re.compile(r"""(?:\.\s*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')\s*+){64}""")


def read_config(file: Path, what: str = "--config") -> dict[str, Any]:
    """`what` comes before the file's name in errors."""
    readers = {".yaml": _read_yaml, ".yml": _read_yaml, ".toml": _read_toml, ".json": read_json}
    if not file.is_file() or file.suffix.lower() not in readers:
        others = ", or a run's folder" if what == "--config" else ""
        raise UserError(f"{what} {file} must be a .yaml, .toml or .json file that exists{others}")
    if file.stat().st_size > MAX_BYTES and file.name != "run.json":
        raise UserError(f"{what} {file} is over the limit of {MAX_BYTES:,} bytes; is it a file of settings?")
    try:
        values = readers[file.suffix.lower()](file)
    except RecursionError:
        raise UserError(f"{what} {file}: it {_TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(getattr(error, "problem", None) or error).split())
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(f"{what} {file}{line}: {reason}") from None
    if not isinstance(values, dict | None):
        raise UserError(f"{what} {file} must map names to values, as in `max_steps: 100`")
    return values or {}


def _read_yaml(file: Path) -> Any:
    _require_small("it", yaml.compose(file.read_bytes(), yaml.SafeLoader))  # before aliases and merges are expanded
    return yaml.load(file.read_bytes(), _Loader)


class _Loader(yaml.SafeLoader):
    """A key is the text that was typed, also if it looks like a number or `no`, and it may be there only once."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is there twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
        return node


def _read_toml(file: Path) -> Any:
    if _LONG_DOTTED_KEY.search(text := file.read_text("utf-8-sig")):
        raise UserError(f"a key {_TOO_DEEP}")
    return tomllib.loads(text)


def _require_small(name: str, value: Any) -> None:
    """Refuse values, or YAML's nodes, past the limits. One that holds itself counts as endlessly deep."""
    level, seen = [value], 0
    for _ in range(MAX_DEPTH + 1):
        children = (child for item in level for child in _children(item))
        level = list(itertools.islice(children, MAX_VALUES - seen + 1))
        if (seen := seen + len(level)) > MAX_VALUES:
            raise UserError(f"{name} holds more than {MAX_VALUES:,} values")
    if level:
        raise UserError(f"{name} {_TOO_DEEP}")


def _children(value: Any) -> Any:
    if isinstance(value, yaml.MappingNode):
        return itertools.chain.from_iterable(value.value)
    value = value.value if isinstance(value, yaml.SequenceNode) else value
    return value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()


def read_values(settings_class: Any, values: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """What `read_flags` gives for the same settings as flags. `set` may also be a mapping."""
    names, kinds, given = flag_names(settings_class, aliases), value_types(settings_class), {}
    for key, value in values.items():
        if (spelled := flag(str(key).lstrip("-"))) not in names:
            raise UserError(f"there is no setting {key!r}{nearest(spelled[2:], [each[2:] for each in names])}")
        _require_small(str(key), value)
        if isinstance(value, Mapping) and spelled != "--set":
            raise UserError(f"{key} takes a value or a list, not a mapping")
        name = names[spelled]
        given[name] = kinds[name].convert(name, _assignments(value) if isinstance(value, Mapping) else value)
    return import_files(given, keep="import_" in declarations(settings_class))


def _assignments(values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A word of --set for each leaf, so that a flag can change one of them."""
    words = []
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            words += _assignments(value, f"{prefix}{key}.")
        else:  # YAML takes 1e-5 for a word, which --set reads as a number
            words.append(f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value, default=str)}")
    return words


def read_value(text: str) -> Any:
    """The value of KEY=VALUE: JSON, a Python literal, a list between commas, or else a word."""
    depths = itertools.accumulate((letter in "[({") - (letter in "])}") for letter in text)
    if max(depths, default=0) > MAX_DEPTH:
        raise UserError(f"the value {text[:20]}... {_TOO_DEEP}")
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    parts = [part.strip() for part in text.strip("[]()").split(",")]
    return text if parts == [text] else [read_value(part) for part in parts if part]
