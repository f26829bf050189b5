"""Selective recomputation: on a GPU, cheap activations are computed again in backward instead of being saved.

A shared layer marks a cheap function as `recomputable`. A mixer lists the layers that this is worth doing for, as in
`recompute = ("conv1d", "norm")`, and `Block` calls the mixer through `run_recomputing`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ...kernels.runtime.autocast import is_autocasting, matmul_dtype
from ...kernels.runtime.backend import runs_on_triton
from .linear import is_plain
from .mixer import Context

Function = TypeVar("Function", bound=Callable[..., Any])


class Recomputer:
    """Keeps a closure that recomputes each result of `layers`, which autograd saves in place of the tensor."""

    def __init__(self, layers: Sequence[nn.Module] = ()) -> None:
        self.layers = layers
        # By a result's storage, so that its views are found too: its version counter, and its closure.
        self.closures: dict[torch.UntypedStorage, tuple[int, Callable[[], Tensor]]] = {}

    def __call__(self, function: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = function(layer, *args, **kwargs)
        if layer in self.layers:
            x = _first(result)
            autocast = torch.autocast(x.device.type, matmul_dtype(x), is_autocasting(x.device))
            recompute = torch.no_grad()(autocast(lambda: _first(function(layer, *args, **kwargs))))
            # The cached copy is freed with the last node of the graph that needs it.
            self.closures[x.untyped_storage()] = x._version, functools.cache(recompute)
        return result

    def pack(self, x: Tensor) -> Callable[[], Tensor]:
        """Autograd's pack hook: a function that gives `x` back. A result that was changed in place is saved."""
        version, recompute = self.closures.get(x.untyped_storage(), (None, None))
        if recompute is None or version != x._version:
            return x.detach().detach
        view = x.shape, x.stride(), x.storage_offset()
        return lambda: recompute().as_strided(*view)


_ACTIVE = ContextVar("recomputer", default=Recomputer())  # noqa: B039 (without layers it never changes)


def recomputable(function: Function) -> Function:
    """Marks `function(layer, ...)`, whose result, or first result, backward need not keep."""

    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if torch.compiler.is_compiling() else _ACTIVE.get()(function, *args, **kwargs)

    return cast(Function, marked)


def run_recomputing(mixer: nn.Module, x: Tensor, state: Any, context: Context) -> Any:
    """`mixer(x, state, context)`, without keeping the results of the layers that its `recompute` names."""
    layers = _worth_recomputing(mixer, x, context)
    if not layers:
        return mixer(x, state, context)
    with _recomputing(Recomputer(layers)):
        return mixer(x, state, context)


def _worth_recomputing(mixer: nn.Module, x: Tensor, context: Context) -> list[nn.Module]:
    """The layers that the mixer names, or none if any of them is hooked.

    There are also none under activation checkpointing or torch.compile, which decide for themselves what to save.
    """
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or context.split:
        return []
    names = getattr(type(mixer), "recompute", ())
    if not names or not runs_on_triton("conv", x):
        return []
    if torch._C._autograd._top_saved_tensors_default_hooks(True):  # type: ignore[attr-defined,unused-ignore]
        return []
    layers = [getattr(mixer, name) for name in names]
    return layers if all(is_plain(layer, type(layer)) for layer in layers) else []


@contextlib.contextmanager
def _recomputing(recomputer: Recomputer) -> Iterator[None]:
    token = _ACTIVE.set(recomputer)
    try:
        with torch.autograd.graph.saved_tensors_hooks(recomputer.pack, lambda unpack: unpack()):
            yield
    finally:
        _ACTIVE.reset(token)
        recomputer.closures.clear()


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]
