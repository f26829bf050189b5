"""What models share. A model is a `Stack` of `Block`s, each around one `Mixer`."""

from .attention import Attention, AttentionConfig
from .conv import CausalConv1d
from .linear import Linear
from .linear_attention import linear_attention
from .mixer import Context, Mixer, register_mixer
from .mlp import MLP
from .norms import GatedRMSNorm, LayerNorm, RMSNorm
from .recurrence import recurrence
from .stack import Block, Stack

__all__ = [
    "MLP",
    "Attention",
    "AttentionConfig",
    "Block",
    "CausalConv1d",
    "Context",
    "GatedRMSNorm",
    "LayerNorm",
    "Linear",
    "Mixer",
    "RMSNorm",
    "Stack",
    "linear_attention",
    "recurrence",
    "register_mixer",
]
