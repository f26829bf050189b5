"""Decoding reads each weight once, so Python between the ops would take as long as the ops.

`cpu.py`, `gpu.py` and `reference.py` each have `build(ops)`, which gives the function that runs them for a token's
number. `reference.py` says what each op computes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import BackendError, default_backend
from ..runtime.backend import implementation
from ..runtime.registration import untraced
from . import reference

KEYS = 256  # that attention takes at one time. step.cpp has the same
_READABLE = (torch.float32, torch.bfloat16, torch.float16)


class Op(NamedTuple):
    name: str
    units: int  # its independent parts
    work: int  # in multiply-adds
    operands: tuple[Any, ...]  # the result first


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
        self._backend = backend or default_backend(device, "step")
        self._stages: list[Any] = []  # lists of ops until the first run, and functions of the token's number
        self._buffers: dict[tuple[int, ...], Tensor] = {}
        self._states: list[Tensor] = []
        self._taken = 0

    def run(self) -> None:
        if self.done == self.length:
            raise RuntimeError(f"this program has room for {self.length} tokens only")
        for index, stage in enumerate(self._stages):
            if isinstance(stage, list):
                backend = reference if self._backend == "reference" else implementation("step", self._backend)
                stage = self._stages[index] = backend.build(stage)
            stage(self.done)
        self.done += 1

    def reorder(self, rows: Tensor) -> None:
        """Have row i go on from the state of `rows[i]`. All rows must have had the same positions and padding."""
        for state in self._states:
            state.copy_(state[rows])

    def call(self, function: Callable[[], object]) -> None:
        """Go back to Python at this point of each run."""
        self._stages.append(lambda _: function())

    def recycle(self) -> None:
        """The results so far are no longer needed, so the next ops may have their buffers, which are in cache."""
        self._taken = 0

    def own(self, state: Tensor) -> Tensor:
        """A copy to change in place."""
        self._states.append(state.to(torch.float32, copy=True, memory_format=torch.contiguous_format))
        return self._states[-1]

    def apply(self, function: str, a: Tensor, b: Tensor | float | None = None, out: Tensor | None = None) -> Tensor:
        """One of `reference.FUNCTIONS`, with broadcasting, on up to three axes."""
        b = a if b is None else b
        inputs = torch.broadcast_tensors(a, b if isinstance(b, Tensor) else a.new_full((), b, dtype=torch.float32))
        out = self._empty(*inputs[0].shape) if out is None else out
        self._map(function, out, *(x.expand_as(out) for x in inputs))
        return out

    def add(self, a: Tensor, b: Tensor | float, out: Tensor | None = None) -> Tensor:
        return self.apply("add", a, b, out)

    def mul(self, a: Tensor, b: Tensor | float, out: Tensor | None = None) -> Tensor:
        return self.apply("mul", a, b, out)

    def take(self, table: Tensor) -> Tensor:
        """This token's entry of (rows, length, n)."""
        first, out = table.expand(self.rows, self.length, -1)[:, 0], self._empty(self.rows, table.shape[2])
        self._map("copy", out, first, first, a_moves=table.stride(1))
        return out

    def put(self, cache: Tensor, x: Tensor) -> None:
        """Write (rows, heads, n) to this token's slot, among the last `length` of (rows, heads, slots, n)."""
        first = cache[:, :, -self.length]
        self._states.append(cache)
        self._map("copy", first, x.expand_as(first), x, out_moves=cache.stride(2))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._empty(self.rows, len(weight))
        x, bias = x.expand(self.rows, weight.shape[1]), None if bias is None else bias.expand(len(weight)).contiguous()
        self._record("linear", -(-len(weight) // 16), self.rows * weight.numel(), out, x, weight, bias)
        return out

    def norm(self, x: Tensor, eps: float, centred: bool = False) -> Tensor:
        """Over the last of two or three axes, to a mean square of 1 and, if `centred`, a mean of 0."""
        out = self._empty(*x.shape)
        self._record("norm", x.shape[:-1].numel(), x.numel(), _cube(out), _cube(x), float(eps), centred)
        return out

    def convolve(self, state: Tensor, x: Tensor, taps: Tensor) -> Tensor:
        """`taps` is (channels, width) and `state` (rows, channels, width − 1)."""
        out, state = self._empty(self.rows, len(taps)), state.expand(self.rows, len(taps), taps.shape[1] - 1)
        self._record("convolve", out.numel(), 8 * self.rows * taps.numel(), out, state, x.expand_as(out), taps)
        return out

    def recur(self, state: Tensor, decay: Tensor, x: Tensor, B: Tensor, C: Tensor) -> Tensor:
        """state = decay·state + x·Bᵀ, and the result is state·C.

        `state` is (rows, heads, p, n), to which `decay` broadcasts. B and C are (rows, groups, n).
        """
        rows, heads, p, n = state.shape
        out, B = self._empty(rows, heads, p), B.expand(rows, -1, n)
        operands = state, decay.expand_as(state), x.expand_as(out), B, C.expand_as(B)
        self._record("recur", out.numel(), 2 * state.numel(), out, *operands)
        return out

    def delta_rule(self, state: Tensor, decay: Tensor, beta: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`state` is (rows, heads, K, V), `decay` and `beta` (rows, heads), and q and k (rows, key heads, K)."""
        rows, heads, K, V = state.shape
        out, error, q = self._empty(rows, heads, V), self._empty(rows, heads, V), q.expand(rows, -1, K)
        operands = state, decay.expand(rows, heads), beta.expand(rows, heads), q, k.expand_as(q), v.expand_as(out)
        self._record("delta_rule", rows * heads, 3 * state.numel(), out, error, *operands)
        return out

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
        """Turn the first pairs of (rows, heads, n) by (rows, heads or 1, pairs). A pair is adjacent, or split."""
        out, cos = self._empty(*x.shape), cos.expand(*x.shape[:2], -1)
        self._record("rotate", x.shape[:-1].numel(), 4 * x.numel(), out, x, cos, sin.expand_as(cos), adjacent)
        return out

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, visible: Tensor | None,
        positions: Tensor, slopes: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """(rows, heads, d) over caches that `put` fills, as far as this token. `visible` and `positions` go by slot."""
        rows, kv_heads, slots, d = keys.shape
        reach = min(slots, window or slots)
        count, heads = -(-reach // KEYS), q.shape[1]
        parts, out = self._empty(rows, heads, count, d + 2), self._empty(rows, heads, d)
        operands = q.expand_as(out), keys, values.expand_as(keys), visible, positions.expand(rows, slots), slopes
        work = 2 * out.numel() * reach
        self._record("attend", rows * kv_heads * count, work, parts, *operands, float(scale), reach, self.length)
        self._record("merge", rows * heads, parts.numel(), out, parts)
        return out

    def _empty(self, *shape: int) -> Tensor:
        self._taken += 1
        if (key := (self._taken, *shape)) not in self._buffers:
            self._buffers[key] = torch.empty(shape, dtype=torch.float32, device=self.device)
        return self._buffers[key]

    def _map(self, function: str, out: Tensor, a: Tensor, b: Tensor, out_moves: int = 0, a_moves: int = 0) -> None:
        out, a, b = map(_cube, (out, a, b))
        self._record(function, len(out) * out.shape[1], 2 * out.numel(), out, a, b, out_moves, a_moves)

    def _record(self, name: str, units: int, work: int, *operands: Tensor | float | None) -> None:
        if not work:
            return
        if not self._stages or not isinstance(self._stages[-1], list):
            self._stages.append([])
        held = tuple(x.detach() if isinstance(x, Tensor) else x for x in operands)  # a parameter may get other memory
        self._stages[-1].append(Op(name, units, work, held))


def _cube(x: Tensor) -> Tensor:
    return x[:, None] if x.dim() == 2 else x
