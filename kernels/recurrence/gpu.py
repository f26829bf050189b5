"""A generated recurrence on a GPU: loads the step's Triton and launches it, with one program for each block."""

import hashlib
import linecache
import math
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..runtime.gpu import dense, launch, strided
from ..runtime.native import BuildError
from . import emit_triton
from .blocks import Blocks, cut
from .graph import Graph
from .traced import SEGMENT, Groups

STATE_FLOATS = 2048  # of a block. Backward holds several tensors of that size in registers
MOST_FLOATS = 1 << 16  # in one tensor of a program. Beyond that the compiler takes minutes, and the registers overflow


class Kernel:
    def __init__(self, graph: Graph) -> None:
        self.blocks = cut(graph, STATE_FLOATS)
        self.source, tables, largest = emit_triton.emit(self.blocks, SEGMENT)
        largest = max(largest, *(self._floats(node.shape) for node in self.blocks.graph.inputs["weight"]), 1)
        if largest > MOST_FLOATS:
            raise BuildError(f"a step holds {largest:,} numbers at once, and a GPU program {MOST_FLOATS:,} at most")
        self.surely_fits = largest <= STATE_FLOATS  # a larger tensor in a matmul may overfill a card's shared memory
        self.warps = min(max(largest // 512, 1), 16)
        self.tables = {torch.device("cpu"): torch.from_numpy(tables)}

        # Triton reads a kernel's source, so the text gets a file name that Python's own cache of sources answers to.
        name = f"generated_{hashlib.sha256(self.source.encode()).hexdigest()[:16]}"
        linecache.cache[f"{name}.py"] = len(self.source), None, self.source.splitlines(keepends=True), f"{name}.py"
        self.functions: dict[str, Any] = {"__name__": name}
        exec(compile(self.source, f"{name}.py", "exec"), self.functions)

    def divide(self, heads: int) -> tuple[Blocks, int]:
        return self.blocks, 1

    def launch(
        self, direction: str, blocks: Blocks, run: int, groups: Groups, reset: Tensor | None, mask: Tensor | None
    ) -> None:
        (batch, length, heads, _), device = groups["token"][0].shape, groups["token"][0].device
        if device not in self.tables:
            self.tables[device] = self.tables[torch.device("cpu")].to(device)
        programs = batch * heads * blocks.count
        last: Any = bool(groups["checkpoint"])
        if direction == "backward":
            state = sum(self._floats(node.shape) for node in blocks.graph.inputs["state"])
            last = torch.empty(programs, min(length, SEGMENT), state, dtype=torch.float32, device=device)
        tensors = [tuple(map(strided, group)) or None for group in groups.values()]
        arguments = *tensors, dense(reset), dense(mask), self.tables[device], length, heads, last
        try:
            launch(self.functions[direction], programs, device, *arguments, num_warps=self.warps)
        except OutOfResources as error:
            excess = f"{error.name} than this GPU has ({error.required:,} against {error.limit:,})"
            raise BuildError(f"a step's {direction} kernel needs more {excess}; use smaller heads") from error

    @staticmethod
    def _floats(shape: tuple[int, ...]) -> int:
        return math.prod(emit_triton.padded(shape))
