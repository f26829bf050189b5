"""Hybrids that others have published. Each is a `Hybrid` with its own config's keys and weights' names."""

from .formats.bamba import Bamba
from .formats.granite import Granite
from .formats.qwen3_5 import Qwen35

__all__ = ["Bamba", "Granite", "Qwen35"]
