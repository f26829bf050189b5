"""Everything that a step reads besides its arguments, so that a trace is used again only while that stays the same."""

import dis
import functools
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

MOST_VALUES = 500  # beyond which tracing the step again is as quick as comparing them

_IMMUTABLE = (bool, int, float, str, type(None), range, torch.dtype, torch.device)
_PURE_MODULES = {"torch", "math", "cmath", "operator", "_operator", "builtins", "functools", "itertools"}
_IMPURE_BUILTINS = {"globals", "eval", "exec", "open", "input", "vars", "__import__"}


class _Opaque(Exception):
    pass


def snapshot(*values: Any) -> tuple[Any, ...] | None:
    """A key that stays equal for as long as these values, and all that their functions close over, stay the same.

    It is None if they lead to anything but plain data, functions and the libraries of maths. An object's attributes
    can change unseen, so such a step is traced at every call.
    """
    found: list[Any] = []
    try:
        _visit(values, found, set())
    except _Opaque:
        return None
    return tuple(found)


def _visit(value: Any, found: list[Any], functions: set[FunctionType]) -> None:
    found.append(kind := type(value))
    if len(found) > MOST_VALUES:
        raise _Opaque
    if kind in _IMMUTABLE or _is_library(value):
        found.append(value)
    elif kind in (tuple, list, dict):
        found.append(len(value))
        for part in value.items() if kind is dict else value:
            _visit(part, found, functions)
    elif kind is slice:
        _visit((value.start, value.stop, value.step), found, functions)
    elif kind is functools.partial:
        _visit((value.func, value.args, value.keywords), found, functions)
    elif kind is FunctionType:
        found.append(value.__code__)
        if value not in functions:
            _visit(_surroundings(value), found, functions | {value})
    else:
        raise _Opaque


def _surroundings(function: FunctionType) -> list[Any]:
    names, scope = _global_names(function.__code__), function.__globals__
    if names is None:
        raise _Opaque
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that has no value yet
        raise _Opaque from None
    return [*cells, *map(scope.get, names), function.__defaults__, function.__kwdefaults__, vars(function)]


def _is_library(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _PURE_MODULES
    is_code = isinstance(value, FunctionType | BuiltinFunctionType | type)
    return is_code and (value.__module__ or "").partition(".")[0] in _PURE_MODULES


@functools.cache
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """Those of the code and of the functions inside it. None if it has other ways to reach out."""
    names = list[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            return None
        if instruction.opname == "LOAD_GLOBAL":
            names.append(instruction.argval)
    for inner in (_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        if inner is None:
            return None
        names += inner
    return None if _IMPURE_BUILTINS & set(names) else tuple(dict.fromkeys(names))
