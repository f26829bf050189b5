"""The selective scan in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import compute_dtype
from ..runtime.isolation import only
from ..runtime.recompute import recomputed

CHUNK = 32  # steps whose states exist at one time


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    initial_state: Tensor | None,
    reset: Tensor | None,
    mask: Tensor | None,
    softplus: bool,
    ratio: float,
) -> tuple[Tensor, Tensor]:
    """B and C are (batch, length, groups, n); the rest is as in `op.selective_scan`."""
    dtype = compute_dtype(u, delta, A, B, C, D, z, delta_bias, initial_state)
    (batch, length, channels), (groups, n) = u.shape, B.shape[2:]
    x, step, B, C = (only(mask, tensor).to(dtype) for tensor in (u, delta, B, C))
    A = A.to(dtype)
    state = x.new_zeros(batch, channels, n) if initial_state is None else initial_state.to(dtype)
    if length == 0:
        return u.clone(), state.clone()

    if delta_bias is not None:
        step = step + delta_bias
    step = only(mask, ratio * (F.softplus(step, threshold=40) if softplus else step))

    # Channels go last, where torch vectorises: the state is (batch, groups, n, channels per group).
    per_group = (groups, channels // groups)
    A, state = A.unflatten(0, per_group).mT.contiguous(), state.unflatten(1, per_group).mT.contiguous()
    sequences = [step.unflatten(2, per_group), (step * x).unflatten(2, per_group), B, C]
    if reset is not None:
        sequences.append(reset)
    pieces = []
    for chunk in zip(*(sequence.split(CHUNK, dim=1) for sequence in sequences), strict=True):
        piece, state = recomputed(_scan_chunk, state, A, *chunk)
        pieces.append(piece)

    y = torch.cat(pieces, dim=1).flatten(2)
    if D is not None:
        y = y + D * x
    if z is not None:
        y = y * F.silu(only(mask, z).to(dtype))
    return only(mask, y).to(u.dtype), state.mT.flatten(1, 2).contiguous()


def summarise(
    source: Tensor, delta: Tensor, A: Tensor, B: Tensor, z: Tensor | None, delta_bias: Tensor | None,
    reset: Tensor | None, softplus: bool, ratio: float, reverse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The state is affine in the initial one, so both results are values or derivatives of a scan from zero."""
    start = A.new_zeros(len(source), *A.shape, dtype=compute_dtype(source, A), requires_grad=True)
    with torch.enable_grad():
        y, end = selective_scan(source, delta, A, B, B, None, z, delta_bias, start, reset, None, softplus, ratio)
    decay = torch.autograd.grad(end, start, torch.ones_like(end), retain_graph=reverse)[0]
    return decay, torch.autograd.grad(y, start, source)[0] if reverse else end.detach()


def _scan_chunk(
    state: Tensor, A: Tensor, step: Tensor, written: Tensor, B: Tensor, C: Tensor, reset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    decays = torch.exp(step[..., None, :] * A)  # (batch, steps, groups, n, channels per group)
    writes = written[..., None, :] * B[..., None]
    states = []
    for t, (decay, write) in enumerate(zip(decays.unbind(1), writes.unbind(1), strict=True)):
        if reset is not None:
            state = only(~reset[:, t], state)
        state = torch.addcmul(write, decay, state)
        states.append(state)
    return (torch.stack(states, dim=1) * C[..., None]).sum(-2), state
