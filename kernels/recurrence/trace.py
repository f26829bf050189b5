"""The first stage: run a step and its backward once, on tensors that have no values, and keep the graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tracing import Operand, Tracer, Untraceable
from .graph import Graph, Node, Use
from .reference import Step

# These numbers go into the source. Any other is passed when the kernel runs, so that changing it builds nothing.
LITERALS = (0, 1, -1, math.inf, -math.inf)


class Argument(NamedTuple):
    """One head's part of a tensor. The type is float32 for all floats."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Trace(NamedTuple):
    graph: Graph
    constants: list[Tensor]  # flat, in the order in which they follow the graph's weights
    output_shapes: list[tuple[int, ...]]


def trace(step: Step, states: Sequence[Argument], tokens: Sequence[Argument], weights: Sequence[Argument]) -> Trace:
    """Raises `Untraceable`. Call it on a new thread, where no mode or hook of torch's is active."""
    recorder = _Recorder(first_constant=len(weights))
    groups = {"state": states, "token": tokens, "weight": weights}
    given = {group: [recorder.input(group, *argument) for argument in groups[group]] for group in groups}
    leaves = [x.requires_grad_(x.is_floating_point()) for group in given.values() for x in group]
    with recorder:
        outputs, after = step(*leaves)
    upstream = [recorder.input("d_output", y.shape, torch.float32) for y in outputs]
    upstream += [recorder.input("d_next", state.shape, torch.float32) for state in after]
    with recorder:
        gradients = iter(_gradients([*outputs, *after], leaves, upstream))
    results = {"output": outputs, "next": after} | {f"d_{g}": [next(gradients) for _ in given[g]] for g in given}
    nodes = {group: [recorder.result(x) for x in results[group]] for group in results}
    inputs = recorder.inputs | {"weight": recorder.inputs["weight"] + [node for node, _ in recorder.tables]}
    return Trace(Graph(inputs, nodes), [table for _, table in recorder.tables], [tuple(y.shape) for y in outputs])


def _gradients(results: Sequence[Tensor], leaves: Sequence[Tensor], upstream: Sequence[Tensor]) -> list[Tensor]:
    """Zeros for the leaves that no result depends on."""
    # A sum of products stands for `grad_outputs`, whose check would import a symbolic algebra package.
    terms = [(y * dy).sum() for y, dy in zip(results, upstream, strict=True) if y.requires_grad]
    if terms:
        torch.autograd.backward(terms)
    return [torch.zeros(x.shape, dtype=torch.float32) if x.grad is None else x.grad for x in leaves]


class _Recorder(Tracer):
    def __init__(self, first_constant: int) -> None:
        super().__init__()
        self.inputs: dict[str, list[Node]] = {group: [] for group in ("state", "token", "weight", "d_output", "d_next")}
        self.tables: list[tuple[Node, Tensor]] = []
        self._first_constant = first_constant
        self._values: dict[torch.UntypedStorage, Use] = {}  # each variable's node, along the axes of its whole tensor
        self._known: dict[Any, Node] = {}  # so that the same expression is always the same node

    def input(self, group: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if dtype not in (torch.float32, torch.bool) or 0 in shape:
            raise Untraceable(f"an argument is {'empty' if 0 in shape else dtype}; kernels take floats and booleans")
        node = Node("input", _squeezed(shape), detail=(group, len(self.inputs[group])))
        self.inputs[group].append(node)
        return self.wrap(self._variable(Use(node, _long_axes(shape)), shape, dtype))  # type: ignore[no-any-return]

    def result(self, x: Tensor) -> Node:
        """A node of its own with the full shape of `x`, which other nodes may leave to broadcasting."""
        if not self.is_variable(x) and x.untyped_storage() not in self.constants and x.any():
            self.accept(x)
        return Node("copy", _squeezed(x.shape), (_along(self._use(x), _long_axes(x.shape)),))

    def accept(self, outsider: Tensor) -> None:
        raise Untraceable("it uses a tensor that is not an argument; pass that by keyword, as a weight")

    def elementwise(
        self, function: str, operands: Sequence[Operand], shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        uses = [self._use(x, len(shape)) for x in operands]
        numbers = [use.node.detail if use.node.op == "number" else None for use in uses]
        if function == "copy" or (function, numbers[-1]) in (("mul", 1), ("div", 1), ("add", 0), ("sub", 0)):
            return self._variable(uses[0], shape, dtype)
        if (function, numbers[0]) in (("mul", 1), ("add", 0)):
            return self._variable(uses[1], shape, dtype)
        # The node has only the axes along which an operand varies. If one operand has them all, it sets their order.
        varying = sorted({axis for use in uses for axis in use.axes})
        axes = next((use.axes for use in uses if len(use.axes) == len(varying)), tuple(varying))
        node = self._node(function, tuple(shape[axis] for axis in axes), tuple(_along(use, axes) for use in uses))
        return self._variable(Use(node, axes), shape, dtype)

    def reduce(self, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        use, shape = self._use(x), [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        kept, removed = (tuple(axis for axis in use.axes if (axis in axes) == gone) for gone in (False, True))
        if removed:
            use = Use(self._node(kind, tuple(shape[axis] for axis in kept), (_along(use, kept + removed),)), kept)
        result = self._variable(use, shape, torch.float32)
        repeats = math.prod(x.shape[axis] for axis in axes if axis not in removed)  # axes that `x` is constant along
        return self.map("mul", result, repeats) if kind == "sum" else result

    def rearrange(self, move: Callable[..., Tensor], sources: Sequence[Tensor]) -> Tensor:
        nodes, numbered = list[Node](), list[Tensor]()
        for x in sources:
            if self.is_variable(x):
                use, whole = self._values[x.untyped_storage()], self.variables[x.untyped_storage()]
            else:
                use, whole = self._use(x), x.contiguous()
            if use.node.op == "number" and use.node.detail == 0:
                numbered.append(torch.zeros(x.shape, dtype=torch.int32))
                continue
            nodes += [] if use.node in nodes else [use.node]
            first = 1 + sum(node.size for node in nodes[: nodes.index(use.node)])
            numbers = _spread(torch.arange(first, first + use.node.size, dtype=torch.int32), use, whole.shape)
            numbered.append(_same_view(numbers, x) if self.is_variable(x) else numbers)
        table = move(*numbered)
        inputs = tuple(Use(node, ()) for node in nodes)
        node = self._node("gather", _squeezed(table.shape), inputs, table.numpy().tobytes())
        dtype = torch.bool if all(x.dtype == torch.bool for x in sources) else torch.float32
        return self._variable(Use(node, _long_axes(table.shape)), table.shape, dtype)

    def assign(self, target: Tensor, value: Operand) -> None:
        memory = target.untyped_storage()
        whole = self.variables.get(memory, self.constants.get(memory))
        assert whole is not None and isinstance(value, Tensor)

        def overwrite(old: Tensor, new: Tensor) -> Tensor:
            _same_view(result := old.clone(), target).copy_(new)
            return result

        if not whole.is_contiguous():
            raise Untraceable("it changes a transposed constant in place")
        if target.numel() == whole.numel() and target.is_contiguous():
            whole, self._values[memory] = target.detach(), self._use(value, target.dim())
        else:
            self._values[memory] = self._use(self.rearrange(overwrite, [whole, value]))
        self.variables[memory] = whole

    def _use(self, x: Operand, rank: int | None = None) -> Use:
        """The node of `x`, along the axes of `x`, or along the last axes of a result of this `rank`."""
        if not isinstance(x, Tensor):
            return Use(self._constant(np.array(x, dtype=np.float32)), ())
        use = self._view(x) if self.is_variable(x) else self._constant_tensor(x)
        return Use(use.node, tuple(axis + (rank or x.dim()) - x.dim() for axis in use.axes))

    def _view(self, x: Tensor) -> Use:
        """A view that only transposes and broadcasts its variable costs nothing. Any other one is a gather."""
        (node, axes), whole = self._values[x.untyped_storage()], self.variables[x.untyped_storage()]
        own = {(x.shape[axis], x.stride(axis)): axis for axis in _long_axes(x.shape) if x.stride(axis)}
        places = {axis: own.get((whole.shape[axis], whole.stride(axis))) for axis in _long_axes(whole.shape)}
        if not axes or (None not in places.values() and len(own) == len(places)):
            return Use(node, tuple(places[axis] or 0 for axis in axes))
        unexpanded = x[tuple(slice(None if stride else 1) for stride in x.stride())]
        return self._values[self.rearrange(lambda numbers: numbers, [unexpanded]).untyped_storage()]

    def _constant_tensor(self, x: Tensor) -> Use:
        """It keeps only the axes along which it varies."""
        values = x.detach().float().numpy()
        if not values.size:
            return self._use(0.0)
        axes = tuple(axis for axis in range(x.dim()) if (values != values.take([0], axis)).any() and x.shape[axis] > 1)
        return Use(self._constant(values[tuple(slice(None) if i in axes else 0 for i in range(x.dim()))]), axes)

    def _constant(self, values: Any) -> Node:
        if not values.shape and float(values) in LITERALS:
            return self._node("number", (), (), float(values))
        if (key := (values.shape, values.tobytes())) not in self._known:
            self._known[key] = Node("input", values.shape, detail=("weight", self._first_constant + len(self.tables)))
            self.tables.append((self._known[key], torch.from_numpy(np.array(values).reshape(-1))))
        return self._known[key]

    def _node(self, op: str, shape: tuple[int, ...], inputs: tuple[Use, ...], detail: Any = None) -> Node:
        return self._known.setdefault((op, shape, inputs, detail), Node(op, shape, inputs, detail))

    def _variable(self, use: Use, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        x = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        self.variables[x.untyped_storage()], self._values[x.untyped_storage()] = x, use
        return x


def _long_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _along(use: Use, axes: Sequence[int]) -> Use:
    """`use` for a reader whose axes are these ones of the same tensor."""
    return Use(use.node, tuple(axes.index(axis) for axis in use.axes))


def _spread(flat: Tensor, use: Use, shape: Sequence[int]) -> Tensor:
    """One value for each element of a node, laid out as the contiguous tensor of `shape` that reads it by `use`."""
    strides = dict(zip(use.axes, flat.view(use.node.shape).stride(), strict=True))
    return flat.as_strided(tuple(shape), [strides.get(axis, 0) for axis in range(len(shape))]).contiguous()


def _same_view(whole: Tensor, view: Tensor) -> Tensor:
    return whole.as_strided(view.shape, view.stride(), view.storage_offset())
