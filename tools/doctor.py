"""Report which kernel backends work here, and check every op's values and gradients."""

import itertools
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from longzoo import __version__
from longzoo.kernels.runtime import BACKENDS, peers, selfcheck, unavailable
from longzoo.kernels.runtime.machine import triton_version
from longzoo.kernels.runtime.native import cache_folder
from longzoo.tools.checking.large import large_cases
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.text import printable


@dataclass(kw_only=True)
class Settings:
    """Check every op on each backend against the reference in float64. The status is 1 if any disagrees."""

    device: str | None = None
    """cpu, cuda or cuda:N. Default: the GPU if there is one."""
    ops: tuple[str, ...] = selfcheck.OPS
    """The ops to check."""
    dtypes: tuple[Literal["float32", "bfloat16", "float16"], ...] = ("float32", "bfloat16", "float16")
    """The types of the activations."""
    large: bool = False
    """Use real models' sizes, 65,536 steps and offsets past 2^31, five times each. It is meant for an 80 GB GPU."""
    smoke: bool = False
    """Shrink those, to test the wiring."""
    strict: bool = False
    """Also fail if the device's fast backend is off, or a case does not fit its memory."""


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, argv)
    if not settings.ops or not settings.dtypes:
        raise UserError("--ops and --dtypes need at least one value")
    if unknown := [op for op in settings.ops if op not in selfcheck.OPS]:
        raise UserError(f"--ops: there is no op {unknown[0]!r}; choose from {', '.join(selfcheck.OPS)}")
    device = _device(settings.device)
    if settings.smoke and not settings.large:
        raise UserError("--smoke has no effect without --large")
    if settings.large and device.type == "cpu" and not settings.smoke:
        raise UserError("--large is sized for a GPU; on a CPU, add --smoke")
    _describe(device)
    on_triton = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    ops = [op for op in dict.fromkeys(settings.ops) if on_triton or op not in selfcheck.GPU_ONLY]
    ops = [op for op in ops if device.type == "cpu" or op not in selfcheck.CPU_ONLY]
    obstacles = {(backend, op): unavailable(op, backend, device) for backend in BACKENDS for op in ops}
    _list_backends(obstacles, device)
    _list_peers([op for op in ops if op in peers.OPS], device, list(dict.fromkeys(settings.dtypes)))

    fast = "triton" if device.type == "cuda" else "cpu"
    off = [op for op in ops if obstacles[fast, op] and (fast == "triton" or op not in selfcheck.GPU_ONLY)]
    print(f"\n{'op':<42}{'backend':<11}{'type':<10}largest error over largest value")
    results, unchecked = [], []
    for op in ops:
        backends = [backend for backend in ("cpu", "triton") if not obstacles[backend, op]]
        if op in off:
            backends.append("reference")
        cases = large_cases(op, settings.smoke) if settings.large else selfcheck.cases(op)
        for case, backend in itertools.product(cases, backends):
            outcomes = [_run(case, backend, device, dtype, settings.large) for dtype in settings.dtypes]
            results += [passed for passed in outcomes if passed is not None]
            if set(outcomes) == {None}:
                unchecked.append(case.name)

    failed = results.count(False)
    print(f"\n{failed} of {len(results)} checks FAILED" if failed else f"\nAll {len(results)} checks passed.")
    if unchecked:
        print(f"Not checked in any type, for lack of memory: {'; '.join(unchecked)}.")
    if off:
        print(f"The {fast} backend is off, so the slow reference runs for: {', '.join(off)}.")
    distrusted = any(selfcheck.REMEDY in (reason or "") for reason in obstacles.values())
    if failed or distrusted or ((off or unchecked) and settings.strict):
        raise SystemExit(1)


def _device(name: str | None) -> torch.device:
    kind, _, number = (name or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
        raise UserError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(number or 0) >= torch.cuda.device_count():
        raise UserError(f"--device {name}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(number or 0))


def _describe(device: torch.device) -> None:
    triton = triton_version() or "absent"
    print(f"longzoo {__version__}, Python {platform.python_version()}, torch {torch.__version__}, Triton {triton}")
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        print(f"{device}: {gpu.name}, {gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB")
    else:
        print(
            f"cpu: {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        )
    if forced := os.environ.get("LONGZOO_BACKEND"):
        if forced not in BACKENDS:
            raise UserError(f"LONGZOO_BACKEND is {forced!r}; choose from {', '.join(BACKENDS)}")
        print(f"LONGZOO_BACKEND makes every call use {forced}")


def _list_backends(obstacles: dict[tuple[str, str], str | None], device: torch.device) -> None:
    working = {
        "cpu": f"native code, cached in {cache_folder()}",
        "triton": "compiled" if device.type == "cuda" else "in Triton's interpreter, which is slow",
        "reference": "plain PyTorch",
    }
    print()
    for backend in BACKENDS:
        verdicts: dict[str | None, list[str]] = {}
        for (name, op), reason in obstacles.items():
            if name == backend:
                verdicts.setdefault(reason, []).append(op)
        for reason, ops in verdicts.items():
            scope = f" for {', '.join(ops)}" if len(verdicts) > 1 else ""
            print(printable(f"{backend:<11}{'off' if reason else 'on'}{scope}: {reason or working[backend]}"))


def _list_peers(ops: Sequence[str], device: torch.device, dtypes: Sequence[str]) -> None:
    """Each peer is checked at the widths of a real model. One that fails is no failure here, since ours then runs."""
    if device.type != "cuda" or os.environ.get("LONGZOO_BACKEND"):
        print(f"{'peer':<11}off: {'LONGZOO_BACKEND is set' if device.type == 'cuda' else 'peers serve GPUs only'}")
        return
    for op in ops:
        peer, verdicts = peers.describe(op), dict[str | None, list[str]]()
        for name, form in itertools.product(dtypes, peer.forms):
            if (dtype := getattr(torch, name)) in peer.dtypes:
                found, call = peers.obstacle(op, device, dtype, form), f"masked {name}" if form.masked else name
                verdicts.setdefault(found.reason if found else None, []).append(call)
        for reason, calls in verdicts.items():
            said = reason or f"{peers.release(op)} runs the calls that it supports in full"
            print(printable(f"{'peer':<11}{'off' if reason else 'on'} for {op} ({', '.join(calls)}): {said}"))


def _run(case: selfcheck.Case, backend: str, device: torch.device, dtype: str, large: bool) -> bool | None:
    """None if it did not run."""
    passed: bool | None
    try:
        verdict = selfcheck.check(case, backend, device, getattr(torch, dtype), large)
        passed = verdict.passed
        remark = "ok" if passed else f"FAILED in {verdict.name} (the limit is {verdict.tolerance:.0e})"
        outcome = f"{verdict.error:.1e}  {remark}"
    except torch.OutOfMemoryError:
        passed, outcome = None if large else False, "not checked: the device is out of memory"
    except Exception as error:
        passed, outcome = False, f"FAILED with {selfcheck.summary(error)}"
    print(printable(f"{case.name:<42}{backend:<11}{dtype:<10}{outcome}"), flush=True)
    return passed


if __name__ == "__main__":
    main()
