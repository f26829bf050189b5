"""One token through a whole stack of Mamba layers in a single native call, for decoding on a CPU."""

from .cpu import Layer, mamba_step

__all__ = ["Layer", "mamba_step"]
