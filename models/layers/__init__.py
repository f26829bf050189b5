"""What models share. A model is a `Stack` of `Block`s, each around one `Mixer`."""

from .attention import Attention, AttentionConfig
from .conv import CausalConv1d
from .linear import Linear
from .mixer import Context, Mixer, register_mixer
from .mlp import MLP
from .norms import LayerNorm, RMSNorm
from .stack import Block, Stack

__all__ = [
    "MLP",
    "Attention",
    "AttentionConfig",
    "Block",
    "CausalConv1d",
    "Context",
    "LayerNorm",
    "Linear",
    "Mixer",
    "RMSNorm",
    "Stack",
    "register_mixer",
]
