"""A generated recurrence on the CPU: builds the step's C++, shares out the work and calls recurrence.cpp."""

import ctypes
import functools
import itertools
import math
from pathlib import Path

import torch
from torch import Tensor

from ..runtime.native import Argument, Library, load_generated
from . import emit_cpp
from .blocks import Blocks, cut
from .graph import Graph
from .traced import SEGMENT, Groups

LIBRARY = Library(Path(__file__).with_name("recurrence.cpp"))
STATE_FLOATS = 4096  # of a block. Backward keeps two of them in the first-level cache, and a segment's in the second
SHARED_WORK = 16  # what a block costs whatever its width, in columns

# The groups of tensors in the order of recurrence.cpp, each with the buffer that it is laid out like.
_GROUPS = {
    "state": "state", "token": "token", "weight": "weight", "checkpoint": "state", "output": "output",
    "final": "state", "d_state": "state", "d_token": "token", "d_weight": "weight",
}  # fmt: skip


class Kernel:
    """One library has the step for wide blocks, and for narrow ones that give many threads a share of few heads."""

    surely_fits = True

    def __init__(self, graph: Graph) -> None:
        self.choices = list({blocks.width: blocks for blocks in (cut(graph, STATE_FLOATS), cut(graph, 0))}.values())
        self.codes = {blocks.width: emit_cpp.emit(blocks, f"_{blocks.width}") for blocks in self.choices}
        header = Path(__file__).with_name("generated.h").read_text("utf-8").replace("#pragma once\n", "")
        self.source = "\n".join([header, *(code.source for code in self.codes.values())])
        self.library = load_generated("generated", self.source)

    def divide(self, heads: int) -> tuple[Blocks, int]:
        choice, run = _quickest(tuple((b.count, b.width) for b in self.choices), heads, torch.get_num_threads())
        return self.choices[choice], run

    def launch(
        self, direction: str, blocks: Blocks, run: int, groups: Groups, reset: Tensor | None, mask: Tensor | None
    ) -> None:
        LIBRARY.call(f"recurrence_{direction}", *self.arguments(blocks, run, groups, reset, mask))

    def arguments(
        self, blocks: Blocks, run: int, groups: Groups, reset: Tensor | None, mask: Tensor | None
    ) -> list[Argument]:
        """The fields of a `Call` of recurrence.cpp, and its slots."""
        offsets, scratch = self.codes[blocks.width][1:]
        functions = [getattr(self.library, f"{name}_{blocks.width}") for name in emit_cpp.PARAMETERS]
        fields: list[Argument] = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
        fields += [offsets[buffer][-1] for buffer in ("state", "token", "weight", "output", "saved")]
        fields += [scratch, blocks.count, run, *groups["token"][0].shape[:3], SEGMENT, reset, mask]
        fields += itertools.accumulate(len(groups.get(name, ())) for name in _GROUPS)
        for name, buffer in _GROUPS.items():
            for tensor, at, piece in zip(groups.get(name, ()), offsets[buffer], blocks.pieces[buffer], strict=False):
                fields += tensor, at, *piece
        return fields


@functools.cache
def _quickest(choices: tuple[tuple[int, int], ...], heads: int, threads: int) -> tuple[int, int]:
    """Which (count, width) of blocks to use, and how many a task takes. Heads are cut only to even out the load."""

    def time(choice: tuple[int, int]) -> tuple[int, int]:
        (count, width), run = choices[choice[0]], choice[1]
        tasks = heads * math.ceil(count / run)
        return math.ceil(tasks / threads) * run * (width + SHARED_WORK), tasks

    return min(((i, run) for i, (count, _) in enumerate(choices) for run in range(1, count + 1)), key=time)
