"""Mamba-3's keys and queries: B and C with each head's bias, turned by phases that follow the data."""

from .op import rotate

__all__ = ["rotate"]
