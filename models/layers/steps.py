"""A stack that goes a token at a time, with no Python between its layers.

Beside `forward`, each of our modules has `record_step`, which writes its work on one token into a `Program`. A mixer's
returns its output, and the state that it will have once the program has run for all its tokens.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.step import Program, can_run
from ..state import select
from .linear import is_plain
from .mixer import Context
from .stack import Stack, scaled

STRETCH = {"cpu": 256, "cuda": 2048}  # the tokens that one program makes room for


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

    def __call__(self, x: Tensor) -> Tensor:
        if self.program is None or self.program.done == self.program.length:
            self._record(x, min(self.left, STRETCH[x.device.type]))
        self.hidden.copy_(x)
        self.residual.zero_()
        self.context = replace(self.make_context(self.dtype), ids=self.ids) if self._called else None
        self.program.run()
        self.left -= 1
        return self.output

    def reorder(self, rows: Tensor) -> None:
        """As `Program.reorder`."""
        if self.program is not None:
            self.program.reorder(rows)
        for index in range(len(self.states)) if self.program is None else self._called:
            self.states[index] = select(self.states[index], rows)

    def rewind(self) -> bool:
        """Go back to the start, if all that has changed since is caches of attention and no layer runs in Python."""
        if possible := self.program is not None and not self._called and self.left == 0:
            self.left, self.program.done = self.program.length, 0
        return possible

    def _record(self, x: Tensor, length: int) -> None:
        """When the program has run for all its tokens, `states` has each layer's state after the last."""
        self.program = p = Program(len(x), length, x.device)
        self.hidden, self.residual = (torch.zeros_like(x, dtype=torch.float32) for _ in range(2))
        context, self._called = self.make_context(self.dtype), list[int]()
        me: Any = weakref.proxy(self)  # a cycle would keep the buffers until the next collection
        stack: Any = self.stack
        head: Any = self.head
        for index, layer in enumerate(stack.layers):
            if can_record(layer):
                p.recycle()
                self.states[index] = layer.record_step(p, self.hidden, self.residual, self.states[index], context)
            else:
                self._called.append(index)
                p.call(partial(Steps._call_layer, me, index))
        if all(part is None or can_record(part) for part in (stack.norm_f, head)):
            last = p.add(self.hidden, self.residual)
            last = last if stack.norm_f is None else stack.norm_f.record_step(p, last)
            self.output = last if head is None else head.record_step(p, p.mul(last, self.multiplier))
        else:
            p.call(partial(Steps._call_head, me))

    def _stream(self) -> tuple[Tensor, Tensor]:
        """As the stack would give it to a layer, and in copies, since a hook may keep them."""
        wide = torch.float32 if self.stack.residual_in_fp32 else self.dtype
        return self.hidden[:, None].to(self.dtype, copy=True), self.residual[:, None].to(wide, copy=True)

    def _call_layer(self, index: int) -> None:
        hidden, residual, self.states[index], self.context = self.stack.run_layer(
            self.stack.layers[index], *self._stream(), self.states[index], self.context
        )
        self.hidden.copy_(hidden[:, 0])
        self.residual.copy_(residual[:, 0])

    def _call_head(self) -> None:
        last = self.stack.finish(*self._stream())
        self.output = (last if self.head is None else self.head(scaled(last, self.multiplier)))[:, 0]


def can_record(module: nn.Module) -> bool:
    """Whether `record_step` does all that calling `module` would. A subclass does not inherit its parent's step."""
    stock = all("record_step" in vars(type(part)) and is_plain(part, type(part)) for part in module.modules())
    return stock and can_run(*module.parameters())


def has_steps(stack: Stack) -> bool:
    """Whether a call of `stack` is its layers in turn with nothing around them, and a fast backend is in use."""
    return type(stack).forward is Stack.forward and is_plain(stack, type(stack)) and can_run(next(stack.parameters()))
