"""The selective scan's public function.

`cpu.py` and `gpu.py` follow `runtime.Kernel`, with B and C always (batch, length, groups, n) and no axis empty:

    checkpoint_shape(batch, length, channels, n) -> the shape of `checkpoints`, whose layout is the backend's own
    forward(u, delta, A, B, C, D, z, delta_bias, initial_state, reset, mask, softplus, ratio, save)
        -> y (u's type), state (float32), checkpoints (float32; shape (0,) unless `save`)
    backward(dy, dstate, u, delta, A, B, C, D, z, delta_bias, initial_state, reset, mask, softplus, ratio, checkpoints)
        -> du, ddelta, dA, dB, dC, dD, dz, ddelta_bias, dinitial_state
    summarise(source, delta, A, B, z, delta_bias, reset, softplus, ratio, reverse) -> decay, added (both float32)

`reset` drops the state. Where `mask` is false the step size is 0, every input and dy reads as zeros, and `reset` is
false. A GPU drops a state by a decay of 0, so it runs packed rows through `runtime.isolation`, whose `keep=`
replaces `mask`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime import Kernel, bounded_rates, check_flags, check_floats, check_rank, choose_backend
from ..runtime.backend import implementation
from ..runtime.checks import check_groups
from ..runtime.isolation import Packed
from ..runtime.peers import by_peer
from ..runtime.registration import needs_grad
from . import reference


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    *,
    delta_ratio: float = 1.0,
    initial_state: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Run h = exp(Δ·A)·h + Δ·u·B along the length; return y = (C·h + D·u)·silu(z) and the last h.

    Δ = delta_ratio·softplus(delta + delta_bias).

    u, delta, z, y: (batch, length, channels). y has u's type.
    A: (channels, n), negative. D, delta_bias: (channels).
    B, C: (batch, length, n) or (batch, length, groups, n); a group serves adjacent channels.
    initial_state, state: (batch, channels, n), both differentiable. The state is float32.
    reset: (batch, length) bool, true where a document starts and the state before it is dropped.
    mask: (batch, length) bool, false on padding, which leaves the state as it is and whose y is 0.
    """
    batch, length, channels = check_rank("u", u, "batch", "length", "channels")
    n = check_rank("A", A, "channels", "n")[1]
    shape = check_rank("B", B, "...", "n")
    groups = shape[2] if len(shape) == 4 else 1
    grouped = (batch, length, groups, n) if len(shape) == 4 else (batch, length, n)
    check_rank("delta", delta, "batch", "length", "channels")
    check_rank("C", C, "...", "n")
    check_floats(
        u.device,
        u=(u, u.shape),
        delta=(delta, u.shape),
        A=(A, (channels, n)),
        B=(B, grouped),
        C=(C, grouped),
        D=(D, (channels,)),
        z=(z, u.shape),
        delta_bias=(delta_bias, (channels,)),
        initial_state=(initial_state, (batch, channels, n)),
    )
    check_flags(u.device, (batch, length), reset=reset, mask=mask)
    check_groups(groups, channels, served="channels")
    if not 0 < delta_ratio < math.inf:
        raise ValueError(f"delta_ratio must be positive and finite, not {delta_ratio}")

    if B.dim() == 3:
        B, C = B.unsqueeze(2), C.unsqueeze(2)
    if reset is not None and mask is not None:
        reset = reset & mask
    inputs = (u, delta, bounded_rates(A), B, C, D, z, delta_bias, initial_state)
    rest = (reset, mask, bool(delta_softplus), float(delta_ratio))
    if results := by_peer("scan", backend, *inputs, *rest):
        return results[0], results[1]
    backend = choose_backend("scan", backend, *inputs)
    if backend == "reference" or u.numel() == 0 or n == 0:
        return reference.selective_scan(*inputs, *rest)
    if backend == "triton" and reset is not None and not is_one_step(length, n, needs_grad(*inputs)):
        y, state = PACKED(backend, *inputs, reset, mask, *rest, True)
    else:
        y, state = KERNEL(backend, *inputs, *rest)
    return y, state


def is_one_step(length: int, n: int, save: bool) -> bool:
    """Whether a GPU takes its kernel for decoding, which drops a state by selecting."""
    return length == 1 and n <= 1024 and not save


@torch.no_grad()
def summarise(
    source: Tensor, delta: Tensor, A: Tensor, B: Tensor, z: Tensor | None, delta_bias: Tensor | None,
    reset: Tensor | None, softplus: bool, ratio: float, reverse: bool, backend: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """What a whole scan does to the state, h ← decay·h + added, at less than its cost. Both are (batch, channels, n).

    `source` is u, and z is None. With `reverse` it is what the scan does to the state's gradient: `source` is then the
    gradient of y, and B stands for C. The arguments must be those of a valid `selective_scan`, with no axis empty.
    """
    inputs = (source, delta, bounded_rates(A), B if B.dim() == 4 else B.unsqueeze(2), z, delta_bias)
    backend = choose_backend("scan", backend, *inputs)
    module = reference if backend == "reference" else implementation("scan", backend)
    return module.summarise(*inputs, reset, softplus, ratio, reverse)  # type: ignore[no-any-return]


def _fake(backend: str, u: Tensor, delta: Tensor, A: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length, channels), n, save = u.shape, A.shape[1], rest[-1]
    checkpoints = implementation("scan", backend).checkpoint_shape(batch, length, channels, n) if save else (0,)
    state = u.new_empty((batch, channels, n), dtype=torch.float32)
    return u.new_empty(u.shape), state, state.new_empty(checkpoints)


_SCHEMA: dict[str, Any] = dict(
    inputs="Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? delta_bias, "
    "Tensor? initial_state",
    constants="Tensor? reset, Tensor? mask",
    options="bool softplus, float ratio",
    outputs=2,
    saved=1,
    fake=_fake,
)
KERNEL = Kernel("scan", **_SCHEMA)
PACKED = Packed(KERNEL, _SCHEMA, tokens=("u", "delta", "B", "C", "z"))
