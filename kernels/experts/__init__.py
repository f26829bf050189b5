"""The linear layers of a mixture of experts."""

from .op import expert_linear

__all__ = ["expert_linear"]
