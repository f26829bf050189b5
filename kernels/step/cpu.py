"""A token's ops as one native call."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..int8 import cpu as int8
from ..recurrence import cpu as recurrence
from ..runtime.native import Library, pack
from .op import Op

LIBRARY = Library(Path(__file__).with_name("step.cpp"))
_ELSEWHERE = {"recurrence": recurrence.LIBRARY, "int8_linear": int8.LIBRARY, "int8_experts": int8.LIBRARY}  # by op
GRAIN = 1 << 14  # multiply-adds that are worth another thread's while


def build(ops: Sequence[Op]) -> Callable[[int], None]:
    threads = torch.get_num_threads()
    tasks = [_tasks(op, threads) for op in ops]
    # A small op that follows another one gets no task of its own, as step.cpp explains.
    tasks = [0 if own == before == 1 else own for before, own in itertools.pairwise([0, *tasks])]
    code = ctypes.create_string_buffer(packed := b"".join(map(_instruction, ops, tasks)), len(packed))

    def run(token: int, ops: Sequence[Op] = ops) -> None:  # the operands must outlive their addresses
        LIBRARY.call("run", ctypes.addressof(code), len(code), token)

    return run


def _tasks(op: Op, threads: int) -> int:
    """Threads share the op's units, which are independent, so the result does not depend on how."""
    return max(1, min(op.units, op.work // GRAIN, threads * max(1, min(8, op.work // (16 * GRAIN * threads)))))


def _instruction(op: Op, tasks: int) -> bytes:
    if op.name == "recurrence":
        _, kernel, *division = op.operands
        packed = pack(*kernel.arguments(*division, None, None))
    else:
        packed = pack(*op.operands)
    return pack(_entry(op.name), op.units, tasks, len(packed)) + packed


@functools.cache
def _entry(name: str) -> int | None:
    library = _ELSEWHERE.get(name, LIBRARY)
    return ctypes.cast(getattr(library.load(), f"op_{name}"), ctypes.c_void_p).value
