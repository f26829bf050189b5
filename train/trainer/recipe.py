"""What a training script tells the loop: its settings, its model, its data, its optimiser and its parts."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ...models.base import LanguageModel
from ...models.errors import ModelError
from ...models.loading import ModelPlan
from ...utils.data import Corpus, load_corpora
from ...utils.data.loading import load_mixture
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from ...utils.text import printable
from ...utils.tokenizer import Tokenizer, choose_tokenizer
from .engines import Engine
from .optimizers import make_optimizer, scheduled_rate
from .parts import Carry, Objective, Parts, Rows, S, Validation
from .profiling import Profile
from .settings import ModelSettings
from .starting_model import default_tokenizer, plan_start, with_adapters
from .tracking import Tracker

P = ParamSpec("P")
R = TypeVar("R")


def _of(part: str, method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    return lambda recipe, /, *args, **kwargs: getattr(getattr(recipe._parts, part), method.__name__)(*args, **kwargs)


class Recipe(Generic[S]):
    """A script writes `choose_parts`. The loop reaches each part through the hooks at the end of this class."""

    name: ClassVar[str]
    settings_class: type[S]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]  # "demo" and "paper": field -> default
    aliases: ClassVar[Mapping[str, str]] = {}  # the original's flag -> field
    model_flags: ClassVar[tuple[str, ...]] = ()  # fields that name a model, and so imply the paper preset
    batch_follows_ranks: ClassVar[bool] = True  # a micro-batch or accumulation flag replaces a preset's global batch
    refuses_idle_flags: ClassVar[bool] = False  # else it warns, so that commands which were released keep running

    # Set by `load_data`, which a dry run skips
    tokenizer: Tokenizer
    train_data: Corpus
    valid_data: Corpus
    # Set before the first update
    total_steps: int

    def __init__(self, settings: S, ranks: Ranks, device: torch.device) -> None:
        self.settings, self.ranks, self.device = settings, ranks, device
        self.memory: dict[str, Tensor] = {}  # the same on all ranks, and kept in checkpoints
        self.tracker = Tracker(settings)
        self.plan = with_adapters(self.plan_model(), settings.standard)
        if settings.standard.context_parallel > 1:
            try:
                self.plan.model.check_split()
            except ModelError as error:
                raise UserError(f"--context-parallel: {error}") from error
        parts = self.choose_parts()
        self._parts = parts._replace(reports=[*parts.reports, *[Profile(self)] * settings.standard.profile])

    @classmethod
    def adjust(cls, settings: S, given: Collection[str]) -> S:
        """The settings with what the flags imply. `given` holds the fields that the command line set."""
        return settings

    @classmethod
    def fresh_defaults(cls, settings: S) -> dict[str, Any]:
        """Defaults that depend on the model, the data or the machine. A resumed run has its own, and is not asked."""
        return {"tokenizer": default_tokenizer(settings)} if isinstance(settings, ModelSettings) else {}

    @classmethod
    def idle_flags(cls, settings: S) -> Mapping[str, str]:
        """Fields that would have no effect in these settings, and what each needs."""
        s = settings.standard
        needs = {
            "--strategy deepspeed": (s.strategy == "deepspeed", ["zero_stage"]),
            "--strategy fsdp": (s.strategy == "fsdp", ["hsdp"]),
            "--lr-schedule wsd": (s.lr_schedule == "wsd", ["decay_steps"]),
            "--optimizer adamw or muon": (s.optimizer in ("adamw", "muon"), ["beta1", "beta2", "adam_eps"]),
            "--lora-rank": (s.lora_rank is not None, ["lora_alpha", "lora_targets"]),
        }
        idle = {name: need for need, (met, names) in needs.items() if not met for name in names}
        return {name: need for name, need in idle.items() if name not in s.shadowed()}

    def unused_settings(self) -> Collection[str]:
        """Fields whose values say nothing about this run, such as the sizes of a model that another has replaced."""
        return ()

    @classmethod
    def processes(cls, settings: S) -> tuple[int, int] | None:
        """(machines, ranks on each) to start when there is no launcher, and to assume in a dry run."""
        return None

    def plan_model(self) -> ModelPlan:
        return plan_start(cast(ModelSettings, self.settings))

    def choose_parts(self) -> Parts:
        return Parts(Rows(self), Objective(self), Carry(self), Validation(self))

    def load_data(self) -> None:
        """Runs on every rank before the process group exists, so it may take as long as it needs."""
        s, model = self.settings.standard, self.plan.model
        self.tokenizer = choose_tokenizer(s.tokenizer, model)
        if weights := s.data_weights:
            self.train_data, self.valid_data = load_mixture(s, weights, self.tokenizer, vocab_size=model.vocab_size)
        else:
            self.train_data, self.valid_data = load_corpora(s, self.tokenizer, vocab_size=model.vocab_size)
        self.say(f"Training on {self.train_data.description}")

    def optimizer(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        """Its state must be tensors only, so that checkpoints can hold it."""
        return make_optimizer(self.settings.standard, self.plan.model, parameters)

    def warmup_length(self) -> int:
        return self.settings.warmup_steps

    def learning_rate(self, step: int) -> float:
        s = self.settings.standard
        shape = (self.warmup_length(), s.lr_schedule, s.min_lr_ratio, s.decay_steps)
        return scheduled_rate(step, self.total_steps, s.learning_rate, *shape)

    def rng(self, *keys: int) -> np.random.Generator:
        """Random numbers that depend on the seed and on `keys`, such as a step and a row, alone."""
        return np.random.default_rng([self.settings.seed, len(keys), *keys])

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record an update's metrics."""
        self.tracker.log(step, metrics)

    def say(self, message: str) -> None:
        """Print on rank 0, above the progress bar."""
        if self.ranks.is_main:
            tqdm.write(printable(message))

    # Hooks. Each is the method of the same name in parts.py, unless a subclass writes its own.

    batch = _of("rows", Rows.batch)
    workers = _of("rows", Rows.workers)
    continues = _of("rows", Rows.continues)
    milestone = _of("rows", Rows.milestone)
    planned_steps = _of("rows", Rows.planned_steps)
    available_steps = _of("rows", Rows.available_steps)
    fingerprints = _of("rows", Rows.fingerprints)
    typical_data = _of("rows", Rows.typical_data)
    loss = _of("objective", Objective.loss)
    count = _of("objective", Objective.count)
    backward_passes = _of("objective", Objective.backward_passes)
    backpropagate = _of("objective", Objective.backpropagate)
    new_carry = _of("carry", Carry.new_carry)
    carry_in = _of("carry", Carry.carry_in)
    evaluate = _of("validation", Validation.evaluate)
    held_out = _of("validation", Validation.held_out)

    @property
    def row_length(self) -> int:
        """The tokens that one row feeds the model in an update."""
        return self.settings.seq_length * self._parts.objective.windows

    def prepare_parts(self) -> None:
        if hasattr(self, "train_data") and self.train_data.has_masks and not self._parts.rows.honours_masks:
            self.say(f"warning: {self.name} does not use the data's loss masks in training; `train lm` does")
        for part in self._parts.all():
            part.prepare()

    def outputs(self) -> list[Path]:
        return [file for part in self._parts.all() for file in part.outputs()]

    def before_update(self, step: int) -> None:
        for part in self._parts.all():
            part.before_update(step)

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        return {
            key: value for part in self._parts.all() for key, value in part.after_update(step, engine, carry).items()
        }

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        for part in self._parts.all():
            part.finish(load)
