"""One call of a recurrence: its arguments checked and laid out flat, as the reference and the kernels take them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..runtime.checks import check_floats, check_placement


class FlatStep:
    """The user's function as `(*states, *tokens, *weights) -> (outputs, next states)`, all plain tuples of tensors.

    It remembers what the tuples leave out: whether the state is one tensor, the names of the weights, and the
    arguments that are not tensors. It holds no tensor itself.
    """

    def __init__(self, function: Callable[..., Any], state: Any, tokens: Sequence[Any], keywords: Mapping[str, Any]):
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self.state_type, self.states = type(state), 1 if isinstance(state, Tensor) else len(state)
        self.given = [token is not None for token in tokens]
        self.weights = [name for name, value in keywords.items() if isinstance(value, Tensor)]
        self.options = {name: value for name, value in keywords.items() if not isinstance(value, Tensor)}
        self.lone_output = True  # whether the step returns one output and not a tuple. Known once it has been called

    def __call__(self, *tensors: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        own = [x.clone() for x in tensors[: len(tensors) - len(self.weights)]]  # the step may change these in place
        states, rest = own[: self.states], iter(own[self.states :])
        tokens = [next(rest) if given else None for given in self.given]
        weights = dict(zip(self.weights, tensors[len(own) :], strict=True))
        result = self.function(self.nest_state(states), *tokens, **weights, **self.options)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"the step {self.name} must return its output and the next state, as in `return y, S`")
        self.lone_output = isinstance(result[0], Tensor)
        outputs, after = tensors_of(f"the output of {self.name}", result[0]), tensors_of("the next state", result[1])
        before, found = ([tuple(x.shape) for x in group] for group in (tensors[: self.states], after))
        if found != before:
            raise ValueError(f"the step {self.name} turns a head's state of shapes {before} into one of {found}")
        dtype = tensors[0].dtype
        return tuple(y.to(dtype) for y in outputs), tuple(x.to(dtype) for x in after)

    def nest_state(self, states: Sequence[Tensor]) -> Any:
        """The flat `states` in the form that the caller's state had."""
        if issubclass(self.state_type, Tensor):
            return states[0]
        return self.state_type(*states) if hasattr(self.state_type, "_fields") else tuple(states)


def tensors_of(name: str, value: Any) -> tuple[Tensor, ...]:
    parts = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(f"{name} must be a tensor or a tuple of tensors, not ({kinds})")
    return parts


def check_arguments(states: Sequence[Tensor], tokens: Sequence[Any], weights: Mapping[str, Tensor]) -> None:
    """All must agree with the first per-token argument on the batch, the length, the heads and the device."""
    if not tokens:
        raise TypeError("a recurrence needs a (batch, length, heads, ...) argument after the state")
    for place, token in enumerate(tokens, 1):
        if not isinstance(token, Tensor):
            raise TypeError(
                f"per-token argument {place} must be a tensor, not {type(token).__name__}; pass options by keyword"
            )
        if token.dim() < 3:
            raise ValueError(
                f"per-token argument {place} must be (batch, length, heads, ...), not {tuple(token.shape)}"
            )
    (batch, length, heads), device = tokens[0].shape[:3], tokens[0].device
    for place, token in enumerate(tokens, 1):
        check_placement(f"per-token argument {place}", token, (batch, length, heads, *token.shape[3:]), device)
    for state in states:
        check_floats(device, **{"the state, (batch, heads, ...),": (state, (batch, heads, *state.shape[2:]))})
    for name, weight in weights.items():
        check_placement(f"the weight {name}, (heads, ...),", weight, (heads, *weight.shape[1:]), device)
