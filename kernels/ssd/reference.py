"""SSD in plain PyTorch: attention-like matmuls inside a chunk, and the recurrence between chunks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import bounded_rates
from ..runtime.isolation import isolate, only

CHUNK = 64


def decay_matrix(log_decay: Tensor) -> Tensor:
    """(..., q) -> (..., q, q): the product of the decays of steps j + 1 to i at [i, j], and 0 above the diagonal.

    Each entry is summed on its own. A difference of running sums would lose small steps after a huge one.
    """
    size = log_decay.shape[-1]
    lower = torch.ones(size, size, dtype=torch.bool, device=log_decay.device).tril()
    sums = torch.where(lower.tril(-1), log_decay[..., None], 0).cumsum(-2)
    return sums.exp().where(lower, 0)


def ssd(
    x: Tensor, step: Tensor, A: Tensor | None, B: Tensor, C: Tensor, D: Tensor | None, initial_state: Tensor | None,
    log_decay: Tensor | None, own_step: Tensor | None, reset: Tensor | None, mask: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Arguments as in a backend's `forward`, with `mask` for `keep`. Computes in the dtype of `step`."""

    def run(x: Tensor, step: Tensor, B: Tensor, C: Tensor, log_decay: Any, own_step: Any, start: Any) -> Any:
        return _by_chunks(x, step, A, B, C, D, start, log_decay, own_step, reset)

    x, B, C = (only(mask, tensor) for tensor in (x, B, C))
    if reset is None:
        y, state = run(x, step, B, C, log_decay, own_step, initial_state)
    else:
        log_decay = None if log_decay is None else bounded_rates(log_decay)  # −∞ is a valid one, and must not taint
        y, state = isolate(run, (x, step, B, C, log_decay, own_step), initial_state, reset, mask)
    return only(mask, y), state


def _by_chunks(
    x: Tensor,
    step: Tensor,
    A: Tensor | None,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial_state: Tensor | None,
    log_decay: Tensor | None,
    own_step: Tensor | None,
    reset: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch, length, heads, head_size = x.shape
    groups, state_size = B.shape[2:]
    size = max(1, min(CHUNK, length))
    count = max(1, -(-length // size))

    def in_chunks(tensor: Tensor) -> Tensor:
        padding = (0, 0) * (tensor.dim() - 2) + (0, count * size - length)
        return torch.unflatten(F.pad(tensor.to(step.dtype), padding), 1, (count, size))

    log_decay = step * A if log_decay is None else log_decay  # type: ignore[operator]
    if reset is not None:
        log_decay = log_decay.masked_fill(reset[..., None], -torch.inf)
    # Letters: batch, chunk, steps i and j, group, head within the group, p channel of the head, n state index.
    by_group = (groups, heads // groups)
    log_decay = in_chunks(log_decay).unflatten(3, by_group).movedim(2, -1)  # b c g h i
    written = in_chunks(x * step[..., None]).unflatten(3, by_group)  # b c j g h p
    B, C = in_chunks(B), in_chunks(C)
    within, since_start = decay_matrix(log_decay), log_decay.cumsum(-1).exp()

    added = torch.einsum("bcjghp,bcjgn->bcghpn", written * within[..., -1, :].movedim(-1, 2)[..., None], B)
    state = step.new_zeros(batch, heads, head_size, state_size) if initial_state is None else initial_state
    state = state.unflatten(1, by_group)
    entering = []
    for decay, addition in zip(since_start[..., -1].unbind(1), added.unbind(1), strict=True):
        entering.append(state)
        state = decay[..., None, None] * state + addition

    similarity = torch.einsum("bcign,bcjgn->bcgij", C, B)
    mixing = (within if own_step is None else within.tril(-1)) * similarity[:, :, :, None]
    carried = torch.einsum("bcign,bcghpn->bcighp", C, torch.stack(entering, 1))
    y = torch.einsum("bcghij,bcjghp->bcighp", mixing, written) + carried * since_start.movedim(-1, 2)[..., None]
    if own_step is not None:
        own = similarity.diagonal(dim1=-2, dim2=-1).mT[..., None, None]
        y = y + own * in_chunks(x * own_step[..., None]).unflatten(3, by_group)
    y = y.flatten(3, 4).flatten(1, 2)[:, :length]
    if D is not None:
        y = y + D * x
    return y.to(x.dtype), state.flatten(1, 2)
