"""Cross entropy in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import compute_dtype, widened
from ..runtime.recompute import recomputed
from .options import Options

BLOCK = 1 << 23  # logits that exist at one time


def cross_entropy(logits: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The loss and the log-sum-exp of each row of (rows, classes) logits. Both are 0 on ignored rows."""
    kept = target != options.ignore_index
    v = options.scale * widened(logits).masked_fill(~kept[:, None], 0)
    if options.cap:
        v = options.cap * torch.tanh(v / options.cap)
    lse = v.logsumexp(1)
    loss = lse - (1 - options.smoothing) * v.gather(1, (target * kept)[:, None])[:, 0]
    if options.smoothing:
        loss = loss - options.smoothing * v.mean(1)
    if options.z_loss:
        loss = loss + options.z_loss * lse.square()
    return loss * kept, lse.detach() * kept


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Options
) -> Tensor:
    """The loss of each row of `hidden`, a block of rows at a time."""

    def block_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
        logits = F.linear(hidden, weight.to(dtype), None if bias is None else bias.to(dtype))
        return cross_entropy(logits, target, options)[0]

    # Autograd adds up the blocks' gradients in the type of what they share, which must not be a 16-bit one.
    dtype, wide = weight.dtype, compute_dtype(weight)
    weight, bias = weight.to(wide), None if bias is None else bias.to(wide)
    rows = max(1, BLOCK // weight.shape[0])
    blocks = zip(hidden.split(rows), target.split(rows), strict=True)
    return torch.cat([recomputed(block_loss, block, weight, bias, labels) for block, labels in blocks])


def kl_divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(teacher ‖ own) along the last axis."""
    log_p, log_q = (widened(x).log_softmax(-1) for x in (teacher_logits, logits))
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def linear_kl_divergence(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor) -> Tensor:
    """The divergence of each row of `hidden`, a block of rows at a time."""

    def block_loss(hidden: Tensor, weight: Tensor, theirs: Tensor) -> Tensor:
        return kl_divergence(F.linear(hidden, weight.to(dtype)), F.linear(theirs.to(dtype), teacher_weight.to(dtype)))

    dtype, weight, rows = weight.dtype, widened(weight), max(1, BLOCK // weight.shape[0])
    blocks = zip(hidden.split(rows), teacher_hidden.split(rows), strict=True)
    return torch.cat([recomputed(block_loss, block, weight, theirs) for block, theirs in blocks])
