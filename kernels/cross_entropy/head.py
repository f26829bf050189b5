"""Linear cross entropy and KL on any fast backend: matmuls around the row kernels, a block of rows at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from ..linear.op import matmul_into
from ..runtime import define
from ..runtime.autocast import without_autocast
from ..runtime.backend import implementation
from ..runtime.memory import empty
from ..runtime.registration import needs_grad, refuse_second_order, untraced
from .options import SCHEMA, Options

Teacher = tuple[Tensor | None, Tensor | None]  # its hidden states, (rows, its width), and its head's weight


def block_rows(rows: int, classes: int, device: torch.device) -> int:
    """Rows whose logits exist at one time: enough for an efficient matmul, and whole tiles of it."""
    most = max(1, (1 << (25 if device.type == "cpu" else 27)) // classes // 128) * 128
    return math.ceil(rows / math.ceil(rows / most) / 128) * 128


def head_loss(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    token_weights: Tensor | None,
    options: Options,
    dtype: torch.dtype,
    summed: bool,
    teacher: Teacher = (None, None),
) -> tuple[Tensor, Tensor]:
    """The weighted loss of each row of `hidden` or their sum, and the unweighted losses. The matmuls run in `dtype`.

    With a `teacher`, the loss is the KL divergence from its logits, and `target` only says which rows are ignored.
    """
    function: Any = _Summed if summed else _PerRow
    if summed:
        wanted = [needs_grad(tensor) for tensor in (hidden, weight, bias)]
        inputs = hidden, weight, bias, target, token_weights, *teacher
        total, losses = function.apply(backend, *inputs, options, dtype, wanted)
        return total, losses
    losses = function.apply(backend, hidden, weight, bias, target, *teacher, options, dtype)
    return losses if token_weights is None else losses * token_weights, losses


class _Summed(torch.autograd.Function):
    """Forms the gradients while each block of logits exists; backward only scales them."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        backend, hidden, weight, bias, target, token_weights, *teacher, options, dtype, wanted = arguments
        inputs = hidden, weight, bias, target, *teacher, token_weights
        run: Any = _sweep if untraced(*inputs) else SWEEP
        losses, *gradients = run(backend, *inputs, dtype, wanted, *options)
        ctx.save_for_backward(losses, *gradients)
        ctx.mark_non_differentiable(losses)
        return (losses if token_weights is None else losses * token_weights.float()).sum(), losses

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("cross_entropy")
        losses, dhidden, dweight, dbias = ctx.saved_tensors
        gradients = (None, dhidden, dweight, dbias, None, losses, None, None, None, None, None)
        # dweight is as large as the weight, so it is scaled in place unless this graph is to be run again.
        last_use = untraced(dtotal) and not torch._C._autograd._get_current_graph_task_keep_graph()
        scale = Tensor.mul_ if last_use else Tensor.mul
        needs = zip(gradients, ctx.needs_input_grad, strict=True)
        return tuple(scale(g.detach(), dtotal) if g is not None and needed else None for g, needed in needs)


class _PerRow(torch.autograd.Function):
    """Each row's upstream gradient sits inside the sum for dweight, so backward computes the logits again."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.backend, *inputs, ctx.options, ctx.dtype = arguments
        ctx.save_for_backward(*inputs)
        losses: Tensor = SWEEP(ctx.backend, *inputs, None, ctx.dtype, [False] * 3, *ctx.options)[0]
        return losses

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("cross_entropy")
        wanted = list(ctx.needs_input_grad[1:4])
        _, *gradients = SWEEP(ctx.backend, *ctx.saved_tensors, dlosses, ctx.dtype, wanted, *ctx.options)
        return None, *(g if needed else None for g, needed in zip(gradients, wanted, strict=True)), *[None] * 5


def _allocate(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    teacher_hidden: Tensor | None,
    teacher_weight: Tensor | None,
    dlosses: Tensor | None,
    dtype: torch.dtype,
    wanted: list[bool],
    *options: Any,
) -> tuple[Tensor, ...]:
    shapes = zip((target.shape, hidden.shape, weight.shape, weight.shape[:1]), (True, *wanted), strict=True)
    return tuple(empty(shape if needed else (0,), device=hidden.device) for shape, needed in shapes)


def _sweep(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    teacher_hidden: Tensor | None,
    teacher_weight: Tensor | None,
    dlosses: Tensor | None,
    dtype: torch.dtype,
    wanted: list[bool],
    *settings: Any,
) -> tuple[Tensor, ...]:
    """Each row's loss and the `wanted` float32 gradients of Σ dlosses·losses: of hidden, weight and bias."""
    kernels, options = implementation("cross_entropy", backend), Options(*settings)
    results = _allocate(backend, hidden, weight, bias, target, None, None, dlosses, dtype, wanted)
    losses, dhidden, dweight, dbias = results
    dlosses = torch.ones_like(losses) if dlosses is None else dlosses.float().contiguous()
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if wanted[2]:
        dbias.zero_()
    sets = 1 if teacher_weight is None else 2  # of logits. Two models leave less room, so the blocks are smaller
    size = min(len(hidden), block_rows(len(hidden), sets**2 * len(weight), hidden.device))
    buffer, *teacher_buffer = empty((sets, size, len(weight)), dtype, hidden.device)
    teacher_weight = None if teacher_weight is None else teacher_weight.to(dtype)
    with without_autocast(hidden.device):
        for start in range(0, len(hidden), size):
            block = slice(start, start + size)
            rows, labels, logits = hidden[block], target[block], buffer[: len(hidden) - start]
            if bias is not None:
                logits.copy_(bias)
            matmul_into(logits, rows, weight.T, accumulate=bias is not None)
            losses[block], lse = kernels.forward(logits, labels, options)
            if teacher_hidden is not None and teacher_weight is not None:
                theirs = teacher_buffer[0][: len(logits)]
                matmul_into(theirs, teacher_hidden[block].to(dtype), teacher_weight.T)
                lses, upstream = (
                    (lse, kernels.forward(theirs, labels, options)[1]),
                    dlosses[block] if any(wanted) else None,
                )
                losses[block] = kernels.divergence(upstream, logits, theirs, labels, lses, options)
            elif any(wanted):
                kernels.backward(dlosses[block], logits, labels, lse, options, logits)
            if wanted[0]:
                matmul_into(dhidden[block], logits, weight)
            if wanted[1]:
                matmul_into(dweight, logits.T, rows, accumulate=start > 0)
            if wanted[2]:
                dbias += logits.sum(0, dtype=torch.float32)
    return results


SWEEP = define(
    "linear_cross_entropy",
    "(str backend, Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? teacher_hidden, "
    "Tensor? teacher_weight, Tensor? dlosses, ScalarType dtype, "
    f"bool[] wanted, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _sweep,
    _allocate,
)
