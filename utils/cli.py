"""What makes a function a command: it owns its process, and a user's mistake ends in one line."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..files import writing_as
from ..models.errors import ModelError
from .errors import UserError
from .text import printable

Main = TypeVar("Main", bound=Callable[..., None])


def script(main: Main) -> Main:
    """Make a function a command, which owns its process and ends a user's mistake with one line and status 2."""

    @functools.wraps(main)
    def guarded(*args: Any, **kwargs: Any) -> None:
        keep_freed_memory()
        try:
            with writing_as(_name_of(main)), _sharing_cores():
                main(*args, **kwargs)
        except BrokenPipeError:  # `| head` has seen enough
            raise SystemExit(141) from None
        except (ValueError, OSError) as error:
            if not _is_users_mistake(error):
                raise
            sys.stderr.write(f"error: {printable(str(error))}\n")
            raise SystemExit(2) from None
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not re.search("allocate memory|out of memory", str(error)):
                raise
            reason = printable(str(error).partition("\n")[0][:200])
            sys.stderr.write(f"error: out of memory; ask for a smaller batch, length or model\n{reason}\n")
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None

    return typing.cast(Main, guarded)


def _sharing_cores() -> contextlib.AbstractContextManager[None]:
    if "torch" not in sys.modules:  # this command has no use for it
        return contextlib.nullcontext()
    from .threads import sharing_cores

    return sharing_cores()


def _name_of(main: Callable[..., None]) -> str:
    """The same however the command is started, as ledgers keep it."""
    name = getattr(main, "__name__", "main")
    return Path(getattr(sys.modules.get(main.__module__), "__file__", name)).stem if name == "main" else name


def keep_freed_memory() -> None:
    """Have glibc keep up to 1 GiB of freed heap. Else each step hands its activations back and faults them in again.

    This holds for the whole process, so it yields to any malloc setting in the environment.
    """
    tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not tuned and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, at its largest
        ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD


def _is_users_mistake(error: Exception) -> bool:
    if isinstance(error, UserError | ModelError | OSError):
        return True
    from ..kernels.runtime import BackendError  # late, as it brings torch

    return isinstance(error, BackendError)
