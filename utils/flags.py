"""How a flag is declared, and how its value is typed and checked.

A command's flags are the fields of a dataclass, and the docstring under each is its help. A flag that has more to
declare than a default uses `setting`:

    decay_steps: int | None = setting(None, "Optimiser", at_least=0, needs=Needs("lr_schedule", "wsd"))
    \"\"\"The last updates, over which the rate decays.\"\"\"
"""

import dataclasses
import difflib
import functools
import math
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import pydantic

from .errors import UserError

COMMON = "Common"  # the section that --help shows first
Count = Annotated[int, pydantic.BeforeValidator(float)]  # a whole number that may be written as 2e9


class Needs:
    """The condition under which a flag has an effect: another flag has one of `values` or, without any, is set."""

    def __init__(self, name: str, *values: str) -> None:
        self.name, self.values = name, values

    def is_met(self, settings: Any) -> bool:
        value = getattr(settings, self.name)
        return value in self.values if self.values else value is not None

    def __str__(self) -> str:
        return f"{flag(self.name)} {' or '.join(self.values)}".strip()


@dataclasses.dataclass(frozen=True)
class Declaration:
    """All that is known about a flag beside its type, its default and its help."""

    section: str | None = None  # of --help. None is the command's own section
    positional: bool = False
    hidden: bool = False  # set by the program or by a stored run, and never by a user

    # Limits on a number, or on each number of a list. A number that has any limit must also be finite.
    at_least: float | None = None
    at_most: float | None = None
    above: float | None = None
    below: float | None = None

    needs: Needs | None = None  # giving the flag without this is an error
    excludes: str | tuple[str, ...] = ()  # flags that set the same thing in another way. Each clears the others

    # What the flag means to a training run that already exists.
    may_change: bool = False  # whether a resume may give it another value
    kept_by: Literal["all", "resume", "none"] = "all"  # which take it from run.json: a resume, a branch and a repeat
    compared: bool | None = None  # whether `compare` tells runs apart by it. By default, if a resume may not change it
    on_branch: Literal["allowed", "new optimizer", "new rows", "refused"] = "allowed"  # if a branch changes it

    @property
    def is_compared(self) -> bool:
        return not self.may_change if self.compared is None else self.compared

    @property
    def excluded(self) -> tuple[str, ...]:
        return (self.excludes,) if isinstance(self.excludes, str) else self.excludes


def setting(default: Any = dataclasses.MISSING, section: str | None = None, **declared: Any) -> Any:
    """A dataclass field with a `Declaration`, whose attributes are the keyword arguments."""
    return dataclasses.field(default=default, metadata={Declaration: Declaration(section, **declared)})


def declarations(settings_class: Any) -> dict[str, Declaration]:
    """By field. A subclass that only gives a field another default keeps its parent's declaration."""
    found = {field.name: Declaration() for field in dataclasses.fields(settings_class)}
    for base in reversed(settings_class.__mro__):
        fields = vars(base).get("__dataclass_fields__", {})
        found |= {name: field.metadata[Declaration] for name, field in fields.items() if Declaration in field.metadata}
    return found


def flag(field: str) -> str:
    """How a field is written on the command line. A field that is named after a Python keyword ends in `_`."""
    name = field.removesuffix("_").replace("_", "-")
    return f"-{name}" if len(name) == 1 else f"--{name}"


def flag_names(settings_class: Any, aliases: Mapping[str, str]) -> dict[str, str]:
    """Each flag and the field that it sets. A field's own flag comes before its aliases. Every command has --import."""
    fields = [name for name, own in declarations(settings_class).items() if not (own.hidden or own.positional)]
    own = {flag(name): name for name in (*fields, "import_")}
    return own | {flag(alias.lstrip("-")): own[flag(name)] for alias, name in aliases.items() if flag(name) in own}


def nearest(word: str, known: Iterable[str]) -> str:
    """The end of a complaint about a word that is not known."""
    close = difflib.get_close_matches(word, known, 1, 0.7)
    return f"; did you mean {close[0]}?" if close else "; --help lists them"


class ValueType:
    """A field's type annotation, taken apart. `tuple[Literal["a", "b"], ...] | None` is an optional list of choices."""

    def __init__(self, hint: Any) -> None:
        self.hint, self.is_optional, self.is_list = hint, False, False
        while typing.get_origin(hint) in (typing.Union, types.UnionType, Annotated, tuple, list):
            self.is_optional |= type(None) in typing.get_args(hint)
            self.is_list |= typing.get_origin(hint) in (tuple, list)
            hint = typing.get_args(hint)[0]
        self.item = hint
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        self.choices = {str(choice): choice for choice in choices}

    @property
    def is_switch(self) -> bool:
        return self.item is bool and not self.is_list

    def convert(self, name: str, value: Any) -> Any:
        """A value from a command line, a file or a function's argument, as this type."""
        if self.is_optional and (value is None or (isinstance(value, str) and value == "None")):
            return None
        if self.is_list:
            items = [] if value is None else value if isinstance(value, list | tuple) else [value]
            value = [self._as_word(item) for item in items]
        else:
            value = self._as_word(value)
        try:
            return self._adapter.validate_python(value)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ").partition(", unable to")[0]
            raise UserError(f"{flag(name)} cannot be {first['input']!r:.80}: {reason[0].lower()}{reason[1:]}") from None

    def _as_word(self, value: Any) -> Any:
        """A single value means what it would on a command line, so that `true` is no number and 2024 can be a name."""
        if isinstance(value, list | tuple | Mapping | None):
            return value
        word = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        return self.choices.get(word, word)

    @functools.cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        return pydantic.TypeAdapter(self.hint)


@functools.cache
def value_types(settings_class: Any) -> dict[str, ValueType]:
    hints = typing.get_type_hints(settings_class, include_extras=True)
    return {"import_": ValueType(tuple[str, ...])} | {
        name: ValueType(hints[name]) for name in declarations(settings_class)
    }


def check_limits(settings: Any) -> None:
    """Refuse a value that is outside its declared limits."""
    for name, own in declarations(type(settings)).items():
        limits = {"at least": own.at_least, "above": own.above, "at most": own.at_most, "below": own.below}
        stated = [f"{words} {limit:,.9g}" for words, limit in limits.items() if limit is not None]
        values = getattr(settings, name)
        for value in values if isinstance(values, tuple) else [values]:
            if stated and value is not None and not _is_within(value, own):
                raise UserError(f"{flag(name)} must be {' and '.join(stated)}, not {value}")


def _is_within(value: float, own: Declaration) -> bool:
    return (
        -math.inf < value < math.inf
        and (own.at_least is None or value >= own.at_least)
        and (own.at_most is None or value <= own.at_most)
        and (own.above is None or value > own.above)
        and (own.below is None or value < own.below)
    )


def unmet_needs(settings: Any) -> dict[str, Needs]:
    """The fields that have no effect in these settings, and what each lacks."""
    declared, unmet = declarations(type(settings)), {}
    for name, own in declared.items():
        need = own.needs
        while need is not None:  # what a flag needs may itself need something
            if not need.is_met(settings):
                unmet[name] = need
            need = declared[need.name].needs
    return unmet


def require_between(settings: Any, low: float, high: float, *fields: str) -> None:
    """For a limit that cannot be declared, since it depends on another value."""
    for field in fields:
        if (value := getattr(settings, field)) is not None and not (low <= value <= high and value < math.inf):
            limits = f"at least {low:,.9g}" if high == math.inf else f"between {low:,.9g} and {high:,.9g}"
            raise UserError(f"{flag(field)} must be {limits}, not {value}")
