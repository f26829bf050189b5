"""What can be done with any model's state: a tensor, None, or nested tuples of those, with rows first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .errors import ModelError

__all__ = ["detach", "select", "to"]

State = TypeVar("State")


def detach(state: State) -> State:
    """The same values, cut off from the gradient's graph."""
    return map_tensors(Tensor.detach, state)


def select(state: State, rows: Sequence[int] | slice | Tensor) -> State:
    """Reorder, repeat or drop rows: `select(state, [0, 0, 2])`."""
    index = rows if isinstance(rows, slice) else torch.as_tensor(rows, device=getattr(rows, "device", "cpu"))
    if isinstance(index, Tensor) and index.dim() != 1:
        raise ModelError(f"rows must be a list of row numbers, not {rows!r}")
    return map_tensors(lambda tensor: tensor[index], state)


def to(state: State, *args: Any, **kwargs: Any) -> State:
    """`Tensor.to` on every tensor. As in a module, a dtype applies to the floating-point ones only."""

    def move(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.to(*args, **kwargs)
        return tensor.to(torch.empty(0, device=tensor.device).to(*args, **kwargs).device)

    return map_tensors(move, state)


def map_tensors(function: Callable[..., Any], state: State, *others: Any) -> State:
    """`state` with each tensor replaced by `function` of it and of its counterparts in `others`."""
    parts: Any = state
    if isinstance(state, Tensor):
        parts = function(state, *others)
    elif state is not None:
        parts = rebuild(state, [map_tensors(function, *group) for group in zip(parts, *others, strict=True)])
    return parts  # type: ignore[no-any-return]


def named_tensors(state: Any, path: str = "state") -> Iterator[tuple[str, Tensor]]:
    """The tensors in order, under names such as `state.3.ssm`."""
    if isinstance(state, Tensor):
        yield path, state
    elif state is not None:
        for name, part in _parts(state):
            yield from named_tensors(part, f"{path}.{name}")


def tensors(state: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(state)]


def state_bytes(state: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors(state))


def memories(state: Any, owner: nn.Module | None = None) -> dict[str, Tensor]:
    """The tensors that accumulate the past, as (rows, channels or heads, rest). Recent inputs and phases are left out.

    A NamedTuple may name them in a method `memory_fields()`. Elsewhere every floating-point tensor counts, unless it
    has the shape of the state of a convolution in `owner`, which is the mixer or model that `state` belongs to.
    """
    layers = () if owner is None else owner.modules()
    windows = {(layer.in_channels, layer.kernel_size[0] - 1) for layer in layers if isinstance(layer, nn.Conv1d)}
    return {
        name: x.reshape(len(x), x.shape[1:2].numel(), -1).float()
        for name, x in _memory_tensors(state, "state", windows)
        if x.is_floating_point() and x.numel()
    }


def _memory_tensors(state: Any, path: str, windows: set[tuple[int, int]]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(state, Tensor):
        if tuple(state.shape[1:]) not in windows:
            yield path, state
    elif hasattr(state, "memory_fields"):
        for name in state.memory_fields():
            yield from named_tensors(getattr(state, name), f"{path}.{name}")
    elif state is not None:
        for name, part in _parts(state):
            yield from _memory_tensors(part, f"{path}.{name}", windows)


def from_named(named: Mapping[str, Tensor], like: Any, path: str = "state") -> Any:
    """Undo `named_tensors`, given any state of the same model."""
    if like is None or isinstance(like, Tensor):
        return named.get(path)
    return rebuild(like, [from_named(named, part, f"{path}.{name}") for name, part in _parts(like)])


def fits(state: Any, zero: Any, batch: int, fixed: bool) -> bool:
    """Whether `state` has `batch` rows and could have grown from `zero`. If it is `fixed`, no size may differ."""
    if isinstance(zero, tuple | list):
        alike = isinstance(state, tuple | list) and len(state) == len(zero)
        return alike and all(fits(part, blank, batch, fixed) for part, blank in zip(state, zero, strict=True))
    if not isinstance(state, Tensor):
        return state is zero
    return state.shape == (batch, *zero.shape[1:]) if fixed and zero is not None else state.shape[:1] == (batch,)


def _parts(state: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(state, tuple | list):
        raise ModelError(
            f"a state is a tensor or nested tuples of tensors, and this one holds a {type(state).__name__}"
        )
    return zip(getattr(state, "_fields", range(len(state))), state, strict=True)


def rebuild(state: Any, parts: list[Any]) -> Any:
    """A tuple, named tuple or list of the same kind as `state`."""
    return state._make(parts) if hasattr(state, "_make") else type(state)(parts)
