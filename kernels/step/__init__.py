"""Decoding: one token's ops are recorded once, and then run in one native call or CUDA graph for each token."""

from .op import Program, can_run
from .record import Recorder, record

__all__ = ["Program", "Recorder", "can_run", "record"]
