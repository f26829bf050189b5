"""A class or function as text, for the part of it that no file shows. Two that differ must get different texts."""

import contextlib
import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_MUTATIONS = {"append", "extend", "add", "update"}  # a list or dict that the code itself fills is a log, and no setting


def describe(item: Any, with_source: bool) -> tuple[str, list[ModuleType]]:
    """The text, and the modules with files whose code `item` uses.

    `with_source` is for what was typed in a notebook or at a prompt. The text then has the source of its functions, and
    the global functions and values that they use. Otherwise it has only the values that were captured when `item` was
    made inside a function, as by `make_recipe(weight=0.5)`.
    """
    walk = _Walk(with_source)
    walk.visit(item.__name__, item, containers=False)
    return "\n".join(walk.lines), walk.modules


class _Walk:
    def __init__(self, with_source: bool) -> None:
        self.with_source, self.lines, self.modules = with_source, list[str](), list[ModuleType]()
        self._seen: set[int] = set()

    def visit(self, name: str, item: Any, containers: bool) -> None:
        item = item.__func__ if isinstance(item, classmethod | staticmethod) else item
        item = item.fget if isinstance(item, property) else item
        item = inspect.unwrap(item) if callable(item) else item  # decorators, such as `recurrence`
        if _is_plain(item, containers):
            self.lines.append(f"{name} = {item!r}")
        elif inspect.ismodule(item):
            self.modules.append(item)
        elif (inspect.isclass(item) or inspect.isfunction(item)) and id(item) not in self._seen:
            self._seen.add(id(item))
            module = sys.modules.get(item.__module__)
            has_file = module is not None and "__file__" in vars(module)
            if has_file and module:
                self.modules.append(module)
            if has_file and "<locals>" not in item.__qualname__:
                return  # its file says all there is to say
            if inspect.isfunction(item):
                self._visit_function(name, item, has_file)
            else:
                for key, member in vars(item).items():
                    if callable(member) or not key.startswith("__"):
                        self.visit(f"{name}.{key}", member, containers=self.with_source)

    def _visit_function(self, name: str, function: FunctionType, has_file: bool) -> None:
        steps = [step for code in _with_inner(function.__code__) for step in dis.get_instructions(code)]
        used = dict(zip(function.__code__.co_freevars, _contents(function.__closure__ or ()), strict=True))
        used |= dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})  # type: ignore[arg-type]
        if not has_file:
            try:
                self.lines.append(inspect.getsource(function))
            except OSError:  # typed at a prompt, so that only its bytecode is left
                self.lines += [f"{x.opname} {'' if isinstance(x.argval, CodeType) else x.argrepr}" for x in steps]
            names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys()
            used |= {key: function.__globals__[key] for key in sorted(names)}
        counters = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        keeps_a_log = any(step.opname == "STORE_SUBSCR" or step.argrepr in _MUTATIONS for step in steps)
        for key, value in used.items():
            if key not in counters:
                self.visit(f"{name}: {key}", value, containers=self.with_source and not keeps_a_log)


def _is_plain(value: Any, containers: bool) -> bool:
    """Whether a value is a number or a word, or a tuple of those. With `containers`, lists and dicts count too."""
    if isinstance(value, tuple) or (containers and isinstance(value, list)):
        return all(_is_plain(item, containers) for item in value)
    if containers and isinstance(value, dict):
        return _is_plain(list(value.items()), containers)
    return isinstance(value, int | float | str)


def _contents(cells: Any) -> Iterator[Any]:
    for cell in cells:
        value = None
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            value = cell.cell_contents
        yield value


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
