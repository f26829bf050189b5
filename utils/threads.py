"""Sharing the processor. Idle OpenMP threads spin, which is fastest on a quiet machine and slowest on a busy one."""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator

import psutil  # type: ignore[import-untyped]
import torch
from loky import cpu_count  # which knows of affinity and of a container's quota

from ..kernels.runtime.native import torch_pool

INTERVAL = 0.25  # seconds between looks at the machine
SLACK = 0.3  # of a core, that other programs may take from our threads unnoticed


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Use no more threads than we may have cores, and let idle ones sleep for as long as other programs need theirs.

    Neither changes a setting that the environment gives, and sleeping changes no result.
    """
    if "OMP_NUM_THREADS" not in os.environ and cpu_count() < torch.get_num_threads():
        torch.set_num_threads(cpu_count())
    stop, wanted = threading.Event(), torch.get_num_threads()
    if psutil.LINUX and torch_pool() and not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        threading.Thread(target=_watch, args=(stop, wanted), daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _watch(stop: threading.Event, wanted: int) -> None:
    cores = os.sched_getaffinity(0)

    def others() -> float:
        """The seconds that other programs have had on our cores."""
        times = [core for number, core in enumerate(psutil.cpu_times(percpu=True)) if number in cores]
        return float(sum(core.user + core.nice + core.system for core in times) - time.process_time())

    def wait_until(crowded: bool) -> None:
        while True:
            before, start = others(), time.monotonic()
            if stop.wait(INTERVAL):
                return
            if crowded == ((others() - before) / (time.monotonic() - start) > len(cores) - wanted + SLACK):
                return

    def stand_by() -> None:
        """OpenMP cannot be told to stop spinning, but it does while it has more threads than there are cores. This
        team does nothing, and ends with the thread that made it.
        """
        parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        parallel(torch_pool().value or 0)(ctypes.CDLL(None).getpid, None, len(cores) + 1, 0)
        wait_until(crowded=False)

    while True:
        wait_until(crowded=True)
        if stop.is_set():
            return
        (team := threading.Thread(target=stand_by, daemon=True)).start()
        team.join()
