"""Decoding: one token's ops are recorded once, and then run in one native call or CUDA graph for each token."""

from .op import Program, can_run
from .record import Recorder, record
from .recording import Recording

__all__ = ["Program", "Recorder", "Recording", "can_run", "record"]
