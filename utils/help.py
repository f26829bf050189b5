"""--help: a command's description and examples, then its flags in sections."""

import dataclasses
import functools
import inspect
import shutil
import sys
import textwrap
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import docstring_parser
from tyro.conf import Positional

_INDENT = 30


def format_help(settings_class: Any, names: Mapping[str, str], defaults: Mapping[str, Any]) -> str:
    """`names` maps each flag to its field. The class's `sections` map titles to fields; the rest come second."""
    hints, notes = typing.get_type_hints(settings_class, include_extras=True), _docstrings(settings_class)
    entries, usage = {}, ["usage:", Path(sys.argv[0]).name]
    for field in dataclasses.fields(settings_class):
        own, *others = [flag for flag, name in names.items() if name == field.name] or [field.name.upper()]
        usage += [own] * (Positional in typing.get_args(hints[field.name]))
        default = defaults.get(field.name, field.default)
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        ending = "" if shown in (None, "") or shown is False else f" Default: {shown}."
        if default is dataclasses.MISSING:
            ending = " Required." * (field.default_factory is dataclasses.MISSING)
        ending += f" Also {', '.join(others)}." * bool(others)
        entries[field.name] = _entry(
            f"{own} {_value(hints[field.name]) * own.startswith('-')}", notes[field.name] + ending
        )
    entries["import"] = _entry("--import FILE ...", "Python files to run first, such as one that registers a mixer.")

    named = getattr(settings_class, "sections", {})
    sections = [
        (title, [entries.pop(name) for name in fields.split() if name in entries]) for title, fields in named.items()
    ]
    sections.insert(
        int("Common" in named), ("This command's own" if "Common" in named else "Flags", [*entries.values()])
    )
    parts = [" ".join([*usage, "[FLAGS]"]), inspect.getdoc(settings_class)]
    parts += ["\n".join([f"{title}:", *lines]) for title, lines in sections if lines]
    return "\n\n".join([*map(str, parts), "A flag may be written with - or _. --no-FLAG turns a switch off."])


def _entry(head: str, text: str) -> str:
    width, margin = max(60, min(120, shutil.get_terminal_size((120, 0)).columns)), " " * _INDENT
    body = textwrap.fill(text.strip(), width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
    head = f"  {head}".rstrip()
    return head + body[len(head) :] if len(head) < _INDENT - 1 else f"{head}\n{body}".rstrip()


def _value(hint: Any) -> str:
    """How a flag's value is shown."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return "|".join(map(str, options))
    if origin in (tuple, list):
        return f"{_value(options[0])} ..."
    return _value(options[0]) if options else {bool: "", int: "N", float: "X", Path: "PATH"}.get(hint, "TEXT")


@functools.cache
def _docstrings(settings_class: Any) -> dict[str, str]:
    notes = {field.name: "" for field in dataclasses.fields(settings_class)}
    for base in reversed(settings_class.__mro__[:-1]):
        found = docstring_parser.parse_from_object(base).params
        notes |= {param.arg_name: " ".join(param.description.split()) for param in found if param.description}
    return notes
