"""What a traced step is: a graph of float32 tensors of one head, with no views and no axes of size 1."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

REDUCTIONS = ("sum", "max")


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is one of these:

    "input"          `detail` is its name, such as ("token", 2)
    "number"         `detail` is the number
    "sum", "max"     of its one input
    "gather"         `detail` has an int32 for each element: 0 for a zero, or else where to find it among the elements
                     of all the inputs, counted from 1
    anything else    that elementwise function of `runtime.functions`
    """

    op: str
    shape: tuple[int, ...]
    inputs: tuple["Use", ...] = ()
    detail: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Use(NamedTuple):
    """A node as another one reads it. Transposing and broadcasting are both expressed by `axes`.

    Axis i of the node runs along the reader's axis `axes[i]`. A reduction numbers the axes that it removes after its
    own. A gather needs no axes.
    """

    node: Node
    axes: tuple[int, ...]

    @staticmethod
    def whole(node: Node) -> "Use":
        return Use(node, tuple(range(len(node.shape))))


@dataclass(frozen=True)
class Graph:
    """A step and its backward. Both dictionaries map the name of a group to its nodes, in the arguments' order.

    inputs:   state, token, weight; d_output and d_next, which are the gradients of the first two results
    results:  output, next; d_state, d_token and d_weight, which are the gradients of the first three inputs

    The step's constants follow its weights, as further weights that have no gradient.
    """

    inputs: dict[str, list[Node]]
    results: dict[str, list[Node]]

    def nodes(self, *groups: str) -> list[Node]:
        """All that these groups of results depend on, or that all results do."""
        return ordered(node for group in groups or self.results for node in self.results[group])

    def gradients(self, sources: Iterable[Node] | None = None) -> set[Node]:
        """The nodes that depend on these incoming gradients, by default on any."""
        found = set([*self.inputs["d_output"], *self.inputs["d_next"]] if sources is None else sources)
        for node in self.nodes():
            if any(source in found for source, _ in node.inputs):
                found.add(node)
        return found

    def given_only(self, sent: Sequence[bool]) -> "Graph":
        """The graph for a loss that depends only on the outputs and final states for which `sent` is true.

        Autograd never visits what leads to the others. Sending zeros there instead would make NaN of an infinite slope.
        """
        incoming = [*self.inputs["d_output"], *self.inputs["d_next"]]
        live = self.gradients(itertools.compress(incoming, sent))
        for _ in self.inputs["d_next"]:  # a state that has a gradient passes it to the token before
            pairs = zip(self.inputs["d_next"], self.results["d_state"], strict=True)
            live = self.gradients(live | {d_next for d_next, d_state in pairs if d_state in live})
        dead, new = self.gradients() - live, dict[Node, Node]()
        for node in self.nodes():
            if node in dead:
                new[node] = Node("copy", node.shape, (Use(Node("number", (), detail=0.0), ()),))
            elif node.inputs:
                new[node] = replace(node, inputs=tuple(Use(new.get(x, x), axes) for x, axes in node.inputs))
        return Graph(self.inputs, {group: [new[node] for node in nodes] for group, nodes in self.results.items()})

    def describe(self) -> str:
        """Text that two graphs share only if they are the same."""
        nodes = ordered([*(node for group in self.inputs.values() for node in group), *self.nodes()])
        number = {node: i for i, node in enumerate(nodes)}
        lines = [(x.op, x.shape, [(number[use.node], use.axes) for use in x.inputs], x.detail) for x in nodes]
        return repr((lines, [[number[node] for node in group] for group in self.results.values()]))


def ordered(roots: Iterable[Node], leaves: Iterable[Node] = ()) -> list[Node]:
    """`roots` and what they depend on, each after its inputs. The search does not go past `leaves`."""
    done, leaves, pending = dict[Node, None](), set(leaves), list(roots)[::-1]
    while pending:
        waiting = [] if pending[-1] in leaves else [x for x, _ in pending[-1].inputs if x not in done]
        if waiting:
            pending += waiting[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def strides_of(shape: tuple[int, ...]) -> list[int]:
    """Of a contiguous tensor."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
