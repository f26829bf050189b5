"""Turning JSON into a typed config, and checking its values. pydantic checks the types."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import json
import math
import re
import reprlib
import typing
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from .errors import ModelError
from .limits import (
    MAX_DEPTH,
    MAX_LENGTH,
    MAX_NESTING,
    MAX_NUMBER,
    MAX_VOCABULARY,
    MAX_WIDTH,
    MAX_WINDOW,
    is_nested_too_deep,
)

Config = TypeVar("Config")

# Written into config.json by transformers, with no bearing on what a model computes.
_BOOKKEEPING = frozenset(
    {"_name_or_path", "_attn_implementation_autoset", "architectures", "auto_map", "dtype", "model_type", "torch_dtype"}
    | {"transformers_version", "transformers.js_config", "use_cache"}
)
# The largest value of a key, by the names that the families give their sizes. Other keys may reach MAX_NUMBER.
_LIMITS = {
    r".*layers?|num_mamba_per_gca|num_upper_groups": MAX_DEPTH,
    r".*(hidden|intermediate|state)_size|.*d_(model|inner|intermediate|state|conv|head)|D_[GL]|P": MAX_WIDTH,
    r".*(dim|width|heads|groups|expand|rank|experts)|.*multiple_of|.*ffn_dim_multiplier": MAX_WIDTH,
    r"conv_kernel|chunk_topk|conv_L_cache|mamba_d_ssm|n_group|topk_group|num_experts_per_tok": MAX_WIDTH,
    r"vocab_size|pad_vocab_size_multiple|V|N": MAX_VOCABULARY,
    r"window|sliding_window|.*chunk_size": MAX_WINDOW,
    r"seq_length|T_MAX": MAX_LENGTH,
    r"(ssm|attention)_(in|out)_multiplier|key_multiplier": 10**6,
    r"initializer_range": 1000,  # a standard deviation; far larger ones overflow float32 in the first pass
}
SIZE_KEYS = ("n_layer", "d_model")
_STRICT = ConfigDict(strict=True, extra="forbid", arbitrary_types_allowed=True)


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
    hints, known = _field_types(typing.cast(Any, config_class)), [key for key in values if key in fields]
    return config_class(**{key: _checked(key, values[key], hints[key], fields[key].default) for key in known})


def override_config(config: Config, overrides: Mapping[str, Any]) -> Config:
    """`dataclasses.replace` with the checks of `build_config`."""
    if not overrides:
        return config
    current = {field.name: getattr(config, field.name) for field in dataclasses.fields(typing.cast(Any, config))}
    if fixed := overrides.keys() & _BOOKKEEPING - current.keys():
        raise ModelError(f"{min(fixed)!r} is not a config field that can be overridden")
    listed = {key: _words(x) for key, x in overrides.items() if key in getattr(config, "listed_keys", ())}
    return build_config(type(config), current | in_own_keys(config, {**overrides, **listed}))


def in_own_keys(config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` with `n_layer` and `d_model`, which every family takes, as the keys of this family's config.

    A config that has other names for them has a method `sized(key, size, values)`. That gives its own key first, and
    then any keys that must change along with it, which yield to those that `overrides` changes itself.
    """
    if not hasattr(config, "sized"):
        return dict(overrides)
    changes = {key: value for key, value in overrides.items() if key not in SIZE_KEYS}
    chosen = {key: value for key, value in changes.items() if value != getattr(config, key, None)}
    for key in (key for key in SIZE_KEYS if key in overrides):
        size = _checked(key, overrides[key], int, None)
        require_positive(SimpleNamespace(**{key: size}), key)
        hints = _field_types(typing.cast(Any, type(config)))
        values = {
            field.name: _checked(field.name, changes[field.name], hints[field.name], field.default)
            if field.name in changes
            else getattr(config, field.name)
            for field in dataclasses.fields(config)
        }
        implied = config.sized(key, size, SimpleNamespace(**values))
        if chosen.get(own := next(iter(implied)), implied[own]) != implied[own]:
            raise ModelError(f"{key} sets {own} to {implied[own]}, but that is also given as {chosen[own]}; give one")
        changes |= implied | chosen
    return changes


def _words(value: Any) -> Any:
    """A list of names may be given as one string, with commas between them."""
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


def build_options(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments for `function`, checked against its annotations as a config's keys are.

    Options that it collects in `**kwargs` are passed on as they are, for it to check.
    """
    parameters, checked = _parameters(function), dict(options)
    for key in options:
        if (parameter := parameters.get(key)) and parameter.kind is not parameter.VAR_KEYWORD:
            is_typed = parameter.annotation is not parameter.empty and not isinstance(parameter.annotation, str)
            checked[key] = _checked(key, options[key], parameter.annotation if is_typed else Any, parameter.default)
    return checked


def convert(key: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`.

    Only what JSON cannot express is converted: a list to a tuple, an object to a dataclass, a string to a path, and
    2.0 to 2, since some writers have only floats. A string or a bool is never taken for a number.
    """
    if is_nested_too_deep(value):
        raise ModelError(f"config key {key!r} is nested more than {MAX_NESTING} levels deep")
    if hint is Any:
        return value
    adapter = _adapter(hint)
    with contextlib.suppress(ValidationError):
        return adapter.validate_python((_whole(value) if isinstance(value, float) else value,))[0]
    try:
        plain = json.loads(json.dumps(value, default=dataclasses.asdict), parse_float=lambda text: _whole(float(text)))
        return adapter.validate_json(json.dumps([plain]))[0]
    except ValidationError as error:
        raise _explain(key, value, hint, error) from None
    except TypeError:  # it is not JSON either
        raise _wrong_type(key, value, hint) from None


def require_positive(config: Any, *names: str, or_zero: bool = False) -> None:
    """Each of these attributes must be None, or positive and within the limit for its name."""
    for name in names:
        if (value := getattr(config, name)) is None:
            continue
        if not (0 < value < math.inf or (or_zero and value == 0)):
            raise ModelError(
                f"{name} must be {'finite and not negative' if or_zero else 'positive and finite'}, not {value}"
            )
        _require_within_limit(name, value)


def require_multiple(config: Any, name: str, factor: str) -> None:
    if (value := getattr(config, name)) % (divisor := getattr(config, factor) or 1):
        raise ModelError(f"{factor} ({divisor}) must divide {name} ({value})")


def require_silu(raw: Mapping[str, Any]) -> None:
    if (activation := raw.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f'hidden_act must be "silu", not {activation!r}')


def require_no_dropout(config: Any, key: str) -> None:
    """Called when training starts. Inference needs no dropout, so a model that asks for some still loads."""
    if rate := getattr(config, key):
        raise ModelError(
            f"the model's {key} is {rate}, but longzoo does not implement it; to train without dropout, "
            f"add --set {key}=0, or give load_model {key}=0"
        )


def count_heads(width: int, size: int, key: str) -> int:
    """The heads of `size` channels, the value of `key`, that fill `width`."""
    if size < 1 or width % size:
        raise ModelError(f"heads of {size} channels do not fill a width of {width}; change d_model or {key}")
    return width // size


def _checked(key: str, value: Any, hint: Any, default: Any) -> Any:
    """`convert`, and a check of every number. A key may be infinite if its default is, as an upper bound's may be."""
    value = convert(key, value, hint)
    is_unbounded = any(abs(number) == math.inf for _, number in _numbers(key, default))
    for name, number in _numbers(key, value):
        if number != number or (abs(number) == math.inf and not is_unbounded):
            raise ModelError(f"{name} must be a finite number, not {number}")
        if not is_unbounded:
            _require_within_limit(name, number)
    return value


def _numbers(key: str, value: Any) -> Iterator[tuple[str, float]]:
    """The numbers in a value, each with its key. A mapping, such as `mixers`, is left to the code that reads it."""
    if isinstance(value, int | float):
        yield key, value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _numbers(key, item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _numbers(f"{key}.{field.name}", getattr(value, field.name))


def _require_within_limit(key: str, number: float) -> None:
    if number > _limit(key):
        raise ModelError(f"{key} must be at most {_limit(key):,}, not {reprlib.repr(number)}")
    if number < -MAX_NUMBER:
        raise ModelError(f"{key} must be at least {-MAX_NUMBER:,}, not {reprlib.repr(number)}")


@functools.cache
def _limit(key: str) -> int:
    return next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), MAX_NUMBER)


@functools.cache
def _adapter(hint: Any) -> TypeAdapter[tuple[Any]]:
    """Validates a tuple of one value, because pydantic takes no settings for a bare dataclass."""
    try:
        return TypeAdapter(tuple[hint], config=_STRICT)
    except (PydanticUserError, SchemaError):  # a user's annotation that cannot be checked, such as a Protocol
        return TypeAdapter(tuple[Any])


@functools.cache
def _field_types(config_class: type) -> dict[str, Any]:
    return typing.get_type_hints(config_class)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function, eval_str=True).parameters
    except NameError:  # an annotation names something that was imported for type checkers only
        return inspect.signature(function).parameters


def _whole(number: float) -> float:
    return int(number) if number.is_integer() else number


def _explain(key: str, value: Any, hint: Any, error: ValidationError) -> ModelError:
    """pydantic's first complaint in one line. Inside a nested config, it names the inner key."""
    problem = error.errors()[0]
    path = ".".join([key, *(part for part in problem["loc"] if isinstance(part, str))])
    if isinstance(cause := problem.get("ctx", {}).get("error"), ValueError):  # raised by its __post_init__
        return ModelError(f"{path}: {cause}")
    if not any(map(dataclasses.is_dataclass, (hint, *typing.get_args(hint)))) or not isinstance(value, Mapping):
        return _wrong_type(key, value, hint)
    if problem["type"] == "missing":
        return ModelError(f"the config lacks the key {path!r}")
    if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return ModelError(f"unknown config key {path!r}")
    return ModelError(f"config key {path!r} is {reprlib.repr(problem['input'])}: {problem['msg'].lower()}")


def _wrong_type(key: str, value: Any, hint: Any) -> ModelError:
    expected = hint.__name__ if isinstance(hint, type) else re.sub(r"(\w+\.)+", "", str(hint))  # without modules
    return ModelError(f"config key {key!r} must be {expected}, not {reprlib.repr(value)}")
