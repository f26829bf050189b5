"""Reading what a run logged. Lines that a crash cut short are passed over."""

import contextlib
import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Every line of a run's metrics.jsonl."""
    return list(each_line(folder))


def each_line(folder: Path) -> Iterator[dict[str, Any]]:
    return filter(None, map(_parse, _lines(folder)))


def read_series(folder: Path, key: str, most: int = 5000) -> tuple[list[int], list[float]]:
    """The steps and values of one metric, thinned evenly to `most`. The last is always among them."""
    mark = json.dumps(key).encode() + b":"
    count = sum(mark in line for line in _lines(folder))
    stride, found = -(-count // most), (line for line in _lines(folder) if mark in line)
    chosen = (_parse(line) for after, line in enumerate(found, 1 - count) if after % stride == 0)
    points = [line for line in chosen if line.get(key) is not None]
    return [line["step"] for line in points], [line[key] for line in points]


def last_line(folder: Path, step: float = float("inf")) -> tuple[dict[str, Any], int]:
    """The last line up to `step` and the byte at which it ends, searching from the end of the file."""
    file = folder / "metrics.jsonl"
    if file.is_file() and file.stat().st_size:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if (line := _parse(text[start:end])) and line["step"] <= step:
                    return line, end
                end = start
    return {}, 0


def _lines(folder: Path) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        yield from file


def _parse(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except ValueError:
        return {}
    return value if isinstance(value, dict) and "step" in value else {}
