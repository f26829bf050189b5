"""Turns a step, which is one token of one head in ordinary PyTorch, into kernels over whole sequences.

The stages can be read one at a time: `trace.py` turns the step into a `graph.py`, `blocks.py` cuts a head into
independent blocks, `loops.py` plans the loops, and `emit_cpp.py` and `emit_triton.py` write the source.
"""

from .op import Recurrence

__all__ = ["Recurrence"]
