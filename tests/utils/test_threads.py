import os
import subprocess
import sys

import pytest


def command(body, **env):
    code = f"import torch\nfrom longzoo.utils.cli import script\n@script\ndef main():\n{body}\nmain()"
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    return subprocess.run([sys.executable, "-c", code], env=plain | env, check=True, capture_output=True, timeout=120)


def test_a_command_has_no_more_threads_than_it_may_have_cores():
    assert command("    print(torch.get_num_threads())", LOKY_MAX_CPU_COUNT="1").stdout == b"1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP is told to stop spinning")
def test_an_idle_team_stands_by_while_other_programs_are_busy():
    """Others' time is made up, since the tests beside this one keep the real machine busy."""
    body = """
    import os, psutil, time, types
    cores, x = len(os.sched_getaffinity(0)), torch.randn(2**20)
    def pretend(load):
        def times(percpu):
            own = types.SimpleNamespace(user=load * time.monotonic(), nice=0, system=0)
            return [own] * os.cpu_count()
        psutil.cpu_times = times
        time.sleep(1.5)
        return len(os.listdir("/proc/self/task")), x.sum().item()
    x.sum()
    (quiet, total), (busy, busy_total), (after, _) = pretend(0), pretend(2), pretend(0)
    print(busy - quiet > cores, after == quiet, busy_total == total)
"""
    assert command(body).stdout == b"True True True\n"
