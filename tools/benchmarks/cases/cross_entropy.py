"""Cross entropy of given logits, and fused with the head's matmul, at the vocabulary of the published Mambas."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ....kernels import cross_entropy as ops
from .. import Case, Entrant, Setup, Work, benchmark, compiled, forward_backward, on_default_matmul

VOCABULARY = 50_280
Loss = Callable[..., Tensor]  # the differentiable inputs, then the targets -> the mean loss


@benchmark("kernels", lengths=(2048,), sweep=(256, 1024, 4096, 8192))
def cross_entropy(setup: Setup) -> Case:
    """Cross entropy with the gradient written over the logits, forward and backward."""
    return _case(setup, setup.pick(VOCABULARY, smoke=100))


@benchmark("kernels", lengths=(16384,), slow=True)
def cross_entropy_wide(setup: Setup) -> Case:
    """The same over Llama 3's vocabulary, at a size for a GPU."""
    return _case(setup, setup.pick(128_256, smoke=100))


def _case(setup: Setup, vocabulary: int) -> Case:
    logits, targets = setup.randn(setup.length, vocabulary, scale=2, grad=True), setup.ids(vocabulary, setup.length)

    def keeping(name: str, load: Callable[[], Loss], **options: Any) -> Entrant:
        return Entrant(name, lambda: _timed(load(), logits, targets), **options)

    def overwriting(name: str, load: Callable[[], Loss], **options: Any) -> Entrant:
        def prepare() -> Work:
            scratch = torch.empty_like(logits, requires_grad=True)
            return Work(_timed(load(), scratch, targets), before=lambda: scratch.detach().copy_(logits.detach()))

        return Entrant(name, prepare, **options)

    return Case(
        shape=f"{setup.length:,} × {vocabulary:,}",
        tokens=setup.length,
        bytes_moved=3 * logits.nbytes,
        ours=overwriting("longzoo", lambda: lambda *inputs: ops.cross_entropy(*inputs, inplace_backward=True)),
        rivals=[
            keeping("longzoo, not in place", lambda: ops.cross_entropy, is_ours=True),
            keeping("F.cross_entropy", lambda: _pytorch),
            keeping("torch.compile", lambda: compiled(_pytorch), slow=True),
            overwriting("flash-attn", _flash_attn, needs=("flash_attn",), device="cuda"),
            overwriting("liger", _liger, needs=("liger_kernel",), device="cuda"),
        ],
    )


@benchmark("kernels", lengths=(2048,), sweep=(256, 1024, 4096, 8192))
def linear_cross_entropy(setup: Setup) -> Case:
    """The head's matmul and cross entropy, forward and backward."""
    vocabulary, width = setup.pick((VOCABULARY, 768), smoke=(100, 16))
    hidden = setup.randn(setup.length, width, grad=True)
    weight = setup.randn(vocabulary, width, scale=width**-0.5, grad=True)
    targets = setup.ids(vocabulary, setup.length)

    def entrant(name: str, load: Callable[[], Loss], **options: Any) -> Entrant:
        return Entrant(name, lambda: _timed(load(), hidden, weight, targets), **options)

    ours = entrant("longzoo", lambda: ops.linear_cross_entropy)
    recent_torch = ("torch.nn.functional:linear_cross_entropy",)
    return Case(
        shape=f"{setup.length:,} × {width} × {vocabulary:,}",
        tokens=setup.length,
        flops=6 * setup.length * weight.numel(),
        ours=ours,
        rivals=[
            *on_default_matmul(ours, setup),
            entrant("matmul + F.cross_entropy", lambda: _pytorch_linear),
            entrant("torch.compile", lambda: compiled(_pytorch_linear), slow=True),
            entrant("F.linear_cross_entropy", lambda: _pytorch_chunked(512), needs=recent_torch),
            entrant("liger", _liger_linear, needs=("liger_kernel",), device="cuda"),
        ],
    )


@benchmark("kernels", lengths=(2048,), sweep=(256, 1024, 4096, 8192))
def linear_kl(setup: Setup) -> Case:
    """Both heads' matmuls and the KL from a teacher at SmolLM2-135M's shape, forward and backward."""
    vocabulary, width = setup.pick((49_152, 576), smoke=(100, 16))
    own, theirs = (
        (setup.randn(setup.length, width, grad=grad), setup.randn(vocabulary, width, scale=width**-0.5, grad=grad))
        for grad in (True, False)
    )

    def entrant(name: str, load: Callable[[], Loss], **options: Any) -> Entrant:
        return Entrant(name, lambda: _timed(load(), *own, *theirs), **options)

    ours = entrant("longzoo", lambda: ops.linear_kl_divergence)
    return Case(
        shape=f"{setup.length:,} × {width} × {vocabulary:,}",
        tokens=setup.length,
        flops=8 * setup.length * vocabulary * width,
        ours=ours,
        rivals=[
            *on_default_matmul(ours, setup),
            entrant("matmuls + F.kl_div", lambda: _pytorch_kl),
            entrant("torch.compile", lambda: compiled(_pytorch_kl), slow=True),
        ],
    )


def _pytorch_kl(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor) -> Tensor:
    log_p, log_q = (teacher_hidden @ teacher_weight.T).log_softmax(-1), (hidden @ weight.T).log_softmax(-1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def _timed(loss: Loss, *inputs: Tensor) -> Callable[[], Any]:
    one = torch.ones((), device=inputs[0].device)  # as from loss.backward(), which some rivals have a short cut for
    return forward_backward(lambda *inputs: loss(*inputs).float(), *inputs, upstream=one)


def _pytorch(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets)


def _pytorch_linear(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(hidden @ weight.T, targets)


def _pytorch_chunked(rows: int) -> Loss:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    return lambda hidden, weight, targets: F.linear_cross_entropy(hidden, weight, targets, options=options)


def _flash_attn() -> Loss:
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    loss: Loss = CrossEntropyLoss(inplace_backward=True)
    return loss


def _liger() -> Loss:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    loss: Loss = LigerCrossEntropyLoss()
    return loss


def _liger_linear() -> Loss:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda hidden, weight, targets: loss(weight, hidden, targets)
