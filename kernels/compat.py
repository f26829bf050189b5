"""The signatures of mamba-ssm, causal-conv1d and flash-attn's cross entropy, on our kernels and on any device.

Existing code moves over by changing an import. Letters in shapes: b batch, l length, d channels, n state size,
g groups, h heads, p head size, w convolution width.
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .conv import causal_conv1d
from .cross_entropy.op import _labels, _options, losses_and_lse
from .runtime import check_floats, check_rank
from .runtime.checks import check_placement
from .scan import selective_scan
from .ssd import ssd

__all__ = [
    "CrossEntropyLoss",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "cross_entropy_loss",
    "mamba_chunk_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]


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
    before = _read(state, "state_batch_indices", state_batch_indices, batch)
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
    return _write(state, state_batch_indices, after.view(before.shape), y.view(x.shape))


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """x, z and the result: (b, l, h, p). dt: (b, l, h). B, C: (b, l, g, n). States: (b, h, p, n). seq_idx: (b, l).

    Returns the result, then the final states and the state after each span of `cu_seqlens`, where asked for.
    `chunk_size` changes no value, and the kernels choose their own.
    """
    reset = _starts(seq_idx, check_rank("x", x, "b", "l", "h", "p")[:2], x.device)

    def run(steps: slice, initial: Tensor | None, gate: Tensor | None) -> tuple[Tensor, Tensor]:
        y, state = ssd(
            x[:, steps], dt[:, steps], A, B[:, steps], C[:, steps], D, gate, dt_bias, dt_softplus,
            delta_limit=dt_limit, initial_state=initial, reset=None if reset is None else reset[:, steps],
        )  # fmt: skip
        return y, state.to(state_dtype or state.dtype)

    y, final = run(slice(None), initial_states, z)
    states = [final] if return_final_states else []
    if return_varlen_states:
        if cu_seqlens is None or len(x) != 1:
            raise ValueError("return_varlen_states needs cu_seqlens and a batch of one row")
        bounds = cu_seqlens.tolist()
        if cu_seqlens.dim() != 1 or bounds[:1] != [0] or bounds[-1] != x.shape[1] or bounds != sorted(bounds):
            raise ValueError(f"cu_seqlens must rise from 0 to the length, {x.shape[1]}")
        spans = itertools.pairwise(bounds)
        states.append(torch.cat([run(slice(a, b), None if a else initial_states, None)[1] for a, b in spans]))
    return (y, *states) if states else y


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """x and the result: (b, d, l). weight: (d, w). States: (b, d, w − 1), in x's type. seq_idx: (b, l)."""
    batch, _, length = check_rank("x", x, "b", "d", "l")
    reset = _starts(seq_idx, (batch, length), x.device)
    y, state = causal_conv1d(x.mT, weight, bias, activation=activation, initial_state=initial_states, reset=reset)
    if not return_final_states:
        return y.mT
    check_floats(x.device, final_states_out=(final_states_out, state.shape))
    return y.mT, state.to(x.dtype) if final_states_out is None else final_states_out.copy_(state)


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """x and the result: (b, d) or (b, d, l). Overwrites `conv_state`, (b, d, at least w − 1), the latest inputs.

    With `cache_seqlens`, (b), that is a ring whose next free column is cache_seqlens modulo its size.
    `conv_state_indices`, (b), picks rows of a larger state; −1 is padding, and gives 0.
    """
    tokens = x[..., None] if len(check_rank("x", x, "...", "b", "d")) == 2 else x
    batch, channels, length = check_rank("x", tokens, "b", "d", "l")
    size = check_rank("conv_state", conv_state, "b", "d", "columns")[2]
    past = check_rank("weight", weight, "d", "w")[1] - 1
    rows = batch if conv_state_indices is None else len(conv_state)
    check_floats(x.device, conv_state=(conv_state, (rows, channels, size)))
    if size < past:
        raise ValueError(f"conv_state needs at least {past} columns for a width of {past + 1}, not {size}")

    oldest_first = _read(conv_state, "conv_state_indices", conv_state_indices, batch)
    if cache_seqlens is not None:
        check_placement("cache_seqlens", cache_seqlens, (batch,), x.device)
        oldest_first = _turned(oldest_first, cache_seqlens)
    y, _ = causal_conv1d(tokens.mT, weight, bias, activation=activation, initial_state=oldest_first[..., size - past :])
    after = torch.cat([oldest_first, tokens], 2)[..., length:]
    if cache_seqlens is not None:
        after = _turned(after, -(cache_seqlens + length))
    return _write(conv_state, conv_state_indices, after, y.mT.reshape(x.shape))


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """(rows, classes) and (rows) -> float32 losses and z-losses. The first include the second, which have no gradient.

    `precomputed_lse` only saves work, and is not read.
    """
    if process_group is not None and torch.distributed.get_world_size(process_group) > 1:
        raise ValueError("process_group: a vocabulary split over ranks is not supported; gather the logits first")
    classes = check_rank("logits", logits, "rows", "classes")[1]
    check_floats(logits.device, logits=(logits, logits.shape), precomputed_lse=(precomputed_lse, logits.shape[:1]))
    options = _options(ignore_index, "none", label_smoothing, lse_square_scale, logit_scale, None)
    losses, lse = losses_and_lse(
        logits, _labels(labels, logits, classes, ignore_index), options, inplace_backward, None
    )
    return losses, lse_square_scale * lse.square()


class CrossEntropyLoss(nn.Module):
    """`cross_entropy_loss` with a reduction. "mean" divides by the labels that are not ignored."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        _options(ignore_index, reduction, label_smoothing, lse_square_scale, logit_scale, None)
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.lse_square_scale, self.inplace_backward = logit_scale, lse_square_scale, inplace_backward
        self.process_group, self.return_z_loss = process_group, return_z_loss

    def forward(
        self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        loss, z_loss = cross_entropy_loss(
            input, target, precomputed_lse, self.label_smoothing, self.logit_scale, self.lse_square_scale,
            self.ignore_index, self.inplace_backward, self.process_group,
        )  # fmt: skip
        if self.reduction != "none":
            count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            loss, z_loss = loss.sum() / count, z_loss.sum() / count
        return (loss, z_loss) if self.return_z_loss else loss


def _starts(seq_idx: Tensor | None, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    """Where the document number changes."""
    if seq_idx is None:
        return None
    check_placement("seq_idx", seq_idx, shape, device)
    return seq_idx.diff(dim=1, prepend=seq_idx[:, :1]) != 0


def _turned(rings: Tensor, first: Tensor) -> Tensor:
    """Each row of (b, d, size) rings, read from its column `first` on."""
    size = rings.shape[2]
    return rings.gather(
        2, ((first[:, None, None] + torch.arange(size, device=rings.device)) % size).expand(rings.shape)
    )


def _read(states: Tensor, name: str, indices: Tensor | None, batch: int) -> Tensor:
    if indices is None:
        return states
    check_placement(name, indices, (batch,), states.device)
    return states[indices.clamp(min=0)]


def _write(states: Tensor, indices: Tensor | None, rows: Tensor, output: Tensor) -> Tensor:
    """Put back the rows that `_read` took, and return `output` with its padding cleared."""
    if indices is None:
        states.copy_(rows)
        return output
    real = indices >= 0
    states[indices[real]] = rows[real].to(states.dtype)
    return output.masked_fill(~real.view(-1, *[1] * (output.dim() - 1)), 0)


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
