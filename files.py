"""The one writer of whole files and folders. It stands above the layout, since every part of it writes.

A command replaces only what the same command wrote and nobody has changed since. It knows those files from a hidden
ledger in their folder. Outside a command, a file that the caller named is replaced, but a side file keeps the rule.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

DRAFT = ".partial-"
LEDGER = ".longzoo-files"
_HOST = socket.gethostname()
_ANY = "any"  # in place of the digest of a reserved file
_LIBRARY = "python"  # in place of the command, for a side file that a library call wrote
_HEAD = 1 << 24  # release 0.1.0's digests cover only so many of a file's first bytes
_WHOLE = "-whole"  # ends the digest of a larger file, to tell it from those
_PLOT_NUMBERS = rb"(panel,)?series,.*,standard error\n"
# How files begin that are ours though no ledger lists them: a report, and what may stand beside one.
_REPORT = re.compile(
    rb'(\[\s*)?\{\s*"format_version": 1,\s*"(settings|model|text|command)"|'
    rb'<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta [^>]*>\n<title>.*, \d+ steps</title>'
)
_SIDE_FILES = {
    ".png": rb"(?s)\x89PNG.{,256}Matplotlib",
    ".pdf": rb"(?s)%PDF.*/Creator \(longzoo\)",
    ".svg": rb"(?s)<\?xml.*<dc:title>longzoo</dc:title>",
    ".csv": rb"(,\d+)+\n|chunk,step,tokens|" + _PLOT_NUMBERS,
    ".tsv": rb"(\t\d+)+\n",
}

_command: ContextVar[str | None] = ContextVar("command", default=None)


def cache_home() -> Path:
    """Where kernels and converted data are kept."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "longzoo")
    return Path(os.environ.get("LONGZOO_CACHE") or usual).expanduser().absolute()


@contextlib.contextmanager
def writing_as(command: str | None) -> Iterator[None]:
    """Hold what is written to the rule. None lifts it, for a cache."""
    token = _command.set(command)
    try:
        yield
    finally:
        _command.reset(token)


@contextlib.contextmanager
def guarding_side_file(file: Path) -> Iterator[None]:
    """For writing a plot's numbers. The caller did not name that file, so the rule holds outside a command too."""
    with writing_as(_command.get() or _LIBRARY):
        if _command.get() == _LIBRARY and file.is_file() and re.match(_PLOT_NUMBERS, _head(file, 1 << 16)):
            adopt(file)
        yield


def claim(*outputs: Path | None, inputs: Iterable[Path | None] = ()) -> None:
    """Find out before the work, not after it, that a result could not be written. Name all files of one report."""
    files = [file for file in outputs if file and not _is_stream(file)]
    sources = [file for file in inputs if file and file.exists()]
    for file in files:
        if file.exists() and any(map(file.samefile, sources)):
            raise FileExistsError(f"{file} is an input of this command, so it is not replaced; choose another output")
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.is_dir() or not os.access(file.parent, os.W_OK):
            raise PermissionError(f"cannot write the file {file}: it is a folder, or its folder is read-only")
    for file in files:
        if file.is_file() and _REPORT.match(_head(file, 1024)):
            adopt(file, *files)
    for file in files:
        _refuse_foreign(file)


def adopt(marker: Path, *files: Path) -> None:
    """Own a copy's or an earlier release's files, which no ledger lists. The caller knows `marker` by its content."""
    if _command.get() and not _is_listed(marker.parent, marker.name):
        for file in filter(Path.is_file, (*(set(files) - {marker}), marker)):  # the marker last, in case of a crash
            if re.match(_SIDE_FILES.get(file.suffix, b""), _head(file, 1 << 24)):
                _list(file, _digest(file))


def has_whole_digest(file: Path) -> bool:
    """Whether the ledger would notice a change anywhere in `file`."""
    if file.stat().st_size <= _HEAD:
        return _is_listed(file.parent, file.name)
    ledger, start = file.parent / LEDGER, json.dumps([file.name])[:-1]
    lines = ledger.read_text(errors="replace").splitlines() if ledger.is_file() else []
    return any(line.startswith(start) and line.endswith(f'{_WHOLE}"]') for line in lines)


def reserve(file: Path) -> None:
    """Own a file whatever it comes to hold: a log, or a result that is made again if damaged."""
    if not _is_stream(file):
        _refuse_foreign(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        _list(file, _ANY)


@contextlib.contextmanager
def publishing(target: Path, *, folder: bool = False, keep_first: bool = False) -> Iterator[Path]:
    """A hidden file or folder to fill, which replaces `target` once it is whole and on disk.

    A crash leaves the old one or the new one. A folder keeps those of its files that the new one lacks. With
    `keep_first`, a folder that another process has published meanwhile stays as it is.
    """
    if not folder and _is_stream(target):
        yield target
        return
    if not folder:
        _refuse_foreign(target)
    draft = target.with_name(f"{DRAFT}{target.name[:50]}.{uuid.uuid4().hex[:8]}@{_HOST}@{os.getpid()}")
    try:
        remove(*filter(_is_abandoned, target.parent.glob(f"{DRAFT}*@*@*[0-9]")))
        (draft if folder else target.parent).mkdir(parents=True, exist_ok=True)
        with writing_as(None):
            yield draft
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        if not folder and _command.get():
            _list(target, _digest(draft))
        if not (folder and target.is_dir()):
            draft.replace(target)
        elif not keep_first:
            _replace_folder(draft, target)
        _flush(target.parent)
    except OSError as error:
        raise OSError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        remove(draft)


def write_file(file: Path, content: bytes | str) -> None:
    with publishing(file) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(file: Path, value: Any) -> None:
    write_file(file, json.dumps(finite(value), indent=2, default=str) + "\n")


def finite(value: Any) -> Any:
    """`value` with null for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def spelled(value: Any) -> Any:
    """`value` with NaN and infinity as transformers writes them, for a file that must read back the same."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda name: {"__float__": name})


def discard(*files: Path) -> None:
    """Delete files, under the same rule as replacing them."""
    for file in files:
        _refuse_foreign(file)
        file.unlink(missing_ok=True)


def remove(*paths: Path) -> None:
    """Delete drafts and caches, whatever they hold."""
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()


def _is_stream(file: Path) -> bool:
    """Such as /dev/null, /dev/stdout or a pipe, which are written to and never replaced."""
    return file.is_char_device() or file.is_fifo() or (file.parent == Path("/dev") and file.is_file())


def _refuse_foreign(file: Path) -> None:
    if not _command.get() or not file.exists():
        return
    if file.is_file() and (not file.stat().st_size or _is_own(file)):
        return
    writer = "a plot from Python" if _command.get() == _LIBRARY else "this command"
    raise FileExistsError(
        f"{file} was not written by {writer}, or has been changed since, so it is not replaced; "
        "move it away or choose another output"
    )


def _is_own(file: Path) -> bool:
    """Whether the running command wrote `file` as it is now."""
    entry = file.parent, file.name, _command.get()
    if not _is_listed(*entry):
        return False
    if _is_listed(*entry, _ANY):
        return True
    if has_whole_digest(file):
        return _is_listed(*entry, _digest(file))
    if not _is_listed(*entry, _head_digest(file)):
        return False
    _list(file, _digest(file))  # from now on the whole file is watched
    return True


def _list(file: Path, digest: str) -> None:
    if _command.get() and not _is_listed(file.parent, file.name, _command.get(), digest):
        with (file.parent / LEDGER).open("a") as ledger:  # one short append, so that processes need no lock
            ledger.write(json.dumps([file.name, _command.get(), digest]) + "\n")
        _flush(file.parent / LEDGER)


def _is_listed(folder: Path, *entry: str | None) -> bool:
    """Whether a line of the ledger, [name, command, digest], starts with `entry`."""
    return (folder / LEDGER).is_file() and json.dumps(entry)[:-1].encode() in (folder / LEDGER).read_bytes()


def _digest(file: Path) -> str:
    """Of the size and all the content."""
    if (size := file.stat().st_size) <= _HEAD:
        return _head_digest(file)
    with file.open("rb") as stream:
        return f"{size}-{hashlib.file_digest(stream, 'sha256').hexdigest()[:16]}{_WHOLE}"


def _head_digest(file: Path) -> str:
    return f"{file.stat().st_size}-{hashlib.sha256(_head(file, _HEAD)).hexdigest()[:16]}"


def _head(file: Path, size: int) -> bytes:
    with file.open("rb") as stream:
        return stream.read(size)


def _is_abandoned(draft: Path) -> bool:
    """Whether its writer has died. Of one on another machine, only a day's silence tells."""
    _, host, pid = draft.name.rsplit("@", 2)
    try:
        if host == _HOST:
            os.kill(int(pid), 0)  # only asks whether it exists
        return all(time.time() - path.stat().st_mtime > 24 * 3600 for path in (draft, *draft.rglob("*")))
    except (OSError, ValueError) as error:
        return isinstance(error, ProcessLookupError)


def _replace_folder(draft: Path, target: Path) -> None:
    old = target.rename(draft.with_name(draft.name.replace(DRAFT, ".old-", 1)))
    draft.rename(target)
    for path in old.iterdir():
        if not (target / path.name).exists():
            path.rename(target / path.name)
    remove(old)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
