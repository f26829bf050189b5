"""The hand-written recurrences as a mixer calls them: its context supplies resets, padding and split rows.

Shapes are those of the kernels. Each function takes the state of the whole row, or None for zeros if the rows
are not split, and returns the next state.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.delta import gated_delta_rule
from ...kernels.rotary import rotate
from ...kernels.runtime import bounded_rates
from ...kernels.scan import selective_scan
from ...kernels.ssd.op import general_ssd, ssd
from .mixer import Context
from .segments import split_delta_rule, split_phase, split_scan, split_ssd


def run_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, state: Tensor | None,
    context: Context, *, bias: Tensor | None, ratio: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`selective_scan` with Δ = ratio·softplus(delta + bias)."""
    scan: Any = partial(split_scan, context.split) if context.split else selective_scan
    options = dict(delta_bias=bias, delta_softplus=True, delta_ratio=ratio, reset=context.reset, mask=context.mask)
    return scan(u, delta, A, B, C, D, z, initial_state=state, **options)  # type: ignore[no-any-return]


def run_ssd(
    x: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, state: Tensor | None, context: Context
) -> tuple[Tensor, Tensor]:
    """`ssd` with Δ = step."""

    def run(start: Tensor | None) -> tuple[Tensor, Tensor]:
        return ssd(x, step, A, B, C, D, initial_state=start, reset=context.reset, mask=context.mask)

    if context.split and state is not None:
        return split_ssd(context.split, run, state, x, step, step * bounded_rates(A), B, C)
    return run(state)


def run_general_ssd(
    x: Tensor, log_decay: Tensor, step: Tensor, own_step: Tensor, B: Tensor, C: Tensor, D: Tensor, state: Tensor,
    pending: tuple[Tensor, Tensor], context: Context,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`general_ssd` from state + v·kᵀ, where `pending` is v, (batch, heads, p), and k, (batch, heads, n)."""
    (v, k), reset, mask = pending, context.reset, context.mask

    def run(start: Tensor) -> tuple[Tensor, Tensor]:
        incoming = None if context.fresh else torch.addcmul(start, v[..., None], k[:, :, None])
        return general_ssd(x, log_decay, step, own_step, B, C, D, initial_state=incoming, reset=reset, mask=mask)

    if context.split:
        return split_ssd(context.split, run, state, x, step, log_decay, B, C, v[..., None] * k[:, :, None])
    return run(state)


def run_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None, context: Context
) -> tuple[Tensor, Tensor]:
    """`gated_delta_rule`."""

    def run(v: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor]:
        return gated_delta_rule(q, k, v, log_decay, beta, initial_state=start, reset=context.reset, mask=context.mask)

    return split_delta_rule(context.split, run, v, state) if context.split and state is not None else run(v, state)


def run_rotation(
    B: Tensor, C: Tensor, B_bias: Tensor, C_bias: Tensor, rate: Tensor, step: Tensor, phase: Tensor, context: Context
) -> tuple[Tensor, Tensor, Tensor]:
    """Mamba-3's `rotate`: the rotated keys and queries, and the phase after the row's last token."""
    final = None
    if context.split:
        phase, final = split_phase(context.split, phase, rate, step)
    k, q, phase = rotate(B, C, B_bias, C_bias, rate, step, initial_phase=phase, reset=context.reset)
    return k, q, phase if final is None else final


def previous_and_last(values: Tensor, before: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """The real token before `values`, (batch, length, heads, width), and the last real token of the row.

    `before`, (batch, heads, width), is the previous call's last token. The last token is returned as a copy, so that
    a state which holds it does not keep all of `values` alive.
    """
    if context.split:
        previous, last = context.split.halo(values, before[:, None])
        return previous[:, 0], last[:, 0]
    if (mask := context.mask) is None:
        return before, values[:, -1].to(torch.promote_types(values.dtype, before.dtype), copy=True)
    last_index = torch.arange(mask.shape[1], device=mask.device).where(mask, 0).amax(1)
    last = values[torch.arange(len(mask), device=mask.device), last_index]
    return before, last.where(mask.any(1)[:, None, None], before)
