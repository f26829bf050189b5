"""Decoding reads each weight once, so Python between the ops would take as long as the ops.

The reference for these kernels is the model's own forward pass.
"""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..runtime import unavailable
from ..runtime.native import Argument, Library, pack
from ..runtime.registration import untraced

LIBRARY = Library(Path(__file__).with_name("step.cpp"))
KEYS = 256  # that attention takes at one time. step.cpp has the same
GRAIN = 1 << 14  # multiply-adds that are worth another thread's while
_READABLE = (torch.float32, torch.bfloat16, torch.float16)


def can_run(*weights: Tensor) -> bool:
    """Whether the native backend is in use, and can read these weights where they lie."""
    return (
        os.environ.get("LONGZOO_BACKEND", "") in ("", "cpu")
        and not torch.is_autocast_enabled("cpu")
        and untraced(*weights)
        and all(x.is_cpu and x.dtype in _READABLE and x.layout == torch.strided and x.is_contiguous() for x in weights)
        and unavailable("step", "cpu", torch.device("cpu")) is None
    )


class Program:
    """What `rows` sequences do with a token, to be run `length` times. Nothing is differentiable.

    An op computes nothing when it is recorded: it returns the float32 buffer, rows first, that each run will fill.
    Views of a buffer are free. Weights are read in their own type, and states are changed in place.
    """

    def __init__(self, rows: int, length: int) -> None:
        self.rows, self.length, self.done = rows, length, 0
        self._stages: list[bytearray | Callable[[], object]] = []
        self._operands: list[Tensor] = []  # which must outlive their addresses
        self._buffers: dict[tuple[int, ...], Tensor] = {}
        self._taken = 0

    def run(self) -> None:
        if self.done == self.length:
            raise RuntimeError(f"this program has room for {self.length} tokens only")
        for stage in self._stages:
            if isinstance(stage, bytearray):
                LIBRARY.call("run", ctypes.addressof(ctypes.c_char.from_buffer(stage)), len(stage), self.done)
            else:
                stage()
        self.done += 1

    def call(self, function: Callable[[], object]) -> None:
        """Go back to Python at this point of each run."""
        self._stages.append(function)

    def recycle(self) -> None:
        """The results so far are no longer needed, so the next ops may have their buffers, which are in cache."""
        self._taken = 0

    def own(self, state: Tensor) -> Tensor:
        """A copy to change in place."""
        return state.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def apply(self, function: str, a: Tensor, b: Tensor | float | None = None, out: Tensor | None = None) -> Tensor:
        """One of step.cpp's elementwise functions, with broadcasting, on up to three axes."""
        b = a if b is None else b
        inputs = torch.broadcast_tensors(a, b if isinstance(b, Tensor) else a.new_tensor(b, dtype=torch.float32))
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
        self._map("copy", first, x.expand_as(first), x, out_moves=cache.stride(2))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._empty(self.rows, len(weight))
        x, bias = x.expand(self.rows, weight.shape[1]), None if bias is None else bias.expand(len(weight))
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
            self._buffers[key] = torch.empty(shape, dtype=torch.float32, device="cpu")
        return self._buffers[key]

    def _map(self, function: str, out: Tensor, a: Tensor, b: Tensor, out_moves: int = 0, a_moves: int = 0) -> None:
        out, a, b = map(_cube, (out, a, b))
        self._record(function, len(out) * out.shape[1], 2 * out.numel(), out, a, b, out_moves, a_moves)

    def _record(self, name: str, units: int, work: int, *operands: Argument) -> None:
        """Threads share the op's `units`, which are independent, so the result does not depend on how."""
        if not work:
            return
        entry: Any = getattr(LIBRARY.load(), f"op_{name}")
        threads, packed = torch.get_num_threads(), pack(*operands)
        tasks = max(1, min(units, work // GRAIN, threads * max(1, min(8, work // (16 * GRAIN * threads)))))
        if not self._stages or not isinstance(stage := self._stages[-1], bytearray):
            self._stages.append(stage := bytearray())
        stage += pack(ctypes.cast(entry, ctypes.c_void_p).value, units, tasks, len(packed)) + packed
        self._operands += [x.detach() for x in operands if isinstance(x, Tensor)]  # a parameter may get other memory


def _cube(x: Tensor) -> Tensor:
    return x[:, None] if x.dim() == 2 else x
