"""The public class of recurrences. It checks a call, traces the step if it must, and chooses the backend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import BackendError, check_flags, choose_backend
from ..runtime.autocast import without_autocast
from ..runtime.backend import constant_when_compiled, fall_back, is_assumed, named_backend
from ..runtime.native import BuildError
from ..runtime.registration import needs_grad
from ..tracing import Untraceable, explain
from . import reference
from .call import FlatStep, Form, flatten, head_shapes
from .closure import snapshot
from .registration import RECURRENCE, handle_of
from .traced import TracedStep, output_dtype, trace_step

MOST_TRACES = 256  # that one step remembers. A number that changes at every call adds one each time


class Recurrence:
    """Runs `step(state, *tokens, **weights) -> (output, next state)`, which sees one token of one head, over rows."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.__doc__, self.__wrapped__ = step.__doc__, step
        self.step, self.name = step, getattr(step, "__name__", type(step).__name__)
        self._traces: dict[Any, TracedStep | str] = {}  # for each kind of call, or the reason that it has none

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traces": {}}

    def run(
        self, state: Any, tokens: Sequence[Any], keywords: Mapping[str, Any], *, reset: Tensor | None = None,
        mask: Tensor | None = None, backend: str | None = None,
    ) -> tuple[Any, Any]:  # fmt: skip
        """The outputs, in the type of the first token, and the last state, in float32.

        state: a tensor or a tuple of tensors, each (batch, heads, ...). tokens: each (batch, length, heads, ...).
        keywords: weights, each (heads, ...), and any options that are not tensors.
        reset: (batch, length) bool, true where a document starts, from a state of zeros.
        mask: (batch, length) bool, false on padding, which leaves the state as it is and whose outputs are zeros.
        """
        form, inputs = flatten(state, tokens, keywords)
        states, tokens, weights = form.split(inputs)
        (batch, length, heads), device = tokens[0].shape[:3], tokens[0].device
        check_flags(device, (batch, length), reset=reset, mask=mask)
        if reset is not None and mask is not None:
            reset = reset & mask

        chosen, handle = choose_backend("recurrence", backend, *inputs), None
        if chosen != "reference" and all(x.numel() for x in inputs):
            sizes, compiling = (head_shapes(form, inputs), range(heads).stop), torch.compiler.is_compiling()
            handle, lone_output, count = _prepare(self, tuple(form), *sizes, chosen, backend, compiling, device)
        if handle is not None:
            results = RECURRENCE(chosen, handle, inputs, reset, mask, needs_grad(*inputs))
            outputs, after = results[:count], results[count : count + form.states]
        else:
            step = FlatStep(self.step, form)
            with without_autocast(device):
                outputs, after = reference.recur(step, states, tokens, weights, reset, mask)
            outputs, lone_output = [y.to(output_dtype(tokens)) for y in outputs], step.lone_output
        return outputs[0] if lone_output else tuple(outputs), form.nest(after)

    def source(self, state: Any, /, *tokens: Tensor | None, backend: str = "cpu", **keywords: Any) -> str:
        """The C++, or with `backend="triton"` the Triton, that is generated for a call with these arguments."""
        if backend not in ("cpu", "triton"):
            raise BackendError(f'only the backends "cpu" and "triton" have generated source, not {backend!r}')
        form, inputs = flatten(state, tokens, keywords)
        return self.traced(form, head_shapes(form, inputs), inputs[0].shape[1]).kernel(backend).source

    def traced(self, form: Form, shapes: Sequence[Any], heads: int) -> TracedStep:
        """The trace for these arguments and for all that the step closes over right now. Raises `Untraceable`."""
        surroundings = snapshot(self.step, form.options)
        key = form._replace(options=()), shapes, heads, surroundings
        if (result := self._traces.get(key)) is None:
            try:
                result = trace_step(self.step, form, shapes, heads)
            except Untraceable as error:
                result = f"the step {self.name} cannot be traced: {explain(error, self.step)}"
            if len(self._traces) > MOST_TRACES:
                self._traces.clear()
            if surroundings is not None:
                self._traces[key] = result
        if isinstance(result, str):
            raise Untraceable(result)
        return result


@constant_when_compiled
def _prepare(
    recurrence: Recurrence, form: tuple[Any, ...], shapes: Sequence[Any], heads: int, backend: str, named: str | None,
    compiling: bool, device: torch.device,
) -> tuple[str | None, bool, int]:  # fmt: skip
    """The op's handle, or None for the reference; whether the step has a lone output; and how many it has."""
    look_up = functools.partial(recurrence.traced, Form(*form), shapes, heads)
    try:
        step = look_up()
        if not is_assumed():  # a dry run builds nothing
            step.require_room(backend, device, shapes, heads)
    except (Untraceable, BuildError) as error:
        fall_back("recurrence", named or named_backend(), str(error))
        return None, False, 0
    return handle_of(step, look_up if compiling else None), step.lone_output, len(step.output_shapes)
