"""The interface of every layer that mixes tokens, and the context that mixers and MLPs are called with."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..registry import MIXERS
from ..state import state_bytes, tensors
from .reports import Reports, add_to, token_sum
from .split import Split

T = TypeVar("T")
Builder = TypeVar("Builder", bound=Callable[..., "Mixer"])


class Reporting(NamedTuple):
    """Where the reports of one call go, and which of its tokens count in them."""

    reports: Reports
    tokens: torch.Size  # (batch, length)
    real: Tensor | None


@dataclass(frozen=True)
class Context:
    """What all the layers of one call know about its tokens."""

    reset: Tensor | None = None  # (batch, length) bool: a document starts here, from the zero state. Never on padding
    mask: Tensor | None = None  # (batch, length) bool: false on padding, which must leave the state as it is
    fresh: bool = False  # every layer starts from its zero state, so it may skip reading that
    split: Split | None = field(default=None, kw_only=True)  # set if these tokens are one rank's segment of the rows
    ids: Tensor | None = field(default=None, kw_only=True)  # (batch, length), unless the model was given embeddings
    streams: list[Tensor] | None = field(default=None, kw_only=True)  # if set, the stack adds its hidden states to it
    reporting: Reporting | None = field(default=None, kw_only=True)  # None if nothing is learning, as in decoding
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, computed by the first layer that asks. For bookkeeping that needs no gradient."""
        if torch.compiler.is_compiling():  # a block that is run again for backward must get the same graph as at first
            return make()
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]

    def add_loss(self, name: str, values: Tensor) -> None:
        """Add (batch, length) to the objective: summed over the real tokens, and divided by the update's targets."""
        if to := self.reporting:
            add_to(to.reports.losses, name, token_sum("add_loss", name, values, to.real, to.tokens, 2))

    def log(self, name: str, values: Tensor) -> None:
        """Have the mean of (batch, length) logged, over the update's real tokens and the layers that give `name`."""
        if to := self.reporting:
            total = token_sum("log", name, values, to.real, to.tokens, 2).detach()
            count = total.new_full((), to.tokens.numel()) if to.real is None else to.real.sum().to(total)
            add_to(to.reports.logs, name, torch.stack((total, count)))

    def count(self, name: str, values: Tensor) -> None:
        """Sum (batch, length, n) over the update's real tokens, for the `after_update` methods of this block."""
        if to := self.reporting:
            add_to(to.reports.counts, name, token_sum("count", name, values, to.real, to.tokens, 3).detach())

    def with_own_reports(self) -> "Context":
        """The context for one block, whose reports start empty."""
        if (to := self.reporting) is None:
            return self
        return replace(self, reporting=Reporting(Reports.blank(), to.tokens, to.real))


class Mixer(nn.Module):
    """A subclass writes `__init__(d_model, ...)`, `zero_state` and `forward`. `models.contract` checks it."""

    # Whether `forward` honours `context.split`: its states are then those of the whole row.
    context_parallel: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "forward" in vars(cls) and "context_parallel" not in vars(cls):  # a new forward must opt in again
            cls.context_parallel = False

    def zero_state(self, batch: int, device: torch.device) -> Any:
        """The state before any token: a tensor, or nested tuples of tensors, rows first."""
        raise NotImplementedError

    def forward(self, x: Tensor, state: Any, context: Context) -> tuple[Any, Any]:
        """(batch, length, d_model) -> the same shape, and the next state. `state` must not be changed."""
        raise NotImplementedError

    @cached_property
    def blank_state(self) -> Any:
        """One row's zero state, for its structure and shapes."""
        return self.zero_state(1, torch.device("meta"))

    @property
    def fixed_state(self) -> bool:
        """Whether the state keeps its size. One that starts with an empty axis is taken to grow along it."""
        return all(tensor.numel() for tensor in tensors(self.blank_state))

    def log_decay(self, x: Tensor, state: Any, context: Context) -> Tensor | None:
        """For `trace`: the log of the share of its state that each head or channel keeps, (batch, length, units)."""
        return None

    def flops_per_token(self, length: int) -> float:
        """Forward and backward FLOPs, for rows of `length` tokens. By default only the weight matrices count."""
        return matrix_flops(self)

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """The bytes that a rank sends to each other rank for a segment of `length` tokens of one row.

        It is the mean of forward and backward.
        """
        return state_bytes(self.blank_state)


def matrix_flops(module: nn.Module) -> float:
    """FLOPs per token: 2 for each weight of a matrix in forward, and 4 in backward."""
    return 6.0 * sum(size for weight, size in active_sizes(module).items() if weight.dim() > 1)


def active_sizes(module: nn.Module) -> dict[Tensor, float]:
    """How many numbers of each parameter one token uses. A layer of experts gives their part as `active_share`."""
    return {
        weight: weight.numel() * getattr(part, "active_share", 1)
        for part in module.modules()
        for weight in part.parameters(recurse=False)
    }


def mixer_of(layer: nn.Module) -> Mixer:
    """A layer's mixer, whatever has been wrapped around either."""
    return next(module for module in layer.modules() if isinstance(module, Mixer))


def register_mixer(name: str) -> Callable[[Builder], Builder]:
    """Let hybrids use, as `name`, a `Mixer` class or a function that builds one from `d_model` and options."""
    return MIXERS.decorator(name, "register_mixer")
