"""Run each step in a process of its own, since a CUDA fault spoils a process, and keep the report up to date."""

import contextlib
import multiprocessing
import os
import platform
import re
import signal
import sys
import tempfile
import textwrap
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib import metadata
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Literal

import torch

from ... import __version__
from ...files import claim, write_file, write_json
from ...kernels.runtime import FallbackWarning
from ...kernels.runtime.machine import triton_version
from ...models.formats.json_file import read_json
from ...utils.cli import script
from ...utils.command_line import parse
from ...utils.errors import UserError
from ...utils.tables import markdown_table
from ...utils.text import printable
from .steps import Skipped, Step, plan

FORMAT_VERSION = 1
_SKIPPED = 77  # an exit status
_PACKAGES = "torch transformers mamba-ssm causal-conv1d flash-attn liger-kernel flash-linear-attention fla-core"


@dataclass(kw_only=True)
class Settings:
    """Check values, train each model, time the kernels and tune them. A step that fails stops no other.

    The status is 1 if any failed. It needs no network.
    """

    steps: tuple[str, ...] = ("*",)
    """Names, groups or patterns: values large/ssd 'time/*decoding'. The report keeps its other steps."""
    list: bool = False
    """Print the steps and their time limits, and stop."""
    device: Literal["cpu", "cuda"] = "cuda"
    """cpu is for --smoke."""
    smoke: bool = False
    """Tiny sizes, to rehearse the steps."""
    time_limit: float | None = None
    """Seconds for each step, in place of its own limit."""
    jobs: int = max(1, min(8, (os.cpu_count() or 1) // 2))
    """Steps that run side by side. Those that measure always run alone."""
    output_dir: Path = Path("runs/gpu-check")


@script
def check(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, argv)
    if s.jobs < 1 or not (s.time_limit is None or 0 < s.time_limit < 1e6):
        raise UserError("--jobs and --time-limit must be above 0")
    folder = s.output_dir.expanduser().absolute()
    with tempfile.TemporaryDirectory() as scratch:
        steps = list(plan(s.device, s.smoke, folder, text := Path(scratch, "text.txt")))
        chosen = _choose(steps, s.steps)
        if s.list:
            print("\n".join(f"{step.name:<28}{step.seconds} s" for step in chosen))
            return
        if s.device == "cuda" and not torch.cuda.device_count():
            raise UserError(f"torch {torch.__version__} sees no GPU; --device cpu --smoke rehearses the steps")
        if s.device == "cpu" and not s.smoke:
            raise UserError("--device cpu needs --smoke, as the steps are sized for a GPU")
        claim(record := folder / "results.json", report := folder / "report.md")
        text.write_bytes(b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[2].glob("models/*.py"))))
        about, earlier = _describe(s), read_json(record) if record.exists() else {}
        results = earlier["steps"] if earlier.get("about") == about else {}
        for step, result in _run(chosen, s, Path(scratch)):
            print(f"{step.name:<28}{result['outcome']:<10}{result['seconds']:>6.0f} s", flush=True)
            results = {own.name: (results | {step.name: result}).get(own.name) for own in steps}
            write_json(record, {"format_version": FORMAT_VERSION, "about": about, "steps": results})
            write_file(report, _report(about, results))
    print(printable(f"The report is {report}"))
    if failed := [step.name for step in chosen if results[step.name]["outcome"] not in ("passed", "skipped")]:
        raise SystemExit(f"error: {len(failed)} of {len(chosen)} steps failed: {', '.join(failed)}")


def _choose(steps: Sequence[Step], patterns: Sequence[str]) -> list[Step]:
    def matches(step: Step, pattern: str) -> bool:
        return fnmatch(step.name, pattern) or step.name.startswith(f"{pattern}/")

    for pattern in patterns or [""]:
        if not any(matches(step, pattern) for step in steps):
            raise UserError(f"--steps {pattern} matches no step; --list shows them")
    return [step for step in steps if any(matches(step, pattern) for pattern in patterns)]


def _run(steps: Sequence[Step], s: Settings, scratch: Path) -> Iterator[tuple[Step, dict[str, Any]]]:
    """Each step with its result, as it ends."""
    os.environ["TRITON_INTERPRET"] = str(int(s.device == "cpu"))  # before torch's compiler imports Triton
    context = multiprocessing.get_context("forkserver")  # which imports torch once, and never touches the GPU
    context.set_forkserver_preload([plan.__module__, "torch._dynamo", "matplotlib.figure"])
    waiting, running = list(steps), dict[Any, tuple[Step, float, Path]]()
    try:
        while waiting or running:
            crowd = [step for step, _, _ in running.values()]
            if waiting and (not crowd or (len(crowd) < s.jobs and not any(x.alone for x in (waiting[0], *crowd)))):
                step, log = waiting.pop(0), scratch / f"{len(waiting)}.log"
                log.touch()
                work = step.function, step.arguments, dict(step.env), log
                (process := context.Process(target=_perform, args=work)).start()
                running[process] = step, time.monotonic(), log
                continue
            wait([process.sentinel for process in running], timeout=0.5)
            for process, (step, started, log) in list(running.items()):
                seconds, status = time.monotonic() - started, process.exitcode
                if status is not None or seconds > (s.time_limit or step.seconds):
                    _kill(process)
                    del running[process]
                    outcome = {0: "passed", _SKIPPED: "skipped", None: "timed out"}.get(status, "FAILED")
                    output = log.read_text(errors="replace") + (
                        f"\nExit status {status}" if outcome == "FAILED" else ""
                    )
                    yield step, {"outcome": outcome, "seconds": seconds, "output": output.strip()}
    finally:
        for process in running:
            _kill(process)


def _perform(function: Any, arguments: tuple[Any, ...], env: dict[str, str], log: Path) -> None:
    os.setsid()  # so that what it starts can be stopped with it
    os.environ |= {"TRITON_INTERPRET": "0", "HF_HUB_OFFLINE": "1"} | env
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    warnings.simplefilter("error", FallbackWarning)
    try:
        function(*arguments)
    except Skipped as reason:
        print(reason)
        sys.exit(_SKIPPED)


def _kill(process: Any) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join(10)


def _describe(s: Settings) -> dict[str, str]:
    about = {"device": torch.cuda.get_device_name() if s.device == "cuda" else "cpu"}
    about |= {"sizes": "tiny, so the times mean nothing" if s.smoke else "real"}
    about |= {"longzoo": __version__, "Python": platform.python_version(), "CUDA": str(torch.version.cuda)}
    about["triton"] = triton_version() or "absent"
    for package in _PACKAGES.split():
        about[package] = next((found.version for found in metadata.distributions(name=package)), "absent")
    return about


def _report(about: dict[str, str], results: dict[str, Any]) -> str:
    done = {name: result for name, result in results.items() if result}
    rows = [[name, own["outcome"], round(own["seconds"])] for name, own in done.items()]
    rows += [[name, "not run", ""] for name in results if name not in done]
    parts = ["# longzoo's GPU check", markdown_table(["", "Used"], list(about.items()))]
    parts.append(markdown_table(["Step", "Outcome", "Seconds"], rows))
    for name, result in done.items():
        lines = "\n".join(printable(x) for x in result["output"].splitlines() if not re.match(r" *\d+%\|", x))
        parts += [f"## {name}: {result['outcome']}", textwrap.indent(lines, "    ")]
    return "\n\n".join(parts) + "\n"
