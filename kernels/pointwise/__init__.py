"""Chains of elementwise ops that nearly every block has, each as one pass over memory on a CPU."""

from .op import gated, gated_gradients, rotate_halves, runs_natively

__all__ = ["gated", "gated_gradients", "rotate_halves", "runs_natively"]
