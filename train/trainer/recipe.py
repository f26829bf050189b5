"""A training script: its settings, its model, its data, its optimiser and its parts.

`launch.py` asks for them in the order of this file.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...models.plan import ModelPlan
from ...utils.data import Corpus, load_corpora
from ...utils.data.loading import load_mixture
from ...utils.data.mixture import sources_of
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from ...utils.tokenizer import Tokenizer, choose_tokenizer
from ..config.settings import ModelSettings, TrainSettings
from .lanes import Lanes
from .next_token import HeldOutLoss, NextToken
from .optimizers import FINE_TUNING_RATE, LORA_RATE, make_optimizer, scheduled_rate
from .parts import Batch, Carry, Loss, Parts, seeded_rng
from .starting_model import default_tokenizer, names_trained_model, plan_start, prepare_plan
from .tracking import Tracker

S = TypeVar("S", bound=TrainSettings)


class Recipe(Generic[S]):
    """A script overrides `loss`, `batch` or `optimizer`, or chooses other parts."""

    name: ClassVar[str]
    settings_class: type[S]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]  # "demo" and "paper": field -> default
    aliases: ClassVar[Mapping[str, str]] = {}  # the original's flag -> field
    model_flags: ClassVar[tuple[str, ...]] = ()  # fields that name a model, and so imply the paper preset
    batch_follows_ranks: ClassVar[bool] = True  # a micro-batch or accumulation flag replaces a preset's global batch
    honours_masks = False  # a script whose own `batch` leaves out what `Corpus.ignored` marks says so here

    # Set by `load_data`, which a dry run skips
    tokenizer: Tokenizer
    train_data: Corpus
    valid_data: Corpus
    # Set before the first update
    parts: Parts
    total_steps: int

    def __init__(self, settings: S, ranks: Ranks, device: torch.device) -> None:
        self.settings, self.ranks, self.device = settings, ranks, device
        self.memory: dict[str, Tensor] = {}  # the same on all ranks, and kept in checkpoints
        self.tracker = Tracker(settings)

    # The settings

    @classmethod
    def adjust(cls, settings: S, given: Collection[str]) -> S:
        """The settings with what the flags imply. `given` holds the fields that the user set."""
        return settings

    @classmethod
    def fresh_defaults(cls, settings: S) -> dict[str, Any]:
        """Defaults that must be known before the model is planned. A resumed run has its own, and is not asked."""
        return {"tokenizer": default_tokenizer(settings)} if isinstance(settings, ModelSettings) else {}

    @classmethod
    def processes(cls, settings: S) -> tuple[int, int] | None:
        """(machines, ranks on each) to start when there is no launcher, and to assume in a dry run."""
        return None

    def unused_settings(self) -> Collection[str]:
        """Fields whose values say nothing about this run, such as the sizes of a model that another has replaced."""
        return ()

    # The model

    def plan_model(self) -> ModelPlan:
        return plan_start(cast(ModelSettings, self.settings))

    @cached_property
    def plan(self) -> ModelPlan:
        """The model on the meta device, with its adapters and frozen weights, and the source of its first weights."""
        return prepare_plan(self.plan_model(), self.settings)

    def check_model(self) -> None:
        """Refuse a model that does not suit the settings. This comes before the data is read, and in a dry run too."""

    @property
    def fine_tunes(self) -> bool:
        """Whether the first weights are trained ones."""
        s = self.settings
        if s.dry_run:
            return isinstance(s, ModelSettings) and names_trained_model(s)
        return self.plan.pretrained and not s.random_start

    # The data

    def load_data(self) -> None:
        """Runs on every rank before the process group exists, so it may take as long as it needs."""
        s, model = self.settings, self.plan.model
        self.tokenizer = choose_tokenizer(s.tokenizer, model)
        if weights := s.data_weights:
            self.train_data, self.valid_data = load_mixture(s, weights, self.tokenizer, vocab_size=model.vocab_size)
        else:
            self.train_data, self.valid_data = load_corpora(s, self.tokenizer, vocab_size=model.vocab_size)
        self.say(f"Training on {self.train_data.description}")

    def fingerprints(self) -> dict[str, str]:
        """Digests of the data, which a resumed run must repeat."""
        return {"training data": self.train_data.fingerprint, "validation data": self.valid_data.fingerprint}

    def typical_data(self) -> Corpus | None:
        """Shows which token comes before a document in training. None stands for the tokenizer's own start token."""
        return getattr(self, "train_data", None)

    def has_masks(self) -> bool:
        return hasattr(self, "train_data") and self.train_data.has_masks

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        """Defaults that depend on the model and the data. They never replace what is `given`, or a resumed run's own.

        A demo's rate is for random weights, and would wreck trained ones. A paper's preset keeps its original's.
        """
        if not self.fine_tunes or self.settings.preset != "demo":
            return {}
        return {"learning_rate": FINE_TUNING_RATE if self.settings.lora_rank is None else LORA_RATE}

    def planned_steps(self) -> int | None:
        """The updates that the settings ask for, known without the data."""
        return self.settings.max_steps

    # The parts

    def choose_parts(self) -> Parts:
        """Called on every rank once the data is loaded. There is no process group yet, so it may take its time."""
        s, ranks = self.settings, self.ranks
        return Parts(
            rows=Lanes(self.train_data, s, ranks),
            objective=NextToken(sources=list(sources_of(self.train_data))),
            carry=Carry(),
            validation=HeldOutLoss(self.valid_data, self.tokenizer, s, ranks, s.seq_length),
        )

    # Each update

    def batch(self, step: int, rows: range) -> Batch:
        """These rows of update `step`. They must follow from the settings, the step and the row alone."""
        self.honours_masks |= self.parts.rows.honours_masks  # so an override that builds on these rows does too
        return self.parts.rows.batch(step, rows)

    def require_masks_honoured(self) -> None:
        if self.has_masks() and not self.honours_masks and not self.settings.ignores_masks:
            raise UserError(
                f"the data has loss masks, and the rows of {self.name} do not honour them. Give --no-loss-masks to "
                "learn every token, or use `longzoo train lm`. Rows of your own that do can set honours_masks = True"
            )

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        """The loss of one window of this rank's share, starting from the state `carry`."""
        return self.parts.objective.loss(model, batch, carry)

    @property
    def has_own_loss(self) -> bool:
        """Whether the loss is the user's and not one of ours."""
        losses = (type(self).loss, type(self.parts.objective).loss)
        return not all(loss.__module__.startswith("longzoo.") for loss in losses)

    def carry_after(self, model: nn.Module, batch: Batch, carry: Any) -> Any:
        """`loss(...).carry`, which is all that the first pass over several windows needs. Ours can skip the head."""
        if type(self).loss is Recipe.loss and type(self.parts.objective).loss is NextToken.loss:
            return model(batch.input_ids, carry, reset=batch.reset, last_only=True).state
        return self.loss(model, batch, carry).carry

    def optimizer(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        """For the parameters that learn, by name. Its state must be tensors only, so that checkpoints can hold it."""
        return make_optimizer(self.settings, self.plan.model, parameters)

    def warmup_length(self) -> int:
        return self.settings.warmup_steps

    def learning_rate(self, step: int) -> float:
        s = self.settings
        shape = (self.warmup_length(), s.lr_schedule, s.min_lr_ratio, s.decay_steps)
        return scheduled_rate(step, self.total_steps, s.learning_rate, *shape)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record an update's metrics."""
        self.tracker.log(step, metrics)

    # For a script's own code

    @property
    def row_length(self) -> int:
        """The tokens that one row feeds the model in an update."""
        return self.settings.row_length

    def rng(self, *keys: int) -> np.random.Generator:
        """Random numbers that depend on the seed and on `keys`, such as a step and a row, and on nothing else."""
        return seeded_rng(self.settings.seed, *keys)

    def say(self, message: str) -> None:
        """Print on rank 0, above the progress bar."""
        self.ranks.say(message)
