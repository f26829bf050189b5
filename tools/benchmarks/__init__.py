"""Benchmarks: check a result, then time it beside its rivals. `@benchmark` adds one, in `cases/` or with --import."""

from .case import (
    Case,
    Entrant,
    Figures,
    Setup,
    Work,
    benchmark,
    channel_first,
    compiled,
    forward_backward,
    on_default_matmul,
    relative_error,
    training_step,
)
from .process import Usage, call_in_process, run_process

__all__ = [
    "Case",
    "Entrant",
    "Figures",
    "Setup",
    "Usage",
    "Work",
    "benchmark",
    "call_in_process",
    "channel_first",
    "compiled",
    "forward_backward",
    "on_default_matmul",
    "relative_error",
    "run_process",
    "training_step",
]
