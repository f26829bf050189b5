"""Cross entropy's public functions.

`cpu.py` and `gpu.py` work on (rows, classes) logits of any strides, with at least one row. `target` is contiguous
int64, `options` an `Options`, and loss, lse and dloss are contiguous float32 (rows):

    forward(logits, target, options) -> loss, lse
    backward(dloss, logits, target, lse, options, out) -> None

backward writes the gradient to `out`, which has the logits' shape and type and a last stride of 1, and may be `logits`
itself. On an ignored row loss, lse and gradient are 0, whatever the logits hold. A label out of range gives a NaN loss
and is never used as an index. `head.py` builds the linear form from these two functions, and the KL from a third:

    divergence(dloss, logits, teacher_logits, target, (lse, teacher_lse), options) -> loss

Unless dloss is None, it writes the gradient over `logits`. Of `target` it reads only which rows are ignored.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime import check_flags, check_floats, check_rank, choose_backend, define
from ..runtime.autocast import is_autocasting, matmul_dtype
from ..runtime.backend import implementation
from ..runtime.checks import check_placement
from ..runtime.memory import empty
from ..runtime.registration import refuse_second_order, untraced
from . import reference
from .head import head_loss
from .options import SCHEMA, Options


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
    backend: str | None = None,
) -> Tensor:
    """The float32 cross entropy of (..., classes) logits and (...) integer labels.

    The logits become v = logit_scale·logits, then softcap·tanh(v / softcap); z_loss·logsumexp(v)² is added.
    `reduction` is "none", "sum" or "mean", which divides by the labels that are not `ignore_index`.
    `inplace_backward` lets backward overwrite the logits with their gradient.
    """
    classes = check_rank("logits", logits, "...", "classes")[-1]
    check_floats(logits.device, logits=(logits, logits.shape))
    options = _options(ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap)
    labels = _labels(target, logits, classes, ignore_index)
    losses, _ = losses_and_lse(logits.reshape(-1, classes), labels, options, inplace_backward, backend)
    return losses.view(target.shape) if reduction == "none" else _finish(losses.sum(), labels, ignore_index, reduction)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    token_losses: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(hidden, weight, bias), target)` without ever holding all the logits.

    hidden: (..., width). weight: (classes, width). bias: (classes). target, token_weights: (...).
    `token_weights` multiplies each token's loss before the reduction. That takes three matmuls, where weighting the
    result of `reduction="none"` takes four; both are exact. `token_losses`, shaped like `target`, is filled with each
    token's unweighted loss, outside the graph.
    """
    width = check_rank("hidden", hidden, "...", "width")[-1]
    classes = check_rank("weight", weight, "classes", "width")[0]
    check_floats(
        hidden.device,
        hidden=(hidden, hidden.shape),
        weight=(weight, (classes, width)),
        bias=(bias, (classes,)),
        token_weights=(token_weights, hidden.shape[:-1]),
        token_losses=(token_losses, hidden.shape[:-1]),
    )
    options = _options(ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap)
    labels = _labels(target, hidden, classes, ignore_index)
    dtype = _matmul_dtype(hidden, weight, bias)
    hidden = hidden.reshape(labels.shape[0], width)
    token_weights = None if token_weights is None else token_weights.flatten()

    backend = choose_backend("cross_entropy", backend, hidden, weight, bias)
    if backend == "reference" or hidden.numel() == 0:
        losses = reference.linear_cross_entropy(hidden, weight, bias, labels, options)
        loss = losses if token_weights is None else losses * token_weights
        loss = loss if reduction == "none" else loss.sum()
    else:
        summed = reduction != "none"
        loss, losses = head_loss(backend, hidden, weight, bias, labels, token_weights, options, dtype, summed)
    if token_losses is not None:
        token_losses.copy_(losses.detach().view_as(token_losses))
    return loss.view(target.shape) if reduction == "none" else _finish(loss, labels, ignore_index, reduction)


def linear_kl_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    mask: Tensor | None = None,
    token_losses: Tensor | None = None,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """Each token's KL(p ‖ q) in nats, without ever holding all of either set of logits.

    p = softmax(teacher_hidden·teacher_weightᵀ), which gets no gradient, and q = softmax(hidden·weightᵀ).
    hidden: (..., width). weight: (classes, width). The teacher's two may have another width.
    mask: (...), false where a token does not count. `token_losses` is as in `linear_cross_entropy`.
    """
    *tokens, width = check_rank("hidden", hidden, "...", "width")
    classes = check_rank("weight", weight, "classes", "width")[0]
    teacher_width = check_rank("teacher_hidden", teacher_hidden, "...", "width")[-1]
    check_floats(
        hidden.device,
        hidden=(hidden, hidden.shape),
        weight=(weight, (classes, width)),
        teacher_hidden=(teacher_hidden, (*tokens, teacher_width)),
        teacher_weight=(teacher_weight, (classes, teacher_width)),
        token_losses=(token_losses, tuple(tokens)),
    )
    check_flags(hidden.device, tuple(tokens), mask=mask)
    options, dtype = _options(-1, reduction, 0, 0, 1, None), _matmul_dtype(hidden, weight, None)
    counted = hidden.new_ones(tokens, dtype=torch.bool) if mask is None else mask
    labels = counted.flatten().long() - 1  # to the kernels, which take labels, −1 is one to ignore
    hidden = hidden.reshape(len(labels), width)
    teacher = teacher_hidden.detach().reshape(len(labels), teacher_width), teacher_weight.detach()

    backend = choose_backend("cross_entropy", backend, hidden, weight, *teacher)
    if backend == "reference" or hidden.numel() == 0:
        losses = reference.linear_kl_divergence(hidden, weight, *teacher).where(labels == 0, 0)
        loss = losses if reduction == "none" else losses.sum()
    else:
        loss, losses = head_loss(
            backend, hidden, weight, None, labels, None, options, dtype, reduction != "none", teacher
        )
    if token_losses is not None:
        token_losses.copy_(losses.detach().view_as(token_losses))
    return loss.view(tokens) if reduction == "none" else _finish(loss, labels, -1, reduction)


def losses_and_lse(
    logits: Tensor, labels: Tensor, options: Options, inplace_backward: bool, backend: str | None
) -> tuple[Tensor, Tensor]:
    """Each row's loss and its log-sum-exp, which has no gradient. The arguments are already checked."""
    backend = choose_backend("cross_entropy", backend, logits)
    if backend == "reference" or logits.numel() == 0:
        return reference.cross_entropy(logits, labels, options)
    # A compiled graph plans its own memory, and rows that overlap cannot hold their gradients.
    inplace = inplace_backward and untraced(logits) and logits.stride(1) == 1 and logits.stride(0) >= logits.shape[1]
    losses, lse = FORWARD(backend, logits, labels, *options, inplace)
    return losses, lse


def _options(
    ignore_index: int, reduction: str, smoothing: float, z_loss: float, scale: float, cap: float | None
) -> Options:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, not {z_loss}")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"logit_scale must be finite, not {scale}")
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {cap}")
    return Options(int(ignore_index), float(smoothing), float(z_loss), float(scale), float(cap or 0))


def _labels(target: Tensor, rows: Tensor, classes: int, ignore_index: int) -> Tensor:
    """`target`, checked against the leading axes of `rows`, as flat int64."""
    check_placement("target", target, rows.shape[:-1], rows.device)
    if target.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
        raise TypeError(f"target must hold integer labels, not {target.dtype}")
    if classes == 0:
        raise ValueError("there must be at least one class")
    labels = target.long().flatten().contiguous()
    readable = labels.is_cpu and untraced(labels)
    values: Any = labels.numpy() if readable else labels  # NumPy has a fifth of the overhead
    wrong = ((values < 0) | (values >= classes)) & (values != ignore_index)
    if not readable:
        # Reading the answer here would stall the device or break the graph.
        torch._assert_async(~wrong.any(), "a label in target is neither a class nor ignore_index")
    elif wrong.any():
        label = int(values[wrong][0])
        raise ValueError(f"target holds {label}, which is neither in [0, {classes}) nor ignore_index ({ignore_index})")
    return labels


def _matmul_dtype(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The type in which `F.linear` would multiply."""
    dtypes = [tensor.dtype for tensor in (hidden, weight, bias) if tensor is not None]
    if is_autocasting(hidden.device) and torch.float64 not in dtypes:
        return matmul_dtype(hidden)
    if len(set(dtypes)) > 1:
        raise TypeError(f"outside autocast hidden, weight and bias must have one type, not {dtypes}")
    return hidden.dtype


def _finish(total: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "sum":
        return total
    count = (labels != ignore_index).sum()
    # With no label kept, as in torch, the mean is NaN and its gradient zero.
    return torch.where(count > 0, total / count.clamp(min=1), torch.nan)


def _forward(backend: str, logits: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    losses, lse = implementation("cross_entropy", backend).forward(logits, target, Options(*rest[:-1]))
    return losses, lse


def _fake_forward(backend: str, logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[0], dtype=torch.float32)
    return losses, torch.empty_like(losses)


def _backward(backend: str, dloss: Tensor, logits: Tensor, target: Tensor, lse: Tensor, *options: Any) -> Tensor:
    out = empty(logits.shape, logits.dtype, logits.device)
    implementation("cross_entropy", backend).backward(dloss.contiguous(), logits, target, lse, Options(*options), out)
    return out


def _fake_backward(backend: str, dloss: Tensor, logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, logits, target, *ctx.options, ctx.inplace = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(logits, target, output[1])


def _differentiate(ctx: Any, dloss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_order("cross_entropy")
    logits, target, lse = ctx.saved_tensors
    if ctx.inplace:
        gradient = logits.detach()
        backward = implementation("cross_entropy", ctx.backend).backward
        backward(dloss.contiguous(), gradient, target, lse, Options(*ctx.options), gradient)
        torch.autograd.graph.increment_version(logits)  # so that whatever else saved the logits raises
    else:
        gradient = BACKWARD(ctx.backend, dloss, logits, target, lse, *ctx.options)
    return None, gradient, None, *[None] * len(ctx.options), None


FORWARD = define(
    "cross_entropy",
    f"(str backend, Tensor logits, Tensor target, {SCHEMA}, bool inplace) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
BACKWARD = define(
    "cross_entropy_backward",
    f"(str backend, Tensor dloss, Tensor logits, Tensor target, Tensor lse, {SCHEMA}) -> Tensor",
    _backward,
    _fake_backward,
)
torch.library.register_autograd(FORWARD, _differentiate, setup_context=_setup)
