"""Decoding: a stack is run on one token at a time, with no Python between its layers.

Each layer's `forward` is traced once, which adds its ops to a `Program`. A layer that cannot be traced, or that has a
hook or a side effect, is called in Python at its place in the program.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.step import Program, Recorder, can_run
from ...kernels.tracing import Untraceable
from ..state import rebuild, select
from .cache import KVCache, RecordedCache, WindowCache
from .derive import Deriver
from .linear import is_plain
from .mixer import Context
from .multipliers import scaled
from .stack import Stack

FIRST_CAPACITY = {"cpu": 256, "cuda": 2048}  # the tokens that the first program's caches have room for
MAX_CAPACITY = 2048  # each later program has room for twice as many as the last, up to this


class Steps:
    """`steps(x)` takes (rows, width) through `stack` and any `head`. The result holds until the next call.

    It continues from `state`, which it leaves as it is, for at most `length` tokens.
    """

    def __init__(
        self, stack: Stack, state: Any, length: int, head: nn.Module | None = None, multiplier: float = 1.0,
        context: Callable[[torch.dtype], Context] = lambda dtype: Context(),
    ) -> None:  # fmt: skip
        self.stack, self.head, self.multiplier, self.make_context = stack, head, multiplier, context
        self.states, self.remaining, self.dtype = list(state), length, next(stack.parameters()).dtype
        self.program: Any = None
        self.ids: Tensor | None = None  # (rows, 1): the ids of the token that is about to be read
        self.in_python: dict[int, str] = {}  # the layers that are not part of the program, each with the reason

    def __call__(self, x: Tensor) -> Tensor:
        if self.program is None:
            self._record(x, min(self.remaining, FIRST_CAPACITY[x.device.type]))
        elif self.program.done == self.program.length:
            self._record(x, min(self.remaining, 2 * self.program.length, MAX_CAPACITY))
        self.hidden.copy_(x)
        self.context = replace(self.make_context(self.dtype), ids=self.ids) if self.in_python else None
        self.program.run()
        self.remaining -= 1
        return self.output

    def reorder(self, rows: Tensor) -> None:
        """Have row i continue from the state of row `rows[i]`, as beam search needs."""
        if self.program is not None:
            self.program.reorder(rows)
        for index in range(len(self.states)) if self.program is None else self.in_python:
            self.states[index] = select(self.states[index], rows)

    def rewind(self) -> bool:
        """Reuse a finished program from its first token, and say whether that was possible.

        Recurrent states are not restored, so this is only for stacks whose layers are all attention.
        """
        if self.program is None or self.in_python or self.remaining:
            return False
        self.remaining, self.program.done = self.program.length, 0
        return True

    def _record(self, x: Tensor, length: int) -> None:
        """Build a program for the next `length` tokens. Once it has run for all of them, `states` is up to date."""
        self.program = p = Program(len(x), length, x.device)
        self._stream = [x.new_zeros(len(x), 1, x.shape[1], dtype=torch.float32) for _ in ("hidden", "residual")]
        self.hidden, self.in_python, deriver = self._stream[0][:, 0], {}, Deriver(self.stack, p)
        p.apply("copy", 0.0, out=self._stream[1])
        cache_context = Context()  # the attention layers share their positions through it
        weak_self: Any = weakref.proxy(self)  # a reference cycle would keep the buffers alive until collected
        for index, layer in enumerate(self.stack.layers):
            try:
                self.states[index] = self._add_layer(deriver, layer, self.states[index], cache_context)
            except Untraceable as error:
                self.in_python[index] = str(error)
                p.call(partial(Steps._call_layer, weak_self, index))
        try:
            parts, key = [x for x in (self.stack.norm_f, self.head) if x is not None], ("head", self.multiplier)
            self.output = deriver.add(parts, lambda _, *xs: (*xs, self._finish(*xs)), self._stream, key)[0][:, 0]
        except Untraceable:
            p.call(partial(Steps._call_head, weak_self))

    def _add_layer(self, deriver: Deriver, layer: nn.Module, state: Any, cache_context: Context) -> Any:
        """Returns the state as the program keeps it: tensors in buffers, and caches with room for all its tokens."""
        leaves = _leaves(state)
        tensors, caches = [x for x in leaves if isinstance(x, Tensor)], [x for x in leaves if not isinstance(x, Tensor)]
        if any(x.dtype == torch.float64 or not x.is_floating_point() for x in tensors):
            raise Untraceable("its state holds integers or float64")

        def run(recorder: Recorder, hidden: Tensor, residual: Tensor, *variables: Tensor) -> Sequence[Tensor]:
            placeholders = [RecordedCache(recorder, index) for index in range(len(caches))]
            before = _replace_leaves(state, iter(variables), iter(placeholders))
            with recorder.paused():
                context = replace(self.make_context(self.dtype), ids=recorder.unknown(self.ids))
            hidden, residual, after, _, next_context = self.stack.run_layer(layer, hidden, residual, before, context)
            if next_context is not context or context._shared:
                raise Untraceable("it leaves something in the context for other layers")
            results = [x for x in _leaves(after) if isinstance(x, Tensor)]
            if len(results) != len(variables) or any(cache.uses != 1 for cache in placeholders):
                raise Untraceable("its state changes form")
            return hidden, residual, *results

        buffers = [self.program.own(x) for x in tensors]
        deriver.add([layer], run, [*self._stream, *buffers], (len(caches), self.ids is None), (caches, cache_context))
        return _replace_leaves(state, iter(buffers), iter(caches))

    def _finish(self, hidden: Tensor, residual: Tensor) -> Tensor:
        last = self.stack.finish(hidden, residual)
        return last if self.head is None else self.head(scaled(last, self.multiplier))

    def _copy_stream(self) -> tuple[Tensor, Tensor]:
        """`hidden` and `residual` in the types that the stack gives a layer. They are copies, for a hook to keep."""
        residual_dtype = torch.float32 if self.stack.residual_in_fp32 else self.dtype
        return self._stream[0].to(self.dtype, copy=True), self._stream[1].to(residual_dtype, copy=True)

    def _call_layer(self, index: int) -> None:
        *stream, self.states[index], _, self.context = self.stack.run_layer(
            self.stack.layers[index], *self._copy_stream(), self.states[index], self.context
        )
        for buffer, x in zip(self._stream, stream, strict=True):
            buffer.copy_(x)

    def _call_head(self) -> None:
        self.output = self._finish(*self._copy_stream())[:, 0]


def _leaves(state: Any) -> list[Any]:
    """The tensors of a state in order, with each attention cache kept as one leaf."""
    if isinstance(state, tuple | list) and not isinstance(state, KVCache | WindowCache):
        return [leaf for part in state for leaf in _leaves(part)]
    return [] if state is None else [state]


def _replace_leaves(state: Any, tensors: Iterator[Tensor], caches: Iterator[Any]) -> Any:
    """`state` with its tensors and its caches replaced, in order, by the given ones."""
    if isinstance(state, tuple | list) and not isinstance(state, KVCache | WindowCache):
        return rebuild(state, [_replace_leaves(part, tensors, caches) for part in state])
    return None if state is None else next(tensors if isinstance(state, Tensor) else caches)


def has_steps(stack: Stack) -> bool:
    """Whether `Steps` can run `stack`: its `forward` is not overridden or hooked, and a fast backend is in use."""
    return type(stack).forward is Stack.forward and is_plain(stack, type(stack)) and can_run(next(stack.parameters()))
