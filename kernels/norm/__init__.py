"""RMSNorm, with the residual add or Mamba-2's gate fused in."""

from .op import add_rms_norm, rms_norm

__all__ = ["add_rms_norm", "rms_norm"]
