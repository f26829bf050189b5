"""The folder that converted data is kept in, and how processes share it."""

import contextlib
import hashlib
import json
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ...files import publishing, remove, write_file
from ..errors import UserError
from ..text import printable
from .settings import DataSettings
from .store import FILES, Store, check_fingerprint

_ALWAYS_CHECKED = 1 << 26  # bytes of tokens
_ABANDONED = 24 * 3600  # seconds without a write


def cache_root(settings: DataSettings) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "longzoo")
    return Path(settings.cache_dir or os.environ.get("LONGZOO_CACHE") or usual).expanduser().resolve() / "tokens"


def tell(message: str) -> None:
    """Say what every rank finds, once."""
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print(printable(message), file=sys.stderr)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def stamps_of(paths: Iterable[Path]) -> list[tuple[int, int, int]]:
    """The change time catches an edit that keeps the size and restores the modification time."""
    try:
        return [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only process that writes `folder`, as far as the filesystem's locks reach."""
    lock = FileLock(file := folder.with_name(f".{folder.name}.lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=30)
        except Timeout:
            message = f"Waiting for another process to prepare {folder}; if none is running, delete {file}"
            print(printable(message), file=sys.stderr)
            lock.acquire(poll_interval=0.5)
    except OSError as error:
        reason = f"{error.strerror} (locking {file.name})"
        raise UserError(f"cannot write in {folder.parent}: {reason}; choose another folder") from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def filling_slot(folder: Path) -> Iterator[Path]:
    """A draft that becomes `folder`, in place of its siblings, unless a rival that no lock held off is done first."""
    remove(*(path for path in folder.parent.glob("*") if "@" not in path.name or _is_abandoned(path)))
    own = folder.with_name(f"{socket.gethostname()}@{os.getpid()}@{uuid.uuid4().hex}")
    try:
        with publishing(own / "store", folder=True) as draft:
            yield draft
        try:
            (own / "store").rename(folder)  # never replaces a folder that has files
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        remove(own)


def _is_abandoned(draft: Path) -> bool:
    host, process, _ = draft.name.split("@")
    try:
        if host == socket.gethostname():
            os.kill(int(process), 0)  # only asks whether it exists
        return all(time.time() - path.stat().st_mtime > _ABANDONED for path in (draft, *draft.rglob("*")))
    except OSError as error:
        return isinstance(error, ProcessLookupError)


def verify(store: Store, settings: DataSettings) -> None:
    """Hold a store to its fingerprint. A large one is read for that only when its files are new to this cache."""
    if store.tokens.nbytes <= _ALWAYS_CHECKED:
        check_fingerprint(store)
    elif not (receipt := _receipt(store, settings)).exists():
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(UserError):  # a prepared store must open without a writable cache
                stack.enter_context(locked(receipt))
            if not receipt.exists():
                tell(f"Checking {store.folder} against its fingerprint, once")
                check_fingerprint(store)
                vouch_for(store, settings)


def vouch_for(store: Store, settings: DataSettings) -> None:
    """Remember that the store's files, as they are now, match its fingerprint."""
    if store.tokens.nbytes > _ALWAYS_CHECKED:
        with contextlib.suppress(OSError):
            write_file(_receipt(store, settings), "")


def _receipt(store: Store, settings: DataSettings) -> Path:
    return cache_root(settings) / "checked" / digest([store.fingerprint, stamps_of(store.folder / n for n in FILES)])
