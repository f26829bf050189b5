"""Decoding on a CPU: one token's ops are recorded once, and then run in a single native call for each token."""

from .cpu import Program, can_run

__all__ = ["Program", "can_run"]
