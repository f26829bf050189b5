"""`ckpt_{c}`: the model as it stood after each chunk of a run."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...files import write_json
from ...utils.errors import UserError
from ...utils.ranks import Ranks

MARKER = "chunk.json"
VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    chunk: int
    step: int
    tokens: int
    written: int  # nanoseconds; a restart may write a snapshot again


def save_snapshot(
    export: Callable[[Path], None], ranks: Ranks, run_folder: Path, chunk: int, step: int, tokens: int
) -> None:
    """The folder appears whole or not at all. All ranks must call this."""
    with ranks.publishing(run_folder / f"ckpt_{chunk}") as draft:
        export(draft)

        def mark() -> None:
            sizes = {path.name: path.stat().st_size for path in sorted(draft.iterdir())}
            write_json(
                draft / MARKER, {"format": VERSION, "chunk": chunk, "step": step, "tokens": tokens, "files": sizes}
            )

        ranks.on_main(mark)


def list_snapshots(run_folder: Path) -> list[Snapshot]:
    """The finished ones in order. The sizes in the marker also expose one that is still being copied."""
    found = []
    for folder in run_folder.glob("ckpt_*"):
        if re.fullmatch(r"ckpt_[0-9]+", folder.name) and (marker := _read_marker(folder)):
            with contextlib.suppress(OSError, KeyError):
                if all((folder / name).stat().st_size == size for name, size in marker["files"].items()):
                    written = (folder / MARKER).stat().st_mtime_ns
                    found.append(Snapshot(folder, marker["chunk"], marker["step"], marker["tokens"], written))
    return sorted(found, key=lambda snapshot: snapshot.chunk)


def refuse_foreign_snapshots(run_folder: Path) -> None:
    """A new run must not write over, or be plotted with, another's models."""
    taken = [path.name for path in sorted(run_folder.glob("ckpt_*")) if re.fullmatch(r"ckpt_[0-9]+", path.name)]
    if taken and not (run_folder / "run.json").is_file():
        raise UserError(
            f"{run_folder} holds {taken[0]} from something other than this run; choose another --output-dir"
        )


def _read_marker(folder: Path) -> Mapping[str, Any] | None:
    try:
        marker: dict[str, Any] = json.loads((folder / MARKER).read_bytes())
        version = marker["format"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version != VERSION:
        raise UserError(f"{folder / MARKER} has format version {version}; upgrade longzoo to read it")
    return marker
