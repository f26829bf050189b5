"""The versions of the software that a run is made with."""

import contextlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from ... import __version__
from ...kernels.runtime.machine import triton_version

_PACKAGES = ("torch", "numpy", "transformers", "tokenizers", "datasets", "deepspeed")


def describe_software() -> dict[str, Any]:
    """Versions, the commit of longzoo if it is a checkout, and that of the project in the current folder."""
    versions, root = {"longzoo": __version__, "python": platform.python_version()}, Path(__file__).resolve().parents[2]
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if triton := triton_version():
        versions["triton"] = triton
    own = _commit(root) if (root / ".git").exists() else None  # else it may lie inside somebody else's repository
    return {"versions": versions, "git_commit": own, "project_commit": _commit(Path())}


def _commit(folder: Path) -> str | None:
    """It ends in -dirty if tracked files have changed since."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True, timeout=10
        ).stdout.strip()
    return None
