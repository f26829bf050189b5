"""Mamba's norm and mixer as one op on a CPU, for `models.mamba`. Its reference is those modules, op by op."""

from .cpu import can_fuse, mamba_block

__all__ = ["can_fuse", "mamba_block"]
