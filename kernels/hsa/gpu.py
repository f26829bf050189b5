"""HSA on a GPU: the functions that `op.py` and `select.py` describe."""

from .gpu_attend import backward, forward, saved_shape
from .gpu_select import select, select_backward

__all__ = ["backward", "forward", "saved_shape", "select", "select_backward"]
