"""The selective scan of Mamba, with carried state."""

from .op import selective_scan

__all__ = ["selective_scan"]
