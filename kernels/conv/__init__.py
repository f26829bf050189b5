"""Causal depthwise convolution, with carried state."""

from .op import causal_conv1d

__all__ = ["causal_conv1d"]
