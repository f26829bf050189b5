"""From a command line to a dataclass of settings, and from a user's mistake to one line."""

import contextlib
import dataclasses
import difflib
import functools
import io
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tyro

from ..models.errors import ModelError
from .errors import UserError
from .text import printable

Settings = TypeVar("Settings")
Main = TypeVar("Main", bound=Callable[..., None])

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def script(main: Main) -> Main:
    """Make a script's `main` end a user's mistake with one line and status 2."""

    @functools.wraps(main)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            main(*args, **kwargs)
        except BrokenPipeError:  # `| head` has seen enough
            raise SystemExit(141) from None
        except (ValueError, OSError) as error:
            if not _is_users_mistake(error):
                raise
            sys.stderr.write(f"error: {printable(str(error))}\n")
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None

    return typing.cast(Main, guarded)


def _is_users_mistake(error: Exception) -> bool:
    if isinstance(error, UserError | ModelError | OSError):
        return True
    from ..kernels.runtime import BackendError  # late, as it brings torch

    return isinstance(error, BackendError)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


class CommandLine(typing.Generic[Settings]):
    """The flags on a command line, under the names of the fields that they set.

    `aliases` maps other spellings to fields: {"dataset": "data", "m": "model"}. Flags take `-` or `_`, a switch may
    be followed by true or false, and a flag that takes several values may be repeated.
    """

    def __init__(
        self, settings_class: type[Settings], argv: Sequence[str] | None, aliases: Mapping[str, str] | None = None
    ) -> None:
        self._class = settings_class
        self._hints = typing.get_type_hints(settings_class)
        self._fields = [field.name for field in dataclasses.fields(typing.cast(Any, settings_class))]
        self._aliases = {_field_name(alias): _field_name(field) for alias, field in (aliases or {}).items()}
        self.given: dict[str, list[str]] = {}
        self._positional: list[str] = []
        self._read(list(sys.argv[1:] if argv is None else map(str, argv)))

    def parse(self, defaults: Mapping[str, Any] | None = None) -> Settings:
        """The settings: `defaults` stand in for the dataclass's own, and flags override both."""
        words = list(self._positional)
        for name, values in self.given.items():
            if self._is_switch(name):
                words.append(flag(name if _TRUTH[values[0]] else f"no_{name}"))
            else:
                words += [f"{flag(name)}={values[0]}"] if len(values) == 1 else [flag(name), *values]
        default = self._class(**defaults) if defaults else tyro.MISSING_NONPROP
        others = ", ".join(f"{'-' if len(a) == 1 else '--'}{a} = {flag(f)}" for a, f in self._aliases.items())
        description = (self._class.__doc__ or "") + (f"\n\nOther names for flags: {others}." if others else "")
        complaint = io.StringIO()
        try:
            with contextlib.redirect_stderr(complaint):
                return typing.cast(
                    Settings, tyro.cli(self._class, args=words, default=default, description=description)
                )
        except SystemExit as stop:
            if not stop.code:
                raise
            raise UserError(_one_line(complaint.getvalue())) from None

    def _is_switch(self, name: str) -> bool:
        return self._hints.get(name) is bool

    def _takes_many(self, name: str) -> bool:
        hint = self._hints[name]
        return any(typing.get_origin(option) in (tuple, list) for option in (hint, *typing.get_args(hint)))

    def _read(self, words: list[str]) -> None:
        while words:
            word = words.pop(0)
            if word in ("-h", "--help") or not _is_flag(word):
                self._positional.append(word)
                continue
            spelling, equals, inline = word.partition("=")
            name = self._resolve(_field_name(spelling))
            negated = self._resolve(name.removeprefix("no_"))
            if name not in self._fields and self._is_switch(negated):
                self.given[negated] = ["false"]
            elif name not in self._fields:
                close = difflib.get_close_matches(name, [*self._fields, *self._aliases], n=1)
                hint = f"did you mean {flag(close[0])}?" if close else "--help lists them all"
                raise UserError(f"unknown flag {spelling}; {hint}")
            elif self._is_switch(name):
                value = inline if equals else words.pop(0) if words and words[0].lower() in _TRUTH else "true"
                if value.lower() not in _TRUTH:
                    raise UserError(f"{spelling} takes true or false, not {value!r}")
                self.given[name] = [value.lower()]
            else:
                values = [inline] if equals else []
                while words and not _is_flag(words[0]) and (self._takes_many(name) or not values):
                    values.append(words.pop(0))
                if not values:
                    raise UserError(f"{spelling} needs a value")
                self.given[name] = self.given.get(name, []) + values if self._takes_many(name) else values

    def _resolve(self, name: str) -> str:
        return self._aliases.get(name, name)


def parse(
    settings_class: type[Settings], argv: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None
) -> Settings:
    """Fill a dataclass from the command line. Its docstrings are the help text."""
    return CommandLine(settings_class, argv, aliases).parse()


def _field_name(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def _is_flag(word: str) -> bool:
    return re.fullmatch(r"--?[A-Za-z][\w-]*(=.*)?", word, re.DOTALL) is not None


def _one_line(panel: str) -> str:
    """The text of one of tyro's framed messages."""
    lines = re.sub(r"\x1b\[[\d;]*m", "", panel).splitlines()
    text = " ".join(re.sub("[─-╿]", " ", line) for line in lines if not line.startswith("╭"))
    return " ".join(text.partition("For full helptext")[0].split())
