"""Mamba-2's state-space recurrence, with one decay per head."""

from .op import ssd

__all__ = ["ssd"]
