"""Hierarchical sparse attention: each token picks a few earlier chunks and attends inside each one separately."""

from .op import hsa
from .select import Selection, chunk_weights, select_chunks, visible_chunks

__all__ = ["Selection", "chunk_weights", "hsa", "select_chunks", "visible_chunks"]
