"""What the ops share: backend choice, argument checks, registration with torch and the native build."""

from .backend import BACKENDS, BackendError, FallbackWarning, choose_backend, default_backend, unavailable
from .checks import bounded_rates, check_flags, check_floats, check_rank, compute_dtype, widened
from .native import Library
from .registration import Kernel, define

__all__ = [
    "BACKENDS",
    "BackendError",
    "FallbackWarning",
    "Kernel",
    "Library",
    "bounded_rates",
    "check_flags",
    "check_floats",
    "check_rank",
    "choose_backend",
    "compute_dtype",
    "default_backend",
    "define",
    "unavailable",
    "widened",
]
