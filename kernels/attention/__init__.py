"""Softmax attention in which each query has its own span of keys: documents, padding, windows and ALiBi on a GPU."""

from .op import span_attention

__all__ = ["span_attention"]
