"""From a command line to the values of a settings dataclass. argparse splits the words and writes --help."""

import argparse
import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from .errors import UserError
from .flags import COMMON, Declaration, ValueType, check_limits, declarations, flag, flag_names, nearest, value_types
from .user_code import import_files

Settings = TypeVar("Settings")

_FLAG = re.compile(r"--[a-zA-Z][\w-]*(?==|$)|-[a-zA-Z](?==|$)")
_IMPORT_HELP = "Python files to run first, such as one that registers a mixer."


def parse(
    settings_class: type[Settings], argv: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None
) -> Settings:
    """Fill a dataclass from the command line. Its docstrings are the help text."""
    settings = settings_class(**read_flags(settings_class, argv, aliases))
    check_limits(settings)
    return settings


def read_flags(
    settings_class: Any,
    argv: Sequence[str] | None,
    aliases: Mapping[str, str] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The fields that the command line sets, and their values. It also runs the files of `--import`.

    `aliases` maps other spellings to fields: {"dataset": "data", "m": "model"}. `defaults` are for --help to show.
    A switch may be followed by true or false. Of a repeated flag the last counts, unless it takes several values.
    """
    names, kinds = flag_names(settings_class, aliases or {}), value_types(settings_class)
    words = _standard_spelling([str(word) for word in (sys.argv[1:] if argv is None else argv)], names, kinds)
    parser = _make_parser(settings_class, names, defaults or {}, with_help=bool({"-h", "--help"} & {*words}))
    found, unknown = parser.parse_known_intermixed_args(words)
    if unknown and (typed := _FLAG.match(unknown[0])):
        raise UserError(f"there is no flag {typed[0]}{nearest(typed[0], names)}")
    if unknown:
        raise UserError(f"{unknown[0]!r} belongs to no flag; --help lists them")
    given = {name: kinds[name].convert(name, value) for name, value in vars(found).items()}
    for field in dataclasses.fields(settings_class):
        if field.name not in given and _is_required(field):
            raise UserError(f"{flag(field.name)} is required; --help lists the flags")
    return import_files(given, keep="import_" in declarations(settings_class))


def _standard_spelling(words: list[str], names: Mapping[str, str], kinds: Mapping[str, ValueType]) -> list[str]:
    """Flags with - in place of _, and each value as --flag=value, so that argparse takes no value for a flag."""
    spelled: list[str] = []
    open_flag, takes_several = None, False  # the flag that the next word would belong to
    for word in words:
        if match := _FLAG.match(word):
            name, attached = match[0].replace("_", "-"), word[match.end() :]
            takes_several = name in names and kinds[names[name]].is_list
            open_flag = name if name in names and (takes_several or not attached) else None
            spelled.append(name + attached)
        elif word == "--":
            open_flag = None
        elif open_flag:
            if spelled[-1] == open_flag:
                spelled.pop()
            spelled.append(f"{open_flag}={word}")
            open_flag = open_flag if takes_several else None
        else:
            spelled.append(word)
    return spelled


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _make_parser(
    settings_class: Any, names: Mapping[str, str], defaults: Mapping[str, Any], with_help: bool
) -> argparse.ArgumentParser:
    """It gives words, which `ValueType.convert` types. Help texts are read from the source, so only `with_help`."""
    declared = declarations(settings_class)
    declared = declared | {"import_": declared.get("import_", Declaration())}
    kinds, texts = value_types(settings_class), _help_texts(settings_class, defaults) if with_help else {}
    positional = [name.upper() for name, own in declared.items() if own.positional]
    parser = _Parser(
        prog=Path(sys.argv[0]).name,
        usage=" ".join(["%(prog)s", *positional, "[FLAGS]"]),
        description=inspect.getdoc(settings_class),
        epilog="A flag may be written with - or _. --no-FLAG turns a switch off.",
        formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
        argument_default=argparse.SUPPRESS,  # so that the result holds only what was given
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    titles = dict.fromkeys([COMMON, None, *(own.section for own in declared.values())])
    own_title = "This command's own" if any(own.section == COMMON for own in declared.values()) else "Flags"
    sections = {title: parser.add_argument_group(title or own_title) for title in titles}
    for name, own in declared.items():
        kind, section, text = kinds[name], sections[own.section], texts.get(name, "").replace("%", "%%")
        if own.positional:
            section.add_argument(name, metavar=name.upper(), nargs="+" if kind.is_list else None, help=text)
        elif not own.hidden:
            first, *others = [spelling for spelling, field in names.items() if field == name]
            also = f" Also {', '.join(others)}." if others else ""
            section.add_argument(first, dest=name, help=text + also, **_how_to_read(kind))
            for other in others:
                section.add_argument(other, dest=name, help=argparse.SUPPRESS, **_how_to_read(kind))
            if kind.is_switch:
                negations = {f"--no-{spelling.lstrip('-')}" for spelling in (first, *others)} - names.keys()
                negate: Any = {"nargs": "?", "const": False, "type": functools.partial(_opposite, name, kind)}
                section.add_argument(*sorted(negations), dest=name, help=argparse.SUPPRESS, **negate)
    return parser


def _opposite(name: str, kind: ValueType, word: str) -> bool:
    return not kind.convert(name, word)


def _how_to_read(kind: ValueType) -> dict[str, Any]:
    if kind.is_switch:
        return {"nargs": "?", "const": True, "metavar": "false"}
    metavar = "|".join(kind.choices) or {int: "N", float: "X", Path: "PATH"}.get(kind.item, "TEXT")
    return {"metavar": metavar} | ({"nargs": "+", "action": "extend"} if kind.is_list else {})


def _help_texts(settings_class: Any, defaults: Mapping[str, Any]) -> dict[str, str]:
    """The docstring under each field, and then its default."""
    import docstring_parser

    texts = {"import_": _IMPORT_HELP}
    for base in reversed(settings_class.__mro__[:-1]):
        found = docstring_parser.parse_from_object(base).params
        texts |= {param.arg_name: param.description for param in found if param.description}
    for field in dataclasses.fields(settings_class):
        default = defaults.get(field.name, field.default)
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        if _is_required(field):
            texts[field.name] = f"{texts.get(field.name, '')} Required."
        elif shown not in (None, "", dataclasses.MISSING) and shown is not False:
            texts[field.name] = f"{texts.get(field.name, '')} Default: {shown}."
    return texts


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
