"""What varies from run to run, each part on its own: rows, objective, carried state, validation and reports.

What a part returns may depend on the settings, the step and the row, but never on the rank or on earlier calls: that
is what makes a resume exact. Steps count from 1.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ...eval.scoring.held_out import metrics_by_source, tally_rows, tile
from ...models.base import IGNORE, LanguageModel, watching_losses
from ...models.bptt import backward_windows
from ...models.state import map_tensors
from ...utils.data import Corpus
from ...utils.data.mixture import sources_of
from .engines import Engine
from .settings import TrainSettings

if TYPE_CHECKING:
    from .recipe import Recipe

S = TypeVar("S", bound=TrainSettings)


@dataclass(frozen=True)
class Batch:
    """Rows of one update. Every tensor has rows first; the loop moves them to the device."""

    input_ids: Tensor
    targets: Tensor  # already shifted; IGNORE where nothing is predicted
    reset: Tensor | None = None
    extra: Mapping[str, Tensor] = field(default_factory=dict)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pinned(self, device: torch.device) -> "Batch":
        """In memory from which `device` copies while it computes."""
        with torch.cuda.device(device):  # a new thread would start a context on the first GPU
            return self._map(lambda tensor: tensor.contiguous().pin_memory() if tensor.is_cpu else tensor)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        extra = {name: function(tensor) for name, tensor in self.extra.items()}
        return Batch(*map_tensors(function, (self.input_ids, self.targets, self.reset)), extra)


class Loss(NamedTuple):
    sum: Tensor  # nats
    count: Tensor  # type: ignore[assignment]
    carry: Any = None  # handed, detached, to the same rows in the next update
    metrics: Mapping[str, Tensor] = MappingProxyType({})  # scalars, logged as their mean, or (sum, count) pairs


class Part(Generic[S]):
    """Every part hears of a run's events. A report is a part that does nothing else."""

    def __init__(self, recipe: "Recipe[Any]") -> None:
        self.recipe, self.ranks = recipe, recipe.ranks

    @property
    def settings(self) -> S:
        return self.recipe.settings  # type: ignore[no-any-return]

    def prepare(self) -> None:
        """Runs on every rank once the data is loaded. There is no process group yet, so it may take its time."""

    def outputs(self) -> Sequence[Path]:
        """The files that it will write. A run does not start if one of them is somebody else's."""
        return ()

    def before_update(self, step: int) -> None:
        """Runs on all ranks."""

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        """More metrics for the update's line. Runs on all ranks, without gradients, before any checkpoint."""
        return {}

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        """Samples and plots. Runs on rank 0 alone; `load()` gives the finished model, whole and on the device."""


class Rows(Part[S]):
    """Which tokens each update reads."""

    honours_masks = False  # whether its targets leave out what `Corpus.ignored` marks
    thread_safe = False  # whether another thread may call `batch` during an update

    def batch(self, step: int, rows: range) -> Batch:
        """These rows of the update's global batch."""
        raise NotImplementedError

    def workers(self) -> int:
        """The threads that make batches ahead. On a CPU they would only take the model's cores."""
        return int(self.thread_safe and self.recipe.device.type == "cuda")

    def continues(self, step: int) -> bool:
        """Whether each row goes on with the text that it had in the update before."""
        return False

    def milestone(self, step: int) -> bool:
        """Whether to validate and save here whatever the intervals say."""
        return False

    def planned_steps(self) -> int | None:
        """The updates that the settings ask for, known without the data."""
        return self.settings.max_steps

    def available_steps(self) -> int | None:
        """The updates that the data allows, or None if it never runs out."""
        return None

    def fingerprints(self) -> dict[str, str]:
        """Digests of the data, which a resumed run must repeat."""
        recipe = self.recipe
        return {"training data": recipe.train_data.fingerprint, "validation data": recipe.valid_data.fingerprint}

    def typical_data(self) -> Corpus | None:
        """Shows what comes before a document in these rows. None: the tokenizer's own start token."""
        return getattr(self.recipe, "train_data", None)


class Objective(Part[S]):
    """From a batch to gradients. By default, next-token loss from a fresh state."""

    windows = 1  # of --seq-length tokens in a row, each with a backward pass of its own

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        """`model` is wrapped by the engine: call it, and ask `recipe.plan.model` for the config."""
        output = model(batch.input_ids, targets=batch.targets, reset=batch.reset)
        return Loss(output.loss_sum, output.count)

    def count(self, batch: Batch) -> Tensor:
        """The count that `loss` will return. The loop needs it first, to divide by the update's total."""
        return (batch.targets != IGNORE).sum()

    def backward_passes(self) -> int:
        """How many times `backpropagate` calls the engine's `backward`."""
        return self.windows

    def backpropagate(self, engine: Engine, batch: Batch, carry: Any, scale: float) -> Loss:
        """Add the gradient of `scale` times one micro-batch's summed loss."""
        loss = self.recipe.loss(engine.model, batch, carry)
        engine.backward(loss.sum * scale)
        return loss


class NextToken(Objective[S]):
    """Next-token loss from the carried state. Over several windows its gradient is exact, in the memory of one."""

    def __init__(self, recipe: "Recipe[Any]", windows: int = 1) -> None:
        super().__init__(recipe)
        self.windows = windows

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        output = model(batch.input_ids, carry, targets=batch.targets, reset=batch.reset)
        return Loss(output.loss_sum, output.count, output.state)

    def backpropagate(self, engine: Engine, batch: Batch, carry: Any, scale: float) -> Loss:
        engine.module.caches_in_training = engine.module.fixed_state  # a cache that grows is never carried
        if "source" not in batch.extra:
            return self._backpropagate(engine, batch, carry, scale)
        with watching_losses() as windows:
            loss = self._backpropagate(engine, batch, carry, scale)
        counts = (batch.targets != IGNORE).sum(1) / self.settings.standard.context_parallel  # to be summed over ranks
        rows = torch.stack((sum(nats.sum(1) for nats in windows), counts), 1)  # type: ignore[arg-type]
        names = sources_of(self.recipe.train_data)
        sums = rows.new_zeros(len(names), 2).index_add_(0, batch.extra["source"], rows)
        return loss._replace(
            metrics={**loss.metrics, **{f"loss/{name}": own for name, own in zip(names, sums, strict=True)}}
        )

    def _backpropagate(self, engine: Engine, batch: Batch, carry: Any, scale: float) -> Loss:
        if self.windows == 1:
            return super().backpropagate(engine, batch, carry, scale)
        rows = (batch.input_ids, batch.targets, self.settings.seq_length, carry)
        output: Any = backward_windows(engine.model, *rows, reset=batch.reset, scale=scale, backward=engine.backward)
        return Loss(output.loss_sum, output.count, output.state)


class Carry(Part[S]):
    """What rows take from one update to the next. By default, nothing."""

    def new_carry(self, rows: int) -> Any:
        """What `rows` rows carry into the first update: None, or nested tuples of tensors with rows first."""
        return None

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        """What these rows start the update from, given what they ended the last one with."""
        return carry


class Validation(Part[S]):
    """By default, the loss on held-out rows of --seq-length tokens."""

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        """Metrics whose names start with `eval_`. The model may be sharded, so all ranks must make the same calls."""
        return self.recipe.held_out(model, self.settings.seq_length)

    def held_out(self, model: LanguageModel, row_length: int, document_resets: bool = False) -> dict[str, float]:
        """Loss and bits per byte of a causal model on rows of `row_length` predictions, each from a fresh state."""
        s, tallies = self.settings, {}
        if len(self.recipe.valid_data) < 2:  # nothing to predict, as with --holdout 0
            return {}
        for name, valid in self.sources.items():
            most = s.eval_tokens and max(s.eval_tokens // len(self.sources), row_length)
            rows = tile(valid, row_length, most, document_resets)
            tallies[name] = tally_rows(
                model, rows, self.recipe.tokenizer, self.ranks, s.rows_per_eval, s.segment_length
            )
        return metrics_by_source(tallies)

    @property
    def sources(self) -> Mapping[str, Corpus]:
        """The held-out data by source. Without --data-weights there is one, with no name."""
        return sources_of(self.recipe.valid_data) or {"": self.recipe.valid_data}


class Parts(NamedTuple):
    rows: Rows[Any]
    objective: Objective[Any]
    carry: Carry[Any]
    validation: Validation[Any]
    reports: Sequence[Part[Any]] = ()

    def all(self) -> list[Part[Any]]:
        return [self.rows, self.objective, self.carry, self.validation, *self.reports]
