"""`F.linear` by the fastest route on this processor."""

from .op import linear

__all__ = ["linear"]
