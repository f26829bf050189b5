"""The linear form that most published recurrences share. For each token of each head:

    S = diag(exp(log_decay))·S        S = S + k (v − Sᵀ·erase)ᵀ        o = Sᵀq

RetNet, Mamba-2 and GLA erase nothing. A delta rule with the write strength β has erase = βk, and βv in place of v.
"""

import torch
from torch import Tensor

from ...kernels.delta import gated_delta_rule
from ...kernels.runtime import check_flags, check_floats, check_rank, widened
from ...kernels.runtime.isolation import only
from ...kernels.ssd.op import general_ssd
from .mixer import Context
from .recurrence import recurrence
from .segments import add_incoming, split_delta_rule
from .split import Split


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, S: Tensor, erase: Tensor | None = None,
    context: Context | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The outputs o and the last state. It handles the resets, the padding and the split rows of `context`.

    q, k, erase: (batch, length, heads, K). Nothing is scaled or normalised here.
    v, o: (batch, length, heads, V). o has v's type, and is zero on padding.
    log_decay, at most 0: (batch, length, heads), or (batch, length, heads, K) for a decay per channel.
    S: (batch, heads, K, V). The last state is float32.
    """
    batch, length, heads, K = check_rank("q", q, "batch", "length", "heads", "K")
    V = check_rank("v", v, "batch", "length", "heads", "V")[3]
    check_rank("S", S, "batch", "heads", "K", "V")
    per_channel = len(check_rank("log_decay", log_decay, "...", "length", "heads")) == 4
    check_floats(
        q.device,
        q=(q, q.shape),
        k=(k, q.shape),
        v=(v, (batch, length, heads, V)),
        log_decay=(log_decay, q.shape if per_channel else q.shape[:3]),
        S=(S, (batch, heads, K, V)),
        erase=(erase, q.shape),
    )
    context = context or Context()
    check_flags(q.device, (batch, length), reset=context.reset, mask=context.mask)
    if context.split:
        return _on_segment(context.split, q, k, v, log_decay, S, erase, context.reset)
    return _on_rows(q, k, v, log_decay, S, erase, context.reset, context.mask)


@recurrence
def linear_step(
    S: Tensor, v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, erase: Tensor | None
) -> tuple[Tensor, Tensor]:
    S = log_decay.exp()[..., None] * S
    S = S + torch.outer(k, v if erase is None else v - erase @ S)
    return q @ S, S


def _on_rows(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, S: Tensor, erase: Tensor | None, reset: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Chooses the kernel. The chunked ones need one decay per head, and `erase` to be None or k itself.

    Every other case runs the generated kernel of `linear_step`.
    """
    chunked = log_decay.dim() == 3 and (erase is None or erase is k) and q.shape[1] > 1
    if not chunked:
        return linear_step.run(S, (v, q, k, log_decay, erase), {}, reset=reset, mask=mask)
    ones = torch.ones_like(log_decay)
    if erase is not None:
        return gated_delta_rule(q, k, v, log_decay, ones, scale=1, initial_state=S, reset=reset, mask=mask)
    o, transposed = general_ssd(v, log_decay, ones, ones, k, q, initial_state=S.mT, reset=reset, mask=mask)
    return o, transposed.mT.contiguous()


def _on_segment(
    split: Split, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, S: Tensor, erase: Tensor | None,
    reset: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """One rank's segment of the rows, under context parallelism.

    Its outputs and last state are affine in the incoming state. So all ranks run at once from zero, exchange their last
    states, and then add what the incoming state contributes.
    """
    if erase is not None:
        return split_delta_rule(split, lambda v, start: _on_rows(q, k, v, log_decay, start, erase, reset, None), v, S)
    o, from_zero = _on_rows(q, k, v, log_decay, torch.zeros_like(S), None, reset, None)
    first = split.outer_documents()[0]  # (batch, length): the tokens before the first reset
    decay = widened(only(first, log_decay)).cumsum(1).exp().view(*q.shape[:3], -1)  # from the segment's start
    incoming, final = split.chain(S, decay[:, -1, :, :, None], from_zero)
    return add_incoming(split, o, only(first, q) * decay, incoming), final
