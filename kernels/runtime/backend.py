"""Which implementation of an op runs. An op is named after its folder, which holds `cpu.py` and `gpu.py`."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor

from . import selfcheck
from .native import BuildError

BACKENDS = ("cpu", "triton", "reference")
_FILES = {"cpu": "cpu", "triton": "gpu"}
_FAST = {"cpu": "cpu", "cuda": "triton"}  # by device type
_GET_TRITON = "a GPU build of torch brings its own, so reinstall that; for the interpreter, run `pip install triton`"

_assumed = ContextVar[str | None]("assumed", default=None)
_warned: set[str] = set()
_verdicts: dict[tuple[str, torch.device], str | None] = {}

Function = TypeVar("Function", bound=Callable[..., object])


class BackendError(ValueError):
    """A backend that was asked for by name does not exist or cannot run."""


class FallbackWarning(UserWarning):
    """An op runs on its slow reference although no backend was named."""


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@functools.cache
def implementation(op: str, backend: str) -> ModuleType:
    return import_module(f"..{op}.{_FILES[backend]}", __package__)


def choose_backend(op: str, backend: str | None, *tensors: Tensor | None) -> str:
    """The backend for a call with these tensors. One named here or in LONGZOO_BACKEND runs or raises."""
    given = [tensor for tensor in tensors if tensor is not None]
    return _choose(op, backend, given[0].device, torch.float64 in [tensor.dtype for tensor in given])


def default_backend(device: torch.device | str, op: str = "norm") -> str:
    """The backend that `op` uses on `device` when a call names none."""
    return _choose(op, None, torch.empty(0, device=device).device, False)


@contextlib.contextmanager
def assuming(backend: str) -> Iterator[None]:
    """For tensors without values: on this thread every op takes the route of `backend`, whatever their device."""
    before = _assumed.set(backend)
    try:
        yield
    finally:
        _assumed.reset(before)


def is_assumed() -> bool:
    return _assumed.get() is not None


def runs_on_triton(op: str, x: Tensor) -> bool:
    """For a caller that has a better route than the reference."""
    on_gpu = x.is_cuda or (x.is_cpu and named_backend() == "triton")
    return on_gpu and x.dtype != torch.float64 and choose_backend(op, None, x) == "triton"


def unavailable(op: str, backend: str, device: torch.device) -> str | None:
    """Why `backend` cannot run `op` on `device`, with the remedy; None if it can. Builds and checks it if need be."""
    if backend == "reference":
        return None
    if backend == "cpu" and op in selfcheck.GPU_ONLY:
        return "a CPU does without it"
    if backend == "cpu":
        return _load_failure(op, backend) if device.type == "cpu" else f"it takes CPU tensors, not {device.type} ones"
    if device.type == "cuda":
        return _load_failure(op, backend) or _self_check(op, device)
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return _load_failure(op, backend)
    return f"it takes GPU tensors, not {device.type} ones (or CPU tensors under TRITON_INTERPRET=1)"


@constant_when_compiled
def named_backend() -> str | None:
    """The one that holds for every call that names none."""
    return _assumed.get() or os.environ.get("LONGZOO_BACKEND") or None


@constant_when_compiled
def _choose(op: str, backend: str | None, device: torch.device, float64: bool) -> str:
    if assumed := _assumed.get():
        return assumed
    named = backend if backend is not None else named_backend()
    if named is not None and named not in BACKENDS:
        source = "LONGZOO_BACKEND" if backend is None else "backend"
        raise BackendError(f"{source} is {named!r}; choose from {', '.join(BACKENDS)}")
    if named == "reference" or (backend is None and device.type == "meta"):
        return "reference"
    choice = named or _FAST.get(device.type)
    if choice is None:
        reason = f"there are none for {device.type} devices"
    elif float64:
        reason = "float64 needs the reference; use float32, bfloat16 or float16"
    elif (failure := unavailable(op, choice, device)) is None:
        return choice
    else:
        reason = failure
    fall_back(op, named, reason)
    return "reference"


def fall_back(op: str, named: str | None, reason: str) -> None:
    """The fast kernels cannot run `op`. That is an error if a backend was `named`, and otherwise worth one warning."""
    if named is not None:
        raise BackendError(f"the {named} backend cannot run {op}: {reason}")
    if reason not in _warned:
        _warned.add(reason)
        message = f"longzoo is using its slow reference in place of the fast kernels: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=5)


@functools.cache
def _load_failure(op: str, backend: str) -> str | None:
    if backend == "triton" and op in selfcheck.CPU_ONLY:
        return "only a CPU has a kernel for it"
    try:
        module = implementation(op, backend)
        if hasattr(module, "LIBRARY"):
            module.LIBRARY.load()
    except BuildError as error:
        return str(error)
    except ImportError as error:
        return f"{error}; {_GET_TRITON}" if error.name == "triton" else str(error)
    return None


def _self_check(op: str, device: torch.device) -> str | None:
    if (op, device) not in _verdicts:
        _verdicts[op, device] = None  # the check calls the op
        try:
            _verdicts[op, device] = selfcheck.mismatch(op, device)
        except BaseException:
            del _verdicts[op, device]
            raise
    return _verdicts[op, device]
