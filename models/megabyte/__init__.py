"""MEGABYTE: a byte-level transformer at two scales."""

from .config import MegabyteConfig
from .model import Megabyte

__all__ = ["Megabyte", "MegabyteConfig"]
