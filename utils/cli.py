"""From a command line to a dataclass of settings, and from a user's mistake to one line."""

import ast
import contextlib
import ctypes
import dataclasses
import difflib
import functools
import importlib.util
import io
import json
import math
import os
import platform
import re
import sys
import traceback
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from ..files import writing_as
from ..models.errors import ModelError
from .errors import UserError
from .help import format_help
from .text import printable

Settings = TypeVar("Settings")
Main = TypeVar("Main", bound=Callable[..., None])

_TRUTH = {"": True, "true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def script(main: Main) -> Main:
    """Make a function a command, which owns its process and ends a user's mistake with one line and status 2."""

    @functools.wraps(main)
    def guarded(*args: Any, **kwargs: Any) -> None:
        keep_freed_memory()
        try:
            with writing_as(_name_of(main)), _sharing_cores():
                main(*args, **kwargs)
        except BrokenPipeError:  # `| head` has seen enough
            raise SystemExit(141) from None
        except (ValueError, OSError) as error:
            if not _is_users_mistake(error):
                raise
            sys.stderr.write(f"error: {printable(str(error))}\n")
            raise SystemExit(2) from None
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not re.search("allocate memory|out of memory", str(error)):
                raise
            reason = printable(str(error).partition("\n")[0][:200])
            sys.stderr.write(f"error: out of memory; ask for a smaller batch, length or model\n{reason}\n")
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None

    return typing.cast(Main, guarded)


def _sharing_cores() -> contextlib.AbstractContextManager[None]:
    if "torch" not in sys.modules:  # this command has no use for it
        return contextlib.nullcontext()
    from .threads import sharing_cores

    return sharing_cores()


def _name_of(main: Callable[..., None]) -> str:
    """The same however the command is started, as ledgers keep it."""
    name = getattr(main, "__name__", "main")
    return Path(getattr(sys.modules.get(main.__module__), "__file__", name)).stem if name == "main" else name


def keep_freed_memory() -> None:
    """Have glibc keep up to 1 GiB of freed heap. Else each step hands its activations back and faults them in again.

    This holds for the whole process, so it yields to any malloc setting in the environment.
    """
    tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not tuned and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, at its largest
        ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD


def _is_users_mistake(error: Exception) -> bool:
    if isinstance(error, UserError | ModelError | OSError):
        return True
    from ..kernels.runtime import BackendError  # late, as it brings torch

    return isinstance(error, BackendError)


def flag(field: str) -> str:
    return ("-" if len(field) == 1 else "--") + field.replace("_", "-")


def flag_names(settings_class: Any, aliases: Mapping[str, str]) -> dict[str, str]:
    """Each flag and the field that it sets. A field's own flag comes before its aliases."""
    own = {flag(field.name): field.name for field in _flag_fields(settings_class)} | {"--import": "import"}
    return own | {flag(alias.lstrip("-")): own[flag(name)] for alias, name in aliases.items() if flag(name) in own}


def nearest(word: str, known: Iterable[str]) -> str:
    """The end of a complaint about a word that is not known."""
    close = difflib.get_close_matches(word, known, 1, 0.7)
    return f"; did you mean {close[0]}?" if close else "; --help lists them"


def _flag_fields(settings_class: Any) -> list[dataclasses.Field[Any]]:
    hints = typing.get_type_hints(settings_class, include_extras=True)
    return [f for f in dataclasses.fields(settings_class) if tyro.conf.Positional not in typing.get_args(hints[f.name])]


def read_value(text: str) -> Any:
    """JSON, a Python literal, a list between commas, or else a word."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    parts = [part.strip() for part in text.strip("[]()").split(",")]
    return text if parts == [text] else [read_value(part) for part in parts if part]


def require_between(settings: Any, low: float, high: float, *fields: str) -> None:
    for field in fields:
        if (value := getattr(settings, field)) is not None and not (low <= value <= high and math.isfinite(value)):
            limits = f"at least {low:,.9g}" if high == math.inf else f"between {low:,.9g} and {high:,.9g}"
            raise UserError(f"{flag(field)} must be {limits}, not {value}")


def require_at_least(settings: Any, low: float, *fields: str) -> None:
    require_between(settings, low, math.inf, *fields)


def parse(
    settings_class: type[Settings], argv: Sequence[str] | None = None, aliases: Mapping[str, str] | None = None
) -> Settings:
    """Fill a dataclass from the command line. Its docstrings are the help text."""
    return settings_class(**read_flags(settings_class, argv, aliases))


def read_flags(
    settings_class: Any,
    argv: Sequence[str] | None,
    aliases: Mapping[str, str] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The fields that the command line sets, and their values. It also runs the files of `--import`.

    `aliases` maps other spellings to fields: {"dataset": "data", "m": "model"}. `defaults` are for --help to show.
    A switch may be followed by true or false. Of a repeated flag the last counts, unless it takes several values.
    """
    words = [str(word) for word in (sys.argv[1:] if argv is None else argv)]
    hints, flags = typing.get_type_hints(settings_class, include_extras=True), []
    fields, names = _flag_fields(settings_class), flag_names(settings_class, aliases or {})
    if {"-h", "--help"} & {*words}:
        print(format_help(settings_class, names, defaults or {}))
        raise SystemExit(0)
    for word in (word.partition("=")[0] for word in words if re.match(r"--[a-zA-Z][\w-]*(=|$)", word)):
        if not {flag(word[2:]), flag(re.sub("^--no[-_]", "", word))} & names.keys():
            raise UserError(f"there is no flag {word}{nearest(flag(word[2:]), names)}")
    for field in fields:  # tyro lists each flag's uses, so that we see which were given
        others = [alias for alias, name in (aliases or {}).items() if flag(name) == flag(field.name)]
        if switch := hints[field.name] is bool:
            others += [f"no_{name}" for name in (field.name, *others)]
        option = tyro.conf.arg(aliases=[*map(flag, others)] or None)
        flags.append(_repeatable(field.name, Annotated[bool, _SWITCH] if switch else hints[field.name], option))
    flags.append(_repeatable("import_", tuple[Path, ...], tyro.conf.arg(name="import")))
    given = dict(vars(_run_tyro(settings_class, flags, words)))
    for file in sum(given.pop("import_"), ()):
        _import_file(file.expanduser())

    for field in fields:
        name, uses = field.name, given.pop(field.name)
        if not uses and _is_required(field):
            raise UserError(f"{flag(name)} is required; --help lists the flags")
        if uses and hints[name] is bool:
            given[name] = uses[-1] != _ends_negated(name, words, aliases or {})
        elif uses:
            given[name] = functools.reduce(lambda a, b: a + b if isinstance(a, tuple | list) and b else b, uses)
            if given[name] in ((), []):
                raise UserError(f"{flag(name)} needs a value")
    return given


def _ends_negated(switch: str, words: list[str], aliases: Mapping[str, str]) -> bool:
    """Whether a switch was last given as --no-switch, which tyro takes for just another of its names."""
    names = [switch, *(alias for alias, name in aliases.items() if flag(name) == flag(switch))]
    negated = {flag(name): False for name in names} | {flag(f"no_{name}"): True for name in names}
    return [negated[key] for word in words if (key := word.partition("=")[0].replace("_", "-")) in negated][-1]


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _repeatable(name: str, hint: Any, option: object) -> tuple[str, Any, tuple[()]]:
    return name, Annotated[tuple[hint, ...], tyro.conf.UseAppendAction, option], ()


def _truth(words: list[str]) -> bool:
    if (word := " ".join(words).lower()) not in _TRUTH:
        raise ValueError(f"it takes true or false, not {word!r}")
    return _TRUTH[word]


_SWITCH = tyro.constructors.PrimitiveConstructorSpec("*", "[true|false]", _truth, lambda _: True, lambda x: [str(x)])


def _whole_number(words: list[str]) -> int:
    if not float(words[0]).is_integer():
        raise ValueError(f"it takes a whole number, not {words[0]!r}")
    return int(float(words[0]))


_COUNT = tyro.constructors.PrimitiveConstructorSpec(1, "INT", _whole_number, lambda _: True, lambda x: [str(x)])
Count = Annotated[int, _COUNT]  # may be written as 2e9


def _run_tyro(settings_class: Any, flags: list[Any], words: list[str]) -> Any:
    frozen, panel = settings_class.__dataclass_params__.frozen, io.StringIO()
    line = dataclasses.make_dataclass(
        "Line", flags, bases=(settings_class,), namespace={"__post_init__": lambda _: None}, kw_only=True, frozen=frozen
    )
    try:
        with contextlib.redirect_stderr(panel):
            return tyro.cli(line, args=words)
    except SystemExit as stop:
        if not stop.code:
            raise
    # The complaint as one line, without the frame and the help that follows.
    lines = re.sub(r"\x1b\[[\d;]*m", "", panel.getvalue()).strip().splitlines()[1:]  # the first is its title
    text = " ".join(re.sub("[─-╿]|-{3,}", " ", " ".join(lines)).split())
    raise UserError(re.split(" (?:For full helptext|Argument helptext|Got errors)", text)[0])


def _import_file(file: Path) -> None:
    if not file.is_file():
        raise UserError(f"--import {file}: there is no such file")
    path, name = file.resolve(), file.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return
        name += "_"
    sys.path.append(str(path.parent))  # for the files beside it
    spec: Any = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [
            f", line {frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(path)
        ]
        raise UserError(f"--import {file}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
