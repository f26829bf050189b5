"""The recurrences under context parallelism, where each rank holds one segment of every row.

A segment maps its incoming state h to decay·h + added, and neither of those two depends on h. So all ranks compute that
summary at once and exchange it, and each works out its own incoming state without waiting for the ranks before it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.linear.op import matmul_into
from ...kernels.rotary.reference import within_half_turn
from ...kernels.runtime import compute_dtype
from ...kernels.runtime.isolation import only, token_sums
from ...kernels.scan.op import selective_scan, summarise
from .split import Split, fold

NEGLIGIBLE = -30.0  # a log decay below this leaves far less than float32 resolves, and is taken as 0
SLICE = 2048  # tokens per matmul in `_sum_of_writes`, which bounds its temporary memory

Run = Callable[[Tensor], tuple[Tensor, Tensor]]  # the incoming state -> y and the outgoing state


def split_scan(
    split: Split, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, *,
    initial_state: Tensor, **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`selective_scan` on this segment. The state that it takes and the one that it returns are the whole row's."""
    bias, constants = options["delta_bias"], [options[name] for name in ("reset", "delta_softplus", "delta_ratio")]

    def run(start: Tensor) -> tuple[Tensor, Tensor]:
        return selective_scan(u, delta, A, B, C, D, z, initial_state=start, **options)

    def state_gradient(*inputs: Any) -> Tensor:
        return summarise(*inputs, *constants, True)[1]  # type: ignore[call-arg]

    decay, added = summarise(u, delta, A, B, None, bias, *constants, False)  # type: ignore[call-arg]
    return _run_segment(
        split, initial_state, (decay, _propagate_nan(split, added, u, B)), run, state_gradient, delta, A, C, z, bias
    )


def split_ssd(
    split: Split, run: Run, start: Tensor, x: Tensor, step: Tensor, log_decay: Tensor, B: Tensor, C: Tensor,
    pending: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`run`, an SSD of these tensors, on this segment. `start` and the returned state are the whole row's.

    `pending`, (batch, heads, p, n), is a write that `run` adds to its incoming state, as Mamba-3's does.
    """
    first, last = split.outer_documents()
    with torch.no_grad():
        # Both are (batch, length, heads): the decay up to and including each token, and the decay after it.
        sums = log_decay.cumsum(1), pad(log_decay[:, 1:].flip(1).cumsum(1).flip(1), (0, 0, 0, 1))
        decay_from_start, decay_to_end = (total.masked_fill(total < NEGLIGIBLE, -torch.inf).exp() for total in sums)
        decay_from_start = only(first, decay_from_start)
        decay = decay_from_start[:, -1, :, None, None]
        added = _sum_of_writes(x, only(last, step * decay_to_end), B, last)
        if pending is not None:
            added = added + decay * only(None if first is None else first[:, -1], pending)
    return _run_segment(
        split, start, (decay, _propagate_nan(split, added, x, B)), run, _sum_of_writes, decay_from_start, C, first
    )


@torch.no_grad()
def _propagate_nan(split: Split, added: Tensor, *written: Tensor) -> Tensor:
    """`added`, with NaN in each row whose last document wrote a value that is not finite.

    A summary skips tokens that have decayed away, so it would hide a NaN that the unsplit recurrence carries on.
    """
    sums = only(split.outer_documents()[1], sum(map(token_sums, written)))
    return added.where(sums.isfinite().all(1).view(-1, *[1] * (added.dim() - 1)), torch.nan)


def _sum_of_writes(x: Tensor, weight: Tensor, B: Tensor, keep: Tensor | None) -> Tensor:
    """Σ weight·x·Bᵀ over the tokens in `keep`, or over all: (batch, heads, p, n). Elsewhere `weight` must be 0."""
    (batch, length, heads, p), (groups, n) = x.shape, B.shape[2:]
    total = weight.new_zeros(batch, groups, heads // groups * p, n)
    for first in range(0, length, SLICE):
        own, scale, shared = (tensor[:, first : first + SLICE] for tensor in (x, weight, B))
        if scale.is_cpu and not scale.any():  # on a GPU this test would cost a synchronisation
            continue
        if keep is not None:
            own, shared = (only(keep[:, first : first + SLICE], tensor) for tensor in (own, shared))
        weighted = (own * scale[..., None]).to(x.dtype).reshape(*shared.shape[:3], -1)
        for row, group in itertools.product(range(batch), range(groups)):
            pair = weighted[row, :, group].T, shared[row, :, group].to(x.dtype)
            matmul_into(total[row, group], *pair, accumulate=True)
    return total.view(batch, heads, p, n)


def _run_segment(
    split: Split, start: Tensor, summary: tuple[Tensor, Tensor], run: Run, state_gradient: Callable[..., Tensor],
    *inputs: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Runs the recurrence once, from its true incoming state. Returns y and the state at the end of the whole row.

    That is cheaper than `Split.chain`, since `summary`, the segment's (decay, added), needs no gradient. Backward
    exchanges summaries of its own: `state_gradient(dy, *inputs)` is the gradient that y sends to the incoming state.
    """
    decays, added = split.gather(*summary)
    states = fold(start.detach(), decays, added, unbroken=split.unbroken())
    y, end = run(states[split.index].clone())
    return _ExchangeStates.apply(y, end, start, states[-1].clone(), split, state_gradient, decays.clone(), *inputs)  # type: ignore[no-any-return,no-untyped-call]


class _ExchangeStates(torch.autograd.Function):
    """Forward returns the row's final state in place of this segment's.

    Backward gives this segment's last state the gradient that all later segments, and the final state, send to it.
    """

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, end: Tensor, start: Tensor, final: Tensor, split: Split, state_gradient: Any, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.split, ctx.state_gradient = split, state_gradient
        ctx.save_for_backward(*inputs)
        return y, final

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        split, (decays, *inputs) = ctx.split, ctx.saved_tensors
        # The final state's gradient is the sum of every rank's. The initial state's goes to the first rank alone.
        from_outputs, dfinals = split.gather(ctx.state_gradient(dy, *inputs), dfinal, spare_too=True)
        unbroken = None if split.reset is None else split.unbroken().flip(0)
        gradients = fold(dfinals.sum(0), decays.flip(0), from_outputs[: len(decays)].flip(0), unbroken=unbroken).flip(0)
        dend = torch.zeros_like(gradients[0]) if split.spare else gradients[split.index + 1]
        dstart = gradients[0] if split.group.rank == 0 else torch.zeros_like(gradients[0])
        return dy, dend, dstart, *[None] * (4 + len(inputs))


def split_phase(split: Split, start: Tensor, rate: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """The phase that enters this segment and the one that ends the row. As in `rotate`, the sums are in float64."""
    rate, step = (only(split.outer_documents()[1], x) for x in (rate, step))
    angle = step.double().mT @ rate.double()
    incoming, final = split.chain(start, angle.new_ones(len(angle), 1, 1), angle)
    return within_half_turn(incoming).to(step.dtype), within_half_turn(final).to(step.dtype)


def split_delta_rule(
    split: Split, run: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], v: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    """`run(v, state)`, a delta rule, on this segment. The states are the whole row's, (batch, heads, K, V).

    The state gets K more columns, which start as the identity and are given no values. They end as the matrix that the
    segment multiplies a state by, and their outputs are what each query would read of the incoming state.
    """
    batch, heads, K, V = start.shape
    identity = torch.eye(K, dtype=compute_dtype(v, start), device=v.device)
    o, end = run(pad(v, (0, K)), pad(identity, (V, 0)).expand(batch, heads, K, V + K))
    (o, reads), (added, decay) = o.split([V, K], -1), end.split([V, K], -1)
    incoming, final = split.chain(start, decay, added, torch.matmul)
    return add_incoming(split, o, reads, incoming), final


def add_incoming(split: Split, o: Tensor, reads: Tensor, incoming: Tensor) -> Tensor:
    """Outputs from a zero state, plus what `reads`, (batch, length, heads, K), find in the incoming state."""
    first = split.outer_documents()[0]
    carried = only(first, reads).to(o.dtype).transpose(1, 2) @ incoming.to(o.dtype)
    return torch.add(o, only(first, carried.transpose(1, 2))).to(o.dtype)
