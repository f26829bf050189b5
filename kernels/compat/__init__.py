"""The signatures of mamba-ssm, causal-conv1d and flash-attn's cross entropy, on our kernels and on any device.

Existing code moves over by changing an import. Letters in shapes: b batch, l length, d channels, n state size,
g groups, h heads, p head size, w convolution width.
"""

from .conv import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from .cross_entropy import CrossEntropyLoss, cross_entropy_loss
from .mixers import mamba_inner_fn, mamba_split_conv1d_scan_combined
from .norm import LayerNorm, RMSNorm, RMSNormGated, layer_norm_fn, layernorm_fn, rms_norm_fn, rmsnorm_fn
from .scan import selective_scan_fn, selective_state_update
from .ssd import mamba_chunk_scan_combined

__all__ = [
    "CrossEntropyLoss",
    "LayerNorm",
    "RMSNorm",
    "RMSNormGated",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "cross_entropy_loss",
    "layer_norm_fn",
    "layernorm_fn",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "rms_norm_fn",
    "rmsnorm_fn",
    "selective_scan_fn",
    "selective_state_update",
]
