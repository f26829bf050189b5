"""Turning JSON into a typed config, and checking its values."""

import dataclasses
import difflib
import math
import re
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from .errors import ModelError
from .limits import MAX_DEPTH, MAX_LENGTH, MAX_VOCABULARY, MAX_WIDTH

Config = TypeVar("Config")

# Written into config.json by transformers, with no bearing on what a model computes.
_BOOKKEEPING = frozenset(
    {"_name_or_path", "_attn_implementation_autoset", "architectures", "auto_map", "dtype", "model_type", "torch_dtype"}
    | {"transformers_version", "transformers.js_config", "use_cache"}
)
# By the names that the families give their sizes. No limit, where a number costs no memory.
_LIMITS = {
    r".*layers?|num_mamba_per_gca|num_upper_groups": MAX_DEPTH,
    r"(hidden|intermediate|state)_size|d_(model|inner|state|conv)|.*(dim|width|heads)|D_[GL]|P|expand": MAX_WIDTH,
    r"vocab_size": MAX_VOCABULARY,
    r"seq_length": MAX_LENGTH,
}


class UnknownKey(ModelError):
    key: str


def build_config(
    config_class: type[Config], values: Mapping[str, Any], ignored: frozenset[str] = frozenset()
) -> Config:
    """Build a dataclass from JSON values. A key that is unknown, missing or of the wrong type is an error."""
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, config_class))}
    for key in values:
        if key not in fields and key not in ignored and key not in _BOOKKEEPING:
            close = difflib.get_close_matches(key, fields, n=1)
            error = UnknownKey(f"unknown config key {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
            error.key = key
            raise error
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:  # type: ignore[comparison-overlap,unused-ignore]
            raise ModelError(f"the config lacks the key {name!r}")
    hints = typing.get_type_hints(config_class)
    return config_class(**{key: convert(key, value, hints[key]) for key, value in values.items() if key in fields})


def override_config(config: Config, overrides: Mapping[str, Any]) -> Config:
    """`dataclasses.replace` with the checks of `build_config`."""
    if not overrides:
        return config
    current = {field.name: getattr(config, field.name) for field in dataclasses.fields(typing.cast(Any, config))}
    for key in overrides.keys() & _BOOKKEEPING - current.keys():
        raise ModelError(f"{key!r} is not a config field that can be overridden")
    return build_config(type(config), {**current, **overrides})


def require_positive(config: Any, *names: str, or_zero: bool = False) -> None:
    """A width, a depth or a vocabulary must also be within its limit."""
    for name in names:
        if (value := getattr(config, name)) is not None and not (0 < value < math.inf or (or_zero and value == 0)):
            raise ModelError(
                f"{name} must be {'finite and not negative' if or_zero else 'positive and finite'}, not {value}"
            )
        for pattern, limit in _LIMITS.items():
            if re.fullmatch(pattern, name) and (value or 0) > limit:
                raise ModelError(f"{name} must be at most {limit:,}, not {value:,}")


def require_multiple(config: Any, name: str, factor: str) -> None:
    if (value := getattr(config, name)) % (divisor := getattr(config, factor) or 1):
        raise ModelError(f"{factor} ({divisor}) must divide {name} ({value})")


def require_silu(raw: Mapping[str, Any]) -> None:
    if (activation := raw.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f'hidden_act must be "silu", not {activation!r}')


def count_heads(width: int, size: Any, key: str) -> int:
    """The heads of `size` channels, the value of `key`, that fill `width`."""
    if convert(key, size, int) < 1 or width % size:
        raise ModelError(f"heads of {size} channels do not fill a width of {width}; change d_model or {key}")
    return int(width // size)


def convert(key: str, value: Any, hint: Any) -> Any:
    """A JSON value as the type `hint`."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin in (typing.Union, types.UnionType):
        failures = []
        for option in options:
            try:
                return convert(key, value, option)
            except ModelError as error:
                failures.append(error)
        if isinstance(value, Mapping):  # a nested config's own complaint says more
            raise failures[0]
    elif origin is Literal:
        if value in options:
            return value
    elif origin in (tuple, list):
        if isinstance(value, list | tuple):
            hints = options[:1] * len(value) if origin is list or options[-1] is Ellipsis else options
            if len(hints) == len(value):
                return origin(convert(key, item, item_hint) for item, item_hint in zip(value, hints, strict=True))
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
        return build_config(hint, value)
    elif (hint, type(value)) in ((float, int), (Path, str)):
        return hint(value)
    elif hint is int and type(value) is float and value.is_integer():  # some JSON writers have floats only
        return int(value)
    elif isinstance(value, origin or hint) and not (isinstance(value, bool) and hint is int):
        return value
    expected = hint.__name__ if origin is None else str(hint).replace("typing.", "")
    raise ModelError(f"config key {key!r} must be {expected}, not {value!r}")
