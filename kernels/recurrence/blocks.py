"""Cuts a head into blocks that never meet, so that threads can share it and each block's state stays in the cache.

That needs a *free* axis: one along which the step neither sums nor moves anything, such as the columns of a delta
rule's state. A block is then the same graph with that axis shortened. Tensors that lack the axis are *shared*: every
block reads the same inputs and computes the same results, and the blocks' gradients of such an input are added up.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .graph import Graph, Node, Use, ordered

NARROWEST = 16  # a vector of AVX-512

Axis = tuple[Node, int]


class Piece(NamedTuple):
    """Where a block's part of a tensor lies among the head's elements: `rows` runs of `width`, `pitch` apart."""

    rows: int
    width: int
    pitch: int
    shift: int  # from one block to the next. It is 0 for a shared tensor


@dataclass(frozen=True)
class Blocks:
    graph: Graph  # of one block
    count: int
    width: int  # along the free axis
    pieces: dict[str, list[Piece]]  # for each group of the graph's inputs and results
    free: dict[Node, int]  # where the free axis is in each of the block's nodes that has it


def cut(graph: Graph, most: int) -> Blocks:
    """The widest blocks whose state has at most `most` elements, or else the narrowest ones."""
    free = _free_axis(graph)
    size = next((node.shape[axis] for node, axis in free.items()), 1)
    divisors = [width for width in range(NARROWEST, size + 1) if size % width == 0] or [size]
    widths = [width for width in divisors if width % NARROWEST == 0] or divisors
    per_column = sum(max(node.size // size, 32) for node in graph.inputs["state"] if node in free)
    width = max((width for width in widths if width * per_column <= most), default=widths[0])
    free = free if width < size else {}

    def piece(node: Node) -> Piece:
        if node not in free:
            return Piece(1, node.size, node.size, 0)
        inner = math.prod(node.shape[free[node] + 1 :])
        return Piece(node.size // (size * inner), width * inner, size * inner, width * inner)

    short: dict[Node, Node] = {}
    for node in _everything(graph):
        shape = tuple(width if axis == free.get(node) else length for axis, length in enumerate(node.shape))
        uses = tuple(Use(short[use.node], use.axes) for use in node.inputs)
        detail = _shortened_table(node, free, width) if node.op == "gather" else node.detail
        short[node] = Node(node.op, shape, uses, detail)
    inputs, results = (
        {name: [short[x] for x in side[name]] for name in side} for side in (graph.inputs, graph.results)
    )
    pieces = {name: [piece(node) for node in nodes] for name, nodes in (graph.inputs | graph.results).items()}
    return Blocks(Graph(inputs, results), size // width, width, pieces, {short[x]: axis for x, axis in free.items()})


def _everything(graph: Graph) -> list[Node]:
    return ordered(node for nodes in (graph.inputs | graph.results).values() for node in nodes)


def _free_axis(graph: Graph) -> dict[Node, int]:
    """The longest free axis of the largest state, as its place in each node that has it. Empty if there is none."""
    neighbours: dict[Axis, list[Axis]] = {}
    mixed: set[Axis] = set()

    def link(a: Axis, b: Axis) -> None:
        neighbours.setdefault(a, []).append(b)
        neighbours.setdefault(b, []).append(a)

    gradients = graph.gradients()
    for node in graph.nodes():
        if node.op == "gather":
            carried = _carried_axes(node)
            for source, axis, own in carried:
                link((source, axis), (node, own))
            linked = {(source, axis) for source, axis, _ in carried} | {(node, own) for _, _, own in carried}
            mixed |= {(x, i) for x in (node, *(use.node for use in node.inputs)) for i in range(len(x.shape))} - linked
            continue
        for source, axes in node.inputs:
            for axis, own in enumerate(axes):
                if own < len(node.shape):
                    link((source, axis), (node, own))
                elif node.op != "sum" or source not in gradients:  # the blocks add up their sums of gradients
                    mixed.add((source, axis))
    groups = graph.inputs | graph.results
    pairs = ("state", "next"), ("next", "d_next"), ("output", "d_output")
    for first, second in (*pairs, *((name, f"d_{name}") for name in ("state", "token", "weight"))):
        for a, b in zip(groups[first], groups[second], strict=False):
            for axis in range(len(a.shape)):
                link((a, axis), (b, axis))

    state = max(graph.inputs["state"], key=lambda node: node.size)
    for start in sorted(range(len(state.shape)), key=lambda axis: -state.shape[axis]):
        found, pending = {(state, start)}, [(state, start)]
        while pending:
            new = set(neighbours[pending.pop()]) - found
            found |= new
            pending += new
        places = dict(found)
        if len(places) == len(found) and not found & mixed and _adds_up(graph, gradients, places):
            return places
    return {}


def _adds_up(graph: Graph, gradients: set[Node], free: dict[Node, int]) -> bool:
    """Whether the blocks' shared gradients add up to the head's.

    Each block has only a part of a gradient that lacks the free axis. That is enough for autograd's own formulas, which
    are linear in it, but not for a backward of the user's that clips it, or spreads it along the axis again.
    """
    results = [node for group in ("d_state", "d_token", "d_weight") for node in graph.results[group]]
    for node in (*gradients, *results):
        inputs = [source for source, _ in node.inputs]
        varies = [source in gradients for source in inputs]
        terms = [x in gradients or (x.op, x.detail) == ("number", 0) for x in inputs]
        if node in free:
            linear = all(source in free for source in inputs if source in gradients)
        elif node.op in ("mul", "div"):
            linear = varies == [True, False] or (node.op, varies) == ("mul", [False, True])
        elif node.op == "where":
            linear = not varies[0] and all(terms[1:])
        else:
            linear = node.op in ("input", "copy", "add", "sub", "sum", "gather") and all(terms)
        if not linear:
            return False
    return True


def sources_of(gather: Node) -> list[np.ndarray]:
    """For each input of a gather, which of its elements each element of the result is, or else −1."""
    table, first, found = np.frombuffer(gather.detail, np.int32).reshape(gather.shape), 1, []
    for source, _ in gather.inputs:
        found.append(np.where((table >= first) & (table < first + source.size), table - first, -1))
        first += source.size
    return found


def _carried_axes(gather: Node) -> list[tuple[Node, int, int]]:
    """Each (input, its axis, the result's axis) such that the gather does the same at every place along that axis."""
    carried = []
    for own, size in enumerate(gather.shape):
        matches = []
        for (source, _), elements in zip(gather.inputs, sources_of(gather), strict=True):
            lines = np.moveaxis(elements, own, -1).reshape(-1, size)
            lines = lines[(lines >= 0).any(1)]
            for axis, stride in enumerate(math.prod(source.shape[i + 1 :]) for i in range(len(source.shape))):
                starts = (lines[:, 0] >= 0).all() and not (lines[:, 0] // stride % size).any()
                if source.shape[axis] == size and starts and (lines == lines[:, :1] + stride * np.arange(size)).all():
                    matches.append((source, axis, own))
                    break
        carried += matches if len(matches) == len(gather.inputs) else []
    return carried


def _shortened_table(gather: Node, free: dict[Node, int], width: int) -> bytes:
    if gather not in free:
        return gather.detail  # type: ignore[no-any-return]
    renumbered, first = [np.zeros(1, np.int32)], 1
    for source, _ in gather.inputs:
        numbers = np.zeros(source.shape, np.int32)
        block = numbers[(slice(None),) * free[source] + (slice(width),)]
        block[...] = np.arange(first, first + block.size).reshape(block.shape)
        renumbered.append(numbers.ravel())
        first += block.size
    table = np.frombuffer(gather.detail, np.int32).reshape(gather.shape)
    return np.concatenate(renumbered)[table.take(range(width), free[gather])].tobytes()
