"""Follows PyTorch code op by op, and reduces it to a few primitives. Generated recurrences and decoding share it."""

from .rules import Tracer
from .watch import Operand, Untraceable, explain

__all__ = ["Operand", "Tracer", "Untraceable", "explain"]
