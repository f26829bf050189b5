"""Reading what a run logged."""

import contextlib
import json
from pathlib import Path
from typing import Any


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The lines of a run's metrics.jsonl, less any that a crash cut short."""
    file, lines = folder / "metrics.jsonl", []
    for line in file.read_bytes().splitlines() if file.is_file() else []:
        with contextlib.suppress(ValueError):
            lines.append(json.loads(line))
    return lines
