"""The command line that tools/bench_kernels.py and tools/bench_train.py share."""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from typing import Literal

import torch

from ...files import claim
from ...kernels.runtime import default_backend
from ...models.limits import MAX_BATCH
from ...utils.command_line import parse
from ...utils.errors import UserError
from ...utils.flags import setting
from ...utils.inference import choose_device
from ...utils.plots import PlotFormat, plot_files
from .against import commit_benchmarks
from .any_model import model_benchmarks
from .case import Benchmark, Figures, Setup, Suite, find_benchmarks
from .contest import Rules, run_case
from .machine import Machine, describe_hardware
from .report import Outcome, format_limits, format_outcome, format_setting, write_plot, write_results

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1"  # both are read as a process starts


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Check our results, then time them in turns with every installed rival. Writes a table, JSON and plots.

    longzoo compare before/results.json after/results.json  sets two results side by side.
    """

    cases: tuple[str, ...] = ()
    """Names or patterns such as 'mamba_*'. Default: all but those that --list marks as slow."""
    list: bool = False
    """Print the cases and stop."""
    rivals: tuple[str, ...] = ("*",)
    """Names or patterns of the rivals to run. With 'none', ours runs alone."""
    sweep: bool = False
    """Run each case over its whole range of lengths."""
    lengths: tuple[int, ...] = ()
    """Run each case at these lengths."""
    quick: bool = False
    """One length, few turns, and no rival that has to compile."""
    smoke: bool = False
    """Tiny sizes, to test the wiring. The times mean nothing."""
    turns: int = 3
    """The least number of timed calls of each entrant; 0 only checks."""
    seconds: float = 1.0
    """Entrants take further turns, up to 15, until they have had this much time."""
    device: Literal["cpu", "cuda"] | None = None
    """Default: the GPU if there is one."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """Default: bfloat16 on a GPU, float32 on a CPU."""
    output_dir: Path | None = None
    """Default: runs/bench-kernels or runs/bench-train."""
    plot_format: PlotFormat = "png"
    """The kind of file that plots are saved as. Each has its numbers beside it, as CSV."""


@dataclass(frozen=True, kw_only=True)
class ModelFlags(Settings):
    __doc__ = Settings.__doc__

    model: str | None = None
    """Time this preset, config, folder or hub id instead, as the cases model_train, model_prefill and model_decode."""
    set: tuple[str, ...] = ()
    """Changes to its config, as in training."""
    batch_size: int = setting(1, at_least=1, at_most=MAX_BATCH)
    """Rows in its training step."""
    against: str | None = None
    """Time whole training commands instead, from this tree and from that commit's: cases train_lm and train_demo."""


def run_suite(suite: Suite, argv: Sequence[str] | None) -> None:
    settings = parse(ModelFlags if suite == "train" else Settings, argv)
    benchmarks = _find(suite, settings)
    if settings.list:
        for name, found in benchmarks.items():
            print(f"{name:28}{found.title}{' (slow)' if found.slow else ''}")
        return
    _check_settings(settings)
    chosen = _choose(benchmarks, settings.cases)
    device = choose_device(settings.device)
    dtype = settings.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    machine = Machine(device, getattr(torch, dtype), settings.smoke)
    folder = settings.output_dir or Path("runs", f"bench-{suite}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--output-dir {folder} can't be created: {error.strerror}") from None
    pictures = {found.name: folder / f"{found.name}.{settings.plot_format}" for found in chosen}
    claim(folder / "results.json", folder / "results.md", *chain(*map(plot_files, pictures.values())))
    command = shlex.join(["longzoo", f"bench-{suite}", *map(str, sys.argv[1:] if argv is None else argv)])
    about = {"command": command, "hardware": describe_hardware(device), "dtype": dtype}
    about["backend"] = default_backend(device)
    print(f"{format_setting(about)}\n")
    if device.type == "cpu" and not settings.smoke and os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
        print(f"warning: rivals are at their best with huge pages; first run: export {HUGE_PAGES}", file=sys.stderr)

    outcomes: list[Outcome] = []
    for found in chosen:
        for length in _lengths(found, settings):
            outcomes.append(_measure(found, Setup(length, device, machine.dtype, settings.smoke), settings, machine))
            print(format_outcome(outcomes[-1]), flush=True)
            write_results(folder, about, outcomes, machine)
        write_plot(pictures[found.name], [outcome for outcome in outcomes if outcome.name == found.name])
    print(f"{format_limits(machine)}\nTable, JSON and plots: {folder}")
    if wrong := [f"{o.name} ({row.name} {row.note})" for o in outcomes for row in o.rows if row.status == "wrong"]:
        raise SystemExit(f"error: results disagree, so these were not timed: {', '.join(wrong)}")


def _find(suite: Suite, s: Settings) -> dict[str, Benchmark]:
    if isinstance(s, ModelFlags) and s.against is not None:
        if s.model is not None or s.set or s.batch_size != 1:
            raise UserError("--against times commands with their defaults; leave out --model, --set and --batch-size")
        return commit_benchmarks(s.against)
    if isinstance(s, ModelFlags) and s.model is not None:
        return model_benchmarks(s.model, s.set, s.batch_size)
    if isinstance(s, ModelFlags) and (s.set or s.batch_size != 1):
        raise UserError("--set and --batch-size have no effect without --model")
    return find_benchmarks(suite)


def _check_settings(settings: Settings) -> None:
    if any(length < 1 for length in settings.lengths):
        raise UserError(f"--lengths must be positive, not {min(settings.lengths)}")
    if settings.turns < 0:
        raise UserError(f"--turns must be 0 or more, not {settings.turns}")
    if settings.sweep and (settings.lengths or settings.quick):
        raise UserError("--sweep chooses the lengths itself; leave out --lengths and --quick")


def _choose(benchmarks: dict[str, Benchmark], patterns: Sequence[str]) -> list[Benchmark]:
    if not patterns:
        return [found for found in benchmarks.values() if not found.slow]
    names: list[str] = []
    for pattern in patterns:
        matches = [name for name in benchmarks if fnmatch(name, pattern.replace("-", "_"))]
        if not matches:
            raise UserError(f"--cases {pattern} matches none of: {', '.join(benchmarks)}")
        names += matches
    return [benchmarks[name] for name in dict.fromkeys(names)]


def _lengths(found: Benchmark, settings: Settings) -> Sequence[int]:
    if settings.lengths:
        return settings.lengths
    if settings.smoke:
        return [found.smoke_length]
    return found.sweep if settings.sweep else found.lengths[:1] if settings.quick else found.lengths


def _measure(found: Benchmark, setup: Setup, settings: Settings, machine: Machine) -> Outcome:
    torch.manual_seed(0)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # after eight shapes a compiled rival would quietly run eagerly
    case = found.build(setup)
    if isinstance(case, Figures):
        return Outcome(found.name, found.title, setup.length, figures=case.rows)
    hurried = settings.quick or settings.smoke
    turns = min(settings.turns, 1) if settings.smoke else settings.turns
    rules = Rules(settings.rivals, hurried, turns, most_turns=0 if hurried else 15, seconds=settings.seconds)
    with case.processes or nullcontext():
        rows = run_case(case, setup, rules, machine)
    return Outcome(found.name, found.title, setup.length, case.shape, case.tokens, rows)
