"""The recurrences on a segment of a split row. Each is affine in the state that enters, so no rank waits for a pass."""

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

FORGOTTEN = -30.0  # a log decay that leaves far less than float32 resolves
SLICE = 2048  # tokens whose writes are weighted at one time

Run = Callable[[Tensor], tuple[Tensor, Tensor]]  # the state that enters -> y and the state that leaves


def split_scan(
    split: Split, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, *,
    initial_state: Tensor, **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`selective_scan` from and to the states of the whole row."""
    bias, constants = options["delta_bias"], [options[name] for name in ("reset", "delta_softplus", "delta_ratio")]

    def run(start: Tensor) -> tuple[Tensor, Tensor]:
        return selective_scan(u, delta, A, B, C, D, z, initial_state=start, **options)

    def pull_back(*inputs: Any) -> Tensor:
        return summarise(*inputs, *constants, True)[1]  # type: ignore[call-arg]

    decay, added = summarise(u, delta, A, B, None, bias, *constants, False)  # type: ignore[call-arg]
    return _relay(split, initial_state, (decay, _tainted(split, added, u, B)), run, pull_back, delta, A, C, z, bias)


def split_ssd(
    split: Split, run: Run, start: Tensor, x: Tensor, step: Tensor, log_decay: Tensor, B: Tensor, C: Tensor,
    pending: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`run`, an SSD of these tensors, from and to the states of the whole row. It adds `pending` to its first state."""
    first, last = split.outer_documents()
    with torch.no_grad():
        since, until = log_decay.cumsum(1), pad(log_decay[:, 1:].flip(1).cumsum(1).flip(1), (0, 0, 0, 1))
        since, until = (total.masked_fill(total < FORGOTTEN, -torch.inf).exp() for total in (since, until))
        since = only(first, since)
        decay, added = since[:, -1, :, None, None], _written(x, only(last, step * until), B, last)
        if pending is not None:
            added = added + decay * only(None if first is None else first[:, -1], pending)
    return _relay(split, start, (decay, _tainted(split, added, x, B)), run, _written, since, C, first)


@torch.no_grad()
def _tainted(split: Split, added: Tensor, *written: Tensor) -> Tensor:
    """`added`, with NaN in the rows whose last document wrote one: a summary skips the tokens that have decayed."""
    sums = only(split.outer_documents()[1], sum(map(token_sums, written)))
    return added.where(sums.isfinite().all(1).view(-1, *[1] * (added.dim() - 1)), torch.nan)


def _written(x: Tensor, weight: Tensor, B: Tensor, keep: Tensor | None) -> Tensor:
    """Σ weight·x·Bᵀ over the tokens in `keep`, or over all: (batch, heads, p, n). Elsewhere `weight` must be 0."""
    (batch, length, heads, p), (groups, n) = x.shape, B.shape[2:]
    total = weight.new_zeros(batch, groups, heads // groups * p, n)
    for first in range(0, length, SLICE):
        own, scale, shared = (tensor[:, first : first + SLICE] for tensor in (x, weight, B))
        if scale.is_cpu and not scale.any():  # a GPU would have to stop to be asked
            continue
        if keep is not None:
            own, shared = (only(keep[:, first : first + SLICE], tensor) for tensor in (own, shared))
        weighted = (own * scale[..., None]).to(x.dtype).reshape(*shared.shape[:3], -1)
        for row, group in itertools.product(range(batch), range(groups)):
            pair = weighted[row, :, group].T, shared[row, :, group].to(x.dtype)
            matmul_into(total[row, group], *pair, accumulate=True)
    return total.view(batch, heads, p, n)


def _relay(
    split: Split, start: Tensor, summary: tuple[Tensor, Tensor], run: Run, pull_back: Callable[..., Tensor],
    *inputs: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`Split.chain` at less cost: summaries with no gradient come first each way, and the recurrence runs once.

    `summary` is the segment's (decay, added). `pull_back(dy, *inputs)` is the gradient that y sends to its first state.
    """
    decays, added = split.gather(*summary)
    states = fold(start.detach(), decays, added, unbroken=split.unbroken())
    y, end = run(states[split.index].clone())
    return _Join.apply(y, end, start, states[-1].clone(), split, pull_back, decays.clone(), *inputs)  # type: ignore[no-any-return,no-untyped-call]


class _Join(torch.autograd.Function):
    """Swaps a segment's last state for the row's. Backward hands the former all that later segments make of it."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, end: Tensor, start: Tensor, final: Tensor, split: Split, pull_back: Any, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.split, ctx.pull_back = split, pull_back
        ctx.save_for_backward(*inputs)
        return y, final

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        split, (decays, *inputs) = ctx.split, ctx.saved_tensors
        # Each rank has a part of the gradient of the row's last state, and the first rank gets all of its first.
        sent_back, dfinals = split.gather(ctx.pull_back(dy, *inputs), dfinal, spare_too=True)
        unbroken = None if split.reset is None else split.unbroken().flip(0)
        gradients = fold(dfinals.sum(0), decays.flip(0), sent_back[: len(decays)].flip(0), unbroken=unbroken).flip(0)
        dend = torch.zeros_like(gradients[0]) if split.spare else gradients[split.index + 1]
        dstart = gradients[0] if split.group.rank == 0 else torch.zeros_like(gradients[0])
        return dy, dend, dstart, *[None] * (4 + len(inputs))


def split_phase(split: Split, start: Tensor, rate: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """The phase that enters this segment and the one that ends the row. As in `rotate`, the sums are in float64."""
    rate, step = (only(split.outer_documents()[1], x) for x in (rate, step))
    turned = step.double().mT @ rate.double()
    entering, final = split.chain(start, turned.new_ones(len(turned), 1, 1), turned)
    return within_half_turn(entering).to(step.dtype), within_half_turn(final).to(step.dtype)


def split_delta_rule(
    split: Split, run: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], v: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    """`run(v, state)`, a delta rule on this segment, from and to the states of the whole row, (batch, heads, K, V).

    The state gets K more columns, which start as the identity and are given no values. They end as the matrix that the
    segment multiplies a state by, and their outputs are what each query would read of the state that enters.
    """
    batch, heads, K, V = start.shape
    identity = torch.eye(K, dtype=compute_dtype(v, start), device=v.device)
    o, end = run(pad(v, (0, K)), pad(identity, (V, 0)).expand(batch, heads, K, V + K))
    (o, reads), (added, decay) = o.split([V, K], -1), end.split([V, K], -1)
    entering, final = split.chain(start, decay, added, torch.matmul)
    return add_entering(split, o, reads, entering), final


def add_entering(split: Split, o: Tensor, reads: Tensor, entering: Tensor) -> Tensor:
    """Outputs from a zero state, plus what `reads`, (batch, length, heads, K), find in the state that entered."""
    first = split.outer_documents()[0]
    carried = only(first, reads).to(o.dtype).transpose(1, 2) @ entering.to(o.dtype)
    return torch.add(o, only(first, carried.transpose(1, 2))).to(o.dtype)
