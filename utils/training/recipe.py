"""What a training script tells the loop: its model, its data, its loss and its extra logging."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ...models.base import IGNORE, LanguageModel
from ...models.loading import ModelPlan
from ..data import Corpus, load_corpora
from ..text import printable
from ..tokenizer import Tokenizer, choose_tokenizer
from .ranks import Ranks
from .settings import TrainSettings
from .tracking import Tracker
from .validation import score_metrics, tally_rows, tile

if TYPE_CHECKING:
    from .engines import Engine

S = TypeVar("S", bound=TrainSettings)


@dataclass(frozen=True)
class Batch:
    """Rows of one update. Every tensor has rows first; the loop moves them to the device."""

    input_ids: Tensor
    targets: Tensor  # already shifted; IGNORE where nothing is predicted
    reset: Tensor | None = None
    extra: Mapping[str, Tensor] = field(default_factory=dict)

    def to(self, device: torch.device) -> "Batch":
        reset = None if self.reset is None else self.reset.to(device)
        extra = {name: tensor.to(device) for name, tensor in self.extra.items()}
        return Batch(self.input_ids.to(device), self.targets.to(device), reset, extra)


class Loss(NamedTuple):
    sum: Tensor  # nats
    count: Tensor  # type: ignore[assignment]
    carry: Any = None  # handed, detached, to the same rows in the next update
    metrics: Mapping[str, Tensor] = MappingProxyType({})  # scalars, logged as their mean over micro-batches and ranks


class Recipe(Generic[S]):
    """Only `plan_model` and `batch` must be written. What a method returns may depend on the settings, the step
    and the row, but never on the rank or on earlier calls: that is what makes a resume exact. Steps count from 1.
    """

    name: ClassVar[str]
    settings_class: type[S]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]  # "demo" and "paper": field -> default
    aliases: ClassVar[Mapping[str, str]] = {}  # the original's flag -> field
    model_flags: ClassVar[tuple[str, ...]] = ()  # fields that name a model, and so imply the paper preset
    batch_follows_ranks: ClassVar[bool] = True  # a micro-batch or accumulation flag replaces a preset's global batch

    # Set by `load_data`, which a dry run skips
    tokenizer: Tokenizer
    train_data: Corpus
    valid_data: Corpus
    # Set by the loop before the first update
    total_steps: int

    def __init__(self, settings: S, ranks: Ranks, device: torch.device) -> None:
        self.settings, self.ranks, self.device = settings, ranks, device
        self.memory: dict[str, Tensor] = {}  # the same on all ranks, and kept in checkpoints
        self.tracker = Tracker(settings)
        self.plan = self.plan_model()

    # Before training

    @classmethod
    def adjust(cls, settings: S, given: Collection[str]) -> S:
        """Derive settings from others. `given` holds the fields that the command line set."""
        return settings

    @classmethod
    def processes(cls, settings: S) -> tuple[int, int] | None:
        """(machines, ranks on each) to start when there is no launcher, and to assume in a dry run."""
        return None

    def plan_model(self) -> ModelPlan:
        raise NotImplementedError

    def load_data(self) -> None:
        """Runs on every rank before the process group exists, so it may take as long as it needs."""
        self.tokenizer = choose_tokenizer(self.settings.tokenizer, self.plan.model)
        self.train_data, self.valid_data = load_corpora(
            self.settings, self.tokenizer, vocab_size=self.plan.model.vocab_size
        )
        self.say(f"Training on {self.train_data.description}")

    def fingerprints(self) -> dict[str, str]:
        """Digests of the data, which a resumed run must repeat."""
        return {"training data": self.train_data.fingerprint, "validation data": self.valid_data.fingerprint}

    @property
    def row_length(self) -> int:
        """The tokens that one row feeds the model in an update."""
        return self.settings.seq_length

    def planned_steps(self) -> int | None:
        """The updates that the settings ask for, known without the data."""
        return self.settings.max_steps

    def available_steps(self) -> int | None:
        """The updates that the data allows, or None if it never runs out."""
        return None

    def optimizer(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        """Its state must be tensors only, so that checkpoints can hold it."""
        s, named = self.settings, list(parameters)
        groups = [
            {"params": [p for name, p in named if self.plan.model.decays(name) == decays], "weight_decay": decay}
            for decays, decay in ((True, s.weight_decay), (False, 0.0))
        ]
        groups = [group for group in groups if group["params"]]
        return torch.optim.AdamW(groups, s.learning_rate, (s.beta1, s.beta2), s.adam_eps, fused=True)

    # Each update

    def learning_rate(self, step: int) -> float:
        s = self.settings
        return scheduled_rate(step, self.total_steps, s.learning_rate, s.warmup_steps, s.lr_schedule, s.min_lr_ratio)

    def rng(self, *keys: int) -> np.random.Generator:
        """Random numbers that depend on the seed and on `keys`, such as a step and a row, alone."""
        return np.random.default_rng([self.settings.seed, len(keys), *keys])

    def batch(self, step: int, rows: range) -> Batch:
        """These rows of the update's global batch."""
        raise NotImplementedError

    def count(self, batch: Batch) -> Tensor:
        """The count that `loss` will return. The loop needs it first, to divide by the update's total."""
        return (batch.targets != IGNORE).sum()

    def new_carry(self, rows: int) -> Any:
        """What `rows` rows carry into the first update: None, or nested tuples of tensors with rows first."""
        return None

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        """What these rows start the update from, given what they ended the last one with."""
        return carry

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        """`model` is wrapped by the engine: call it, and ask `self.plan.model` for the config."""
        output = model(batch.input_ids, targets=batch.targets, reset=batch.reset)
        return Loss(output.loss_sum, output.count)

    def backward_passes(self) -> int:
        """How many times `backpropagate` calls the engine's `backward`."""
        return 1

    def backpropagate(self, engine: "Engine", batch: Batch, carry: Any, scale: float) -> Loss:
        """Add the gradient of `scale` times one micro-batch's summed loss."""
        loss = self.loss(engine.model, batch, carry)
        engine.backward(loss.sum * scale)
        return loss

    def after_update(self, step: int, engine: "Engine", carry: Any) -> Mapping[str, float]:
        """More metrics for the update's line. Runs on all ranks, without gradients, before any checkpoint."""
        return {}

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record an update's metrics."""
        self.tracker.log(step, metrics)

    def milestone(self, step: int) -> bool:
        """Whether to validate and save here whatever the intervals say."""
        return False

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        """Metrics whose names start with `eval_`. The model may be sharded, so all ranks must make the same calls."""
        return self.held_out(model, self.settings.seq_length)

    def held_out(self, model: LanguageModel, row_length: int, document_resets: bool = False) -> dict[str, float]:
        """Loss and bits per byte of a causal model on rows of `row_length` predictions, each from a fresh state."""
        s = self.settings
        if len(self.valid_data) < 2:  # nothing to predict, as with --holdout 0
            return {}
        rows = tile(self.valid_data, row_length, s.eval_tokens and max(s.eval_tokens, row_length), document_resets)
        tally = tally_rows(model, rows, self.tokenizer, self.ranks, s.eval_batch_size or s.rows_per_pass, s.seq_length)
        return score_metrics(tally.score())

    # After training

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        """Samples and plots. Runs on rank 0 alone; `load()` gives the finished model, whole and on the device."""

    def say(self, message: str) -> None:
        """Print on rank 0, above the progress bar."""
        if self.ranks.is_main:
            tqdm.write(printable(message))


def scheduled_rate(step: int, total_steps: int, peak: float, warmup: int, schedule: str, floor: float = 0.0) -> float:
    """The rate of update `step`. As in the originals, the schedule is read at the number of updates already made."""
    done = step - 1
    if done < warmup:
        return peak * done / warmup
    progress = min(1.0, (done - warmup) / max(1, total_steps - warmup))
    share = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
    return peak * (floor + (1 - floor) * share)
