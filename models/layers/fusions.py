"""Faster routes to what a mixer's `forward` computes. None is taken past a module that was hooked or replaced."""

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

# (norm, mixer, hidden, residual, state, context) -> the mixer's output, the new residual and the next state, or None.
Fusion = Callable[[Any, Any, Tensor, Tensor, Any, Context], tuple[Tensor, Tensor, Any] | None]
Kind = TypeVar("Kind", bound=type[Mixer])

FUSIONS: dict[type[nn.Module], Fusion] = {}  # by the mixer's exact type, since a subclass may compute something else


def fused_by(fusion: Fusion) -> Callable[[Kind], Kind]:
    """Let `Block` try `fusion` in place of its norm and a mixer of this class."""

    def register(kind: Kind) -> Kind:
        FUSIONS[kind] = fusion
        return kind

    return register


def fused_mamba(
    norm: Any, mixer: Any, hidden: Tensor, residual: Tensor, state: Any, context: Context
) -> tuple[Tensor, Tensor, Any] | None:
    """An RMSNorm and Mamba's mixer as one native op, which keeps its rows in cache."""
    if context.split or not (is_plain(mixer, type(mixer)) and is_plain(norm, RMSNorm)):
        return None
    wide, conv, narrow, step, out = mixer.in_proj, mixer.conv1d, mixer.x_proj, mixer.dt_proj, mixer.out_proj
    if not (is_plain(conv, CausalConv1d) and all(map(is_plain, (wide, narrow, step, out)))):
        return None
    weights = norm.weight, wide.weight, conv.weight, conv.bias, narrow.weight, step.weight, step.bias
    tensors = *weights, mixer.A_log, mixer.D, out.weight, *((None, None) if context.fresh else state)
    if not (wide.bias is narrow.bias is out.bias is None and can_fuse(hidden, residual, tensors)):
        return None
    flags = context.reset, context.mask
    y, residual, *after = mamba_block(hidden, residual, tensors, *flags, norm.eps, mixer.config.delta_ratio)
    return y, residual, mixer.state_type(*after)


def with_bias_apart(layer: nn.Linear, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """`layer(x)` as a product and a bias, for a kernel that adds the two in float32. The bias may already be added."""
    return (_product(layer, x), layer.bias) if is_plain(layer) else (layer(x), None)


@recomputable
def _product(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight)
