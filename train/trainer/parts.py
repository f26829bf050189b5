"""What varies from run to run, each as a part of its own: rows, objective, carried state, validation and reports.

What a part returns may depend on the settings, the step and the row, but never on the rank or on earlier calls. That
is what makes a resume exact, and a run the same on any number of ranks. Steps count from 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...models.base import LanguageModel
from ...models.state import map_tensors
from .engines import Engine


@dataclass(frozen=True)
class Batch:
    """Some rows of one update. The loop moves them to the device."""

    input_ids: Tensor  # (rows, length)
    targets: Tensor  # (rows, length), already shifted, and -100 where nothing is predicted
    reset: Tensor | None = None  # (rows, length) bool: a document starts here
    extra: Mapping[str, Tensor] = field(default_factory=dict)  # each (rows, ...), or (rows, length, ...) if by token
    real: Tensor | None = None  # (rows, length) bool: false on the padding that ends a row, which no layer reports on

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pinned(self, device: torch.device) -> "Batch":
        """In pinned memory, from which `device` can copy while it computes."""
        with torch.cuda.device(device):  # a new thread would otherwise start a CUDA context on the first GPU
            return self._map(lambda tensor: tensor.contiguous().pin_memory() if tensor.is_cpu else tensor)

    def tokens(self, start: int, stop: int) -> "Batch":
        """These positions of every row. An `extra` whose second axis is not the rows' length stays whole."""
        length = self.input_ids.shape[1]
        return self._map(lambda tensor: tensor[:, start:stop] if tensor.shape[1:2] == (length,) else tensor)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        extra = {name: function(tensor) for name, tensor in self.extra.items()}
        input_ids, targets, reset, real = map_tensors(function, (self.input_ids, self.targets, self.reset, self.real))
        return Batch(input_ids, targets, reset, extra, real)


class Loss(NamedTuple):
    """An update minimises the total of `sum` over the total of `count`, both taken over all its rows and windows."""

    sum: Tensor  # a scalar
    count: Tensor | int  # type: ignore[assignment]
    carry: Any = None  # the state that the same rows' next window or next update starts from
    # Each is a (sum, count) pair, or a scalar that is logged as its mean over the calls of the loss.
    metrics: Mapping[str, Any] = MappingProxyType({})


def seeded_rng(seed: int, *keys: int) -> np.random.Generator:
    """Random numbers that depend on the seed and on `keys`, such as a step and a row, and on nothing else."""
    return np.random.default_rng([seed, len(keys), *keys])


class Part:
    """Every part is told of a run's events. A report is a part that does nothing else.

    Ours take what they need as arguments. A script's own part may instead be given the recipe, as `self.recipe`.
    """

    total_steps: int  # known from `start` on

    def __init__(self, recipe: Any = None) -> None:
        self.recipe = recipe

    def outputs(self) -> Sequence[Path]:
        """The files that it will write. A run does not start if one of them is somebody else's."""
        return ()

    def start(self, total_steps: int) -> None:
        """Runs on all ranks before the first update, and again when the run resumes."""
        self.total_steps = total_steps

    def before_update(self, step: int) -> None:
        """Runs on all ranks."""

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        """More metrics for the update's line. Runs on all ranks, without gradients, before any checkpoint."""
        return {}

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        """For samples and plots. Runs on rank 0 alone. `load()` gives the finished model, whole and on the device."""


class Rows(Part, ABC):
    """Which tokens each update reads."""

    honours_masks = False  # whether its targets leave out what `Corpus.ignored` marks. If not, such data is refused
    thread_safe = False  # whether another thread may call `batch` during an update

    @abstractmethod
    def batch(self, step: int, rows: range) -> Batch:
        """These rows of the update's global batch."""

    def workers(self, device: torch.device) -> int:
        """How many threads make batches ahead. On a CPU they would only take the model's cores."""
        return int(self.thread_safe and device.type == "cuda")

    def continues(self, step: int) -> bool:
        """Whether each row goes on with the text that it had in the update before."""
        return False

    def milestone(self, step: int) -> bool:
        """Whether to validate and save after this update, whatever the intervals say."""
        return False

    def available_steps(self) -> int | None:
        """The updates that the data allows, or None if it never runs out."""
        return None


class Objective(Part, ABC):
    """What is minimised."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        """The loss of one window of this rank's share, starting from the state `carry`.

        The loop alone knows about micro-batches, windows and split rows. `model` may be wrapped by the engine, so call
        it, and do not use its weights directly.
        """

    def around(self, batch: Batch, carry: Any, train: Callable[[Batch, Any], Any]) -> Any:
        """For work on a micro-batch's whole rows, before they are divided into windows and segments.

        `train(batch, carry)` adds their gradient and returns their next carry, which this must return in turn.
        """
        return train(batch, carry)


class Carry(Part):
    """What rows take from one update to the next. By default, nothing."""

    needs_loss_carry = False  # whether a loss that returns no `carry` is an error
    needs_same_text = False  # whether to start from `new_carry` where the rows do not continue

    def new_carry(self, rows: int) -> Any:
        """What `rows` rows carry into the first update: None, or nested tuples of tensors with rows first."""
        return None

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        """What these rows start the update from, given what they ended the last one with."""
        return carry


class Validation(Part, ABC):
    """How the model is scored during training."""

    @abstractmethod
    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        """Metrics whose names start with `eval_`. The model may be sharded, so all ranks must make the same calls."""


class Parts(NamedTuple):
    rows: Rows
    objective: Objective
    carry: Carry
    validation: Validation
    reports: Sequence[Part] = ()

    def all(self) -> list[Part]:
        return [self.rows, self.objective, self.carry, self.validation, *self.reports]
