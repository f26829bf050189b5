"""The folder that converted data is kept in, and how processes share it."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ...files import cache_home, publishing, remove, write_file, writing_as
from ..errors import UserError
from ..text import printable
from .settings import DataSettings
from .store import FILES, Store, check_fingerprint

_ALWAYS_CHECKED = 1 << 26  # bytes of tokens


def cache_root(settings: DataSettings) -> Path:
    return Path(settings.cache_dir or cache_home()).expanduser().resolve() / "tokens"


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
        with writing_as(None):  # all commands share a cache
            yield
    finally:
        lock.release()


def filling_slot(folder: Path) -> contextlib.AbstractContextManager[Path]:
    """A draft that becomes `folder`, in place of its siblings, unless a rival that no lock held off is done first."""
    remove(*(path for path in folder.parent.glob("*") if "@" not in path.name))  # all but drafts
    return publishing(folder, folder=True, keep_first=True)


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
    files = filter(Path.exists, (store.folder / name for name in FILES))
    return cache_root(settings) / "checked" / digest([store.fingerprint, stamps_of(files)])
