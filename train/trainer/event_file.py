"""A run's metrics as an event file for TensorBoard."""

import math
import time
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from ...utils.extras import require

_NAME = "events.out.tfevents.{}.longzoo"


class EventFile:
    """It starts with `lines` and replaces the folder's earlier one, so no step is there twice after a resume."""

    def __init__(self, folder: Path, lines: Iterable[Mapping[str, Any]]) -> None:
        self._event = require("tensorboard.compat.proto.event_pb2").Event
        self._writer = require("tensorboard.summary.writer.record_writer").RecordWriter
        for earlier in folder.glob(_NAME.format("*")):
            earlier.unlink()
        # The name is new, since a TensorBoard that is running would read on from its place in a file that it knows.
        self._file = folder / _NAME.format(time.time_ns())
        self._append([self._event(wall_time=time.time(), file_version="brain.Event:2")])
        self.add(lines)

    def add(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """One event for each line of metrics.jsonl, with a scalar for each of its numbers. A null becomes NaN."""
        self._append(map(self._as_event, lines))

    def _as_event(self, line: Mapping[str, Any]) -> Any:
        event = self._event(wall_time=time.time(), step=line["step"])
        for name, value in line.items():
            if name != "step" and isinstance(value, Real | None):
                event.summary.value.add(tag=name, simple_value=math.nan if value is None else float(value))
        return event

    def _append(self, events: Iterable[Any]) -> None:
        with self._file.open("ab") as stream:
            writer = self._writer(stream)
            for event in events:
                writer.write(event.SerializeToString())
