"""Time the Triton kernels' launch settings on this GPU, and the installed peers, and save which are fastest."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from loky import ProcessPoolExecutor, cpu_count

from longzoo.files import claim, write_json
from longzoo.kernels.runtime import peers, selfcheck, tuning, unavailable
from longzoo.kernels.runtime.machine import usual_dtype
from longzoo.tools.benchmarks.meters import seconds_per_call
from longzoo.tools.checking.large import large_cases
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.inference import choose_device
from longzoo.utils.text import printable

_TILES = [[p, n, warps, 2] for p, n, warps in itertools.product((32, 64), (64, 128), (4, 8))]
CANDIDATES: dict[str, dict[str, Sequence[Any]]] = {  # those of one op are swept in turn
    "scan": {"warps wanted": (4, 8, 16, 32, 64)},
    "ssd": {"sweep": [*_TILES, [64, 128, 4, 3]], "within": _TILES, "across": _TILES, "programs wanted": (1, 2, 4, 8)},
    "delta": {},  # it is only raced against its peer
    "conv": {"warps": (1, 2, 4), "longest span": (32, 64, 128, 256), "programs wanted": (8, 16, 32, 64)},
    "norm": {"warps wanted": (8, 16, 32, 64)},
    "cross_entropy": {"tile": (2048, 4096, 8192, 16384), "warps": (4, 8, 16)},
    "attention": {"tiles": [[own, other, warps] for own in (64, 128) for other in (32, 64) for warps in (4, 8)]},
}
GAIN = 1.02  # that a candidate must show, to be told from noise
RACED_ROWS = 4, 4096  # the batch and the length at which peers are timed


@dataclass(kw_only=True)
class Settings:
    """Sweep each op's settings at a real model's size. A candidate counts only if its results are right.

    Our kernels are then raced against any peer's, which they replace from then on where they are faster.
    The table goes to $LONGZOO_TUNING, or else to the cache, under the names of the card and of Triton's version.
    """

    ops: tuple[str, ...] = tuple(CANDIDATES)
    """The ops to tune. The table keeps what it has for the others."""
    device: str = "cuda"
    """cuda or cuda:N."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """The type of the activations. Default: bfloat16 if the card has it."""
    smoke: bool = False
    """Tiny sizes and one candidate each, to test the wiring. It runs on a CPU under TRITON_INTERPRET=1."""


@script
def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, argv)
    if unknown := [op for op in s.ops if op not in CANDIDATES]:
        raise UserError(f"--ops: {unknown[0]!r} has nothing to tune; choose from {', '.join(CANDIDATES)}")
    device = torch.empty(0, device=choose_device(s.device)).device
    for op in s.ops:
        if reason := unavailable(op, "triton", device):
            raise UserError(f"the triton backend cannot run {op}: {reason}")
    claim(file := tuning.table_file(device))
    dtype = getattr(torch, s.dtype) if s.dtype else usual_dtype(device)
    for op in s.ops:
        if CANDIDATES[op]:
            _tune(op, device, dtype, s.smoke)
        if op in peers.OPS and dtype in peers.describe(op).dtypes:
            for form in peers.describe(op).forms:
                _race(op, form, device, dtype, s.smoke)
        write_json(file, {"format_version": tuning.FORMAT_VERSION, "settings": tuning.table(device)})
    print(printable(f"The kernels will read {file}"))


def _tune(op: str, device: torch.device, dtype: torch.dtype, smoke: bool) -> None:
    table = tuning.table(device)
    trials = [(tuning.key(f"{op} {name}", dtype), value) for name, own in CANDIDATES[op].items() for value in own]
    for name, _ in trials:
        table.pop(name, None)
    untuned, trials = dict(table), trials[:1] if smoke else trials
    if device.type == "cuda" and not smoke:  # into Triton's cache on disk
        with ProcessPoolExecutor(min(cpu_count(), 6)) as pool:
            list(pool.map(partial(_compile, op, device, dtype), trials))
    run = _prepare(op, device, dtype, smoke)
    expected, best = run(), untuned

    def seconds(settings: dict[str, Any]) -> float:
        table.clear()
        table.update(settings)
        if not (verdict := selfcheck.judge(run(), expected, dtype)).passed:
            raise ArithmeticError(f"{verdict.name} is off by {verdict.error:.1e}")
        return _seconds(run, device, smoke)

    fastest = seconds(untuned)
    for name, value in trials:
        try:
            taken = seconds(best | {name: value})
        except Exception as error:  # such as a tile that is too large for the card
            print(printable(f"{name} = {value}: {selfcheck.summary(error)}"), flush=True)
            continue
        print(f"{name} = {value}: {1000 * taken:.3f} ms", flush=True)
        if GAIN * taken < fastest:
            fastest, best = taken, best | {name: value}
    gain = seconds(untuned) / seconds(best)  # afresh, since the best of many tries is partly luck
    if gain < GAIN or selfcheck.mismatch(op, device):
        gain, _ = 1.0, seconds(untuned)
    print(f"{op}: {gain:.2f}× the speed of the defaults", flush=True)


def _race(op: str, form: peers.Form, device: torch.device, dtype: torch.dtype, smoke: bool) -> None:
    """Time our kernels, as tuned, against the peer's through its wrapper, and note in the table if ours win."""
    name, peer, table = f"{op}, masked" if form.masked else op, peers.describe(op), tuning.table(device)
    if obstacle := peers.obstacle(op, device, dtype, form, tuned=False):
        print(printable(f"{name}: ours runs, since {obstacle.reason}"), flush=True)
        return
    case = peer.case(form, *((1, 8) if smoke else RACED_ROWS))
    arguments = case.arguments(selfcheck.Draw(dtype, device))
    runs = [selfcheck.prepare(case, arguments, backend, device, False, device) for backend in ("triton", "peer")]
    for run in runs:
        run()  # which compiles
    ours, theirs = (_seconds(run, device, smoke) for run in runs)
    table.pop(key := peers.tuning_key(op, dtype, form), None)
    if GAIN * ours < theirs:
        table[key] = 1
    times = f"ours {1000 * ours:.3f} ms, {peers.release(op)} {1000 * theirs:.3f} ms"
    print(printable(f"{name}: {times}; {'ours' if key in table else peer.package} will run"), flush=True)


def _seconds(run: Callable[[], Any], device: torch.device, smoke: bool) -> float:
    return statistics.median(seconds_per_call(run, device, 1 if smoke else 5) for _ in range(1 if smoke else 7))


def _prepare(op: str, device: torch.device, dtype: torch.dtype, smoke: bool) -> Callable[[], dict[str, torch.Tensor]]:
    case = large_cases(op, smoke)[0]
    return selfcheck.prepare(case, case.arguments(selfcheck.Draw(dtype, device)), "triton", device, False, device)


def _compile(op: str, device: torch.device, dtype: torch.dtype, trial: tuple[str, Any]) -> None:
    tuning.table(device).clear()
    tuning.table(device).update([trial])
    with contextlib.suppress(Exception):  # the sweep will meet it again, and report it
        _prepare(op, device, dtype, smoke=False)()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
