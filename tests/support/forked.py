"""A script in a process of its own, without the seconds that importing torch takes."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "matplotlib.figure"]
)


class Forked:
    """As much of `subprocess.Popen` as the tests use, for `python script ...`."""

    def __init__(self, command, stdout, stderr, env):
        self.args = command
        self._process = _SERVER.Process(target=_run, args=(command[1:], stdout.name, stderr.name, env))
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def kill(self):
        self._process.kill()


def _run(argv, out, err, env):
    os.environ.clear()
    os.environ.update(env)
    for name, number in ((out, 1), (err, 2)):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), number)
    sys.argv, sys.path = argv, [str(Path(argv[0]).parent), *sys.path]
    runpy.run_path(argv[0], run_name="__main__")
