"""The public class of recurrences."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..runtime import check_flags
from ..runtime.autocast import without_autocast
from . import reference
from .call import FlatStep, check_arguments, tensors_of


class Recurrence:
    def __init__(self, step: Callable[..., Any]) -> None:
        functools.update_wrapper(self, step)
        self.step = step

    def run(
        self, state: Any, tokens: Sequence[Any], keywords: Mapping[str, Any], *, reset: Tensor | None = None,
        mask: Tensor | None = None, backend: str | None = None,
    ) -> tuple[Any, Any]:  # fmt: skip
        states, given = tensors_of("the state", state), [token for token in tokens if token is not None]
        step = FlatStep(self.step, state, tokens, keywords)
        weights = {name: keywords[name] for name in step.weights}
        check_arguments(states, given, weights)
        check_flags(given[0].device, given[0].shape[:2], reset=reset, mask=mask)
        if reset is not None and mask is not None:
            reset = reset & mask
        with without_autocast(given[0].device):
            outputs, after = reference.recur(step, states, given, list(weights.values()), reset, mask)
        dtype = next((x.dtype for x in given if x.is_floating_point()), after[0].dtype)
        outputs = [y.to(dtype) for y in outputs]
        return outputs[0] if step.lone_output else tuple(outputs), step.nest_state(after)
