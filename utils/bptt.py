"""Exact gradients over a row too long for memory, at its released import path."""

from ..models.bptt import backward_windows

__all__ = ["backward_windows"]
