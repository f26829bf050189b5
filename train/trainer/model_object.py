"""Whether a model object is just what its config describes.

Engines, checkpoints and model folders all build a model from its config and then fill in the weights. Anything else
that was done to the object, such as replacing a module or adding a hook, would be lost without a word.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...models.base import LanguageModel, named_weights
from ...utils.errors import UserError

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NOT_OF_THE_COMPUTATION = {"training", "config", "pretrained", "caches_in_training", "split", "listener"}


def require_same_structure(model: LanguageModel, rebuilt: LanguageModel) -> None:
    """`rebuilt` comes from `model`'s config. Their weights' values, and which of those are frozen, may differ."""
    if difference := next(_differences(model, rebuilt), None):
        raise UserError(
            f"this model is not what its config describes: {difference}. Training and saving would lose that change. "
            "Put it in a mixer of your own (docs/your-layer.md) or in a model class with a family of its own"
        )


def _differences(model: nn.Module, rebuilt: nn.Module) -> Iterator[str]:
    modules, expected = (dict(each.named_modules(remove_duplicate=False)) for each in (model, rebuilt))
    for name in {**modules, **expected}:
        label, own, usual = name or "the model", modules.get(name), expected.get(name)
        if own is None or usual is None:
            yield f"{label} was {'removed' if own is None else 'added'}"
        elif type(own) is not type(usual):
            yield f"{label} is a {type(own).__name__} in place of a {type(usual).__name__}"
        elif any(len(getattr(own, hooks)) != len(getattr(usual, hooks)) for hooks in _HOOKS):
            yield f"{label} has a hook"
        else:
            yield from (f"{label} has another `{attribute}`" for attribute in _changed_attributes(own, usual))
    weights, usual_weights = dict(named_weights(model)), dict(named_weights(rebuilt))  # a tied weight is there once
    for name in {**weights, **usual_weights}:
        if name not in weights or name not in usual_weights or weights[name].shape != usual_weights[name].shape:
            yield f"the weight {name} was added, removed, resized, tied or untied"
        elif weights[name]._backward_hooks:
            yield f"the weight {name} has a hook"


def _changed_attributes(own: nn.Module, usual: nn.Module) -> Iterator[str]:
    for name, value in vars(own).items():
        if name.startswith("_") or name in _NOT_OF_THE_COMPUTATION or not hasattr(usual, name):
            continue
        hides_a_method = name not in vars(usual) and inspect.isfunction(getattr(type(usual), name, None))
        if hides_a_method or (name in vars(usual) and _comparable(value) != _comparable(vars(usual)[name])):
            yield name
        elif name not in vars(usual) and isinstance(getattr(type(usual), name, None), int | float | str):
            yield from [name] if value != getattr(usual, name) else []


def _comparable(value: Any) -> Any:
    """What can be compared of a module's attribute: numbers, words, configs, and which function it is."""
    if isinstance(value, tuple | list):
        return [_comparable(item) for item in value]
    if isinstance(value, int | float | str | None):
        return repr(value)
    if dataclasses.is_dataclass(value):
        return [_comparable(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return getattr(value, "__qualname__", type(value))
