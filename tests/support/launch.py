"""Running the project's scripts as real processes."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from forked import Forked

from longzoo.train.trainer.resolve import resolve
from longzoo.utils.command_line import read_flags
from longzoo.utils.metrics import read_metrics
from longzoo.utils.ranks import Ranks

__all__ = ["ROOT", "Job", "make_recipe", "read_metrics", "run_script", "settings_of", "updates", "with_data"]

ROOT = Path(__file__).parents[2]


def releases(name):
    """The environment in which the releases of tests/oldest.txt, or of tests/pinned.txt, come first."""
    if not (folder := Path(sys.prefix, name)).is_dir():
        pytest.skip(f"the releases of tests/{name}.txt are not installed; `.ci/run` installs them")
    return first_on_path(folder)


def not_linux():
    """The environment in which Python has none of Linux's own functions, and the machine's name does not resolve."""
    return first_on_path(Path(__file__).with_name("not_linux"))


def first_on_path(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


def compiled_kernels(target, release, *arguments):
    """What triton_compile.py reports under the "newest" Triton, the "oldest" or the "pinned" one."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_DISABLE_LINE_INFO": "1"}
    env |= {} if release == "newest" else releases(release)
    command = [sys.executable, ROOT / "tests/support/triton_compile.py", target, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert release == "newest" or f"triton=={kernels[0]['triton']};" in (ROOT / f"tests/{release}.txt").read_text()
    return kernels


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """A script's ranks, started with the environment that torchrun would give them, less torchrun's start-up time.

    Several ranks that need nothing special start from a process that has already imported torch.
    """

    def __init__(self, script, *flags, ranks=1, env=None, rank_env=None, **popen):
        port = str(free_port())
        self._logs = [(tempfile.NamedTemporaryFile(), tempfile.NamedTemporaryFile()) for _ in range(ranks)]  # noqa: SIM115

        def torchrun_env(rank):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            return place if ranks > 1 else {}

        self.command = [sys.executable, str(ROOT / script), *map(str, flags)]
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port} if ranks > 1 else {}
        self.processes = []
        for rank, (out, err) in enumerate(self._logs):
            variables = {**os.environ, **meeting, **(rank_env or torchrun_env)(rank), **(env or {})}
            variables = {name: str(value) for name, value in variables.items()}
            start = subprocess.Popen if ranks == 1 or env or popen else Forked
            self.processes.append(start(self.command, stdout=out, stderr=err, env=variables, **popen))

    def running(self):
        return all(process.poll() is None for process in self.processes)

    def kill(self):
        for process in self.processes:
            process.kill()
        return self.wait()

    def wait(self, timeout=600):
        """The ranks' joined output. `returncode` is the first that is not 0, and `returncodes` has them all."""
        try:
            codes = [process.wait(timeout) for process in self.processes]
        finally:
            for process in self.processes:
                process.kill()
        out, err = ("".join(map(_drain, files)) for files in zip(*self._logs, strict=True))
        result = subprocess.CompletedProcess(self.command, next((code for code in codes if code), 0), out, err)
        result.returncodes = codes
        return result


def _drain(file):
    with file:
        file.seek(0)
        return file.read().decode(errors="replace")


def run_script(script, *flags, check=True, **options):
    """Run `script`, a path under the checkout, to its end on `ranks` processes."""
    result = Job(script, *flags, **options).wait()
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def updates(folder, *keys):
    """The values of `keys` in each update's line of a run's metrics."""
    return [tuple(line[key] for key in keys) for line in read_metrics(Path(folder)) if "loss" in line]


def make_recipe(recipe_class, argv, ranks=1):
    """A script's recipe as `train` would make it for rank 0, with no data loaded."""
    recipe = recipe_class(settings_of(recipe_class, argv, ranks), Ranks(), torch.device("cpu"))
    recipe.check_model()
    return recipe


def settings_of(recipe_class, argv, ranks=1):
    given = read_flags(recipe_class.settings_class, argv, recipe_class.aliases)
    return resolve(recipe_class, given, Ranks(world_size=ranks, launched=True)).settings


def with_data(recipe):
    recipe.load_data()
    recipe.parts = recipe.choose_parts()
    recipe.total_steps = recipe.planned_steps() or recipe.parts.rows.available_steps()
    for part in recipe.parts.all():
        part.start(recipe.total_steps)
    return recipe
