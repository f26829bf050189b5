"""With this folder on PYTHONPATH, Python lacks what a Mac's lacks, and the machine's full name does not resolve."""

import ctypes
import os
import platform
import socket

_find_symbol = ctypes.CDLL.__getitem__


def _find_portable_symbol(library, name):
    if name in ("mallopt", "malloc_trim", "GOMP_parallel"):
        raise AttributeError(f"undefined symbol: {name}")
    return _find_symbol(library, name)


ctypes.CDLL.__getitem__ = _find_portable_symbol
platform.libc_ver = lambda *_, **__: ("", "")
socket.getfqdn = lambda name="": "no..name"  # malformed, so that looking it up fails without asking any server
for _name in ("sched_getaffinity", "sched_setaffinity"):
    vars(os).pop(_name, None)
