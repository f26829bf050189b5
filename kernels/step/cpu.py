"""A token's ops as one native call."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..runtime.native import Library, pack
from .op import Op

LIBRARY = Library(Path(__file__).with_name("step.cpp"))
GRAIN = 1 << 14  # multiply-adds that are worth another thread's while


def build(ops: Sequence[Op]) -> Callable[[int], None]:
    code = ctypes.create_string_buffer(packed := b"".join(map(_instruction, ops)), len(packed))

    def run(token: int, ops: Sequence[Op] = ops) -> None:  # the operands must outlive their addresses
        LIBRARY.call("run", ctypes.addressof(code), len(code), token)

    return run


def _instruction(op: Op) -> bytes:
    """Threads share the op's units, which are independent, so the result does not depend on how."""
    entry: Any = getattr(LIBRARY.load(), f"op_{op.name}")
    threads, packed = torch.get_num_threads(), pack(*op.operands)
    tasks = max(1, min(op.units, op.work // GRAIN, threads * max(1, min(8, op.work // (16 * GRAIN * threads)))))
    return pack(ctypes.cast(entry, ctypes.c_void_p).value, op.units, tasks, len(packed)) + packed
