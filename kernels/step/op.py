"""Decoding reads each weight once, so Python between the ops would take as long as the ops.

`cpu.py`, `gpu.py` and `reference.py` each have `build(ops)`, which gives the function that runs them for a token's
number. `reference.py` says what each op computes.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..recurrence.traced import TracedStep
from ..runtime import BackendError, default_backend
from ..runtime.backend import implementation
from ..runtime.registration import untraced
from ..tracing.rules import broadcast
from . import reference

KEYS = 256  # that attention takes at one time. step.cpp has the same
_READABLE = (torch.float32, torch.bfloat16, torch.float16)


class Op(NamedTuple):
    name: str
    units: int  # its independent parts
    work: int  # in multiply-adds
    operands: tuple[Any, ...]  # the result first


class Sinks(NamedTuple):
    """Keys that a query still sees when its window has moved past them. They form the last part of attention."""

    q: Tensor  # (rows, heads, d): the query as these keys see it
    first: Tensor  # (rows) int64: the slot of the first of them
    size: int  # how many they are, at most KEYS


def can_run(*weights: Tensor) -> bool:
    """Whether a fast backend is in use, and can read these weights where they lie."""
    if not untraced(*weights) or len(devices := {x.device for x in weights}) > 1:
        return False
    readable = all(x.dtype in _READABLE and x.layout == torch.strided and x.is_contiguous() for x in weights)
    return readable and all(map(_is_fast, devices))


def _is_fast(device: torch.device) -> bool:
    try:
        return default_backend(device, "step") != "reference" and not torch.is_autocast_enabled(device.type)
    except BackendError:  # which the layers' own ops will raise, if it concerns them
        return False


class Program:
    """What `rows` sequences do with a token, to be run `length` times. Nothing is differentiable.

    An op computes nothing when it is recorded: it returns the float32 buffer, rows first, that each run will fill.
    Views of a buffer are free. Weights are read in their own type, and states are changed in place.
    """

    def __init__(self, rows: int, length: int, device: torch.device, backend: str | None = None) -> None:
        self.rows, self.length, self.device, self.done = rows, length, device, 0
        self.backend = backend or default_backend(device, "step")
        self.stages: list[Any] = [[]]  # lists of ops, with calls of Python between them
        self._runs: list[Callable[[int], object]] = []  # the stages as functions of the token's number
        self.buffers: dict[tuple[int, ...], Tensor] = {}
        self.numbers: dict[float, Tensor] = {}
        self._states: list[Tensor] = []
        self._taken = 0

    def run(self) -> None:
        if self.done == self.length:
            raise RuntimeError(f"this program has room for {self.length} tokens only")
        if not self._runs:
            backend = reference if self.backend == "reference" else implementation("step", self.backend)
            self._runs = [backend.build(stage) if isinstance(stage, list) else stage for stage in self.stages if stage]
        for stage in self._runs:
            stage(self.done)
        self.done += 1

    def reorder(self, rows: Tensor) -> None:
        """Have row i go on from the state of `rows[i]`. All rows must have had the same positions and padding."""
        for state in self._states:
            state.copy_(state[rows])

    def call(self, function: Callable[[], object]) -> None:
        """Go back to Python at this point of each run."""
        self.stages += [lambda _: function(), []]

    def recycle(self) -> None:
        """The results so far are no longer needed, so the next ops may have their buffers, which are in cache."""
        self._taken = 0

    def own(self, state: Tensor) -> Tensor:
        """A copy to change in place."""
        self._states.append(state.to(torch.float32, copy=True, memory_format=torch.contiguous_format))
        return self._states[-1]

    def buffer(self, *shape: int) -> Tensor:
        self._taken += 1
        if (key := (self._taken, *shape)) not in self.buffers:
            self.buffers[key] = torch.empty(shape, dtype=torch.float32, device=self.device)
        return self.buffers[key]

    def apply(self, function: str, *operands: Tensor | float, out: Tensor | None = None) -> Tensor:
        """One of `reference.FUNCTIONS`, with broadcasting."""
        tensors = [x if isinstance(x, Tensor) else self._number(x) for x in operands]
        out = self.buffer(*broadcast([x.shape for x in tensors])) if out is None else out
        self._map(function, [out, *tensors])
        return out

    def reduce(self, kind: str, x: Tensor) -> Tensor:
        """The "sum" or "max" of a contiguous (outer, n, inner) over its middle axis."""
        out = self.buffer(len(x), 1, x.shape[2])
        self._record("reduce", len(x), x.numel(), out, x, kind == "max")
        return out

    def gather(self, x: Tensor, index: Tensor) -> Tensor:
        """`x[index]`, for a vector x and a contiguous int32 index of any shape."""
        out = self.buffer(*index.shape)
        self._record("gather", index.numel(), 4 * index.numel(), out.view(-1), x, index.view(-1))
        return out

    def top(self, x: Tensor, count: int) -> Tensor:
        """The places of the `count` largest values in each row of (any, n), largest first. They are floats too."""
        out = self.buffer(len(x), count)
        self._record("top", len(x), count * x.numel(), out, x)
        return out

    def pick(self, x: Tensor, places: Tensor) -> Tensor:
        """From each row of (any, n), the values at `places`, (any, count). A place outside the row gives NaN."""
        out = self.buffer(*places.shape)
        self._record("pick", len(x), 4 * out.numel(), out, x, places)
        return out

    def take(self, table: Tensor) -> Tensor:
        """This token's entry of (rows, length, n)."""
        out = self.buffer(self.rows, table.shape[2])
        self._map("copy", [out, table.expand(self.rows, self.length, -1)[:, 0]], a_moves=table.stride(1))
        return out

    def put(self, cache: Tensor, x: Tensor) -> None:
        """Write (rows, heads, n) to this token's slot, among the last `length` of (rows, heads, slots, n)."""
        self._states.append(cache)
        self._map("copy", [cache[:, :, -self.length], x], out_moves=cache.stride(2))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x` is (any number of rows, inputs), and the weight and the bias are contiguous."""
        outputs, inputs = weight.shape
        if x.shape[1] != inputs or (bias is not None and bias.shape != (outputs,)):
            raise ValueError(f"a weight of shape {(outputs, inputs)} does not fit its input or its bias")
        out = self.buffer(rows := x.shape[0], outputs)
        self._record("linear", -(-outputs // 16), rows * outputs * inputs, out, x, weight, bias)
        return out

    def experts(self, x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
        """(rows, slots or 1, inputs) times the `chosen` (rows, slots) of the matrices (experts, outputs, inputs).

        Only the chosen matrices are read. The result is (rows, slots, outputs).
        """
        out, (_, outputs, inputs) = self.buffer(*chosen.shape, weight.shape[1]), weight.shape
        operands = x.expand(*chosen.shape, inputs), weight, chosen
        self._record("experts", chosen.numel() * -(-outputs // 16), out.numel() * inputs, out, *operands)
        return out

    def int8_linear(self, x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None = None) -> Tensor:
        """`linear` with a matrix that `kernels.int8` has packed. A GPU has neither this op nor the next."""
        out = self.buffer(len(x), outputs)
        self._record("int8_linear", len(packed), _int8_work(x, outputs), out, x, packed, bias)
        return out

    def int8_experts(self, x: Tensor, packed: Tensor, outputs: int, chosen: Tensor) -> Tensor:
        """`experts` with matrices that `kernels.int8` has packed."""
        out, x = self.buffer(*chosen.shape, outputs), x.expand(*chosen.shape, -1)
        self._record("int8_experts", chosen.numel() * packed.shape[1], _int8_work(x, outputs), out, x, packed, chosen)
        return out

    def norm(self, x: Tensor, eps: float, centred: bool = False, weight: Tensor | None = None) -> Tensor:
        """Gives (any, groups, n) a mean square of 1 along n, and a mean of 0 if `centred`. `weight` is (groups, n)."""
        out, weight = self.buffer(*x.shape), None if weight is None else weight.view(x.shape[1:])
        self._record("norm", x.shape[0] * x.shape[1], x.numel(), out, x, weight, float(eps), centred)
        return out

    def convolve(self, state: Tensor, x: Tensor, taps: Tensor) -> Tensor:
        """`x` is (rows, channels), `taps` (channels, width) and `state` (rows, channels, width − 1)."""
        out = self.buffer(*state.shape[:2])
        self._record("convolve", out.numel(), 8 * out.numel() * taps.shape[1], out, state, x.expand_as(out), taps)
        return out

    def recur(self, state: Tensor, decay: Tensor, x: Tensor, B: Tensor, C: Tensor) -> Tensor:
        """state = decay·state + x·Bᵀ, and the result is state·C.

        `state` is (rows, heads, p, n), to which `decay` broadcasts. B and C are (rows, groups, n).
        """
        rows, heads, p, n = state.shape
        out, B = self.buffer(rows, heads, p), B.expand(rows, -1, n)
        operands = state, decay.expand_as(state), x.expand_as(out), B, C.expand_as(B)
        self._record("recur", out.numel(), 2 * state.numel(), out, *operands)
        return out

    def delta_rule(self, state: Tensor, decay: Tensor, beta: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`state` is (rows, heads, K, V), `decay` and `beta` (rows, heads), and q and k (rows, key heads, K)."""
        rows, heads, K, V = state.shape
        out, error, q = self.buffer(rows, heads, V), self.buffer(rows, heads, V), q.expand(rows, -1, K)
        operands = state, decay.expand(rows, heads), beta.expand(rows, heads), q, k.expand_as(q), v.expand_as(out)
        self._record("delta_rule", rows * heads, 3 * state.numel(), out, error, *operands)
        return out

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
        """Turn the first pairs of (rows, heads, n) by (rows, heads or 1, pairs). A pair is adjacent, or split."""
        out, cos = self.buffer(*x.shape), cos.expand(*x.shape[:2], -1)
        self._record("rotate", x.shape[:-1].numel(), 4 * x.numel(), out, x, cos, sin.expand_as(cos), adjacent)
        return out

    def recurrence(
        self, step: TracedStep, inputs: Sequence[Tensor], outputs: Sequence[Tensor], finals: Sequence[Tensor]
    ) -> None:
        """One token of a generated step. The tensors are those of `TracedStep.forward`."""
        kernel, groups = step.kernel(self.backend), step.groups(inputs, outputs, finals, ())
        heads = math.prod(groups["state"][0].shape[:2])
        blocks, run = kernel.divide(heads)
        tasks, work = heads * -(-blocks.count // run), 3 * sum(x.numel() for x in finals)
        self._record("recurrence", tasks, work, outputs[0], kernel, blocks, run, groups)

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, visible: Tensor | None,
        positions: Tensor, slopes: Tensor | None, out: Tensor | None = None, sinks: Sinks | None = None,
    ) -> Tensor:  # fmt: skip
        """(rows, heads, d) over caches that `put` fills, as far as this token. `visible` and `positions` go by slot."""
        rows, kv_heads, slots, d = keys.shape
        reach = min(slots, window or slots)
        count, heads = -(-reach // KEYS) + (sinks is not None), q.shape[1]
        parts, out = self.buffer(rows, heads, count, d + 2), self.buffer(rows, heads, d) if out is None else out
        operands = q.expand_as(out), keys, values.expand_as(keys), visible, positions.expand(rows, slots), slopes
        work, numbers = 2 * out.numel() * reach, (float(scale), reach, self.length)
        self._record("attend", rows * kv_heads * count, work, parts, *operands, *(sinks or (None, None, 0)), *numbers)
        self._record("merge", rows * heads, parts.numel(), out, parts)
        return out

    def _number(self, value: float) -> Tensor:
        if value not in self.numbers:
            self.numbers[value] = torch.full((), value, dtype=torch.float32, device=self.device)
        return self.numbers[value]

    def _map(self, function: str, tensors: list[Tensor], out_moves: int = 0, a_moves: int = 0) -> None:
        """The result comes first. An op takes three axes, so more of them become several ops."""
        sizes, strides = _fewest_axes(tensors)
        for index in itertools.product(*map(range, sizes[:-3])):
            views: list[Tensor | None] = [
                x.as_strided(sizes[-3:], own[-3:], x.storage_offset() + sum(map(operator.mul, index, own)))
                for x, own in zip(tensors, strides, strict=True)
            ]
            units, missing = sizes[-3] * sizes[-2], [None] * (4 - len(views))
            self._record(function, units, 2 * units * sizes[-1], *views, *missing, out_moves, a_moves)

    def _record(self, name: str, units: int, work: int, *operands: Any) -> None:
        if work:
            self.stages[-1].append(Op(name, units, work, operands))


def _int8_work(x: Tensor, outputs: int) -> int:
    """An 8-bit product counts as half, so that tasks are larger: each of them has to round the input."""
    return -(-x.numel() * outputs // 2)


def _fewest_axes(tensors: Sequence[Tensor]) -> tuple[list[int], list[list[int]]]:
    """The first tensor's sizes, and each tensor's strides along them, with neighbouring axes merged where they can be.

    The others broadcast to the first. There are at least three axes.
    """
    shape, sizes, steps = tensors[0].shape, list[int](), list[list[int]]()
    layouts = [(x.shape, x.stride()) for x in tensors]
    for axis in range(-len(shape), 0):
        if (size := shape[axis]) != 1:
            step = [stride[axis] if -axis <= len(own) and own[axis] != 1 else 0 for own, stride in layouts]
            if steps and steps[-1] == [size * stride for stride in step]:
                sizes[-1], steps[-1] = sizes[-1] * size, step
            else:
                sizes.append(size)
                steps.append(step)
    missing = max(0, 3 - len(sizes))
    return [1] * missing + sizes, [[0] * missing + [step[i] for step in steps] for i in range(len(tensors))]
