"""The one writer of whole files and folders. It stands above the layout, since every part of it writes."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DRAFT = ".partial-"


@contextlib.contextmanager
def publishing(target: Path, *, folder: bool = False) -> Iterator[Path]:
    """A hidden file or folder to fill, which replaces `target` once it is whole and on disk.

    A crash leaves the old one or the new one. Processes that may write the same target must hold a lock.
    """
    draft, old = (target.with_name(prefix + target.name) for prefix in (DRAFT, ".old-"))
    try:
        remove(draft)
        (draft if folder else target.parent).mkdir(parents=True, exist_ok=True)
        yield draft
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        if folder and target.is_dir():
            remove(old)
            target.rename(old)
        draft.replace(target)
        _flush(target.parent)
        remove(old)
    except OSError as error:
        raise OSError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        remove(draft)


def write_file(file: Path, content: bytes | str) -> None:
    with publishing(file) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(file: Path, value: Any) -> None:
    write_file(file, json.dumps(value, indent=2, default=str) + "\n")


def finite(value: Any) -> Any:
    """`value` with null for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def remove(*paths: Path) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
