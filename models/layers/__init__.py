"""What models share. A model is a `Stack` of `Block`s, each around a `Mixer` and an MLP."""

from .attention import Attention, AttentionConfig
from .conv import CausalConv1d
from .linear import ExpertLinear, Linear
from .linear_attention import linear_attention
from .mixer import Context, Mixer, register_mixer
from .mlp import MLP, register_mlp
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
    "ExpertLinear",
    "GatedRMSNorm",
    "LayerNorm",
    "Linear",
    "Mixer",
    "RMSNorm",
    "Stack",
    "linear_attention",
    "recurrence",
    "register_mixer",
    "register_mlp",
]
