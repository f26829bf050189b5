"""The public SSD function, and the more general one that Mamba-3 needs.

The step sizes are a small tensor, so softplus, limits, ratio and mask are applied here, as is the rarely used gate.
`cpu.py` and `gpu.py` follow `runtime.Kernel`, with no axis empty:

    checkpoint_shape(batch, length, heads, p, n) -> the shape of `checkpoints`, whose layout is the backend's own
    forward(x, step, A, B, C, D, initial_state, log_decay, own_step, reset, save, keep=None)
        -> y (x's type), state (float32), checkpoints (float32; shape (0,) unless `save`)
    backward(dy, dstate, x, step, A, B, C, D, initial_state, log_decay, own_step, reset, checkpoints, keep=None)
        -> dx, dstep, dA, dB, dC, dD, dinitial_state, dlog_decay, down_step

    x, y, dy        (batch, length, heads, p), of one type
    B, C            (batch, length, groups, n), of x's type; adjacent heads share a group
    step            (batch, length, heads) float32, contiguous: the final Δ, 0 at padding
    A, D            (heads) and (heads, p) or None, float32, contiguous
    initial_state   (batch, heads, p, n) float32, contiguous, or None
    log_decay, own_step   like `step`, as in `general_ssd`. Either these two are None, or A is. A GPU gets no own_step
    reset           (batch, length) bool, contiguous, or None: the decay of that step is 0
    keep            like `reset`: where it is false, x, B, C and dy are read as zeros. See `runtime.isolation`
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import Kernel, bounded_rates, check_flags, check_floats, check_rank, choose_backend, compute_dtype
from ..runtime.autocast import without_autocast
from ..runtime.backend import implementation
from ..runtime.checks import check_groups
from ..runtime.isolation import Packed, only
from ..runtime.peers import by_peer
from . import reference


def ssd(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    *,
    delta_limit: tuple[float, float] = (0.0, math.inf),
    delta_ratio: float = 1.0,
    initial_state: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Run h = exp(Δ·A)·h + Δ·x·Bᵀ along the length, per head; return y = (h·C + D·x)·silu(z) and the last h.

    Δ = delta_ratio·clamp(softplus(delta + delta_bias), *delta_limit).

    x, z, y: (batch, length, heads, p). y has x's type.
    delta: (batch, length, heads). A, negative, and delta_bias: (heads). D: (heads) or (heads, p).
    B, C: (batch, length, n) or (batch, length, groups, n), read in x's type; a group serves adjacent heads.
    initial_state, state: (batch, heads, p, n), both differentiable. The state is float32.
    reset: (batch, length) bool, true where a document starts and the state before it is dropped.
    mask: (batch, length) bool, false on padding, which leaves the state as it is and whose y is 0.
    """
    batch, length, heads, p = check_rank("x", x, "batch", "length", "heads", "p")
    shape = check_rank("B", B, "...", "n")
    groups, n = shape[2] if len(shape) == 4 else 1, shape[-1]
    grouped = (batch, length, groups, n) if len(shape) == 4 else (batch, length, n)
    check_rank("delta", delta, "batch", "length", "heads")
    check_rank("A", A, "heads")
    check_rank("C", C, "...", "n")
    check_floats(
        x.device,
        x=(x, x.shape),
        delta=(delta, (batch, length, heads)),
        A=(A, (heads,)),
        B=(B, grouped),
        C=(C, grouped),
        D=(D, (heads, p) if isinstance(D, Tensor) and D.dim() == 2 else (heads,)),
        z=(z, x.shape),
        delta_bias=(delta_bias, (heads,)),
        initial_state=(initial_state, (batch, heads, p, n)),
    )
    check_flags(x.device, (batch, length), reset=reset, mask=mask)
    check_groups(groups, heads)
    if not 0 < delta_ratio < math.inf:
        raise ValueError(f"delta_ratio must be positive and finite, not {delta_ratio}")
    if len(delta_limit) != 2 or not 0 <= delta_limit[0] <= delta_limit[1]:
        raise ValueError(f"delta_limit must be (low, high) with 0 <= low <= high, not {delta_limit}")

    floats = (x, delta, A, B, C, D, z, delta_bias, initial_state)
    wide = compute_dtype(*floats)
    step = only(mask, step_sizes(only(mask, delta).to(wide), delta_bias, delta_softplus, delta_limit, delta_ratio))
    if B.dim() == 3:
        B, C = B.unsqueeze(2), C.unsqueeze(2)
    A = bounded_rates(A.to(wide))
    if results := by_peer("ssd", backend, x, step, A, B, C, D, initial_state, reset, mask):
        y, state = results
    else:
        backend = choose_backend("ssd", backend, *floats)
        y, state = _run(backend, wide, x, step, A, B, C, D, initial_state, None, None, reset, mask)
    return y if z is None else (y * F.silu(only(mask, z).to(wide))).to(x.dtype), state


def general_ssd(
    x: Tensor,
    log_decay: Tensor,
    step: Tensor,
    own_step: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """SSD with each token's decay and write given apart, and another write for the token's own output:

        y_t = (a·h + own_step·x·Bᵀ)·C + D·x        h ← a·h + step·x·Bᵀ        a = exp(log_decay)

    log_decay, step, own_step: (batch, length, heads).
    B, C: (batch, length, groups, n). D: (heads). The rest is as in `ssd`.
    """
    batch, length, heads, p = check_rank("x", x, "batch", "length", "heads", "p")
    groups, n = check_rank("B", B, "batch", "length", "groups", "n")[2:]
    per_head, grouped = (batch, length, heads), (batch, length, groups, n)
    check_floats(
        x.device,
        x=(x, x.shape),
        log_decay=(log_decay, per_head),
        step=(step, per_head),
        own_step=(own_step, per_head),
        B=(B, grouped),
        C=(C, grouped),
        D=(D, (heads,)),
        initial_state=(initial_state, (batch, heads, p, n)),
    )
    check_flags(x.device, (batch, length), reset=reset, mask=mask)
    check_groups(groups, heads)
    floats = (x, log_decay, step, own_step, B, C, D, initial_state)
    backend, wide = choose_backend("ssd", backend, *floats), compute_dtype(*floats)
    log_decay, step, own_step = (only(mask, tensor) for tensor in (log_decay, step, own_step))
    if backend != "triton":
        return _run(backend, wide, x, step, None, B, C, D, initial_state, log_decay, own_step, reset, mask)
    y, state = _run(backend, wide, x, step, None, B, C, D, initial_state, log_decay, None, reset, mask)
    similarity = (only(mask, B).to(wide) * only(mask, C)).sum(-1).repeat_interleave(heads // groups, 2)
    return (y + ((own_step - step) * similarity)[..., None] * only(mask, x)).to(x.dtype), state


def _run(
    backend: str, wide: torch.dtype, x: Tensor, step: Tensor, A: Tensor | None, B: Tensor, C: Tensor, D: Tensor | None,
    initial_state: Tensor | None, log_decay: Tensor | None, own_step: Tensor | None, reset: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def dense(*tensors: Tensor | None) -> list[Any]:
        return [None if tensor is None else tensor.to(wide).contiguous() for tensor in tensors]

    if D is not None and D.dim() == 1:
        D = D.unsqueeze(1).expand(x.shape[2:])
    if reset is not None:
        reset = (reset if mask is None else reset & mask).contiguous()
    inputs = [x, *dense(step, A), B.to(x.dtype), C.to(x.dtype), *dense(D, initial_state, log_decay, own_step)]
    if backend == "reference" or x.numel() == 0 or B.numel() == 0:
        with without_autocast(x.device):
            return reference.ssd(*inputs, reset, mask)  # type: ignore[call-arg]
    if reset is None and mask is None:
        y, state = KERNEL(backend, *inputs, None)
    else:
        y, state = PACKED(backend, *inputs, reset, mask, reset, True)
    return y, state


def step_sizes(delta: Tensor, bias: Tensor | None, softplus: bool, limit: tuple[float, float], ratio: float) -> Tensor:
    """Δ, as `ssd` defines it."""
    step = delta if bias is None else delta + bias
    if softplus:
        step = F.softplus(step)
    if not softplus or limit[0] > 0 or limit[1] < math.inf:
        step = step.clamp(*limit)
    return step if ratio == 1 else step * ratio


def _fake(backend: str, x: Tensor, step: Tensor, A: Any, B: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length, heads, p), n, save = x.shape, B.shape[3], rest[-1]
    checkpoints = implementation("ssd", backend).checkpoint_shape(batch, length, heads, p, n) if save else (0,)
    state = x.new_empty((batch, heads, p, n), dtype=torch.float32)
    return x.new_empty(x.shape), state, state.new_empty(checkpoints)


_SCHEMA: dict[str, Any] = dict(
    inputs="Tensor x, Tensor step, Tensor? A, Tensor B, Tensor C, Tensor? D, Tensor? initial_state, "
    "Tensor? log_decay, Tensor? own_step",
    constants="Tensor? reset",
    outputs=2,
    saved=1,
    fake=_fake,
)
KERNEL = Kernel("ssd", **_SCHEMA)
PACKED = Packed(KERNEL, _SCHEMA, tokens=("x", "B", "C"), scalars=("step", "log_decay", "own_step"))
