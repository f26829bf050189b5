"""Decoding: one token's ops are recorded once, and then run in one native call or CUDA graph for each token."""

from .op import Program, can_run

__all__ = ["Program", "can_run"]
