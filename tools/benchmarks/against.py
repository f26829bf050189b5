"""The benchmarks of `bench-train --against`: whole training commands, from this tree and from another commit's."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import UserError
from ...utils.metrics import last_line
from . import commits
from .case import Benchmark, Case, Entrant, Setup, Work

# By name: the title, and Python's arguments in the folder that holds a tree.
_COMMANDS = {
    "train_lm": ("An update of `longzoo train lm` with its defaults.", ("-m", "longzoo", "train", "lm")),
    "train_demo": ("An update of the demo.", ("longzoo/train/mamba_infinite.py",)),
}
_LENGTH = 256  # the default of both
_POLL = 0.005  # seconds
# A command stops its idle threads from spinning when it sees other programs at work, as it would after each pause.
# Naming OpenMP's default keeps them spinning, as they do on a quiet machine.
_AS_IF_ALONE = {"GOMP_SPINCOUNT": "300000"}


def commit_benchmarks(name: str) -> dict[str, Benchmark]:
    commit = commits.find_commit(name)
    return {
        case: Benchmark(case, "train", title, partial(_case, command, commit), [_LENGTH], [_LENGTH], 16, False)
        for case, (title, command) in _COMMANDS.items()
    }


def _case(command: Sequence[str], commit: commits.Commit, setup: Setup) -> Case:
    updates, precision = setup.pick(10, smoke=1), "fp32" if setup.dtype == torch.float32 else "bf16-mixed"
    flags = f"--seq-length {setup.length} --device {setup.device.type} --precision {precision}"
    flags += " --eval-every 0 --save-every 0"
    with ExitStack() as on_failure:
        processes = on_failure.enter_context(ExitStack())
        scratch = Path(processes.enter_context(tempfile.TemporaryDirectory(prefix="longzoo-")))
        (scratch / "ours").mkdir()
        (scratch / "ours/longzoo").symlink_to(commits.ROOT)
        commit.unpack(scratch / "theirs/longzoo")

        def start(side: str) -> PausedRun:
            run = PausedRun([*command, *flags.split()], scratch / side, updates)
            processes.callback(run.close)
            run.take_turn()  # start-up and compilation
            return run

        ours = start("ours")
        tokens = ours.latest["tokens"] // ours.latest["step"]
        case = Case(
            shape=f"{tokens // setup.length} rows × {setup.length:,}, in turns of {updates}",
            tokens=tokens,
            flops=tokens * ours.latest["model_flops_per_s"] / ours.latest["tokens_per_s"],
            ours=Entrant("longzoo", ours.work),
            rivals=[Entrant(f"longzoo at {commit.name}", lambda: start("theirs").work())],
            processes=processes,
        )
        on_failure.pop_all()
    return case


class PausedRun:
    """A training command, run from the tree `folder`/longzoo, that is stopped except during its turns.

    It is followed through `metrics.jsonl` alone, so any commit's will do, and a turn includes all that the loop does.
    """

    def __init__(self, arguments: Sequence[str], folder: Path, updates: int) -> None:
        self._run, self._log, self._updates = folder / "run", folder / "log", updates
        self.latest: dict[str, Any] = {}
        path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
        with self._log.open("wb") as log:
            # In a process group of its own, the system ends it if we are killed while it is stopped.
            self._process = subprocess.Popen(
                [sys.executable, *arguments, "--output-dir", self._run],
                cwd=folder, env=_AS_IF_ALONE | os.environ | {"PYTHONPATH": path}, process_group=0,
                stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip

    def work(self) -> Work:
        return Work(self.take_turn, steps=self._updates)

    def take_turn(self) -> tuple[Tensor, Tensor]:
        """Returns the sizes of a batch and of the model. Two commits' losses differ with the order of their data."""
        target = last_line(self._run)[0].get("step", 0) + self._updates
        self._process.send_signal(signal.SIGCONT)
        while (line := last_line(self._run)[0]).get("step", 0) < target:
            if (status := self._process.poll()) is not None:
                last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise UserError(f"the run failed: {last_words}" if status else "the run is over; give fewer --turns")
            time.sleep(_POLL)
        self._process.send_signal(signal.SIGSTOP)
        if line.get("loss") is None:
            raise UserError(f"the run has no finite loss at step {line['step']}")
        self.latest = line
        return torch.tensor(line["tokens"] / line["step"]), torch.tensor(self._parameters)

    @cached_property
    def _parameters(self) -> int:
        return int(json.loads((self._run / "run.json").read_text())["parameters"])

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
