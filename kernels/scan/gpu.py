"""The selective scan on a GPU. `op.py` states the contract and `gpu_kernels.py` the layouts.

Where batch × channels cannot fill the device, the sequence is cut into segments that run side by side: one pass
summarises each, `carry` finds the state that enters each, and the main pass starts from those.
"""

from typing import Any

import torch
from torch import Tensor

from ..runtime.gpu import (
    LOG2E,
    block_for,
    carry,
    cdiv,
    dense,
    launch,
    multiprocessors,
    segment_length,
    sequence,
    strided,
)
from ..runtime.tuning import tuned
from . import gpu_kernels as kernels
from .op import is_one_step

STEPS: int = kernels.STEPS.value
LANES: int = kernels.LANES.value
WARPS_WANTED = 16  # per multiprocessor
EVERY: int = kernels.EVERY.value
_PIECES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}  # bfloat16 numbers that match the type's precision


def checkpoint_shape(batch: int, length: int, channels: int, n: int) -> tuple[int, ...]:
    return batch, (length + EVERY * STEPS - 1) // (EVERY * STEPS), n, channels


def forward(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, initial_state: Tensor | None, reset: Tensor | None, mask: Tensor | None,
    softplus: bool, ratio: float, save: bool, keep: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    mask = mask if keep is None else keep
    (batch, length, channels), (groups, n) = u.shape, B.shape[2:]
    y = u.new_empty(u.shape)
    checkpoints = u.new_empty(checkpoint_shape(batch, length, channels, n) if save else 0, dtype=torch.float32)
    if is_one_step(length, n, save):
        state, states = checkpoints.new_empty(batch, channels, n), block_for(n, 16)
        launch(
            kernels.one_step, batch * groups * cdiv(channels // groups, 1024 // states), u.device,
            *map(strided, (u, z, delta)), dense(delta_bias), *map(strided, (A, B, C)), dense(D),
            *map(strided, (initial_state, reset, mask)), ratio, y, state,
            WIDTH=channels, GROUPS=groups, N=n, SOFTPLUS=softplus, CHANNELS=1024 // states, STATES=states, num_warps=4,
        )  # fmt: skip
        return y, state, checkpoints

    plan, x = _Plan(delta, A, B, C, delta_bias, reset, mask, softplus, ratio), sequence(u)
    carried = plan.entering(x, None, initial_state, reverse=False)
    plan.run(
        kernels.forward, x, sequence(z), *plan.shared, dense(D), carried, sequence(y), checkpoints if save else None
    )
    return y, _copy(carried[:, -1].mT), checkpoints


def backward(
    dy: Tensor, dstate: Tensor, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    z: Tensor | None, delta_bias: Tensor | None, initial_state: Tensor | None, reset: Tensor | None,
    mask: Tensor | None, softplus: bool, ratio: float, checkpoints: Tensor, keep: Tensor | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    mask = mask if keep is None else keep
    (batch, length, channels), (groups, n) = u.shape, B.shape[2:]
    plan = _Plan(delta, A, B, C, delta_bias, reset, mask, softplus, ratio)
    upstream, gate = sequence(dy), sequence(z)
    carried = plan.entering(upstream, gate, dstate, reverse=True)
    du, ddelta, dz = (None if tensor is None else tensor.new_empty(u.shape) for tensor in (u, delta, z))
    pieces, tiles = max(_PIECES[B.dtype], _PIECES[C.dtype]), cdiv(length, STEPS)
    rebuilt = carried.new_empty(batch, plan.segments, min(EVERY, tiles) - 1, n, channels)
    # Where their terms are rounded to bfloat16, so are the partial sums.
    dBC = (B if pieces == 1 else carried).new_empty(batch, groups, plan.blocks, tiles, n, 2, STEPS)
    dparameters = carried.new_empty(batch * plan.segments, n + 2, channels)
    plan.run(
        kernels.backward, upstream, sequence(u), gate, *plan.shared, dense(D), checkpoints.contiguous(), rebuilt,
        carried, *map(sequence, (du, ddelta, dz)), dBC, dparameters, PIECES=pieces, num_stages=2,
    )  # fmt: skip
    halves = dBC.sum(2, dtype=torch.float32).unbind(4)
    dB, dC = (_copy(half.permute(0, 2, 4, 1, 3)).flatten(1, 2)[:, :length] for half in halves)
    sums = dparameters.sum(0)
    dD, dbias = (None if tensor is None else _copy(sums[n + i]) for i, tensor in enumerate((D, delta_bias)))
    dinitial = None if initial_state is None else _copy(carried[:, 0].mT)
    return du, ddelta, _copy(sums[:n].T), dB, dC, dD, dz, dbias, dinitial


def summarise(
    source: Tensor, delta: Tensor, A: Tensor, B: Tensor, z: Tensor | None, delta_bias: Tensor | None,
    reset: Tensor | None, softplus: bool, ratio: float, reverse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Only the document at the end whose state is wanted counts. The others are taken for padding."""
    mask = None
    if reset is not None:
        documents = reset.cumsum(1)
        mask = documents == (0 if reverse else documents[:, -1:])
    plan = _Plan(delta, A, B, B, delta_bias, reset, mask, softplus, ratio)
    added, decays = plan.summaries(sequence(source), sequence(z), reverse)
    return decays.prod(1).mT, carry(added, decays, torch.zeros_like(added[:, 0]), reverse)[1].mT


class _Plan:
    """How one call is divided among programs, and the arguments that all its kernels take."""

    def __init__(
        self, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, bias: Tensor | None, reset: Tensor | None,
        mask: Tensor | None, softplus: bool, ratio: float,
    ) -> None:  # fmt: skip
        (batch, length, channels), (groups, n) = delta.shape, B.shape[2:]
        self.device, self.blocks = delta.device, cdiv(channels // groups, LANES)
        across = batch * groups * self.blocks
        wanted = tuned("scan warps wanted", delta, WARPS_WANTED) * multiprocessors(self.device)
        span = segment_length(length, across, wanted, EVERY * STEPS)
        self.segments = cdiv(length, span)
        self.programs, self.sizes = across * self.segments, (length, span, LANES)
        self.constants = {"WIDTH": channels, "GROUPS": groups, "N": n, "SOFTPLUS": softplus, "MASKED": mask is not None}
        self.state_shape = batch, self.segments, n, channels

        rates = torch.mul(A.T.float(), LOG2E.value, out=A.new_empty((n, channels), dtype=torch.float32))
        table = rates.new_empty(batch * groups * cdiv(length, STEPS), n + 1, 2, STEPS)
        launch(
            kernels.pack, len(table), self.device, *map(strided, (B, C, reset, mask)), ratio, table, length,
            GROUPS=groups, N=n, num_warps=1,
        )  # fmt: skip
        self.shared = sequence(delta), dense(bias), rates, table

    def run(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        launch(kernel, self.programs, self.device, *arguments, *self.sizes, **self.constants, **constants, num_warps=1)

    def entering(self, source: Any, gate: Any, state: Tensor | None, reverse: bool) -> Tensor:
        """A new (batch, segments, n, channels) tensor: the state, or its gradient, with which each segment begins."""
        batch, _, n, channels = self.state_shape
        start = torch.empty(batch, n, channels, dtype=torch.float32, device=self.device)
        start = start.zero_() if state is None else start.copy_(state.mT)
        if self.segments == 1:
            return start[:, None]
        return carry(*self.summaries(source, gate, reverse), start, reverse)[0]

    def summaries(self, source: Any, gate: Any, reverse: bool) -> tuple[Tensor, Tensor]:
        added, decays = (torch.empty(self.state_shape, dtype=torch.float32, device=self.device) for _ in range(2))
        self.run(kernels.summarise, source, gate, *self.shared, added, decays, REVERSE=reverse)
        return added, decays


def _copy(tensor: Tensor) -> Tensor:
    """The results of an op must not share memory."""
    return tensor.clone(memory_format=torch.contiguous_format)
