"""Plans the loops that compute one token on a CPU: what is kept in memory, and what shares a pass over the state.

A value that is cheap to compute is computed again wherever it is needed. Every other one is a statement, and
statements over the same sizes share a loop as soon as their inputs are ready. The delta rule thus becomes two passes
over its state, with a short loop over a vector between them.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .graph import REDUCTIONS, Node, ordered, strides_of

CHEAP = ("copy", "abs", "add", "sub", "mul", "addcmul", "maximum", "minimum", "eq", "lt", "le", "where")
MOST_REPEATED = 4  # instructions that are computed again rather than stored. Any other function counts as 8
MOST_NESTED = 64  # instructions in one expression


class Place(NamedTuple):
    """Where a node's elements lie, contiguously."""

    buffer: str
    offset: int = 0


class Access(NamedTuple):
    place: Place
    strides: tuple[int, ...]  # for each axis of the loop


class Call(NamedTuple):
    function: str
    operands: tuple[Any, ...]  # each an `Expression`


Expression = Access | Call | float


@dataclass(frozen=True)
class Statement:
    """`target = value` at each point of `sizes`. A reduction's target has a stride of 0 along what it removes."""

    sizes: tuple[int, ...]  # the last axis runs along the lanes of a vector
    target: Access
    value: Expression
    reduction: str | None = None
    kept: bool = True  # false if nothing outside its loop reads it, so that it need not be stored


class Gather(NamedTuple):
    node: Node
    target: Place
    sources: tuple[Place, ...]


class Plan(NamedTuple):
    passes: list[list[Statement] | Gather]  # in order. A list is one loop
    temporaries: dict[str, int]  # the sizes of the buffers that the plan itself has named


def plan(given: Mapping[Node, Place], results: Sequence[tuple[Node, Place]]) -> Plan:
    """Computes `results` from the `given` nodes. A result may take the place of one of those."""
    nodes = [node for node in ordered((node for node, _ in results), given) if node not in given]
    stored = _worth_storing(nodes, [node for node, _ in results])
    places = dict(given) | {node: Place(f"t{i}") for i, node in enumerate(stored)}
    temporaries = {places[node].buffer: node.size for node in stored}

    work: list[Statement | Gather] = []
    for node in stored:
        if node.op == "gather":
            work.append(Gather(node, places[node], tuple(places[source] for source, _ in node.inputs)))
        else:
            work.append(_statement(node, places[node], places, define=True))
    work += [_statement(node, place, places, define=False) for node, place in results]
    passes = _schedule(work, ready=set(given.values()))
    _protect_inputs(passes, set(given.values()), temporaries)
    _drop_needless_stores(passes, temporaries)
    return Plan(passes, temporaries)


def _worth_storing(nodes: Sequence[Node], results: Sequence[Node]) -> list[Node]:
    readers = Counter([*results, *(source for node in nodes for source in {use.node for use in node.inputs})])
    forced = set[Node]()
    for node in nodes:
        for source, axes in node.inputs:
            # The gradient of a maximum compares it with its input, which must therefore never be rounded in two ways.
            # A broadcast value would be computed again for every element that it meets.
            if node.op in ("gather", "max") or (node.op not in REDUCTIONS and len(axes) < len(node.shape)):
                forced.update([source] if source.op != "number" or node.op == "gather" else [])
    stored, cost = list[Node](), Counter[Node]()
    for node in nodes:
        own = 0 if node.op in ("number", "copy") else 1 if node.op in CHEAP else 8
        total = own + sum(cost[source] for source, _ in node.inputs)
        costly = total > (MOST_REPEATED if readers[node] > 1 else MOST_NESTED)
        if costly or node in forced or node.op in (*REDUCTIONS, "gather"):
            stored.append(node)
        else:
            cost[node] = total
    return stored


def _statement(node: Node, place: Place, places: Mapping[Node, Place], define: bool) -> Statement:
    """Puts `node` in `place`. Unless this is to `define` it, a node that has a place already is copied from there."""
    reduction = node.op if define and node.op in REDUCTIONS else None
    sizes = list(node.shape)
    if reduction:
        source, axes = node.inputs[0]
        sizes = [source.shape[axes.index(axis)] for axis in range(len(axes))]

    def value(x: Node, axes: Sequence[int], order: Sequence[int], expand: bool = False) -> Expression:
        """Of `x`, whose axes run along these `axes` of `sizes`, in a loop that nests those in this `order`."""
        if x in places and not expand:
            return _access(places[x], x, axes, order)
        if x.op == "number":
            return float(x.detail)
        if x.op in REDUCTIONS:
            return value(*x.inputs[0], order)
        operands = tuple(value(source, [axes[i] for i in inner], order) for source, inner in x.inputs)
        return operands[0] if x.op == "copy" else Call(x.op, operands)

    def nested(order: Sequence[int]) -> Statement:
        own = range(len(node.shape))
        sorted_sizes = tuple(sizes[axis] if sizes else 1 for axis in order)
        return Statement(sorted_sizes, _access(place, node, own, order), value(node, own, order, define), reduction)

    return nested(_best_order(nested(range(len(sizes) or 1))))


def _access(place: Place, node: Node, axes: Sequence[int], order: Sequence[int]) -> Access:
    strides = dict(zip(axes, strides_of(node.shape), strict=True))
    return Access(place, tuple(strides.get(axis, 0) for axis in order))


def _best_order(statement: Statement) -> list[int]:
    """The lanes take an axis that fills them and that vector loads can follow. The others go by falling stride."""
    accesses, sizes = {statement.target, *_reads([statement])}, statement.sizes

    def cost(axis: int) -> tuple[int, int]:
        vectors = math.prod(sizes) // sizes[axis] * math.ceil(sizes[axis] / 16)
        return vectors * (1 + 4 * sum(access.strides[axis] > 1 for access in accesses)), -axis

    lanes = min(range(len(sizes)), key=cost)
    others = [axis for axis in range(len(sizes)) if axis != lanes]
    return [*sorted(others, key=lambda axis: -max(access.strides[axis] for access in accesses)), lanes]


def _schedule(work: list[Statement | Gather], ready: set[Place]) -> list[list[Statement] | Gather]:
    """Small loops go first, so that as much as possible has become ready when a large one's turn comes."""
    passes: list[list[Statement] | Gather] = []
    reads = {id(item): set(_reads([item] if isinstance(item, Statement) else item)) for item in work}

    def can_run(item: Statement | Gather, in_registers: set[Access]) -> bool:
        return all(access.place in ready or access in in_registers for access in reads[id(item)])

    while work:
        runnable = [item for item in work if can_run(item, set())]
        first = min(runnable, key=lambda item: math.prod(item.sizes) if isinstance(item, Statement) else 0)
        if isinstance(first, Gather):
            passes.append(first)
            ready.add(first.target)
            work = [item for item in work if item is not first]
            continue
        loop, waiting, in_registers = list[Statement](), list[Statement | Gather](), set[Access]()
        for item in work:
            if isinstance(item, Statement) and item.sizes == first.sizes and can_run(item, in_registers):
                loop.append(item)
                in_registers.update([] if item.reduction else [item.target])
            else:
                waiting.append(item)
        passes.append(loop)
        ready.update(statement.target.place for statement in loop)
        work = waiting
    return passes


def _protect_inputs(passes: list[Any], inputs: set[Place], temporaries: dict[str, int]) -> None:
    """A result may overwrite an input only in the last loop that reads it, and only element by element.

    Any other one is written aside, and copied to its place at the end.
    """
    for loop, at, statement, read_later in _each_statement(passes):
        target = statement.target
        read_here = {access for access in _reads(loop) if access.place == target.place}
        if target.place in inputs and (target.place in read_later or read_here - {target}):
            aside = Access(Place(f"t{len(temporaries)}"), target.strides)
            temporaries[aside.place.buffer] = math.prod(statement.sizes)
            loop[at] = replace(statement, target=aside)
            passes.append([Statement(statement.sizes, target, aside)])


def _drop_needless_stores(passes: list[Any], temporaries: dict[str, int]) -> None:
    for loop, at, statement, read_later in _each_statement(passes):
        if (place := statement.target.place).buffer in temporaries and place not in read_later:
            loop[at] = replace(statement, kept=False)
            del temporaries[place.buffer]


def _each_statement(passes: list[Any]) -> list[tuple[list[Statement], int, Statement, set[Place]]]:
    """Each one's loop, its index there, itself, and the places that later passes read."""
    found, read_later = [], set[Place]()
    for item in reversed(passes):
        if not isinstance(item, Gather):
            found += [(item, at, statement, read_later) for at, statement in enumerate(item)]
        read_later = read_later | {access.place for access in _reads(item)}
    return found


def _reads(item: Sequence[Statement] | Gather) -> Iterator[Access]:
    if isinstance(item, Gather):
        yield from (Access(source, ()) for source in item.sources)
        return
    pending = [statement.value for statement in item]
    while pending:
        if isinstance(value := pending.pop(), Access):
            yield value
        elif isinstance(value, Call):
            pending += value.operands
