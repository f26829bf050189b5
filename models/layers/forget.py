"""Activations that a GPU computes again in backward, because that costs less than keeping them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.runtime.autocast import is_autocasting, matmul_dtype
from ...kernels.runtime.backend import runs_on_triton
from .linear import is_plain
from .mixer import Context


class Forgetter:
    """`forget(function, *args)` is `function(*args)`, whose result, or first result, backward will not keep."""

    def __init__(self, active: bool) -> None:
        self.active = active
        self.recipes: dict[torch.UntypedStorage, Callable[[], Tensor]] = {}

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args)
        if self.active:
            x = _first(result)
            autocast = torch.autocast(x.device.type, matmul_dtype(x), is_autocasting(x.device))
            again = torch.no_grad()(autocast(lambda: _first(function(*args))))
            self.recipes[x.untyped_storage()] = functools.cache(again)  # which goes when its last user has had it
        return result

    def pack(self, x: Tensor) -> Callable[[], Tensor]:
        if (again := self.recipes.get(x.untyped_storage())) is None:
            return x.detach().detach
        view = x.shape, x.stride(), x.storage_offset()
        return lambda: again().as_strided(*view)


@contextlib.contextmanager
def forgetting(x: Tensor, context: Context, *modules: tuple[nn.Module, type[nn.Module]]) -> Iterator[Forgetter]:
    """Does nothing unless `modules`, which would run twice, are the plain ones of their kinds. Nor does it under
    activation checkpointing or a compiler, which choose for themselves what is kept.
    """
    wanted = torch.is_grad_enabled() and not torch.compiler.is_compiling() and runs_on_triton("conv", x)
    wanted = wanted and not context.split and all(is_plain(*module) for module in modules)
    if not wanted or torch._C._autograd._top_saved_tensors_default_hooks(True):  # type: ignore[attr-defined,unused-ignore]
        yield Forgetter(False)
        return
    forget = Forgetter(True)
    with torch.autograd.graph.saved_tensors_hooks(forget.pack, lambda unpack: unpack()):
        yield forget
    forget.recipes.clear()


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]
