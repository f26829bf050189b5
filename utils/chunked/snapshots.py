"""`ckpt_{c}`: the model as it stood after each chunk of a run."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data.store import publishing
from ..errors import UserError

if TYPE_CHECKING:
    from ..training import Engine

MARKER = "chunk.json"
VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    chunk: int
    step: int
    tokens: int
    written: int  # nanoseconds; a restart may write a snapshot again


def save_snapshot(engine: "Engine", run_folder: Path, chunk: int, step: int, tokens: int) -> None:
    """The folder appears whole or not at all. All ranks must call this."""
    with contextlib.ExitStack() as stack:
        draft = engine.ranks.on_main(lambda: stack.enter_context(publishing(run_folder / f"ckpt_{chunk}")))
        engine.export(draft)

        def publish() -> None:
            sizes = {path.name: path.stat().st_size for path in sorted(draft.iterdir())}
            marker = {"format": VERSION, "chunk": chunk, "step": step, "tokens": tokens, "files": sizes}
            (draft / MARKER).write_text(json.dumps(marker, indent=2) + "\n")
            stack.close()

        engine.ranks.on_main(publish)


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
