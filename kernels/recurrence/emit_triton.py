"""Writes the Triton kernels of a step. A program takes one block of one head of one row, with its state in registers.

Every node is a tensor whose sizes are rounded up to powers of two. What the rounding adds may hold anything, so it is
left out of reductions and stores. Backward replays a segment into scratch memory, and then goes back through it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime.gpu import block_for
from .blocks import Blocks, sources_of
from .graph import REDUCTIONS, Node, Use, ordered, strides_of

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
SMALLEST_DOT = 16  # of each side of a matrix product that Triton has an instruction for
HEADER = """import triton.language as tl

from longzoo.kernels.runtime.gpu import at, dot, jit, peel
from longzoo.kernels.runtime.gpu_functions import apply, largest
"""


class Code(NamedTuple):
    source: str
    tables: np.ndarray  # the indices of all the gathers, as int32
    largest: int  # elements of the largest tensor that a program holds


def emit(blocks: Blocks, segment: int) -> Code:
    writer = _Writer(blocks, segment)
    source = "\n\n".join([HEADER, writer.forward(), writer.backward()])
    return Code(source, np.concatenate(writer.tables).astype(np.int32), writer.largest)


def padded(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(block_for(size, 1) for size in shape)


class _Writer:
    def __init__(self, blocks: Blocks, segment: int) -> None:
        self.blocks, self.segment, self.inputs, self.results = (
            blocks,
            segment,
            blocks.graph.inputs,
            blocks.graph.results,
        )
        self.tables, self.largest = [np.zeros(1)], 1
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[Node, str] = {}

    def forward(self) -> str:
        states = self._begin("forward", ["checkpoint", "output", "final"], "SAVE: tl.constexpr")
        self._load("state", "state", "(row, head)")
        self._open(f"for start in range(0, length, {self.segment}):", "if SAVE:")
        self._store("checkpoint", self.inputs["state"], states, f"(row, start // {self.segment}, head)")
        self.depth -= 1
        self._open(f"for t in range(start, tl.minimum(start + {self.segment}, length)):")
        self._read_token(states)
        outputs = [f"tl.where(real, {y}, 0.0)" for y in self._compute("output", "next")]
        self._store("output", self.results["output"], outputs, "(row, t, head)")
        self._update(states, [self.names[node] for node in self.results["next"]])
        self.depth -= 2
        self._line("tl.debug_barrier()  # decoding writes the final state over the first")
        self._store("final", self.inputs["state"], states, "(row, head)")
        return "\n".join(self.lines) + "\n"

    def backward(self) -> str:
        groups = ["checkpoint", "output", "final", "d_state", "d_token", "d_weight"]
        states, results = self._begin("backward", groups, "scratch"), self.results
        self._load("d_next", "final", "(row, head)", first_block_only=True)
        d_states = [self.names[node] for node in self.inputs["d_next"]]
        d_weights = [f"d_weight{i}_sum" for i in range(len(results["d_weight"]))]
        for name, node in zip(d_weights, results["d_weight"], strict=True):
            self._line(f"{name} = tl.zeros({padded(node.shape)}, tl.float32)")
        sizes = [math.prod(padded(node.shape)) for node in self.inputs["state"]]
        slots = [
            f"scratch + (t - start) * {sum(sizes)} + {sum(sizes[:i])} + {_offsets(shape, strides_of(shape))}"
            for i, shape in enumerate(padded(node.shape) for node in self.inputs["state"])
        ]
        self._line(f"scratch += tl.program_id(0).to(tl.int64) * tl.minimum(length, {self.segment}) * {sum(sizes)}")
        self._line(f"segments = (length + {self.segment - 1}) // {self.segment}")
        self._open("for done in range(segments):")
        self._line(f"start = (segments - 1 - done) * {self.segment}")
        self._line(f"stop = tl.minimum(start + {self.segment}, length)")
        self._load("state", "checkpoint", "(row, segments - 1 - done, head)")
        self._open("for t in range(start, stop):")
        self._read_token(states)
        for slot, state in zip(slots, states, strict=True):
            self._line(f"tl.store({slot}, {state})")
        self._update(states, self._compute("next"))
        self.depth -= 1
        self._line("tl.debug_barrier()")
        self._open("for back in range(stop - start):")
        self._line("t = stop - 1 - back")
        for slot, state in zip(slots, states, strict=True):
            self._line(f"{state} = tl.load({slot})")
        self._read_token([])
        self._load("d_output", "output", "(row, t, head)", first_block_only=True)
        d_tokens = [f"tl.where(real, {x}, 0.0)" for x in self._compute("d_token", "d_state", "d_weight")]
        self._store("d_token", results["d_token"], d_tokens, "(block, row, t, head)", every_block=True)
        self._update(d_weights, [f"{a} + {self.names[b]}" for a, b in zip(d_weights, results["d_weight"], strict=True)])
        self._update(d_states, [self.names[node] for node in results["d_state"]])
        self._reset(d_states)
        self.depth -= 1
        self._line("tl.debug_barrier()")
        self.depth -= 1
        self._store("d_state", results["d_state"], d_states, "(block, row, head)", every_block=True)
        self._store("d_weight", results["d_weight"], d_weights, "(block, row, head)", every_block=True)
        return "\n".join(self.lines) + "\n"

    def _begin(self, name: str, groups: Sequence[str], last: str) -> list[str]:
        """Starts a kernel, and gives the names of the state. Each group is a tuple of `strided` tensors."""
        self.lines, self.depth, self.names = ['@jit(do_not_specialize=["length"])'], 0, {}
        self._open(
            f"def {name}(state, token, weight, {', '.join(groups)}, reset, mask, tables, length, heads, {last}):"
        )
        self._line(f"rest, block = peel(tl.program_id(0), {self.blocks.count})")
        self._line("row, head = peel(rest, heads)")
        self._load("weight", "weight", "(head,)")
        return [f"state{i}" for i in range(len(self.inputs["state"]))]

    def _read_token(self, states: Sequence[str]) -> None:
        self._line("real = True if mask is None else tl.load(mask + row.to(tl.int64) * length + t) != 0")
        self._reset(states)
        self._load("token", "token", "(row, t, head)")

    def _reset(self, names: Sequence[str]) -> None:
        if names:
            self._open("if reset is not None:")
            self._line("starts = tl.load(reset + row.to(tl.int64) * length + t) != 0")
            for name in names:
                self._line(f"{name} = tl.where(starts, 0.0, {name})")
            self.depth -= 1

    def _update(self, names: Sequence[str], values: Sequence[str]) -> None:
        """Padding leaves them as they are."""
        for name, value in zip(names, values, strict=True):
            self._line(f"{name} = tl.where(real, {value}, {name})")

    def _load(self, inputs: str, group: str, indices: str, first_block_only: bool = False) -> None:
        """The gradient of a shared result is read by the first block only."""
        for i, node in enumerate(self.inputs[inputs]):
            self.names[node] = f"{inputs}{i}"
            pointers, inside = self._cells(node, f"{group}[{i}]", indices)
            value = f"tl.load({pointers}{f', {inside}, 0.0' if inside else ''}).to(tl.float32)"
            shared = first_block_only and self.blocks.count > 1 and node not in self.blocks.free
            self._line(f"{inputs}{i} = {f'tl.where(block == 0, {value}, 0.0)' if shared else value}")

    def _store(
        self, group: str, nodes: Sequence[Node], values: Sequence[str], indices: str, every_block: bool = False
    ) -> None:
        """A shared result is written by the first block only. Each block has its own place for a shared gradient."""
        for i, (node, value) in enumerate(zip(nodes, values, strict=False)):
            pointers, inside = self._cells(node, f"{group}[{i}]", indices)
            once = not every_block and self.blocks.count > 1 and node not in self.blocks.free
            self._line(
                f"{'if block == 0: ' if once else ''}tl.store({pointers}, {value}{f', {inside}' if inside else ''})"
            )

    def _cells(self, node: Node, tensor: str, indices: str) -> tuple[str, str]:
        """The pointers to the block's elements, and the mask of those that exist if there is any need for one."""
        free = self.blocks.free.get(node)
        strides = strides_of(tuple(n * self.blocks.count if axis == free else n for axis, n in enumerate(node.shape)))
        shift = "" if free is None else f" + block * {self.blocks.width * strides[free]}"
        return f"at({tensor}, {indices}){shift} + {_offsets(padded(node.shape), strides)}", _inside(node.shape)

    def _compute(self, *groups: str) -> list[str]:
        """Writes the lines for these groups of results, and gives the names of the first group."""
        nodes = [node for node in ordered(x for group in groups for x in self.results[group]) if node.op != "input"]
        needed = {node for group in groups for node in self.results[group]}
        for node in reversed(nodes):
            if node in needed:
                needed.update(use.node for use in _factors(node) or node.inputs)
        for node in nodes:
            if node in needed:
                self.largest = max(self.largest, math.prod(padded(node.shape)))
                self.names[node] = f"v{len(self.lines)}"
                self._line(f"{self.names[node]} = {self._expression(node)}")
        return [self.names[node] for node in self.results[groups[0]]]

    def _expression(self, node: Node) -> str:
        if node.op == "number":
            return f'tl.full((), float("{node.detail}"), tl.float32)'
        if node.op == "gather":
            return self._gather(node)
        if factors := _factors(node):
            left, right = (_arranged(_masked(self.names[x], x.shape, "0.0"), axes, 2) for x, axes in factors)
            return f"dot({left}, {right}, tl.zeros({padded(node.shape)}, tl.float32))"
        if node.op in REDUCTIONS:
            source, axes = node.inputs[0]
            removed = [axis for axis in range(len(axes)) if axes[axis] >= len(node.shape)]
            text = _masked(self.names[source], source.shape, "0.0" if node.op == "sum" else 'float("-inf")', removed)
            for axis in reversed(removed):
                text = f"tl.sum({text}, {axis})" if node.op == "sum" else f"largest({text}, {axis})"
            return text
        operands = [_arranged(self.names[x], axes, len(node.shape)) for x, axes in node.inputs]
        if node.op == "copy":
            return f"{operands[0]} + tl.zeros({padded(node.shape)}, tl.float32)"
        return (
            f" {INFIX[node.op]} ".join(operands) if node.op in INFIX else f'apply("{node.op}", {", ".join(operands)})'
        )

    def _gather(self, node: Node) -> str:
        """Each input is flattened, and a table says which of its elements to take, or −1."""
        shape = padded(node.shape)
        text = f"tl.zeros(({math.prod(shape)},), tl.float32)"
        for (source, _), elements in zip(node.inputs, sources_of(node), strict=True):
            wide = padded(source.shape)
            places = np.arange(math.prod(wide)).reshape(wide)[tuple(map(slice, source.shape))].reshape(-1)
            table = np.full(shape, -1)
            table[tuple(map(slice, node.shape))] = np.where(elements >= 0, places[elements], -1)
            index, taken = f"index{len(self.lines)}", self.names[source]
            self._line(f"{index} = tl.load(tables + {sum(map(len, self.tables))} + tl.arange(0, {table.size}))")
            self.tables.append(table.reshape(-1))
            if source.shape:
                taken = f"tl.gather(tl.reshape({taken}, ({math.prod(wide)},)), tl.maximum({index}, 0), 0)"
            text = f"tl.where({index} >= 0, {taken}, {text})"
        return f"tl.reshape({text}, {shape})" if shape else f"tl.sum({text}, 0)"

    def _line(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def _open(self, *lines: str) -> None:
        for line in lines:
            self._line(line)
            self.depth += 1


def _factors(node: Node) -> list[Use] | None:
    """If the node is a product of two large matrices: those, along the axes (rows, inner) and (inner, columns)."""
    if node.op != "sum" or len(node.shape) != 2:
        return None
    product, axes = node.inputs[0]
    if product.op != "mul" or len(axes) != 3 or min(padded(product.shape)) < SMALLEST_DOT:
        return None
    factors = sorted(
        (Use(x, tuple(axes[i] for i in inner)) for x, inner in product.inputs), key=lambda x: sorted(x.axes)
    )
    if [sorted(factor.axes) for factor in factors] != [[0, 2], [1, 2]]:
        return None
    (left, a), (right, b) = factors
    return [Use(left, tuple(axis // 2 for axis in a)), Use(right, tuple(2 - axis for axis in b))]


def _arranged(text: str, axes: Sequence[int], rank: int) -> str:
    """A tensor with its axes where a reader of this `rank` wants them."""
    if list(axes) != sorted(axes):
        text = f"tl.permute({text}, {tuple(sorted(range(len(axes)), key=axes.__getitem__))})"
    return (
        f"{text}[{', '.join(':' if axis in axes else 'None' for axis in range(rank))}]"
        if 0 < len(axes) < rank
        else text
    )


def _offsets(shape: Sequence[int], strides: Sequence[int]) -> str:
    ranges = [_arranged(f"tl.arange(0, {size})", [axis], len(shape)) for axis, size in enumerate(shape)]
    return " + ".join(x if stride == 1 else f"{x} * {stride}" for x, stride in zip(ranges, strides, strict=True)) or "0"


def _inside(shape: Sequence[int], axes: Sequence[int] | None = None) -> str:
    """Which elements exist along `axes`, or along all. Empty if all do."""
    ragged = [axis for axis, size in enumerate(padded(shape)) if size > shape[axis] and (axes is None or axis in axes)]
    ranges = [_arranged(f"tl.arange(0, {padded(shape)[axis]})", [axis], len(shape)) for axis in ragged]
    return " & ".join(f"({x} < {shape[axis]})" for x, axis in zip(ranges, ragged, strict=True))


def _masked(text: str, shape: Sequence[int], otherwise: str, axes: Sequence[int] | None = None) -> str:
    return f"tl.where({inside}, {text}, {otherwise})" if (inside := _inside(shape, axes)) else text
