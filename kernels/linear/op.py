"""`F.linear` by the fastest route on this processor.

torch's float32 matmul on x86 is MKL's, which reaches well under half of an AMD processor's rate. There the native
kernel takes over. The choice never rests on a timing, so results repeat; LONGZOO_MATMUL=torch or native overrides it.
"""

import functools
import os
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import BackendError, define, unavailable
from ..runtime.backend import constant_when_compiled
from ..runtime.memory import empty
from ..runtime.native import processor
from ..runtime.registration import eager, needs_grad, untraced
from . import cpu

_CPU = torch.device("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·weightᵀ + bias, with the shapes, types and errors of `F.linear`."""
    if not (
        native_matmul(x, weight, bias)
        and weight.dim() == 2
        and x.dim() <= 5
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
    ):
        return F.linear(x, weight, bias)
    run = LINEAR if torch.compiler.is_compiling() else _EAGER if needs_grad(x, weight, bias) else _forward
    return cast(Tensor, run(x, weight, bias))


def matmul_into(out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False) -> None:
    """Set the contiguous matrix `out` to a·b, or add that to it. It may be float32 when a and b are narrower."""
    if native_matmul(a, b, out):
        cpu.matmul(out, a, b, accumulate=accumulate)
    elif out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(accumulate))
    else:
        product = torch.mm(a, b, out_dtype=out.dtype) if a.is_cuda else torch.mm(a, b)
        (out.add_ if accumulate else out.copy_)(product)


def native_matmul(*tensors: Tensor | None) -> bool:
    """Whether products of these tensors run on the native kernel."""
    for x in tensors:
        if x is not None and not (x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided and x.numel()):
            return False
    if torch.is_autocast_enabled("cpu") or not (torch.compiler.is_compiling() or untraced(*tensors)):
        return False
    return own_matmul()


@constant_when_compiled
def own_matmul() -> bool:
    """Whether the native matmul is the one to use on this processor."""
    choice = os.environ.get("LONGZOO_MATMUL")
    if not choice:
        wanted = _mkl_is_slow() and os.environ.get("LONGZOO_BACKEND") != "reference"
        return wanted and unavailable("linear", "cpu", _CPU) is None
    if choice not in ("native", "torch"):
        raise BackendError(f"LONGZOO_MATMUL is {choice!r}; choose from native, torch")
    if choice == "native" and (reason := unavailable("linear", "cpu", _CPU)):
        raise BackendError(f"the native matmul cannot run: {reason}")
    return choice == "native"


@constant_when_compiled
def narrow_matmul(dtype: torch.dtype) -> bool:
    """Whether the native kernels multiply in bfloat16 when their operands, or autocast, have this type.

    AMD's instruction for that has twice the float32 rate. Intel's is no faster than float32, so like the native matmul
    it is used there only under LONGZOO_MATMUL=native.
    """
    return dtype == torch.bfloat16 and own_matmul() and bool(cpu.LIBRARY.load().has_pairs())


@functools.cache
def _mkl_is_slow() -> bool:
    return "AuthenticAMD" in processor() and " avx2 " in processor()


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return cpu.matmul(empty((*x.shape[:-1], weight.shape[0])), x, weight, bias, transpose_b=True)


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _setup(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    outputs = dy.shape[-1]
    if untraced(dy, x, weight) and not torch.is_grad_enabled():
        dx = None if weight is None else cpu.matmul(empty((*dy.shape[:-1], weight.shape[1])), dy, weight)
        dweight = None if x is None else cpu.matmul(empty((outputs, x.shape[-1])), dy, x, transpose_a=True)
    else:
        dx = None if weight is None else LINEAR(dy, weight.T, None)
        dweight = None if x is None else LINEAR(dy.reshape(-1, outputs).T, x.reshape(-1, x.shape[-1]).T, None)
    return dx, dweight, dy.reshape(-1, outputs).sum(0) if ctx.needs_input_grad[2] else None


LINEAR = define("linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _forward, _fake)
torch.library.register_autograd(LINEAR, _differentiate, setup_context=_setup)
_EAGER = eager("linear", _forward, _setup, _differentiate)
