"""Fetching from the hub, which limits the rate of requests: one process asks, and the others read its cache."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from ..errors import ModelError

T = TypeVar("T")
FRESH_SECONDS = 300  # longer than the ranks of a job take to start


def fetch_once(request: object, fetch: Callable[[bool], T]) -> T:
    """`fetch(local_files_only)`, which is true if a process that shares the cache has just made the same request."""
    from huggingface_hub import constants

    note = Path(constants.HF_HUB_CACHE, ".locks", "longzoo", hashlib.sha256(repr(request).encode()).hexdigest()[:32])
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # a read-only cache serves without
            note.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(note.with_suffix(".lock")))
        if not note.exists() or time.time() - note.stat().st_mtime > FRESH_SECONDS:
            result = fetch(False)
            with contextlib.suppress(OSError):
                note.touch()
            return result
    try:
        return fetch(True)
    except OSError:  # the cache has been cleared since
        return fetch(False)


def download(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The cache's folder that holds config.json and these files. Its name is their commit."""
    from huggingface_hub import snapshot_download

    def fetch(local: bool) -> str:
        wanted = ["config.json", *patterns]
        return snapshot_download(repository, revision=revision, allow_patterns=wanted, local_files_only=local)

    try:
        return Path(fetch_once((repository, revision, patterns), fetch))
    except Exception as error:  # the client raises its HTTP library's errors too
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise ModelError(f"{repository} is not a folder, and fetching it from the hub failed ({reason})") from error
