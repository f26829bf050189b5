"""A step that has been traced for one head size, and the tensors that its kernels read and write."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from ..runtime.backend import implementation
from ..runtime.memory import empty
from ..runtime.native import BuildError, rows
from .blocks import Blocks
from .call import FlatStep, Form
from .graph import Graph
from .trace import Argument, trace

SEGMENT = 32  # tokens between the states that forward keeps for backward

Groups = dict[str, Sequence[Tensor]]


class Kernel(Protocol):
    """`cpu.Kernel(graph)` or `gpu.Kernel(graph)`. The last axis of each tensor holds a head's elements.

        state, final, d_state   (batch, heads, n)               weight, d_weight   (heads, n), (batch, heads, n)
        token, output, d_token  (batch, length, heads, n)       checkpoint         (batch, segments, heads, n)

    Forward fills output, final and any checkpoint. Backward finds their gradients in output and final, and fills the
    d_ groups, which have one more axis in front for the parts of a head.
    """

    source: str
    surely_fits: bool  # if not, only a launch on the device tells

    def divide(self, heads: int) -> tuple[Blocks, int]:
        """For this many heads in all: the blocks to use, and how many of them make one part."""

    def launch(
        self, direction: str, blocks: Blocks, run: int, groups: Groups, reset: Tensor | None, mask: Tensor | None
    ) -> None: ...


@dataclass(eq=False)
class TracedStep:
    """Steps that differ only in their constants share a graph, and so their kernels."""

    number: int  # its place in `STEPS`
    digest: str  # of the graph
    graph: Graph
    constants: list[Tensor]
    output_shapes: list[tuple[int, ...]]
    lone_output: bool
    heads_as_lanes: bool  # a head of scalars would waste a vector, so all the heads were traced as one
    _on_device: dict[torch.device, list[Tensor]] = field(default_factory=dict)

    def kernel(self, backend: str, sent: tuple[bool, ...] = ()) -> Kernel:
        """For backward, `sent` says which of the outputs and final states have a gradient."""
        if (key := (backend, self.digest, sent)) not in _KERNELS:
            graph = self.graph.given_only(sent) if sent else self.graph
            if sent and _count_steep(graph) == _count_steep(self.graph):  # zeros do no harm, so nothing is built
                _KERNELS[key] = self.kernel(backend)
            else:
                _KERNELS[key] = implementation("recurrence", backend).Kernel(graph)
        return _KERNELS[key]

    def require_room(self, backend: str, device: torch.device, shapes: Sequence[Any], heads: int) -> None:
        """Raise `BuildError` if `device` cannot hold the kernels, now and not in the middle of a backward pass.

        Where there is doubt, both are tried on zeros. `shapes` are those of `call.head_shapes`.
        """
        if self.kernel(backend).surely_fits:
            return

        def refusal() -> str | None:
            leading = zip(((1, heads), (1, 2, heads), (heads,)), self.split(shapes), strict=True)
            inputs = [torch.zeros(*axes, *x, dtype=dtype, device=device) for axes, own in leading for x, dtype in own]
            try:
                results = self.forward(backend, inputs, None, None, True)
                count = len(results) - len(self.graph.inputs["state"])  # the rest are the checkpoints
                self.backward(backend, inputs, None, None, results[:count], results[count:])
            except BuildError as error:
                return str(error)
            return None

        if (key := (self.digest, device)) not in _REFUSALS:
            with ThreadPoolExecutor(1) as pool:  # away from any tracer, as in `trace_step`
                _REFUSALS[key] = pool.submit(refusal).result()
        if reason := _REFUSALS[key]:
            raise BuildError(reason)

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        states, tokens = len(self.graph.inputs["state"]), len(self.graph.inputs["token"])
        return inputs[:states], inputs[states : states + tokens], inputs[states + tokens :]

    def allocate(self, inputs: Sequence[Tensor], save: bool, new: Callable[..., Tensor]) -> list[list[Tensor]]:
        """Forward's outputs, final states and checkpoints, each from `new(shape, dtype)`."""
        states, tokens, _ = self.split(inputs)
        (batch, length, heads), segments = tokens[0].shape[:3], (tokens[0].shape[1] + SEGMENT - 1) // SEGMENT
        return [
            [new((batch, length, heads, *shape), output_dtype(tokens)) for shape in self.output_shapes],
            [new(state.shape, torch.float32) for state in states],
            [new((batch, segments, *state.shape[1:]), torch.float32) for state in states if save],
        ]

    def forward(
        self, backend: str, inputs: Sequence[Tensor], reset: Tensor | None, mask: Tensor | None, save: bool
    ) -> list[Tensor]:
        outputs, finals, checkpoints = self.allocate(inputs, save, functools.partial(empty, device=inputs[0].device))
        groups, kernel = self.groups(inputs, outputs, finals, checkpoints), self.kernel(backend)
        kernel.launch("forward", *kernel.divide(math.prod(groups["state"][0].shape[:2])), groups, reset, mask)
        return [*outputs, *finals, *checkpoints]

    def backward(
        self, backend: str, inputs: Sequence[Tensor], reset: Tensor | None, mask: Tensor | None,
        upstream: Sequence[Tensor | None], checkpoints: Sequence[Tensor],
    ) -> list[Tensor]:  # fmt: skip
        """The gradient of each input, from those of the outputs and the final states that have one."""
        count, kernel = len(self.output_shapes), self.kernel(backend, tuple(x is not None for x in upstream))
        outputs, finals, _ = self.allocate(inputs, False, lambda shape, dtype: inputs[0].new_zeros(()).expand(shape))
        filled = [zeros if x is None else x for x, zeros in zip(upstream, outputs + finals, strict=True)]
        groups = self.groups(inputs, filled[:count], filled[count:], checkpoints)
        batch, heads = groups["state"][0].shape[:2]
        blocks, run = kernel.divide(batch * heads)
        parts, gradients = -(-blocks.count // run), list[Tensor]()
        for name in ("state", "token", "weight"):
            parted = []
            for x, piece in zip(groups[name], blocks.pieces[f"d_{name}"], strict=False):  # constants have none
                shared = blocks.count > 1 and not piece.shift
                shape = (parts if shared else 1, *([batch] if name == "weight" else []), *x.shape)
                gradients.append(empty(shape, torch.float32 if shared or name == "weight" else x.dtype, x.device))
                parted.append(gradients[-1].expand(parts, *shape[1:]))
            groups[f"d_{name}"] = parted
        kernel.launch("backward", blocks, run, groups, reset, mask)
        partial = (gradient.view(-1, *x.shape) for gradient, x in zip(gradients, inputs, strict=True))
        return [(g[0] if len(g) == 1 else g.sum(0)).to(x.dtype) for g, x in zip(partial, inputs, strict=True)]

    def groups(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], finals: Sequence[Tensor],
        checkpoints: Sequence[Tensor],
    ) -> Groups:  # fmt: skip
        """The tensors as a `Kernel` takes them. Contiguous ones, and slices of a wider projection, are not copied."""
        (states, tokens, weights), device = self.split(inputs), inputs[0].device
        heads = 1 if self.heads_as_lanes else states[0].shape[1]

        def flat(tensors: Sequence[Tensor], leading: int) -> list[Any]:
            floats = (x if x.is_floating_point() else x.float() for x in tensors)
            return [rows(x.reshape(*x.shape[:leading], heads, -1)) for x in floats]

        if device not in self._on_device:
            self._on_device[device] = [constant.to(device) for constant in self.constants]
        constants = [constant.expand(heads, -1) for constant in self._on_device[device]]
        groups = {"state": flat(states, 1), "token": flat(tokens, 2), "weight": flat(weights, 0) + constants}
        return {**groups, "checkpoint": flat(checkpoints, 2), "output": flat(outputs, 2), "final": flat(finals, 1)}


STEPS: list[TracedStep] = []  # a registered op can't take an object, so it takes a place in this list
_KNOWN: dict[Any, TracedStep] = {}
_GRAPHS: dict[str, Graph] = {}
_KERNELS: dict[tuple[Any, ...], Kernel] = {}
_REFUSALS: dict[tuple[str, torch.device], str | None] = {}


def _count_steep(graph: Graph) -> int:
    """How many of its nodes can be infinite although their inputs are finite and of a usual size."""
    return sum(node.op in ("div", "log", "log1p", "rsqrt", "sqrt", "exp", "expm1") for node in graph.nodes())


def output_dtype(tokens: Sequence[Tensor]) -> torch.dtype:
    return next((x.dtype for x in tokens if x.is_floating_point()), torch.float32)


def trace_step(function: Callable[..., Any], form: Form, shapes: Sequence[Any], heads: int) -> TracedStep:
    """`shapes` are those of `call.head_shapes`. Raises `Untraceable`."""
    flat = FlatStep(function, form)
    heads_as_lanes = heads > 1 and all(math.prod(shape) == 1 for shape, _ in shapes)
    arguments = [Argument((heads, *shape) if heads_as_lanes else shape, dtype) for shape, dtype in shapes]
    # The call may come under autocast, inference mode, checkpointing or another tracer. A new thread has none of them.
    with ThreadPoolExecutor(1) as pool:
        step = torch.vmap(flat) if heads_as_lanes else flat
        graph, constants, outputs = pool.submit(trace, step, *form.split(arguments)).result()
    outputs = [shape[1:] if heads_as_lanes else shape for shape in outputs]
    digest = hashlib.sha256(repr((graph.describe(), outputs)).encode()).hexdigest()[:16]
    key = digest, flat.lone_output, heads_as_lanes, *(x.numpy().tobytes() for x in constants)
    if key not in _KNOWN:
        graph = _GRAPHS.setdefault(digest, graph)
        _KNOWN[key] = TracedStep(len(STEPS), digest, graph, constants, outputs, flat.lone_output, heads_as_lanes)
        STEPS.append(_KNOWN[key])
    return _KNOWN[key]
