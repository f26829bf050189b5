"""Fused kernels for what a mixer's `forward` computes. None is used if it would skip a hooked or replaced module."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from ...kernels.linear import linear
from ...kernels.mamba import can_fuse, mamba_block
from .conv import CausalConv1d
from .linear import is_plain
from .mixer import Context, Mixer
from .norms import RMSNorm
from .recompute import recomputable

# (norm, mixer, hidden, residual, state, context) -> the mixer's output, the new residual and the next state.
# A fusion returns None if it does not apply, and the block then calls its modules.
Fusion = Callable[[Any, Any, Tensor, Tensor, Any, Context], tuple[Tensor, Tensor, Any] | None]
MixerClass = TypeVar("MixerClass", bound=type[Mixer])

FUSIONS: dict[type[nn.Module], Fusion] = {}  # by the mixer's exact type, since a subclass may compute something else


def fused_by(fusion: Fusion) -> Callable[[MixerClass], MixerClass]:
    """Let `Block` try `fusion` in place of its norm and a mixer of this class."""

    def register(mixer_class: MixerClass) -> MixerClass:
        FUSIONS[mixer_class] = fusion
        return mixer_class

    return register


def fused_mamba(
    norm: Any, mixer: Any, hidden: Tensor, residual: Tensor, state: Any, context: Context
) -> tuple[Tensor, Tensor, Any] | None:
    """An RMSNorm and Mamba's mixer as one native op, which keeps its activations in the CPU's cache."""
    if context.split or not (is_plain(mixer, type(mixer)) and is_plain(norm, RMSNorm)):
        return None
    in_proj, x_proj, dt_proj, out_proj = mixer.in_proj, mixer.x_proj, mixer.dt_proj, mixer.out_proj
    conv = mixer.conv1d
    if not (is_plain(conv, CausalConv1d) and all(map(is_plain, (in_proj, x_proj, dt_proj, out_proj)))):
        return None
    weights = norm.weight, in_proj.weight, conv.weight, conv.bias, x_proj.weight, dt_proj.weight, dt_proj.bias
    tensors = *weights, mixer.A_log, mixer.D, out_proj.weight, *((None, None) if context.fresh else state)
    if not (in_proj.bias is x_proj.bias is out_proj.bias is None and can_fuse(hidden, residual, tensors)):
        return None
    flags = context.reset, context.mask
    y, residual, *next_state = mamba_block(hidden, residual, tensors, *flags, norm.eps, mixer.config.delta_ratio)
    return y, residual, mixer.state_type(*next_state)


def linear_deferring_bias(layer: nn.Linear, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """x·Wᵀ and the bias apart, for a kernel that adds the two in float32.

    A hooked or replaced layer has to be called, so its result includes the bias, and None is returned for that.
    """
    return (_product(layer, x), layer.bias) if is_plain(layer) else (layer(x), None)


@recomputable
def _product(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight)
