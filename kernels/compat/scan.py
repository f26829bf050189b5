"""mamba-ssm's selective scan, over a sequence and for one step."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.checks import check_floats, check_placement, check_rank
from ..scan import selective_scan
from .indices import read_rows, write_rows


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """u, delta, z and the result: (b, d, l). A: (d, n). B, C: (b, n, l), (b, g, n, l) or constant (d, n).

    The last state is (b, d, n), and has a gradient. With a complex A, a B or C that varies has 2l columns, real and
    imaginary in turn, and the scan runs in plain PyTorch.
    """
    batch, channels, length = check_rank("u", u, "b", "d", "l")
    n = check_rank("A", A, "d", "n")[1]
    check_floats(u.device, delta=(delta, u.shape), z=(z, u.shape))

    def by_step(name: str, factor: Tensor) -> Tensor:
        rank = len(check_rank(name, factor, "...", "n", "l"))
        if rank == 2:
            check_placement(name, factor, (channels, n), u.device)
            return factor.expand(batch, length, channels, n)
        groups = factor.shape[1:2] if rank == 4 else ()
        check_floats(u.device, **{name: (factor, (batch, *groups, n, length * (2 if A.is_complex() else 1)))})
        if groups and (groups[0] == 0 or channels % groups[0]):
            raise ValueError(f"the {groups[0]} groups of {name} must divide the {channels} channels")
        if A.is_complex():
            factor = torch.view_as_complex(factor.to(A.real.dtype).unflatten(-1, (length, 2)).contiguous())
        return (factor if groups else factor[:, None]).permute(0, 3, 1, 2)

    B, C = by_step("B", B), by_step("C", C)
    groups = channels if A.is_complex() else math.lcm(B.shape[2], C.shape[2])
    B, C = (x if x.shape[2] == groups else x.repeat_interleave(groups // x.shape[2], 2) for x in (B, C))
    scan = _complex_scan if A.is_complex() else selective_scan
    y, state = scan(u.mT, delta.mT, A, B, C, D, None if z is None else z.mT, delta_bias, delta_softplus)
    return (y.mT, state) if return_last_state else y.mT


@torch.no_grad()
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One step, which overwrites `state`, (b, d, n) or (b, h, p, n).

    x, dt, z and the result: (b, d) or (b, h, p). A: (d, n) or (h, p, n). D, dt_bias: (d) or (h, p).
    B, C: (b, n) or (b, g, n). `state_batch_indices`, (b), picks rows of a larger state; −1 is padding, and gives 0.
    """
    batch, *channels = check_rank("x", x, "...", "b", "d")
    n = check_rank("state", state, "...", "n")[-1]
    rows = batch if state_batch_indices is None else len(state)
    check_floats(
        x.device,
        state=(state, (rows, *channels, n)),
        dt=(dt, x.shape),
        A=(A, (*channels, n)),
        D=(D, channels),
        z=(z, x.shape),
        dt_bias=(dt_bias, channels),
    )
    before = read_rows(state, "state_batch_indices", state_batch_indices, batch)
    y, after = selective_scan(
        x.reshape(batch, 1, -1),
        dt.reshape(batch, 1, -1),
        A.reshape(-1, n),
        B[:, None],
        C[:, None],
        None if D is None else D.flatten(),
        None if z is None else z.reshape(batch, 1, -1),
        None if dt_bias is None else dt_bias.flatten(),
        dt_softplus,
        initial_state=before.flatten(1, -2),
    )
    return write_rows(state, state_batch_indices, after.view(before.shape), y.view(x.shape))


def _complex_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, delta_softplus: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`selective_scan` with a group per channel. Each state stands for a conjugate pair, hence twice the real part."""
    check_placement("A", A, B.shape[2:], u.device)
    check_floats(u.device, D=(D, u.shape[2:]), delta_bias=(delta_bias, u.shape[2:]))
    x, step = u.to(A.real.dtype), delta.to(A.real.dtype) + (0 if delta_bias is None else delta_bias)
    step = F.softplus(step) if delta_softplus else step
    state, outputs = A.new_zeros(len(u), *A.shape), [x[:, :0]]
    for size, value, written, read in zip(*(part.unbind(1) for part in (step, x, B, C)), strict=True):
        state = torch.exp(size[..., None] * A) * state + (size * value)[..., None] * written
        outputs.append(2 * (state * read).sum(-1).real[:, None])
    y = torch.cat(outputs, 1) + (0 if D is None else D * x)
    return (y if z is None else y * F.silu(z.to(y.dtype))).to(u.dtype), state
