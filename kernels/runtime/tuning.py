"""Launch settings that `longzoo tune` has measured on this kind of GPU, in place of the kernels' defaults."""

import functools
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...files import cache_home
from .machine import triton_version

FORMAT_VERSION = 1
T = TypeVar("T")


def tuned(name: str, x: Tensor, default: T) -> T:
    """The setting for activations such as `x`: a number, or a named tuple of them."""
    value = table(x.device).get(key(name, x.dtype))
    return default if value is None else type(default)(*value if isinstance(default, tuple) else [value])


def key(name: str, dtype: torch.dtype) -> str:
    return f"{name}, {8 * dtype.itemsize} bits"


def table_file(device: torch.device) -> Path:
    if named := os.environ.get("LONGZOO_TUNING"):
        return Path(named).expanduser()
    card = re.sub(r"\W+", "-", torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)
    return cache_home() / "tuning" / f"{card}-triton-{triton_version()}.json"


@functools.cache
def table(device: torch.device) -> dict[str, Any]:
    if not (file := table_file(device)).exists():
        return {}
    try:
        match json.loads(file.read_bytes()):
            case {"format_version": 1, "settings": {**settings}} if all(map(_is_setting, settings.values())):
                return settings  # type: ignore[return-value]
        raise ValueError("it is not a table that this version's `longzoo tune` wrote")
    except (OSError, ValueError) as error:
        warnings.warn(f"the kernels use their default settings, not {file}: {error}", stacklevel=2)
        return {}


def _is_setting(value: Any) -> bool:
    return all(type(number) is int and number > 0 for number in (value if isinstance(value, list) else [value]))
