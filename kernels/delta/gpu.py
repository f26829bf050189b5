"""The gated delta rule on a GPU. `op.py` states the contract and `gpu_kernels.py` the maths.

All chunks are inverted side by side. One sweep, with the state on chip, finds the errors and each chunk's state, from
which all chunks are read out side by side. Nothing is kept for backward, which sweeps forward again and then back.
"""

from typing import Any

import torch
from torch import Tensor

from ..runtime.gpu import block_for, cdiv, launch, operand_bytes, sequence, strided
from ..ssd.gpu import tabulate_decays
from . import gpu_kernels as kernels

CHUNK = {2: 32, 4: 16}  # steps, by the bytes in an element


def saved_shapes(batch: int, length: int, heads: int, K: int, V: int) -> list[tuple[int, ...]]:
    return [(0,), (0,)]


def forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial_state: Tensor | None, scale: float,
    save: bool, keep: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    o, plan = v.new_empty(v.shape), _Plan(q, k, v, scale, keep)
    if v.shape[1] == 1 and keep is None:
        state = beta.new_empty(plan.state_shape)
        tensors = (*plan.readers, sequence(v), log_decay, beta, initial_state, o, state)
        launch(kernels.one_step, plan.columns, v.device, *tensors, scale, **plan.sizes, **plan.tiles, num_warps=4)
    else:
        plan.prepare(log_decay, beta)
        errors, states, state = plan.sweep(v, initial_state)
        launch(
            kernels.read_out, plan.table.shape[:3].numel() * cdiv(v.shape[3], plan.chunk), v.device, plan.readers[0],
            sequence(errors), keep, plan.table, plan.squares, states, strided(o), scale, plan.length,
            **plan.constants | {"num_stages": 1},
        )  # fmt: skip
    return o, state, beta.new_empty(0), beta.new_empty(0)


def backward(
    do: Tensor, dstate: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor,
    initial_state: Tensor | None, scale: float, *saved: Tensor, keep: Tensor | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    plan, (batch, length, heads, _), K = _Plan(q, k, v, scale, keep), v.shape, k.shape[3]
    plan.prepare(log_decay, beta)
    do, chunks = do.to(plan.dtype), cdiv(length, plan.chunk)
    errors, states, _ = plan.sweep(v, initial_state)
    dv, dstates, dinitial = plan.sweep(do, dstate.contiguous(), reverse=True)

    blocks, programs = cdiv(K, plan.constants["BLOCK"]), batch * heads * chunks
    dq, dk = (beta.new_empty(batch, length, heads, K) for _ in range(2))
    dtiming = beta.new_empty(1 + blocks, batch, heads, 2, chunks * plan.chunk)
    sources = (*plan.readers, *map(sequence, (do, dv, errors)), keep, plan.table)
    results = strided(dq), strided(dk)
    launch(
        kernels.within_chunk, programs, v.device, *sources, *results, strided(dtiming[0]), scale, length,
        **plan.constants,
    )  # fmt: skip
    launch(
        kernels.through_states, programs * blocks, v.device, *sources, states, dstates, *results, strided(dtiming[1:]),
        scale, length, **plan.constants,
    )  # fmt: skip
    dbeta, dlog_decay = dtiming.sum(0)[..., :length].permute(2, 0, 3, 1)
    dq, dk = (x.unflatten(2, (k.shape[2], -1)).sum(3) for x in (dq, dk))
    return dq, dk, dv, dlog_decay, dbeta, None if initial_state is None else dinitial


class _Plan:
    """One call's sizes.

    Matmuls are in bfloat16 if all inputs are and the card has it, else in float32: a state can overflow float16.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, keep: Tensor | None) -> None:
        (batch, self.length, heads, V), K = v.shape, k.shape[3]
        is_narrow = q.dtype == k.dtype == v.dtype == torch.bfloat16 and operand_bytes(v) == 2
        self.dtype = torch.bfloat16 if is_narrow else torch.float32
        self.readers, self.scale = (sequence(q.to(self.dtype)), sequence(k.to(self.dtype))), scale
        self.keep = keep
        self.state_shape, self.chunk = (batch, heads, K, V), CHUNK[self.dtype.itemsize]
        self.sizes = {"HEADS": heads, "SHARING": heads // k.shape[2], "K": K, "V": V}
        self.tiles = {"BLOCK_K": block_for(K, 16), "BLOCK_V": block_for(V, 16, self.chunk)}
        self.columns = batch * heads * cdiv(V, self.tiles["BLOCK_V"])
        self.constants: dict[str, Any] = self.sizes | {
            "Q": self.chunk,
            "BLOCK": self.chunk,
            "num_warps": 4,
            "num_stages": 2,
        }

    def prepare(self, log_decay: Tensor, beta: Tensor) -> None:
        self.table = tabulate_decays(beta, None, log_decay, None, self.chunk)
        self.squares = beta.new_empty(*self.table.shape[:3], 2, self.chunk, self.chunk)
        tensors = (*self.readers, self.keep, self.table, self.squares)
        launch(
            kernels.invert,
            self.table.shape[:3].numel(),
            beta.device,
            *tensors,
            self.scale,
            self.length,
            **self.constants,
        )

    def sweep(self, x: Tensor, start: Tensor | None, reverse: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """The errors or dv, each chunk's state, and the last state."""
        x, (batch, *state) = x.to(self.dtype), self.state_shape
        results = (
            x.new_empty(x.shape),
            x.new_empty(batch, self.table.shape[2], *state),
            self.table.new_empty(batch, *state),
        )
        launch(
            kernels.sweep_delta, self.columns, x.device, *self.readers, sequence(x), self.keep, self.table,
            self.squares, start, *results, self.scale, self.length, **self.sizes, **self.tiles, Q=self.chunk,
            REVERSE=reverse, num_warps=8, num_stages=1,
        )  # fmt: skip
        return results
