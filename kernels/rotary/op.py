"""The rotation's public function.

A GPU runs the reference. `cpu.py` follows `runtime.Kernel`, with no axis empty:

    forward(B, C, B_bias, C_bias, rate, step, initial_phase, reset, save) -> k, q (B's type), phase (float32)
    backward(dk, dq, dphase, B, C, B_bias, C_bias, rate, step, initial_phase, reset)
        -> dB, dC, dB_bias, dC_bias, drate, dstep, dinitial_phase

Shapes are those of `rotate`. B and C have one type. The other tensors are contiguous, and float32 but for `reset`.
"""

from typing import Any

from torch import Tensor

from ..runtime import Kernel, check_flags, check_floats, check_rank, choose_backend, compute_dtype
from ..runtime.backend import named_backend
from ..runtime.checks import check_groups
from ..runtime.isolation import only
from . import reference


def rotate(
    B: Tensor,
    C: Tensor,
    B_bias: Tensor,
    C_bias: Tensor,
    rate: Tensor,
    step: Tensor,
    *,
    initial_phase: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run φ += rate·step along the length, per head; return B + B_bias and C + C_bias turned by φ, and the last φ.

    Angle i turns the channels (2i, 2i + 1). Channels beyond the angles are left alone.

    B, C: (batch, length, groups, n); a group serves adjacent heads. B_bias, C_bias: (heads, n).
    The turned ones: (batch, length, heads, n), in B's type.
    rate: (batch, length, angles), in radians. step: (batch, length, heads).
    initial_phase, phase: (batch, heads, angles), both differentiable. The phase is float32, within ±π.
    reset: (batch, length) bool, true where a document starts and the phase before it is dropped.
    mask: (batch, length) bool, false on padding, which leaves the phase as it is and whose results are 0.
    """
    batch, length, groups, n = check_rank("B", B, "batch", "length", "groups", "n")
    heads = check_rank("step", step, "batch", "length", "heads")[2]
    angles = check_rank("rate", rate, "batch", "length", "angles")[2]
    check_floats(
        B.device,
        B=(B, B.shape),
        C=(C, B.shape),
        B_bias=(B_bias, (heads, n)),
        C_bias=(C_bias, (heads, n)),
        rate=(rate, (batch, length, angles)),
        step=(step, (batch, length, heads)),
        initial_phase=(initial_phase, (batch, heads, angles)),
    )
    check_flags(B.device, (batch, length), reset=reset, mask=mask)
    check_groups(groups, heads)
    if 2 * angles > n:
        raise ValueError(f"{angles} angles need {2 * angles} channels, but B and C have {n}")

    B, C, rate, step = (only(mask, tensor) for tensor in (B, C, rate, step))
    reset = reset if reset is None or mask is None else reset & mask
    if initial_phase is None:
        initial_phase = step.new_zeros(batch, heads, angles)
    small = (B_bias, C_bias, rate, step, initial_phase)
    on_gpu = not B.is_cpu or (backend or named_backend()) == "triton"  # which has no kernel
    backend, wide = (
        choose_backend("rotary", "reference" if on_gpu else backend, B, C, *small),
        compute_dtype(B, C, *small),
    )
    inputs: list[Any] = [B, C.to(B.dtype), *(tensor.to(wide).contiguous() for tensor in small)]
    inputs.append(None if reset is None else reset.contiguous())
    native = backend != "reference" and step.numel() and angles
    k, q, phase = KERNEL(backend, *inputs) if native else reference.rotate(*inputs)
    return only(mask, k), only(mask, q), phase


def _fake(backend: str, B: Tensor, C: Tensor, B_bias: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape, phase = (*B.shape[:2], *B_bias.shape), rest[3]
    return B.new_empty(shape), B.new_empty(shape), phase.new_empty(phase.shape)


KERNEL = Kernel(
    "rotary",
    inputs="Tensor B, Tensor C, Tensor B_bias, Tensor C_bias, Tensor rate, Tensor step, Tensor initial_phase",
    constants="Tensor? reset",
    outputs=3,
    fake=_fake,
)
