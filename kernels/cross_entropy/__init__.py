"""Cross entropy of logits, and of a linear head whose logits never exist all at once."""

from .op import cross_entropy, linear_cross_entropy, linear_kl_divergence

__all__ = ["cross_entropy", "linear_cross_entropy", "linear_kl_divergence"]
