"""The causal convolution's public function.

`cpu.py` and `gpu.py` follow `runtime.Kernel`. No axis is empty, except the state's last when the width is 1:

    forward(x, weight, bias, initial_state, reset, mask, silu, save) -> y (x's type), state (float32)
    backward(dy, dstate, x, weight, bias, initial_state, reset, mask, silu) -> dx, dweight, dbias, dinitial_state

`reset` zeroes the window before its token. Where `mask` is false the token never enters the window, y and dx are 0,
and `reset` is false. `reference.window_sources` turns both into indices.
"""

from typing import Any

import torch
from torch import Tensor

from ..runtime import Kernel, check_flags, check_floats, check_rank, choose_backend
from ..runtime.peers import by_peer
from . import reference


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Convolve each channel with its own filter, whose last tap meets the current token; return y and the state.

    x, y: (batch, length, channels). y has x's type.
    weight: (channels, width). bias: (channels). activation: None, "silu" or its other name "swish".
    initial_state, state: (batch, channels, width − 1), the latest inputs, oldest first. Differentiable; float32.
    reset: (batch, length) bool, true where a document starts and the tokens before it count as zeros.
    mask: (batch, length) bool, false on padding, which is skipped and whose y is 0.
    """
    batch, length, channels = check_rank("x", x, "batch", "length", "channels")
    width = check_rank("weight", weight, "channels", "width")[1]
    if width == 0:
        raise ValueError("weight must have a width of at least 1")
    check_floats(
        x.device,
        x=(x, x.shape),
        weight=(weight, (channels, width)),
        bias=(bias, (channels,)),
        initial_state=(initial_state, (batch, channels, width - 1)),
    )
    check_flags(x.device, (batch, length), reset=reset, mask=mask)
    if activation not in (None, "silu", "swish"):
        raise ValueError(f'activation must be None, "silu" or "swish", not {activation!r}')

    if reset is not None and mask is not None:
        reset = reset & mask
    inputs = (x, weight, bias, initial_state)
    if results := by_peer("conv", backend, *inputs, reset, mask, activation is not None):
        return results[0], results[1]
    backend = choose_backend("conv", backend, *inputs)
    if backend == "reference" or x.numel() == 0:
        return reference.causal_conv1d(*inputs, reset, mask, activation is not None)
    y, state = KERNEL(backend, *inputs, reset, mask, activation is not None)
    return y, state


def _fake(backend: str, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((x.shape[0], x.shape[2], weight.shape[1] - 1), dtype=torch.float32)


KERNEL = Kernel(
    "conv",
    inputs="Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state",
    constants="Tensor? reset, Tensor? mask",
    options="bool silu",
    outputs=2,
    fake=_fake,
)
