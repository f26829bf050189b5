"""Benchmarks: check a result, then time it beside its rivals. A module in `cases/` adds one with `@benchmark`."""

from .case import Case, Entrant, Figures, Setup, Work, benchmark, forward_backward, relative_error, training_step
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
    "forward_backward",
    "relative_error",
    "run_process",
    "training_step",
]
