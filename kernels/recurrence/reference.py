"""The definition of a recurrence: the user's Python function, called once for each token."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..runtime import compute_dtype

# One token of one head: (*states, *tokens, *weights) -> (outputs, next states).
Step = Callable[..., tuple[tuple[Tensor, ...], tuple[Tensor, ...]]]


def recur(
    step: Step, states: Sequence[Tensor], tokens: Sequence[Tensor], weights: Sequence[Tensor], reset: Tensor | None,
    mask: Tensor | None,
) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
    """The outputs, (batch, length, heads, ...), and the last states. Both are float32, or float64 if an input is."""
    (batch, length, heads), wide = tokens[0].shape[:3], compute_dtype(*states, *tokens, *weights)
    states, tokens, weights = (
        [x.to(wide) if x.is_floating_point() else x for x in group] for group in (states, tokens, weights)
    )
    weights = [weight.expand(batch, *weight.shape) for weight in weights]
    if not batch * length * heads:  # there is no token to call the step on, so a made-up one gives the shapes
        shapes = [
            x.new_zeros(x.shape[skip:]) for skip, group in ((2, states), (3, tokens), (2, weights)) for x in group
        ]
        return [y.new_zeros(batch, length, heads, *y.shape) for y in step(*shapes)[0]], [x.clone() for x in states]

    every_head, outputs = _EveryHead(step), []
    for t, token in enumerate(zip(*(x.unbind(1) for x in tokens), strict=True)):
        if reset is not None:
            states = [_where(~reset[:, t], state, None) for state in states]
        if mask is None:
            ys, states = every_head(*states, *token, *weights)
        else:
            # Selecting on the way in as well keeps whatever the step makes of padding, even NaN, out of the gradients.
            real = mask[:, t]
            ys, after = every_head(*(_where(real, x, None) for x in (*states, *token, *weights)))
            ys = [_where(real, y, None) for y in ys]
            states = [_where(real, new, old) for new, old in zip(after, states, strict=True)]
        outputs.append(ys)
    return [torch.stack(ys, 1) for ys in zip(*outputs, strict=True)], [state.contiguous() for state in states]


def _where(rows: Tensor, x: Tensor, otherwise: Tensor | None) -> Tensor:
    """`x` in the chosen rows. The other rows come from `otherwise`, or are zeros."""
    return x.where(rows.view(-1, *[1] * (x.dim() - 1)), x.new_zeros(()) if otherwise is None else otherwise)


class _EvenTies(TorchFunctionMode):
    """`x.max()` shares its gradient among tied elements, but under `vmap` only `x.amax()` does."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.max, Tensor.max, torch.min, Tensor.min) and len(args) == 1 and not kwargs:
            return args[0].flatten().amax(0) if function in (torch.max, Tensor.max) else args[0].flatten().amin(0)
        return function(*args, **kwargs or {})


class _EveryHead:
    """Calls a step on every row and head of (batch, heads, ...) tensors: all at once if `vmap` can, else in turn."""

    def __init__(self, step: Step) -> None:
        self.step, self.can_vmap = step, True

    def __call__(self, *arguments: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        rows, flat = arguments[0].shape[:2], [x.flatten(0, 1) for x in arguments]
        if self.can_vmap:
            try:
                with _EvenTies():
                    outputs, states = torch.vmap(self.step, randomness="different")(*flat)
            except RuntimeError:  # such as for a branch on a value. A mistake in the step is raised again below
                self.can_vmap = False
        if not self.can_vmap:
            results = [self.step(*head) for head in zip(*(x.unbind() for x in flat), strict=True)]
            outputs, states = (tuple(map(torch.stack, zip(*part, strict=True))) for part in zip(*results, strict=True))
        return [y.unflatten(0, rows) for y in outputs], [state.unflatten(0, rows) for state in states]
