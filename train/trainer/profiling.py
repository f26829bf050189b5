"""--profile: where the time of a few updates goes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import profiler

from ...files import publishing
from ...utils.ranks import Ranks
from ...utils.tables import markdown_table
from .engines import Engine
from .parts import Part

SKIPPED, RECORDED, SHOWN = 2, 3, 15  # updates, updates, ops


class Profile(Part):
    """Records rank 0 once the first updates have warmed it up, and writes a trace for Perfetto or chrome://tracing."""

    def __init__(self, folder: Path, ranks: Ranks, device: torch.device) -> None:
        self._file, self._ranks, self._on_gpu = folder / "profile.json", ranks, device.type == "cuda"
        self._profiler: Any = None
        self._first: int | None = None  # the first update that is recorded

    def outputs(self) -> list[Path]:
        return [self._file]

    def before_update(self, step: int) -> None:
        self._first = self._first or max(step, min(step + SKIPPED, self.total_steps - RECORDED + 1))
        if step == self._first and self._ranks.is_main:
            kinds = [profiler.ProfilerActivity.CPU, *([profiler.ProfilerActivity.CUDA] if self._on_gpu else [])]
            self._profiler = profiler.profile(activities=kinds, record_shapes=True, acc_events=True)
            self._profiler.start()

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        if self._first and self._profiler and step in (self._first + RECORDED - 1, self.total_steps):
            recorded, self._profiler = self._profiler, None
            recorded.stop()
            with publishing(self._file) as draft:
                recorded.export_chrome_trace(str(draft))
            table = self._top_ops(recorded.key_averages(), step - self._first + 1)
            self._ranks.say(f"Updates {self._first} to {step}, whose trace is in {self._file}:\n{table}")
        return {}

    def _top_ops(self, events: Any, updates: int) -> str:
        """By the time spent in each op itself, on the GPU if there is one."""
        own = [(e.self_device_time_total if self._on_gpu else e.self_cpu_time_total, e.key, e.count) for e in events]
        total, top = sum(time for time, *_ in own) or 1, sorted(own, reverse=True)[:SHOWN]
        rows = [(name, time / 1e3 / updates, f"{time / total:.1%}", count // updates) for time, name, count in top]
        return markdown_table(["op", "ms per update", "share", "calls per update"], rows)
