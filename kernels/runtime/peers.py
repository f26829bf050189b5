"""Other projects' GPU kernels in the place of ours. An op's `peer.py` describes one as `PEER`.

A call goes to the peer if the peer is installed, supports that call in full, has agreed with our reference at the
call's own widths on this device, and was not found slower by `longzoo tune`. Peers add up gradients with atomics, and
not all of them can be traced, so deterministic and compiled calls stay with our kernels.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import selfcheck, tuning
from .autocast import without_autocast
from .backend import BackendError, named_backend
from .isolation import isolate, only
from .registration import untraced

OPS = ("scan", "conv", "norm", "ssd", "delta", "attention")
LONGEST_GRID_AXIS = 65535  # of a launch's second and third axes, which the peers use
MOST_ELEMENTS = 2**31 - 1  # their offsets are 32-bit

_checking = ContextVar("checking a peer", default=False)
_served: dict[str, str] = {}
_warned: set[str] = set()


class Form(NamedTuple):
    """What decides which code a peer runs for a call, and so is checked on its own."""

    widths: tuple[int, ...]
    masked: bool = False  # whether the call has resets, padding, a window or ALiBi, which cost the two sides unequally


@dataclass(frozen=True, kw_only=True)
class Peer:
    package: str  # as pip knows it
    kernel: str  # "module:function"
    dtypes: Sequence[torch.dtype]  # of the activations, in which it is as accurate as our kernels
    # These two take the arguments that the op gives to `by_peer`.
    form: Callable[..., Form | None]  # None unless the peer supports the call in full
    run: Callable[..., Sequence[Tensor]]  # takes the peer's function first, and gives the op's outputs
    # These describe calls of the op for the self-check, `doctor` and `tune`.
    function: Callable[..., Any]  # takes `backend=`
    arguments: Callable[..., dict[str, Any]]  # (draw, batch, length, form) -> the function's
    forms: Sequence[Form]  # of a real model
    length: int  # that takes the peer's kernels through more than one chunk
    gradients: bool = True

    def case(self, form: Form, batch: int, length: int) -> selfcheck.Case:
        def arguments(draw: selfcheck.Draw) -> dict[str, Any]:
            return self.arguments(draw, batch, length, form)

        return selfcheck.Case(self.package, self.function, arguments, self.gradients)


class Obstacle(NamedTuple):
    reason: str
    is_fault: bool = False  # whether the peer is installed and broken, which is worth a warning


class PeerWarning(UserWarning):
    """An installed peer's kernel does not work, so ours runs."""


class _StandIn(Exception):
    """What answers to the peer's name calls our own ops, as `kernels.compat` does."""


def by_peer(op: str, backend: str | None, x: Tensor, *arguments: Any) -> tuple[Tensor, ...] | None:
    """The outputs of `op` from its peer, or None where another backend is to run. `backend="peer"` runs or raises."""
    if backend != "peer" and (backend is not None or not x.is_cuda or torch.compiler.is_compiling()):
        return None
    if backend is None and _checking.get():
        raise _StandIn
    if backend is None and (named_backend() or torch.are_deterministic_algorithms_enabled()):
        return None
    peer = describe(op)
    form = peer.form(x, *arguments) if x.dtype in peer.dtypes and _are_ordinary(x, *arguments) else None
    if form is None:
        found: Obstacle | None = Obstacle(f"{peer.package} does not support this call in full")
    else:
        found = None if _checking.get() else obstacle(op, x.device, x.dtype, form, tuned=backend is None)
    if found is None:
        if backend is None:
            _served[op] = release(op)
        return tuple(result.contiguous() for result in wrapper(op)(x, *arguments))
    if backend == "peer":
        raise BackendError(f"the peer backend cannot run {op}: {found.reason}")
    if found.is_fault and found.reason not in _warned:
        _warned.add(found.reason)
        warnings.warn(f"longzoo is using its own kernels for {op}: {found.reason}", PeerWarning, stacklevel=3)
    return None


def obstacle(op: str, device: torch.device, dtype: torch.dtype, form: Form, tuned: bool = True) -> Obstacle | None:
    """Why the peer does not get such calls, or None if it does. Unless `tuned`, its speed is no reason."""
    if isinstance(kernel := _load(op), Obstacle):
        return kernel
    if tuned and tuning_key(op, dtype, form) in tuning.table(device):
        return Obstacle(f"`longzoo tune` found ours faster than {release(op)}")
    return _self_check(op, device, dtype, form)


def wrapper(op: str) -> Callable[..., Sequence[Tensor]]:
    """`PEER.run` on the installed kernel, with no check of the call or of the results."""
    if isinstance(kernel := _load(op), Obstacle):
        raise BackendError(f"the peer backend cannot run {op}: {kernel.reason}")

    def run(x: Tensor, *arguments: Any) -> Sequence[Tensor]:
        with without_autocast(x.device):
            return describe(op).run(kernel, x, *arguments)

    return run


@functools.cache
def describe(op: str) -> Peer:
    return import_module(f"..{op}.peer", __package__).PEER  # type: ignore[no-any-return]


def release(op: str) -> str:
    """The name and version of a peer that has been loaded."""
    peer = describe(op)
    return f"{peer.package} {getattr(sys.modules.get(_top_module(peer)), '__version__', '')}".strip()


def tuning_key(op: str, dtype: torch.dtype, form: Form) -> str:
    """The tuning table holds this key where our kernels won. It names the release, so a newer one is tried afresh."""
    return tuning.key(f"{op}{', masked,' if form.masked else ''} beats {release(op)}", dtype)


def take_served() -> dict[str, str]:
    """For each op that a peer was chosen for since the last time of asking, that peer's release."""
    served = dict(_served)
    _served.clear()
    return served


def by_document(
    run: Callable[..., Sequence[Tensor]], tokens: Sequence[Tensor], state: Tensor | None, reset: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`run(*tokens, state)` with zeros for padding and NaN kept to its document, which no peer does by itself.

    `run` must separate the documents, and leave the state alone at a token of zeros.
    """
    tokens = [only(mask, x) for x in tokens]
    y, state = run(*tokens, state) if reset is None else isolate(run, tokens, state, reset, mask)
    return only(mask, y), state


def _are_ordinary(*arguments: Any) -> bool:
    """Whether no tensor is traced, in float64, or too large for 32-bit offsets, and the first is not empty."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if not untraced(*tensors) or tensors[0].numel() == 0:
        return False
    return all(x.dtype != torch.float64 and max(x.numel(), len(x) * x.stride(0)) <= MOST_ELEMENTS for x in tensors)


def _top_module(peer: Peer) -> str:
    return peer.kernel.partition(":")[0].partition(".")[0]


@functools.cache
def _load(op: str) -> Callable[..., Any] | Obstacle:
    peer = describe(op)
    module, _, name = peer.kernel.partition(":")
    try:
        kernel: Callable[..., Any] = getattr(import_module(module), name)
    except Exception as error:  # an extension that was built for another torch may fail in any way
        if isinstance(error, ModuleNotFoundError) and error.name == _top_module(peer):
            return Obstacle(f"{peer.package} is not installed")
        return Obstacle(f"{peer.package} does not load ({selfcheck.summary(error)}); reinstall or remove it", True)
    return _stand_in(peer) if getattr(kernel, "__module__", "").startswith("longzoo.") else kernel


def _stand_in(peer: Peer) -> Obstacle:
    return Obstacle(f"what is imported as {_top_module(peer)} runs on longzoo's own kernels")


@functools.cache
def _self_check(op: str, device: torch.device, dtype: torch.dtype, form: Form) -> Obstacle | None:
    peer, remedy = describe(op), "try another release, or set LONGZOO_BACKEND=triton to leave all peers out"

    def check() -> selfcheck.Verdict:
        _checking.set(True)
        return selfcheck.check(peer.case(form, 2, peer.length), "peer", device, dtype)

    try:
        with ThreadPoolExecutor(1) as pool:  # away from autocast, inference mode and checkpointing
            verdict = pool.submit(check).result()
    except _StandIn:
        return _stand_in(peer)
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernel
    except Exception as error:
        return Obstacle(f"{release(op)} does not run on {device} ({selfcheck.summary(error)}); {remedy}", True)
    if verdict.passed:
        return None
    fault = f"{verdict.name} is off by {verdict.error:.1e}"
    return Obstacle(f"{release(op)} disagrees with the reference on {device} ({fault}); {remedy}", True)
