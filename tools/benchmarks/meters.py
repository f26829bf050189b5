"""Time and peak memory of one call, on any device."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch


def seconds_per_call(call: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    _synchronize(device)
    return (time.perf_counter() - start) / calls


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that `call` held beyond what was in use before it, results included; None if unknowable.

    On a CPU this is the kernel's count of resident pages (Linux only), so it sees what native code allocates too.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed pages that are still resident would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except (AttributeError, OSError):
        return None
    before = _status_bytes("VmRSS")
    call()
    return max(0, _status_bytes("VmHWM") - before)


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
