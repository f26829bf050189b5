"""Run one case: check every entrant's results, then time them in turns."""

import importlib.util
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Literal

import torch
from torch import Tensor

from .case import Case, Entrant, Setup, Work, as_list, as_work, relative_error
from .machine import Machine
from .meters import peak_bytes, seconds_per_call

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
SHORTEST_SAMPLE = 0.02  # seconds; a faster call is repeated


@dataclass(frozen=True)
class Rules:
    rivals: Sequence[str] = ("*",)  # name patterns
    skip_slow: bool = False
    least_turns: int = 3  # 0 checks without timing
    most_turns: int = 15
    seconds: float = 1.0  # an entrant that has had `least_turns` and this much time sits out


@dataclass
class Row:
    """One entrant's outcome. Only a row whose status is "ok" has measurements."""

    name: str
    status: Literal["ok", "absent", "skipped", "failed", "wrong"] = "ok"
    note: str = ""
    error: float | None = None  # a rival's against ours; ours against `Case.verify`
    samples: list[float] = field(default_factory=list)
    seconds: float | None = None  # the median
    peak_bytes: int | None = None
    ratio: float | None = None  # its time over ours
    share: float | None = None  # the machine's floor over its time
    limit: str | None = None


def run_case(case: Case, setup: Setup, rules: Rules, machine: Machine) -> list[Row]:
    """Ours first, then each rival. If any result disagrees, nothing is timed."""
    rows, works = _check(case, setup, rules)
    if not rules.least_turns or any(row.status == "wrong" for row in rows):
        return rows
    running = [(row, works[row.name]) for row in rows if row.status == "ok"]
    for row, work in () if case.processes else running:
        if work.before:
            work.before()
        row.peak_bytes = peak_bytes(work.run, setup.device)
    _time_in_turns(running, setup.device, rules)
    floor = machine.floor(case.flops, case.bytes_moved, case.bytes_read)
    entrants = [case.ours, *case.rivals]
    for row, entrant in zip(rows, entrants, strict=True):
        if row.samples:
            row.seconds = statistics.median(row.samples)
            row.ratio = row.seconds / statistics.median(rows[0].samples)
            if floor and entrant.same_result:
                row.share, row.limit = floor[0] / row.seconds, floor[1]
    return rows


def _check(case: Case, setup: Setup, rules: Rules) -> tuple[list[Row], dict[str, Work]]:
    work, results = _first_call(case.ours)
    expected = [result.clone() for result in results] if case.rivals else results  # a rival may share our buffers
    del results
    ours = Row(case.ours.name)
    if not all(math.isfinite(extreme) for x in expected if x.numel() for extreme in x.aminmax()):
        ours.status, ours.note = "wrong", "a result is not finite"
    elif case.verify:
        _judge(ours, case.verify(expected), case.tolerance or TOLERANCE[setup.dtype], "the reference")
    rows, works = [ours], {ours.name: work}
    for rival in case.rivals:
        row = _excuse(rival, setup, rules) or Row(rival.name)
        rows.append(row)
        if row.status != "ok":
            continue
        try:
            works[rival.name], results = _first_call(rival)
        except Exception as error:  # another project's failure, lack of memory included, must not end the run
            if rival.is_ours:
                raise
            row.status, row.note = "failed", f"{type(error).__name__}: {error}".splitlines()[0][:160]
            continue
        if rival.same_result:
            errors = map(relative_error, results, expected) if len(results) == len(expected) else [math.inf]
            _judge(row, max(errors), TOLERANCE[setup.dtype], "ours")
        del results
    independent = [row for row, rival in zip(rows[1:], case.rivals, strict=True) if not rival.is_ours]
    if ours.status == "ok" and all(row.error is None for row in (ours, *independent)):
        ours.note = "nothing independent checked this result"
    return rows, works


def _first_call(entrant: Entrant) -> tuple[Work, list[Tensor]]:
    """This is also the warm-up: it compiles and tunes."""
    work = as_work(entrant.prepare())
    if work.before:
        work.before()
    results = as_list(work.run())
    return work, [x.detach() for x in (as_list(work.arrange(results)) if work.arrange else results)]


def _judge(row: Row, error: float, tolerance: float, other: str) -> None:
    row.error = error
    if not error <= tolerance:
        row.status, row.note = "wrong", f"differs from {other} by {error:.1e}"


def _excuse(rival: Entrant, setup: Setup, rules: Rules) -> Row | None:
    if rival.device not in (None, setup.device.type):
        return Row(rival.name, "absent", "needs a GPU" if rival.device == "cuda" else "runs on a CPU only")
    if missing := [need for need in rival.needs if not _installed(need)]:
        return Row(rival.name, "absent", f"{missing[0]} is not installed")
    if not any(fnmatch(rival.name, pattern) for pattern in rules.rivals):
        return Row(rival.name, "skipped", "not in --rivals")
    if rival.slow and rules.skip_slow:
        return Row(rival.name, "skipped", "slow")
    if rival.max_length is not None and setup.length > rival.max_length:
        return Row(rival.name, "skipped", f"too large past {rival.max_length:,} tokens")
    return None


def _installed(need: str) -> bool:
    module, _, attribute = need.partition(":")
    if importlib.util.find_spec(module) is None:
        return False
    return not attribute or hasattr(importlib.import_module(module), attribute)


def _time_in_turns(running: Sequence[tuple[Row, Work]], device: torch.device, rules: Rules) -> None:
    """Turns spread a noisy neighbour or a change of clock speed over all entrants alike."""
    spent = {row.name: 0.0 for row, _ in running}
    for turn in range(max(rules.least_turns, rules.most_turns)):
        for row, work in running:
            if turn >= rules.least_turns and spent[row.name] > rules.seconds:
                continue
            calls = min(1000, math.ceil(SHORTEST_SAMPLE / (work.steps * row.samples[-1]))) if row.samples else 1
            if work.before:
                work.before()
                calls = 1
            row.samples.append(seconds_per_call(work.run, device, calls) / work.steps)
            spent[row.name] += calls * work.steps * row.samples[-1]
