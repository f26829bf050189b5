"""Measurements of a whole process: time, CPU time and peak resident memory."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A child's peak starts from its parent's, so a bare interpreter stands between us and the command.
_WATCHER = """
import json, os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
with open(sys.argv[1], "w") as file:
    json.dump([time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak], file)
sys.exit(os.waitstatus_to_exitcode(status))
"""
_CALLER = """
import importlib, json, sys
from longzoo.utils.cli import keep_freed_memory
keep_freed_memory()
module, name, arguments = sys.argv[1:]
print("\\n" + json.dumps(getattr(importlib.import_module(module), name)(*json.loads(arguments))))
"""


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # resident, of the largest process
    stdout: str


def run_process(command: Sequence[str | os.PathLike[str]], env: Mapping[str, str] | None = None) -> Usage:
    """Run `command` to its end, with `env` added to the environment. A failure raises."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "usage.json")
        watched = [sys.executable, "-I", "-S", "-c", _WATCHER, str(record), *map(str, command)]
        done = subprocess.run(
            watched, capture_output=True, text=True, errors="replace", env={**os.environ, **(env or {})}
        )
        if done.returncode:
            raise RuntimeError(f"{command[0]} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
        seconds, cpu_seconds, peak_bytes = json.loads(record.read_text())
    return Usage(seconds, cpu_seconds, peak_bytes, done.stdout)


def call_in_process(
    function: Callable[..., Any], *arguments: Any, env: Mapping[str, str] | None = None
) -> tuple[Any, Usage]:
    """Call a module-level function in a fresh interpreter. Its arguments and result travel as JSON."""
    command = [sys.executable, "-P", "-c", _CALLER, function.__module__, function.__name__, json.dumps(arguments)]
    usage = run_process(command, env)
    return json.loads(usage.stdout.splitlines()[-1]), usage
