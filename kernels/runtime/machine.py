"""What a GPU and its installation of Triton offer. Importing this needs neither."""

import os
import shutil
import sysconfig
from importlib import import_module
from pathlib import Path

import torch


def usual_dtype(device: torch.device) -> torch.dtype:
    """The type in which to multiply on `device` by default: bfloat16, which NVIDIA's cards before Ampere emulate."""
    is_old = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_properties(device).major < 8
    return torch.float32 if is_old else torch.bfloat16


def triton_version() -> str | None:
    """None if Triton is absent. The module is asked, since ROCm and nightly builds rename the distribution."""
    try:
        return str(import_module("triton").__version__)
    except ImportError:
        return None


def missing_build_tool() -> str | None:
    """What Triton lacks here to build the C module through which it drives a GPU, with the remedy."""
    named = os.environ.get("CC")
    if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
        return f"Triton finds no C compiler{f' (CC is {named!r})' if named else ''}; install gcc, or name one in CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers
    if not (header := Path(sysconfig.get_paths(scheme=scheme)["include"], "Python.h")).exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python's headers, and there is no {header}; install them, as with `apt install {package}`"
    return None
