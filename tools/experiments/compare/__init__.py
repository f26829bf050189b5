"""Every kind of model on the same bytes, with the same training FLOPs and the same learning-rate search."""

from .recipe import EXPERIMENT

__all__ = ["EXPERIMENT"]
