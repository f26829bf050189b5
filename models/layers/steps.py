"""A stack that goes a token at a time, with no Python between its layers.

Each layer's `forward` is run once to derive ops of a `Program`. A layer for which that
fails, or would not do all that calling it does, is called in Python at its place in the program.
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
from .stack import Stack, scaled

STRETCH = {"cpu": 256, "cuda": 2048}  # the tokens that the first program makes room for
LONGEST_STRETCH = 2048  # each later program has room for twice as many as the last, up to this


class Steps:
    """`steps(x)` takes (rows, width) through `stack` and any `head`. The result holds until the next call.

    It continues from `state`, which it leaves as it is, for at most `length` tokens.
    """

    def __init__(
        self, stack: Stack, state: Any, length: int, head: nn.Module | None = None, multiplier: float = 1.0,
        context: Callable[[torch.dtype], Context] = lambda dtype: Context(),
    ) -> None:  # fmt: skip
        self.stack, self.head, self.multiplier, self.make_context = stack, head, multiplier, context
        self.states, self.left, self.dtype = list(state), length, next(stack.parameters()).dtype
        self.program: Any = None
        self.ids: Tensor | None = None  # of the token that is about to be read
        self.in_python: dict[int, str] = {}  # the layers that are not part of the program, each with the reason

    def __call__(self, x: Tensor) -> Tensor:
        if self.program is None:
            self._record(x, min(self.left, STRETCH[x.device.type]))
        elif self.program.done == self.program.length:
            self._record(x, min(self.left, 2 * self.program.length, LONGEST_STRETCH))
        self.hidden.copy_(x)
        self.context = replace(self.make_context(self.dtype), ids=self.ids) if self.in_python else None
        self.program.run()
        self.left -= 1
        return self.output

    def reorder(self, rows: Tensor) -> None:
        """As `Program.reorder`."""
        if self.program is not None:
            self.program.reorder(rows)
        for index in range(len(self.states)) if self.program is None else self.in_python:
            self.states[index] = select(self.states[index], rows)

    def rewind(self) -> bool:
        """Go back to the start, if all that has changed since is caches of attention and no layer runs in Python."""
        if possible := self.program is not None and not self.in_python and self.left == 0:
            self.left, self.program.done = self.program.length, 0
        return possible

    def _record(self, x: Tensor, length: int) -> None:
        """When the program has run for all its tokens, `states` has each layer's state after the last."""
        self.program = p = Program(len(x), length, x.device)
        self._stream = [x.new_zeros(len(x), 1, x.shape[1], dtype=torch.float32) for _ in ("hidden", "residual")]
        self.hidden, self.in_python, deriver = self._stream[0][:, 0], {}, Deriver(self.stack, p)
        p.apply("copy", 0.0, out=self._stream[1])
        for_caches = Context()  # through which the layers of attention share their positions
        me: Any = weakref.proxy(self)  # a cycle would keep the buffers until the next collection
        for index, layer in enumerate(self.stack.layers):
            try:
                self.states[index] = self._add_layer(deriver, layer, self.states[index], for_caches)
            except Untraceable as error:
                self.in_python[index] = str(error)
                p.call(partial(Steps._call_layer, me, index))
        try:
            parts, key = [x for x in (self.stack.norm_f, self.head) if x is not None], ("head", self.multiplier)
            self.output = deriver.add(parts, lambda _, *xs: (*xs, self._finish(*xs)), self._stream, key)[0][:, 0]
        except Untraceable:
            p.call(partial(Steps._call_head, me))

    def _add_layer(self, deriver: Deriver, layer: nn.Module, state: Any, for_caches: Context) -> Any:
        """Returns the state as the program keeps it: tensors in buffers, and caches with room for all its tokens."""
        leaves = _leaves(state)
        plain, caches = [x for x in leaves if isinstance(x, Tensor)], [x for x in leaves if not isinstance(x, Tensor)]
        if any(x.dtype == torch.float64 or not x.is_floating_point() for x in plain):
            raise Untraceable("its state holds integers or float64")

        def run(recorder: Recorder, hidden: Tensor, residual: Tensor, *variables: Tensor) -> Sequence[Tensor]:
            stand_ins = [RecordedCache(recorder, index) for index in range(len(caches))]
            before = _rebuilt(state, iter(variables), iter(stand_ins))
            with recorder.paused():
                context = replace(self.make_context(self.dtype), ids=recorder.unknown(self.ids))
            hidden, residual, after, onward = self.stack.run_layer(layer, hidden, residual, before, context)
            if onward is not context or context._shared:
                raise Untraceable("it leaves something in the context for other layers")
            results = [x for x in _leaves(after) if isinstance(x, Tensor)]
            if len(results) != len(variables) or any(cache.uses != 1 for cache in stand_ins):
                raise Untraceable("its state changes form")
            return hidden, residual, *results

        buffers = [self.program.own(x) for x in plain]
        deriver.add([layer], run, [*self._stream, *buffers], (len(caches), self.ids is None), (caches, for_caches))
        return _rebuilt(state, iter(buffers), iter(caches))

    def _finish(self, hidden: Tensor, residual: Tensor) -> Tensor:
        last = self.stack.finish(hidden, residual)
        return last if self.head is None else self.head(scaled(last, self.multiplier))

    def _copy_stream(self) -> tuple[Tensor, Tensor]:
        """As the stack would give it to a layer, and in copies, since a hook may keep them."""
        wide = torch.float32 if self.stack.residual_in_fp32 else self.dtype
        return self._stream[0].to(self.dtype, copy=True), self._stream[1].to(wide, copy=True)

    def _call_layer(self, index: int) -> None:
        *stream, self.states[index], self.context = self.stack.run_layer(
            self.stack.layers[index], *self._copy_stream(), self.states[index], self.context
        )
        for buffer, x in zip(self._stream, stream, strict=True):
            buffer.copy_(x)

    def _call_head(self) -> None:
        self.output = self._finish(*self._copy_stream())[:, 0]


def _leaves(state: Any) -> list[Any]:
    """The tensors of a state in order, with each cache of attention left whole."""
    if isinstance(state, tuple | list) and not isinstance(state, KVCache | WindowCache):
        return [leaf for part in state for leaf in _leaves(part)]
    return [] if state is None else [state]


def _rebuilt(state: Any, tensors: Iterator[Tensor], caches: Iterator[Any]) -> Any:
    """`state` with other leaves."""
    if isinstance(state, tuple | list) and not isinstance(state, KVCache | WindowCache):
        return rebuild(state, [_rebuilt(part, tensors, caches) for part in state])
    return None if state is None else next(tensors if isinstance(state, Tensor) else caches)


def has_steps(stack: Stack) -> bool:
    """Whether a call of `stack` is its layers in turn with nothing around them, and a fast backend is in use."""
    return type(stack).forward is Stack.forward and is_plain(stack, type(stack)) and can_run(next(stack.parameters()))
