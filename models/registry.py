"""The names of families, mixers, MLPs and tasks."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from .errors import ModelError

Item = TypeVar("Item")


class Registry:
    """A name belongs to the first to take it. Only its own new definition, as in a notebook, replaces it.

    A user may also take the `replaceable` names from us.
    """

    def __init__(self, kind: str, replaceable: tuple[str, ...] = ()) -> None:
        self.kind, self._items, self._replaceable = kind, dict[str, Any](), replaceable

    def add(self, name: str, item: Any) -> None:
        earlier = (self._items if _is_ours(item) else self.all()).get(name, item)
        yields = name in self._replaceable and _is_ours(earlier)
        if not yields and (earlier.__name__, _is_ours(earlier)) != (item.__name__, _is_ours(item)):
            owner = f"{earlier.__module__}.{earlier.__name__}"
            raise ModelError(f"the {self.kind} {name!r} is already {owner}; give {item.__name__} a name of its own")
        self._items[name] = item

    def decorator(self, name: str, called: str) -> Callable[[Item], Item]:
        """What `@called(name)` applies to a class or a function."""
        if not isinstance(name, str):
            raise ModelError(f'{called} needs the {self.kind}\'s name: write @{called}("name")')

        def register(item: Item) -> Item:
            self.add(name, item)
            return item

        return register

    def all(self) -> dict[str, Any]:
        _import_models()
        return dict(self._items)


def _is_ours(item: Any) -> bool:
    return bool(item.__module__.startswith("longzoo."))


@cache
def _import_models() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f".{module.name}", __package__)


FAMILIES = Registry("family")
# People copy the files of these mixers, so a user's own may take their names.
MIXERS = Registry("mixer", ("gla", "kda", "rwkv7", "mlstm", "slstm", "delta_product", "ttt_linear", "short_conv"))
MLPS = Registry("MLP")
