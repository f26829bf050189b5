"""The user's own code: running the files of --import, and finding the source that a run depends on."""

import ast
import dis
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from .errors import UserError

_NOT_THE_USERS = {"longzoo", "torch", *sys.stdlib_module_names} - {"__main__"}
_OUR_SCRIPTS = Path(__file__).resolve().parents[1] / "train"


def import_files(given: dict[str, Any], keep: bool) -> dict[str, Any]:
    """Run the files of `--import`. They stay among the `given` values only for settings that `keep` them."""
    for file in given.get("import_", ()):
        _import_file(Path(file).expanduser())
    return {name: value for name, value in given.items() if keep or name != "import_"}


def _import_file(file: Path) -> None:
    if not file.is_file():
        raise UserError(f"--import {file}: there is no such file")
    path, name = file.resolve(), file.stem
    source = path.read_bytes()
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"  # the file must not hide a module of the same name
    if name in sys.modules and getattr(sys.modules[name], "_longzoo_source", source) == source:
        return  # it has been run. One that was edited since then, as in a notebook, is run again
    sys.path.append(str(path.parent))  # for the files beside it
    spec: Any = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["_longzoo_source"] = source
    try:
        # Not from Python's cache of bytecode, which misses an edit that keeps the file's size within one second.
        exec(spec.loader.source_to_code(source, str(path)), vars(module))
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise UserError(f"--import {place}: {type(error).__name__}: {error}") from error


def find_sources(files: Iterable[Path], definitions: Iterable[Any]) -> dict[str, bytes]:
    """The content, by a relative file name, of `files` and of the files that hold these classes and functions.

    The user's files that those import are included, and installed packages are not. What was defined in a notebook has
    no file, so the source of its functions stands in for one.
    """
    sources: dict[str, bytes] = {}
    waiting = [(file.name, file.expanduser().resolve()) for file in files]
    for item in definitions:
        if item.__module__.partition(".")[0] in _NOT_THE_USERS:
            continue
        file = Path(getattr(sys.modules.get(item.__module__), "__file__", None) or "")
        if not file.is_file():
            sources[f"{item.__name__}.txt"] = "\n".join(_describe(item, set())).encode()
        elif file.resolve().parent != _OUR_SCRIPTS:  # which are `__main__` when they are run by path
            waiting.append((file.name, file.resolve()))
    seen = set()
    for name, file in waiting:  # which grows
        if file not in seen:
            seen.add(file)
            while name in sources:
                name = f"_{name}"
            sources[name] = file.read_bytes()
            waiting += _imported_files(file) if file.suffix == ".py" else []
    return dict(sorted(sources.items()))


def _imported_files(file: Path) -> Iterator[tuple[str, Path]]:
    """The user's files that `file` imports, at its top or inside a function. They are found without running them."""
    try:
        nodes = [
            node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
    except SyntaxError:  # it is being edited
        return
    installed = (sys.prefix, sys.base_prefix, sys.exec_prefix)
    folders = [file.parent, *(Path(entry).resolve() for entry in sys.path)]
    folders = [
        folder
        for folder in folders
        if not {"site-packages", "dist-packages"} & {*folder.parts}
        and not any(folder.glob("*.dist-info"))
        and not any(folder.is_relative_to(Path(prefix, "lib").resolve()) for prefix in installed)
    ]
    for node in nodes:
        level, package = (node.level, node.module) if isinstance(node, ast.ImportFrom) else (0, None)
        for alias in node.names:
            parts = [part for part in f"{package or ''}.{alias.name}".split(".") if part]
            if not level and parts[0] in _NOT_THE_USERS:
                continue
            for depth in range(1, len(parts) + 1):  # importing a.b runs a too
                stem = "/".join(parts[:depth])
                bases = file.parents[level - 1 : level] if level else folders
                choices = ((name, base / name) for base in bases for name in (f"{stem}/__init__.py", f"{stem}.py"))
                if found := next(((name, path) for name, path in choices if path.is_file()), None):
                    yield found


def _describe(item: Any, seen: set[int]) -> Iterator[str]:
    """The source of a class's methods or of a function, and of the functions and constants that those refer to."""
    item = item.__func__ if isinstance(item, classmethod | staticmethod) else getattr(item, "fget", item)
    item = inspect.unwrap(item) if callable(item) else item
    is_users = getattr(item, "__module__", None) not in sys.modules or item.__module__ == "__main__"
    if isinstance(item, int | float | str):
        yield repr(item)
    elif id(item) in seen or not is_users:
        return
    elif inspect.isclass(item):
        seen.add(id(item))
        for name, member in vars(item).items():
            if callable(member) or not name.startswith("__"):
                yield from (f"# {item.__name__}.{name}\n{text}" for text in _describe(member, seen))
    elif inspect.isfunction(item):
        seen.add(id(item))
        steps = [step for code in _with_inner(item.__code__) for step in dis.get_instructions(code)]
        try:
            yield inspect.getsource(item)
        except OSError:  # typed at a prompt, so that only its bytecode is left
            yield " ".join(step.opname + ("" if isinstance(step.argval, CodeType) else step.argrepr) for step in steps)
            yield repr((item.__defaults__, item.__kwdefaults__))
        for name in sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & item.__globals__.keys()):
            yield from (f"# {name}\n{text}" for text in _describe(item.__globals__[name], seen))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
