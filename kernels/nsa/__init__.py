"""Native sparse attention's selected branch on a GPU: one softmax over all the blocks that a token has chosen."""

from .op import block_attention

__all__ = ["block_attention"]
