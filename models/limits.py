"""How large a request may be: fixed limits well above real use, and this machine's memory."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped,unused-ignore]
import torch

from .errors import ModelError

MAX_LENGTH = 2**28  # tokens in a row
MAX_BATCH = 2**16  # rows
MAX_WIDTH = 2**18  # channels of any layer
MAX_DEPTH = 2**10  # layers
MAX_VOCABULARY = 2**24
MAX_WINDOW = 2**22  # tokens in a sliding window or a chunk, for which a state has room from the start
MAX_NUMBER = 10**18  # any other number in a config, which must fit a 64-bit integer
MAX_NESTING = 32  # levels of lists and mappings in a config
MAX_JSON_BYTES = 2**25  # of a config's file

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def is_nested_too_deep(value: Any) -> bool:
    """Whether lists and dicts nest more than `MAX_NESTING` levels deep, as one that contains itself does."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # By identity, so that a list which is referred to many times is opened once per level.
        containers = {id(item): item for item in level if isinstance(item, list | tuple | dict)}.values()
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def available_memory() -> int:
    """The bytes that this process can still take: the least that the machine, its cgroups and its rlimits allow."""
    try:
        used, memory = psutil.Process().memory_info(), psutil.virtual_memory()
    except (psutil.Error, OSError):  # a Linux without /proc tells only how much it has in all
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # macOS compresses and swaps out other programs on demand, so what it calls available is far too little.
    room = [memory.total - used.rss if psutil.MACOS else memory.available + psutil.swap_memory().free]
    # Not less the cgroup's own usage, which counts cached files that the kernel would drop.
    room += [limit - used.rss + getattr(used, "shared", 0) for limit in _cgroup_limits()]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(limit - taken)
    return max(0, int(min(room)))


def require_memory(size: float, what: str, remedy: str, device: torch.device | str | None = None) -> None:
    """Refuse `size` bytes that the host, or a GPU, does not have. `what` is a plural."""
    if size < 2**26:  # not worth the asking
        return
    if device is not None and torch.device(device).type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room, place = torch.cuda.mem_get_info(device)[0] + cached, str(device)
    else:
        room, place = available_memory(), "this machine"
    if size > room:
        raise ModelError(f"{what} need {size / 1e9:,.1f} GB of memory, but {place} has {room / 1e9:,.1f} GB; {remedy}")


def _cgroup_limits() -> Iterator[int]:
    """Of both versions of cgroups. A parent's limit binds its children."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group, file = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    yield int((_CGROUPS / controllers / folder / file).read_text())
