"""A linear map in which each token uses the matrices of the experts that were chosen for it.

`cpu.py` and `gpu.py` have two functions. `chosen` is a contiguous int64 (tokens, slots), and no axis is empty:

    product(x, weight, chosen, summed) -> y, in x's type
    outer(dy, x, chosen, experts) -> the weight's gradient, (experts, outputs, inputs) in float32

x is (tokens, slots or 1, inputs), and y and dy are (tokens, slots or 1, outputs). `weight` may be transposed, because
the gradient of x is the same product with the transposed matrices. Both functions sort the slots by expert, so that all
of an expert's tokens are multiplied together. Neither waits for a GPU.
"""

from typing import Any

import torch
from torch import Tensor

from ..runtime import check_floats, check_rank, choose_backend, define
from ..runtime.autocast import matmul_dtype
from ..runtime.backend import implementation
from ..runtime.checks import check_placement
from ..runtime.registration import refuse_second_order
from . import reference


def expert_linear(
    x: Tensor, weight: Tensor, chosen: Tensor, *, summed: bool = False, backend: str | None = None
) -> Tensor:
    """y[..., j, :] = weight[chosen[..., j]] @ x[..., j, :], for each of a token's slots j.

    x: (..., slots, inputs), or (..., 1, inputs) if a token's experts all read the same vector.
    weight: (experts, outputs, inputs). chosen: (..., slots) integers. A slot that names no expert, as −1 does, gives 0.
    The result is (..., slots, outputs), or if `summed` its sum over the slots, (..., outputs).
    """
    _, outputs, inputs = check_rank("weight", weight, "experts", "outputs", "inputs")
    *tokens, own_slots, _ = check_rank("x", x, "...", "slots", "inputs")
    if chosen.is_floating_point() or chosen.dim() == 0:
        raise TypeError(f"chosen must be (..., slots) integers, not {chosen.dtype} {tuple(chosen.shape)}")
    slots = chosen.shape[-1]
    check_placement("chosen", chosen, (*tokens, slots), x.device)
    check_floats(x.device, x=(x, (*tokens, 1 if own_slots == 1 else slots, inputs)), weight=(weight, weight.shape))

    backend = choose_backend("experts", backend, x, weight)
    if backend == "reference" or not (x.numel() and weight.numel() and slots):
        return reference.expert_linear(x, weight, chosen, summed)
    x = x.reshape(-1, own_slots, inputs).to(matmul_dtype(x))
    y: Tensor = PRODUCT(backend, x, weight, chosen.reshape(-1, slots).long(), summed)
    return y.view(*tokens, outputs) if summed else y.view(*tokens, slots, outputs)


def _product(backend: str, x: Tensor, weight: Tensor, chosen: Tensor, summed: bool) -> Any:
    return implementation("experts", backend).product(x, weight, chosen.contiguous(), summed)


def _fake_product(backend: str, x: Tensor, weight: Tensor, chosen: Tensor, summed: bool) -> Tensor:
    return x.new_empty(len(x), 1 if summed else chosen.shape[1], weight.shape[1])


def _outer(backend: str, dy: Tensor, x: Tensor, chosen: Tensor, experts: int) -> Any:
    return implementation("experts", backend).outer(dy, x, chosen.contiguous(), experts)


def _fake_outer(backend: str, dy: Tensor, x: Tensor, chosen: Tensor, experts: int) -> Tensor:
    return x.new_empty(experts, dy.shape[2], x.shape[2], dtype=torch.float32)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend, x, weight, chosen, _ = inputs
    ctx.is_shared = x.shape[1] == 1
    ctx.save_for_backward(x if weight.requires_grad else None, weight, chosen)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_order("experts")
    x, weight, chosen = ctx.saved_tensors
    dx = PRODUCT(ctx.backend, dy, weight.mT, chosen, ctx.is_shared) if ctx.needs_input_grad[1] else None
    dweight = OUTER(ctx.backend, dy, x, chosen, len(weight)).to(weight.dtype) if ctx.needs_input_grad[2] else None
    return None, dx, dweight, None, None


PRODUCT = define(
    "experts", "(str backend, Tensor x, Tensor weight, Tensor chosen, bool summed) -> Tensor", _product, _fake_product
)
OUTER = define(
    "experts_outer", "(str backend, Tensor dy, Tensor x, Tensor chosen, int experts) -> Tensor", _outer, _fake_outer
)
torch.library.register_autograd(PRODUCT, _differentiate, setup_context=_setup)
