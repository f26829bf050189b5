"""How a reference avoids keeping its large intermediate tensors."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .registration import needs_grad

Result = TypeVar("Result")


def recomputed(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, run again during backward in place of saving anything but its arguments."""
    if not needs_grad(*[argument for argument in arguments if isinstance(argument, Tensor)]):
        return function(*arguments)
    return cast(Result, checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False))
