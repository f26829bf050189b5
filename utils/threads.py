"""Sharing the processor. Idle OpenMP threads spin, which is fastest on a quiet machine and slowest on a busy one."""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil  # type: ignore[import-untyped]
import torch
from loky import cpu_count  # unlike os.cpu_count, it respects affinity and a container's quota

from ..kernels.runtime.native import torch_pool

INTERVAL = 0.25  # seconds between measurements of the load
SLACK = 0.3  # the share of a core that other programs may take from our threads before we react


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Use no more threads than we may have cores, and let idle ones sleep for as long as other programs need theirs.

    Neither changes a setting that the environment gives, and sleeping changes no result.
    """
    if "OMP_NUM_THREADS" not in os.environ and cpu_count() < torch.get_num_threads():
        torch.set_num_threads(cpu_count())
    stop, threads = threading.Event(), torch.get_num_threads()
    shows_load = Path("/proc/stat").exists() and hasattr(os, "sched_getaffinity")
    if shows_load and torch_pool() and not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        threading.Thread(target=_watch_load, args=(stop, threads), daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _watch_load(stop: threading.Event, threads: int) -> None:
    """Runs in the background. The machine is crowded when other programs use cores that our `threads` need."""
    cores = os.sched_getaffinity(0)

    def others_cpu_time() -> float:
        """The seconds that other programs have had on our cores."""
        times = [core for number, core in enumerate(psutil.cpu_times(percpu=True)) if number in cores]
        return float(sum(core.user + core.nice + core.system for core in times) - time.process_time())

    def wait_until(crowded: bool) -> None:
        while True:
            before, start = others_cpu_time(), time.monotonic()
            if stop.wait(INTERVAL):
                return
            busy_cores = (others_cpu_time() - before) / (time.monotonic() - start)
            if crowded == (busy_cores > len(cores) - threads + SLACK):
                return

    def oversubscribe() -> None:
        """Make OpenMP's idle threads sleep until the machine is quiet again.

        OpenMP has no call for that, but it stops spinning while it has more threads than there are cores. So this
        starts a team of idle threads, which ends with the thread that made it.
        """
        parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        parallel(torch_pool().value or 0)(ctypes.CDLL(None).getpid, None, len(cores) + 1, 0)
        wait_until(crowded=False)

    while True:
        wait_until(crowded=True)
        if stop.is_set():
            return
        (team := threading.Thread(target=oversubscribe, daemon=True)).start()
        team.join()
