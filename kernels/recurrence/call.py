"""One call of a recurrence: its arguments checked, and described without their values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import check_floats, check_placement


class Form(NamedTuple):
    """How the step takes its arguments, which the reference and the kernels get as one flat list of tensors."""

    state_type: type  # Tensor, tuple or a NamedTuple
    states: int
    tokens: tuple[bool, ...]  # for each per-token argument, whether it is a tensor and not None
    weights: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]  # the keyword arguments that are not tensors

    def split(self, flat: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The states, the tokens and the weights."""
        end = self.states + self.tokens.count(True)
        return flat[: self.states], flat[self.states : end], flat[end:]

    def nest(self, states: Sequence[Tensor]) -> Any:
        """The flat `states` in the form that the caller's state had."""
        if self.state_type is Tensor:
            return states[0]
        return tuple(states) if self.state_type is tuple else self.state_type(*states)


def flatten(state: Any, tokens: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Form, list[Tensor]]:
    """All the tensors must agree with the first per-token argument on the batch, length, heads and device."""
    states, given = _tensors("the state", state), [token for token in tokens if token is not None]
    weights = {name: value for name, value in keywords.items() if isinstance(value, Tensor)}
    if not given:
        raise TypeError("a recurrence needs a (batch, length, heads, ...) argument after the state")
    for place, token in enumerate(given, 1):
        name = f"per-token argument {place}"
        if not isinstance(token, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(token).__name__}; pass options by keyword")
        if token.dim() < 3:
            raise ValueError(f"{name} must have shape (batch, length, heads, ...), not {tuple(token.shape)}")
        check_placement(name, token, (*given[0].shape[:3], *token.shape[3:]), given[0].device)
    (batch, _, heads), device = given[0].shape[:3], given[0].device
    for part in states:
        check_floats(device, **{"the state, (batch, heads, ...),": (part, (batch, heads, *part.shape[2:]))})
    for name, weight in weights.items():
        check_placement(f"the weight {name}, (heads, ...),", weight, (heads, *weight.shape[1:]), device)

    state_type = Tensor if isinstance(state, Tensor) else type(state) if hasattr(state, "_fields") else tuple
    options = tuple((name, value) for name, value in keywords.items() if name not in weights)
    form = Form(state_type, len(states), tuple(token is not None for token in tokens), tuple(weights), options)
    return form, [*states, *given, *weights.values()]


def head_shapes(form: Form, flat: Sequence[Tensor]) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
    """The shape and type of each tensor as the step sees it. Every float is a float32 to a kernel."""
    return tuple(
        (tuple(range(size).stop for size in x.shape[skip:]), torch.float32 if x.is_floating_point() else x.dtype)
        for skip, group in zip((2, 3, 1), form.split(flat), strict=True)
        for x in group
    )


class FlatStep:
    """The user's function as `(*states, *tokens, *weights) -> (outputs, next states)`, with plain tuples of tensors."""

    def __init__(self, function: Callable[..., Any], form: Form) -> None:
        self.function, self.form = function, form
        self.lone_output = True  # whether the step returns one output and not a tuple. Known once it has been called

    def __call__(self, *flat: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        form, (states, tokens, weights) = self.form, self.form.split(flat)
        state, given = form.nest([x.clone() for x in states]), [x.clone() for x in tokens]  # to be changed in place
        positional = [given.pop(0) if is_tensor else None for is_tensor in form.tokens]
        result = self.function(
            state, *positional, **dict(zip(form.weights, weights, strict=True)), **dict(form.options)
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("a step must return its output and the next state, as in `return y, S`")
        self.lone_output = isinstance(result[0], Tensor)
        outputs, after = _tensors("a step's output", result[0]), _tensors("a step's next state", result[1])
        before, found = ([tuple(x.shape) for x in group] for group in (states, after))
        if found != before:
            raise ValueError(f"the step turns a head's state of shapes {before} into one of shapes {found}")
        return tuple(y.to(states[0].dtype) for y in outputs), tuple(x.to(states[0].dtype) for x in after)


def _tensors(name: str, value: Any) -> tuple[Tensor, ...]:
    parts = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(f"{name} must be a tensor or a tuple of tensors, not ({kinds})")
    return parts
