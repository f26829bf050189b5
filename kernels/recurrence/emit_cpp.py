"""Writes the C++ of one token of one block. `recurrence.cpp` calls it for every token, on buffers that it has filled.

There are three functions. `forward` gives the outputs and changes the state in place. `replay` gives the next state in
another buffer, with the sums that backward needs too. `backward` changes the state's gradient in place, gives the
token's, and adds to the weights'.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .blocks import Blocks, sources_of
from .graph import Node, Use
from .loops import Access, Call, Expression, Gather, Place, Plan, Statement, plan

ALIGNMENT = 16  # floats
LARGEST_ON_STACK = 1024  # floats of a temporary buffer
MOST_UNROLLED = 128  # floats along the lanes
TILE = 4  # rows, as in generated.h
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
IDENTITY = {"sum": "Vec{}", "max": "splat(-INF)"}
PARAMETERS = {  # as in recurrence.cpp
    "forward": ("state", "token", "weight", "output", "scratch"),
    "replay": ("state", "token", "weight", "next", "saved", "scratch"),
    "backward": ("state", "token", "weight", "saved", "d_output", "d_state", "d_token", "d_weight", "scratch"),
}


class Code(NamedTuple):
    source: str
    offsets: dict[str, list[int]]  # where each tensor of a buffer starts, and then the buffer's size
    scratch: int  # floats


def emit(blocks: Blocks, suffix: str) -> Code:
    """The functions' names end with `suffix`."""
    graph = blocks.graph
    inputs, results, in_backward = graph.inputs, graph.results, set(graph.nodes("d_state", "d_token", "d_weight"))
    saved = [node for node in graph.nodes("next") if node.op == "sum" and node in in_backward]
    groups = {name: inputs[name] for name in ("state", "token", "weight")} | {
        "output": results["output"],
        "saved": saved,
    }
    sizes = {name: [-(-node.size // ALIGNMENT) * ALIGNMENT for node in nodes] for name, nodes in groups.items()}
    offsets = {name: [0, *itertools.accumulate(sizes[name])] for name in groups}

    def placed(nodes: Sequence[Node], buffer: str) -> list[tuple[Node, Place]]:
        layout = offsets[buffer.removeprefix("d_").replace("next", "state")]
        return [(node, Place(buffer, offset)) for node, offset in zip(nodes, layout, strict=False)]

    so_far = [Node("input", node.shape) for node in results["d_weight"]]
    totals = [
        Node("add", a.shape, (Use.whole(a), Use.whole(b))) for a, b in zip(so_far, results["d_weight"], strict=True)
    ]
    given = dict(pair for name in ("state", "token", "weight") for pair in placed(inputs[name], name))
    upstream = placed(inputs["d_output"], "d_output") + placed(inputs["d_next"], "d_state") + placed(so_far, "d_weight")
    gradients = (
        placed(results["d_state"], "d_state") + placed(results["d_token"], "d_token") + placed(totals, "d_weight")
    )
    plans = {
        "forward": plan(given, placed(results["output"], "output") + placed(results["next"], "state")),
        "replay": plan(given, placed(results["next"], "next") + placed(saved, "saved")),
        "backward": plan(given | dict(upstream + placed(saved, "saved")), gradients),
    }
    functions = [_function(name, suffix, plans[name]) for name in plans]
    return Code("\n".join(text for text, _ in functions), offsets, max(scratch for _, scratch in functions))


def _function(name: str, suffix: str, plan: Plan) -> tuple[str, int]:
    """Its text, and how much scratch memory it needs."""
    parameters = ", ".join(f"float* __restrict {buffer}" for buffer in PARAMETERS[name])
    lines, scratch = [f'extern "C" void {name}{suffix}({parameters}) {{'], 0
    for buffer, size in plan.temporaries.items():
        if size <= LARGEST_ON_STACK:
            lines.append(f"alignas(64) float {buffer}[{size}];")
        else:
            lines.append(f"float* const {buffer} = scratch + {scratch};")
            scratch += -(-size // ALIGNMENT) * ALIGNMENT
    for item in plan.passes:
        lines += _gather(item) if isinstance(item, Gather) else _Loop(item).lines()
    return _indented([*lines, "}"]), scratch


def _gather(gather: Gather) -> Iterator[str]:
    """Copies runs of adjacent elements, each given as {to, from, count}."""
    target, sources = _address(gather.target), [elements.ravel() for elements in sources_of(gather.node)]
    if sum((elements >= 0).sum() for elements in sources) < gather.node.size:
        yield f"fill_zeros({target}, {gather.node.size});"
    for place, elements in zip(gather.sources, sources, strict=True):
        (to,) = np.nonzero(elements >= 0)
        starts = np.flatnonzero((np.diff(to, prepend=-2) != 1) | (np.diff(elements[to], prepend=-2) != 1))
        runs = [f"{{{to[a]}, {elements[to[a]]}, {b - a}}}" for a, b in itertools.pairwise([*starts, len(to)])]
        if runs:
            table = f"static constexpr int RUNS[][3] = {{{', '.join(runs)}}};"
            yield from ("{", table, f"copy_runs({target}, {_address(place)}, RUNS);", "}")


class _Loop:
    """One nest of loops. Each value is computed once, in the outermost loop where all its indices are known.

    The innermost loop runs along the lanes. The one around it may take a tile of four rows at a time, so that a sum
    down the rows need not wait for its own last addition, and sums along the rows can share their shuffles.
    """

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.sizes = statements[0].sizes
        self.lanes, self.rows = len(self.sizes) - 1, len(self.sizes) - 2  # the two innermost axes
        self.count = "LANES" if self.sizes[-1] % ALIGNMENT == 0 else f"{self.sizes[-1]} - i{self.lanes}"
        self.tiled = self.rows >= 0 and self.sizes[-2] % TILE == 0 and any(x.reduction for x in statements)
        # The lines that come before and after the loop over each axis. The last entries are the innermost body.
        self.before, self.after = ([list[str]() for _ in range(len(self.sizes) + 1)] for _ in range(2))
        self.before_tile, self.after_tile = list[str](), list[str]()
        self.values: dict[Expression, tuple[str, int]] = {}  # each one's name, and how many loops it is inside
        for number, statement in enumerate(statements):
            name, depth = self._value(statement.value)
            if statement.reduction:
                self._reduce(statement, name, f"total{number}")
                continue
            if statement.target.place.buffer not in PARAMETERS["backward"]:  # a later statement may read a temporary
                self.values[statement.target] = name, depth
            if statement.kept:
                self.after[-1].append(self._store(statement.target, name))

    def lines(self) -> list[str]:
        lines = self.before[-1] + self.after[-1]
        for axis in reversed(range(len(self.sizes))):
            if self.tiled and axis == self.rows:
                tile = [
                    f"UNROLL for (Index r = 0; r < {TILE}; r++) {{",
                    f"const Index i{axis} = tile + r;",
                    *lines,
                    "}",
                ]
                loop = f"for (Index tile = 0; tile < {self.sizes[axis]}; tile += {TILE}) {{"
                lines = [loop, *self.before_tile, *tile, *self.after_tile, "}"]
            else:
                lines = [self._open(axis), *lines, "}"]
            lines = [*self.before[axis], *lines, *self.after[axis]]
        return ["{", *lines, "}"]

    def _open(self, axis: int) -> str:
        unroll = "UNROLL " if axis == self.lanes and self.sizes[axis] <= MOST_UNROLLED else ""
        step = " += LANES" if axis == self.lanes else "++"
        return f"{unroll}for (Index i{axis} = 0; i{axis} < {self.sizes[axis]}; i{axis}{step}) {{"

    def _value(self, value: Expression) -> tuple[str, int]:
        if value not in self.values:
            if isinstance(value, Call):
                names, depths = zip(*map(self._value, value.operands), strict=True)
                infix = INFIX.get(value.function)
                text, depth = (
                    f" {infix} ".join(names) if infix else f"f::{value.function}({', '.join(names)})",
                    max(depths),
                )
            elif isinstance(value, Access):
                text = self._load(value)
                depth = max((axis + 1 for axis, stride in enumerate(value.strides) if stride), default=0)
            else:
                text, depth = f"splat({str(value).replace('inf', 'INF')})", 0
            self.values[value] = f"v{len(self.values)}", depth
            self.before[depth].append(f"const Vec {self.values[value][0]} = {text};")
        return self.values[value]

    def _load(self, access: Access) -> str:
        address, stride = _address(*access), access.strides[-1]
        if stride > 1:
            return f"load_strided({address}, {stride}, {self.count})"
        return f"load({address}, {self.count})" if stride else f"splat(*({address}))"

    def _store(self, access: Access, value: str) -> str:
        address, stride = _address(*access), access.strides[-1]
        if stride > 1:
            return f"store_strided({address}, {stride}, {value}, {self.count});"
        return f"store({address}, {value}, {self.count});" if stride else f"*({address}) = {value}[0];"

    def _reduce(self, statement: Statement, value: str, total: str) -> None:
        """The running totals are vectors. They live around the outermost loop that is reduced."""
        kind, target, lanes = str(statement.reduction), statement.target, self.lanes
        outermost = target.strides.index(0)
        kept = [axis for axis in range(outermost, len(self.sizes)) if target.strides[axis]]
        if lanes not in kept and self.count != "LANES":
            value = f"first_lanes({value}, {self.count}, {IDENTITY[kind]})"

        def add_to(running: str) -> None:
            combined = f"{running} + {value}" if kind == "sum" else f"f::maximum({running}, {value})"
            self.after[-1].append(f"{running} = {combined};")

        if kind == "sum" and self.tiled and outermost == lanes and target.strides[self.rows] == 1:
            self.before_tile.append(f"Vec {total}[{TILE}] = {{}};")
            add_to(f"{total}[r]")
            self.after_tile.append(
                f"store_four_sums({_address(target.place, target.strides[: self.rows])} + tile, {total});"
            )
            return

        def for_each_total(line: str) -> list[str]:
            return [*map(self._open, kept), line, *["}"] * len(kept)]

        shape = "".join(f"[vectors({self.sizes[a]})]" if a == lanes else f"[{self.sizes[a]}]" for a in kept)
        index = "".join(f"[i{axis} / LANES]" if axis == lanes else f"[i{axis}]" for axis in kept)
        if kind == "sum" and self.tiled and not target.strides[self.rows]:  # the rows of a tile take turns
            chains = f"chains({self.sizes[lanes] if lanes in kept else 1})"
            self.before[outermost].append(f"Vec {total}{shape}[{chains}] = {{}};")
            add_to(f"{total}{index}[r % {chains}]")
            result = f"joined({total}{index})"
        else:
            self.before[outermost] += [f"Vec {total}{shape};", *for_each_total(f"{total}{index} = {IDENTITY[kind]};")]
            add_to(result := total + index)
        across = f"*({_address(*target)}) = {'sum' if kind == 'sum' else 'f::largest_or_nan'}({result});"
        self.after[outermost] += for_each_total(self._store(target, result) if lanes in kept else across)


def _address(place: Place, strides: Sequence[int] = ()) -> str:
    indices = [f"i{axis}" if stride == 1 else f"{stride} * i{axis}" for axis, stride in enumerate(strides) if stride]
    return " + ".join([place.buffer, *([str(place.offset)] if place.offset else []), *indices])


def _indented(lines: Sequence[str]) -> str:
    depth, text = 0, ""
    for line in lines:
        depth -= line == "}"
        text += f"{'    ' * depth}{line}\n"
        depth += line.endswith("{")
    return text
