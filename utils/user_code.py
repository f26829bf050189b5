"""The user's own code: running the files of --import or of an export, and finding the source that a run depends on."""

import ast
import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ..models.registry import registering_apart
from .definitions import describe
from .errors import UserError

_NOT_THE_USERS = {"longzoo", "torch", *sys.stdlib_module_names} - {"__main__"}
_OUR_SCRIPTS = Path(__file__).resolve().parents[1] / "train"  # they are `__main__` when they are run by path

# For each of the user's files, its content when we first saw it in this process, and its module's spec at that time.
# Python runs a file once, so a later edit is not what runs. Reloading a module gives it a new spec.
_first_seen: dict[Path, tuple[bytes, Any]] = {}


def import_files(given: dict[str, Any], keep: bool) -> dict[str, Any]:
    """Run the files of `--import`. They stay among the `given` values only for settings that `keep` them."""
    for file in given.get("import_", ()):
        _import_file(Path(file).expanduser())
    return {name: value for name, value in given.items() if keep or name != "import_"}


def _import_file(file: Path) -> None:
    """Each file runs once, and again if it or a file that it imports has been edited since, as in a notebook."""
    if not file.is_file():
        raise UserError(f"--import {file}: there is no such file")
    path, loaded = file.resolve(), _loaded_modules()
    files = _with_imports([(path.name, path)]).values()
    if any(_content_that_runs(own, loaded) != own.read_bytes() for own in files):
        for own in files:
            if own in loaded and loaded[own].__name__ != "__main__":
                del sys.modules[loaded.pop(own).__name__], _first_seen[own]
                Path(importlib.util.cache_from_source(str(own))).unlink(missing_ok=True)
    if path not in loaded:
        sys.path.append(str(path.parent))  # for the files beside it
        source, *_ = (_content_that_runs(own, loaded) for own in files)
        _run(file, path, source, f"--import {file}")


@contextlib.contextmanager
def running_copies(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """Run these files of an exported model, so that it can be built inside the block.

    They get the copies in `folder` when they import each other. What they register and import is forgotten afterwards,
    so neither the user's own work nor another exported model is mixed up with a layer or a file of the same name.
    """
    tops = {path.stem for path in folder.glob("*")} - _NOT_THE_USERS

    def take_out() -> dict[str, ModuleType]:
        alike = [name for name in sys.modules if name.partition(".")[0] in tops]
        return {name: sys.modules.pop(name) for name in alike if not _is_installed_module(name)}

    hidden, writes_no_bytecode = take_out(), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # the folder is somebody's upload, or the hub's cache
    try:
        with registering_apart(lambda item: _is_installed_module(item.__module__)):
            for file in (folder / name for name in names):
                _run(Path(f"exported_{file.name}"), file, file.read_bytes(), str(file))
            yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = writes_no_bytecode
        take_out()
        sys.modules.update(hidden)


def _run(file: Path, path: Path, source: bytes, shown: str) -> None:
    """Run `source`, which lies at `path`, as a module that is named after `file`."""
    name = file.stem
    while name in sys.modules:
        name += "_"  # the file must not hide a module of the same name
    spec: Any = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not from Python's cache of bytecode, which misses an edit that keeps the file's size within one second.
        exec(spec.loader.source_to_code(source, str(path)), vars(module))
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{shown}, line {lines[-1]}" if lines else shown
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error


def find_sources(files: Iterable[Path], definitions: Iterable[Any], refuse_edited: bool = False) -> dict[str, bytes]:
    """The content, by a relative file name, of `files` and of the files that hold these classes and functions.

    The user's files that those import are included, and installed packages are not. What a file does not show, such as
    a class from a notebook or a value that a closure holds, is described in a text of its own. With `refuse_edited`, it
    is an error if a module's file has been edited since Python ran it.
    """
    texts: dict[str, bytes] = {}
    roots = [(file.name, file.expanduser().resolve()) for file in files]
    for item in definitions:
        if item.__module__.partition(".")[0] in _NOT_THE_USERS:
            continue
        file = _file_of(sys.modules.get(item.__module__))
        if file and not _is_users(file):
            continue
        text, modules = describe(item, with_source=file is None)
        if text:
            texts[f"{item.__name__}.txt"] = text.encode()
        used = [_file_of(module) for module in modules if module.__name__.partition(".")[0] not in _NOT_THE_USERS]
        roots += [(own.name, own) for own in (file, *used) if own and _is_users(own)]
    loaded, sources = _loaded_modules(), {}
    for name, file in _with_imports(roots).items():
        sources[name] = _content_that_runs(file, loaded)
        if refuse_edited and sources[name] != file.read_bytes() and loaded[file].__name__ != "__main__":
            raise UserError(
                f"{name} has changed since Python imported it, so its old code would run; restart or reload it"
            )
    return dict(sorted((sources | texts).items()))


def _content_that_runs(file: Path, loaded: dict[Path, ModuleType]) -> bytes:
    content, spec = _first_seen.get(file, (None, None))
    now = loaded[file].__spec__ if file in loaded else None
    is_reloaded = spec is not None and spec is not now
    if content is None or file not in loaded or is_reloaded:
        content = file.read_bytes()
    _first_seen[file] = content, now
    return content


def _loaded_modules() -> dict[Path, ModuleType]:
    """The user's modules that have been run, by their files."""
    others = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] not in _NOT_THE_USERS]
    named = [module for module in others if "-packages" not in str(getattr(module, "__dict__", {}).get("__file__"))]
    return {file: module for module in named if (file := _file_of(module))}


def _file_of(module: ModuleType | None) -> Path | None:
    file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    return file.resolve() if file.is_file() else None


def _is_users(file: Path) -> bool:
    return file.parent != _OUR_SCRIPTS and not _is_installed(file.parent)


def _is_installed_module(name: str) -> bool:
    module = sys.modules.get(name)
    places = [file.parent] if (file := _file_of(module)) else map(Path, getattr(module, "__path__", ()))
    return any(map(_is_installed, places))


def _is_installed(folder: Path) -> bool:
    """Whether a folder belongs to Python itself, or to a package that pip or the system has installed."""
    if {"site-packages", "dist-packages"} & {*folder.parts}:
        return True
    homes = [Path(prefix, "lib").resolve() for prefix in (sys.prefix, sys.base_prefix)]
    homes += [Path(entry).resolve() for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))]
    return any(folder.is_relative_to(home) for home in homes)


def _with_imports(roots: list[tuple[str, Path]]) -> dict[str, Path]:
    """These files and all of the user's that they import, directly or not. Each gets a name of its own."""
    found: dict[str, Path] = {}
    waiting = list(roots)
    search = [Path(entry).resolve() for entry in sys.path] if roots else []
    search = [folder for folder in search if not _is_installed(folder)]
    while waiting:
        name, file = waiting.pop(0)
        if file not in found.values():
            while name in found:
                name = f"_{name}"
            found[name] = file
            # Imports come first, so that a file which is also a root gets the name by which it is imported.
            waiting[:0] = _imported_files(file, name, [file.parent, *search])
    return found


def _imported_files(file: Path, own_name: str, search: list[Path]) -> Iterator[tuple[str, Path]]:
    """The files in the folders `search` that `file` imports, at its top or inside a function. None of them is run."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # it is being edited, or is compiled code
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, package = (node.level, node.module) if isinstance(node, ast.ImportFrom) else (0, None)
        folders = file.parents[level - 1 : level] if level else search
        prefix = "".join(f"{part}/" for part in own_name.split("/")[:-level])  # the package of a relative import
        for alias in node.names:
            parts = [part for part in f"{package or ''}.{alias.name}".split(".") if part]
            if not level and parts[0] in _NOT_THE_USERS:
                continue
            for depth in range(1, len(parts) + 1):  # importing a.b runs a too
                names = ("/".join(parts[:depth]) + ending for ending in ("/__init__.py", ".py"))
                choices = [(prefix + name, folder / name) for name in names for folder in folders]
                if found := next(((name, path.resolve()) for name, path in choices if path.is_file()), None):
                    yield found
