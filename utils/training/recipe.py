"""A released import path."""

from . import Batch, Loss, Recipe

__all__ = ["Batch", "Loss", "Recipe"]
