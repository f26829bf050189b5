"""SSD on a GPU. `op.py` states the contract and `gpu_kernels.py` the maths.

Forward is one fused sweep that keeps the state on chip. Where batch × heads cannot fill the device, the sequence is
cut into segments as in the scan. Backward rebuilds each chunk's state from the checkpoints, sweeps back for dx and
the state's gradient, and then takes all chunks side by side for the other gradients.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ..runtime.gpu import (
    block_for,
    capability,
    carry,
    cdiv,
    launch,
    multiprocessors,
    operand_bytes,
    segment_length,
    sequence,
    strided,
)
from ..runtime.tuning import tuned
from . import gpu_kernels as kernels

CHECKPOINT_EVERY = 256  # steps
PROGRAMS_WANTED = 4  # per multiprocessor


class Tiles(NamedTuple):
    """The largest blocks of a kernel."""

    p: int
    n: int
    warps: int
    stages: int = 2


class Config(NamedTuple):
    chunk: int
    sweep: Tiles
    within: Tiles
    across: Tiles


# By the bytes in an operand, and whether the GPU is a Hopper, whose matmuls need fewer registers.
CONFIGS = {
    (2, True): Config(64, sweep=Tiles(64, 128, 4), within=Tiles(64, 64, 4), across=Tiles(64, 64, 8)),
    (2, False): Config(64, sweep=Tiles(32, 128, 8), within=Tiles(32, 32, 4), across=Tiles(64, 32, 8)),
    (4, True): Config(32, sweep=Tiles(64, 32, 4, stages=1), within=Tiles(16, 16, 4), across=Tiles(16, 32, 4)),
    (4, False): Config(32, sweep=Tiles(64, 16, 8), within=Tiles(16, 16, 4), across=Tiles(16, 32, 4)),
}
# Where the flags of `keep` would not fit in the registers beside those tiles.
SMALLER: dict[tuple[int, bool], dict[str, Any]] = {(4, True): {"sweep": Tiles(64, 16, 4, stages=1)}}


def checkpoint_shape(batch: int, length: int, heads: int, p: int, n: int) -> tuple[int, ...]:
    return batch, (length + CHECKPOINT_EVERY - 1) // CHECKPOINT_EVERY, heads, p, n


def forward(
    x: Tensor, step: Tensor, A: Tensor | None, B: Tensor, C: Tensor, D: Tensor | None, initial_state: Tensor | None,
    log_decay: Tensor | None, own_step: None, reset: Tensor | None, save: bool, keep: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    plan = _Plan(x, step, A, log_decay, B, reset, keep)
    batch, length, heads, p = x.shape
    checkpoints = step.new_empty(checkpoint_shape(batch, length, heads, p, B.shape[3]) if save else 0)
    sources = sequence(x), sequence(B), sequence(C)
    every = CHECKPOINT_EVERY // plan.config.chunk
    y, state = plan.recur(sources, D, initial_state, checkpoints if save else None, every, reverse=False)
    return y, state, checkpoints


def backward(
    dy: Tensor, dstate: Tensor, x: Tensor, step: Tensor, A: Tensor | None, B: Tensor, C: Tensor, D: Tensor | None,
    initial_state: Tensor | None, log_decay: Tensor | None, own_step: None, reset: Tensor | None, checkpoints: Tensor,
    keep: Tensor | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    plan = _Plan(x, step, A, log_decay, B, reset, keep)
    (batch, length, heads, p), (groups, n), config = x.shape, B.shape[2:], plan.config
    sources = upstream, values, keys, queries = sequence(dy), sequence(x), sequence(B), sequence(C)
    states, dstates = (x.new_empty(batch, plan.chunks, heads, p, n) for _ in range(2))
    plan.sweep((values, keys, None), CHECKPOINT_EVERY, starts=checkpoints.contiguous(), states=states)
    dx, dinitial = plan.recur((upstream, queries, keys), D, dstate.contiguous(), dstates, every=1, reverse=True)

    # A program sums dB and dC over as many of a group's heads as still leaves the device enough programs.
    programs = batch * plan.chunks * groups
    team = cdiv(heads // groups, cdiv(plan.wanted, programs))
    runs, within, across = cdiv(heads // groups, team), plan.constants(config.within), plan.constants(config.across)
    blocks = cdiv(n, across["BLOCK_N"])
    dB, dC = (step.new_empty(2, runs, *B.shape) for _ in range(2))
    dtiming = step.new_empty(1 + blocks, batch, heads, 2, plan.chunks * config.chunk)
    dD = None if D is None else step.new_empty(batch * plan.chunks, heads, p)
    launch(
        kernels.within_chunks, programs * runs, x.device, *sources, keep, plan.table,
        *map(strided, (dB[0], dC[0], dtiming[0])), dD, length, team, **within,
    )  # fmt: skip
    launch(
        kernels.across_chunks, programs * runs * blocks, x.device, *sources, keep, plan.table, states, dstates,
        *map(strided, (dB[1], dC[1], dtiming[1:])), length, team, **across,
    )  # fmt: skip
    dscale, dlog = dtiming.sum(0)[..., :length].permute(2, 0, 3, 1)
    dstep, dA = (dscale, None) if A is None else (dscale + A * dlog, (step * dlog).sum((0, 1)))
    return (
        dx, dstep, dA, dB.sum((0, 1)), dC.sum((0, 1)), None if dD is None else dD.sum(0),
        None if initial_state is None else dinitial, dlog, None,
    )  # fmt: skip


def tabulate_decays(
    step: Tensor, A: Tensor | None, log_decay: Tensor | None, reset: Tensor | None, chunk: int
) -> Tensor:
    """The kernels' `table`, from A or else from `log_decay`."""
    batch, length, heads = step.shape
    table = step.new_empty(batch, heads, cdiv(length, chunk), kernels.FIELDS.value, chunk)
    launch(
        kernels.tabulate, batch * cdiv(length, chunk) * cdiv(heads, 8), step.device, step, A, log_decay, reset, table,
        length, HEADS=heads, Q=chunk, BLOCK=8, num_warps=4,
    )  # fmt: skip
    return table


class _Plan:
    """The sizes of one call, and its table of decays."""

    def __init__(
        self, x: Tensor, step: Tensor, A: Tensor | None, log_decay: Tensor | None, B: Tensor, reset: Tensor | None,
        keep: Tensor | None,
    ) -> None:  # fmt: skip
        kind = operand_bytes(x), capability(x.device) == 90
        usual = CONFIGS[kind] if keep is None else CONFIGS[kind]._replace(**SMALLER.get(kind, {}))
        tiles = (tuned(f"ssd {name}", x, getattr(usual, name)) for name in ("sweep", "within", "across"))
        self.config = Config(usual.chunk, *tiles)
        self.x, self.wanted = x, tuned("ssd programs wanted", x, PROGRAMS_WANTED) * multiprocessors(x.device)
        (batch, length, heads, p), (groups, n), chunk = x.shape, B.shape[2:], self.config.chunk
        self.sizes = {"HEADS": heads, "GROUPS": groups, "P": p, "N": n, "Q": chunk}
        self.chunks, self.tiles = cdiv(length, chunk), self.constants(self.config.sweep)
        self.blocks_n = cdiv(n, self.tiles["BLOCK_N"])
        self.across = batch * heads * cdiv(p, self.tiles["BLOCK_P"]) * self.blocks_n
        self.table, self.keep = tabulate_decays(step, A, log_decay, reset, chunk), keep

    def constants(self, tiles: Tiles) -> dict[str, Any]:
        blocks = {
            "BLOCK_P": block_for(self.sizes["P"], 16, tiles.p),
            "BLOCK_N": block_for(self.sizes["N"], 16, tiles.n),
        }
        return self.sizes | blocks | {"num_warps": tiles.warps, "num_stages": tiles.stages}

    def sweep(
        self, sources: tuple[Any, ...], span: int, *, every: int = 1, reverse: bool = False, **tensors: Tensor | None
    ) -> None:
        """Run `kernels.sweep` on segments of `span` steps. The tensors that are not named are None."""
        length = self.x.shape[1]
        optional = [tensors.get(name) for name in ("D", "starts", "y", "states", "ends", "totals")]
        launch(
            kernels.sweep, self.across * cdiv(length, span), self.x.device, *sources, self.keep, self.table,
            *optional, length, span // self.config.chunk, EVERY=every, REVERSE=reverse, **self.tiles,
        )  # fmt: skip

    def recur(
        self, sources: tuple[Any, ...], D: Tensor | None, initial: Tensor | None, states: Tensor | None, every: int,
        reverse: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """The outputs and the last state of the whole recurrence; fills `states`."""
        (batch, length, heads, p), n = self.x.shape, self.sizes["N"]
        span = segment_length(length, self.across, self.wanted, 2 * self.config.chunk)
        segments, ends = cdiv(length, span), None
        if segments == 1:
            starts = initial
            ends = final = self.table.new_empty(batch, heads, p, n)
        else:
            added, totals = (self.table.new_empty(batch, segments, heads, *rest) for rest in ((p, n), ()))
            self.sweep((*sources[:2], None), span, reverse=reverse, ends=added, totals=totals)
            starts, final = carry(added, totals, initial, reverse)
        y = (
            self.x.new_empty(self.x.shape)
            if self.blocks_n == 1
            else final.new_empty(batch, length, self.blocks_n, heads, p)
        )
        self.sweep(sources, span, every=every, reverse=reverse, D=D, starts=starts, y=y, states=states, ends=ends)
        return y if self.blocks_n == 1 else y.sum(2).to(self.x.dtype), final
