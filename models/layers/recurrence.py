"""`@recurrence`: write one token of one head, and get a function of whole sequences."""

from typing import Any

from torch import Tensor

from ...kernels.recurrence import Recurrence
from ..state import map_tensors
from .mixer import Context


class recurrence(Recurrence):
    """Decorates `step(state, *tokens, **weights) -> (output, next state)`, which sees one token of one head.

    The result is called in the same way, on whole sequences:

        state      a tensor or a tuple of tensors, each (batch, heads, ...)
        tokens     each (batch, length, heads, ...)
        weights    each (heads, ...), the same for every row and token. Keywords that are not tensors pass through
        output     a tensor or a tuple of tensors, each (batch, length, heads, ...), in the type of the first token

    With a `context`, a document starts from a state of zeros, and padding leaves the state alone and gives zeros.
    """

    def __call__(self, state: Any, /, *tokens: Tensor | None, context: Context | None = None, **weights: Any) -> Any:
        if context is None:
            return self.run(state, tokens, weights)
        if (split := context.split) is None:
            return self.run(state, tokens, weights, reset=context.reset, mask=context.mask)
        # A general step is not affine in its state, so a segment cannot start before the previous one has ended.
        # Every rank therefore gathers and runs the whole rows, and keeps its own segment of the output.
        output, state = self.run(state, map_tensors(split.whole, tokens), weights, reset=split.reset)
        return map_tensors(split.own, output), state
