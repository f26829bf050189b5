"""A stack that goes a token at a time, with no Python between its layers.

Each layer's `forward` is run once under a `Recorder`, which turns it into ops of a `Program`. A layer for which that
fails, or would not do all that calling it does, is called in Python at its place in the program.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.step import Program, Recorder, can_run, record
from ...kernels.tracing import Untraceable
from ..state import rebuild, select
from .cache import KVCache, RecordedCache, WindowCache
from .linear import is_plain
from .mixer import Context, Mixer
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
        self.hidden, self.in_python, self._for_caches = self._stream[0][:, 0], {}, Context()
        p.apply("copy", 0.0, out=self._stream[1])
        me: Any = weakref.proxy(self)  # a cycle would keep the buffers until the next collection
        for index, layer in enumerate(self.stack.layers):
            p.recycle()
            try:
                self.states[index] = self._record_layer(layer, self.states[index])
            except Exception as error:  # a mistake in the layer itself is raised again when it is called
                self.in_python[index] = str(error)
                p.call(partial(Steps._call_layer, me, index))
        try:
            with _recording(self.stack.norm_f, self.head):
                (output,) = record(p, lambda _, *stream: (*stream, self._finish(*stream)), self._stream)
            self.output = output[:, 0]
        except Exception:
            p.call(partial(Steps._call_head, me))

    def _record_layer(self, layer: nn.Module, state: Any) -> Any:
        """Returns the state as the program keeps it: tensors in buffers, and caches with room for all its tokens."""
        leaves = _leaves(state)
        if any(x.dtype == torch.float64 or not x.is_floating_point() for x in leaves if isinstance(x, Tensor)):
            raise Untraceable("its state holds integers or float64")
        caches = list[RecordedCache]()

        def run(recorder: Recorder, hidden: Tensor, residual: Tensor, *variables: Tensor) -> Sequence[Tensor]:
            caches[:] = [RecordedCache(x, recorder, self._for_caches) for x in leaves if not isinstance(x, Tensor)]
            before = _rebuilt(state, iter(variables), iter(caches))
            with recorder.paused():
                context = replace(self.make_context(self.dtype), ids=recorder.unknown(self.ids))
            hidden, residual, after, onward = self.stack.run_layer(layer, hidden, residual, before, context)
            if onward is not context or context._shared:
                raise Untraceable("it leaves something in the context for other layers")
            results = [x for x in _leaves(after) if isinstance(x, Tensor)]
            if len(results) != len(variables) or not all(cache.has_room for cache in caches):
                raise Untraceable("its state changes form")
            return hidden, residual, *results

        with _recording(layer):
            buffers = [self.program.own(x) for x in leaves if isinstance(x, Tensor)]
            record(self.program, run, [*self._stream, *buffers])
        return _rebuilt(state, iter(buffers), (cache.cache for cache in caches))

    def _finish(self, hidden: Tensor, residual: Tensor) -> Tensor:
        last = self.stack.finish(hidden, residual)
        return last if self.head is None else self.head(scaled(last, self.multiplier))  # type: ignore[no-any-return]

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


@contextlib.contextmanager
def _recording(*roots: nn.Module | None) -> Iterator[None]:
    """Raises `Untraceable` unless one recorded call of these modules stands for all later ones.

    That is not so if one is hooked or patched, if a part of one of our modules was replaced or wrapped, or if a user's
    module counts or keeps things in its attributes. Those are put back as they were.
    """
    modules = [module for root in roots if root is not None for module in root.modules()]
    theirs = [module for module in modules if not _is_ours(module)]
    if not all(is_plain(module, type(module)) for module in modules):
        raise Untraceable("it is hooked or patched")
    for part in (*roots, *(part for module in modules if theirs and _is_ours(module) for part in module.children())):
        if part in theirs and not isinstance(part, Mixer):
            raise Untraceable(f"a part of it was replaced by a {type(part).__name__}")
    if not can_run(*(x for module in modules for x in module._parameters.values() if x is not None)):
        raise Untraceable("its weights are not plain, contiguous and in at most 32 bits")
    containers = [x for module in theirs for x in (vars(module), *vars(module).values()) if isinstance(x, list | dict)]
    copies = [x.copy() for x in containers]
    try:
        yield
    finally:
        changed = [(x, copy) for x, copy in zip(containers, copies, strict=True) if _identities(x) != _identities(copy)]
        for x, copy in changed:
            x.clear()
            (x.update if isinstance(x, dict) else x.extend)(copy)
    if changed:
        raise Untraceable("its forward changes its own attributes")


def _identities(container: list[Any] | dict[Any, Any]) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def _is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith("longzoo.")


def has_steps(stack: Stack) -> bool:
    """Whether a call of `stack` is its layers in turn with nothing around them, and a fast backend is in use."""
    return type(stack).forward is Stack.forward and is_plain(stack, type(stack)) and can_run(next(stack.parameters()))
