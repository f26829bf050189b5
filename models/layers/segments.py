"""The recurrences on a segment of a split row. Each is affine in the state that enters, so no rank waits for a pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.delta import gated_delta_rule
from ...kernels.scan.op import selective_scan, summarise
from .split import Split, fold

FORGOTTEN = -60.0  # a log decay past which nothing is left. Further on, denormal numbers would slow a CPU down


def split_scan(
    split: Split, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, *,
    delta_bias: Tensor | None, delta_softplus: bool, delta_ratio: float, initial_state: Tensor, **flags: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`selective_scan` from and to the states of the whole row. A cheap pass comes before the real one, each way."""
    options = (flags["reset"], delta_softplus, delta_ratio)
    decays, added = split.gather(*summarise(u, delta, A, B, None, delta_bias, *options, False))
    states = fold(initial_state.detach(), decays, added)
    y, end = selective_scan(
        u, delta, A, B, C, D, z, delta_bias, delta_softplus,
        delta_ratio=delta_ratio, initial_state=states[split.index].clone(), **flags,
    )  # fmt: skip
    return _Join.apply(y, end, initial_state, states[-1].clone(), split, options, decays, delta, A, C, z, delta_bias)  # type: ignore[no-any-return,no-untyped-call]


class _Join(torch.autograd.Function):
    """Swaps a segment's last state for the row's. Backward hands the former all that later segments make of it."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, end: Tensor, start: Tensor, final: Tensor, split: Split, options: Any, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.split, ctx.options = split, options
        ctx.save_for_backward(*inputs)
        return y, final

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        split, (decays, *inputs) = ctx.split, ctx.saved_tensors
        sent_back = summarise(dy, *inputs, *ctx.options, reverse=True)[1]
        # Each rank has a part of the gradient of the row's last state, and the first rank gets all of its first.
        sent_back, dfinals = split.gather(sent_back, dfinal, spare_too=True)
        gradients = fold(dfinals.sum(0), decays.flip(0), sent_back[: len(decays)].flip(0)).flip(0)
        dend, dstart = gradients[split.index + 1] * (not split.spare), gradients[0] * (split.peers.rank == 0)
        return dy, dend, dstart, *[None] * (4 + len(inputs))


def join_ssd(
    split: Split, y: Tensor, end: Tensor, start: Tensor, log_decay: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """From SSD's results on this segment alone to those of a row that began with `start`: y gains exp(Σ log_decay)·h·C.

    y: (batch, length, heads, p). log_decay: (batch, length, heads). C: (batch, length, groups, n).
    """
    elapsed = log_decay.cumsum(1)
    gone = elapsed < FORGOTTEN
    if split.reset is not None:
        gone = gone | split.own(split.reset).cummax(1).values[..., None]
    left = elapsed.masked_fill(gone, -torch.inf).exp()
    entering, final = split.chain(start, left[:, -1, :, None, None], end)
    by_group = entering.to(C.dtype).unflatten(1, (C.shape[2], -1)).flatten(2, 3)
    read = (C.transpose(1, 2) @ by_group.mT).transpose(1, 2).reshape(y.shape)
    return torch.addcmul(y, left.to(y.dtype)[..., None], read), final


def split_delta_rule(
    split: Split, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, *, initial_state: Tensor,
    **flags: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`gated_delta_rule` from and to the states of the whole row.

    The state gets K more columns, which start as the identity and are given no values. They end as the matrix that the
    segment multiplies a state by, and their outputs are what each query would read of the state that enters.
    """
    (batch, heads, K, V), like = initial_state.shape, {"dtype": beta.dtype, "device": v.device}
    wide = pad(torch.eye(K, **like), (V, 0)).expand(batch, heads, K, V + K)  # type: ignore[call-overload]
    o, end = gated_delta_rule(q, k, pad(v, (0, K)), log_decay, beta, initial_state=wide, **flags)
    (o, reads), (added, decay) = o.split([V, K], -1), end.split([V, K], -1)
    entering, final = split.chain(initial_state, decay, added, torch.matmul)
    return o + (reads.transpose(1, 2) @ entering.to(o.dtype)).transpose(1, 2), final
