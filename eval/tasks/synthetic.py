"""Tasks whose rows are generated, which any causal model can be trained and scored on."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...models.base import IGNORE, LanguageModel
from ...models.config import build_config, require_positive
from ...models.errors import ModelError
from ...models.registry import Registry
from ...utils.config_file import read_value
from ...utils.errors import UserError
from .haystack import Ids

__all__ = ["Row", "Task", "register_task"]

TASKS = Registry("task")
TaskClass = TypeVar("TaskClass", bound=type["Task"])


class Row(NamedTuple):
    """Ids, and what the model must say on reading some of them. Answers are not fed back."""

    ids: Ids  # (length,)
    places: Any  # (answers,)
    answers: Any
    sources: Any = None  # where each answer was in the row, for accuracy by distance

    @property
    def targets(self) -> Ids:
        targets = np.full(len(self.ids), IGNORE)
        targets[self.places] = self.answers
        return targets


class Task:
    """A subclass writes `row`, and its annotated attributes are its options."""

    vocab_size: int

    def row(self, length: int, rng: np.random.Generator) -> Row:
        """A row of `length` ids that depends on `rng` alone. Raises `ValueError` for a length that cannot be."""
        raise NotImplementedError

    def training_length(self, longest: int, rng: np.random.Generator) -> int:
        """A shorter row is padded on the right."""
        return longest

    @property
    def chance(self) -> float | None:
        """The accuracy of a guess."""
        return None


def register_task(name: str) -> Callable[[TaskClass], TaskClass]:
    """Let `--task NAME` choose a `Task`."""
    if not isinstance(name, str):
        raise UserError('register_task needs the task\'s name: write @register_task("name")')

    def register(task: TaskClass) -> TaskClass:
        TASKS.add(name, task if "__dataclass_fields__" in vars(task) else dataclasses.dataclass(task))
        return task

    return register


def find_task(spec: str) -> Task:
    """From a name and its options, such as `mqar,pairs=16,vocab_size=256`."""
    name, *options = (word.strip() for word in spec.split(","))
    if name not in (known := TASKS.all()):
        raise UserError(f"--task must be one of {', '.join(known)}, not {name!r}; add your own with --import FILE")
    pairs = (option.partition("=") for option in options)
    try:
        task: Task = build_config(known[name], {key.replace("-", "_"): read_value(text) for key, _, text in pairs})
        if not hasattr(task, "vocab_size"):
            raise ModelError("its class needs a vocab_size")
        require_positive(task, "vocab_size")
    except ValueError as error:
        choices = ", ".join(field.name for field in dataclasses.fields(known[name])) or "none"
        raise UserError(f"--task {spec}: {error} (its options: {choices})") from error
    return task


def draw(task: Task, length: int, rng: np.random.Generator) -> Row:
    """`task.row`, checked, since a user may have written it."""
    name = type(task).__name__
    try:
        parts: list[Any] = [x if x is None else np.array(x, np.int64, ndmin=1) for x in task.row(length, rng)]
    except ValueError as error:
        raise UserError(f"{name} has no row of {length:,} tokens: {error}") from error
    row = Row(*parts)
    if row.ids.shape != (length,):
        raise UserError(f"{name} was asked for a row of {length:,} tokens, and gave the shape {row.ids.shape}")
    if len({part.shape for part in row[1:] if part is not None}) > 1 or not len(row.places):
        raise UserError(f"a row of {name} needs at least one answer, and as many places as answers")
    for what, values, stop in zip(row._fields, row, (task.vocab_size, length, task.vocab_size), strict=False):
        if not 0 <= values.min() <= values.max() < stop:
            raise UserError(f"{name}'s {what} run from {values.min()} to {values.max()}, outside 0 to {stop - 1}")
    return row


def check_vocabulary(task: Task, model: LanguageModel) -> None:
    usable = min(model.reserved_ids, default=model.vocab_size)
    if task.vocab_size > usable:
        raise UserError(
            f"{type(task).__name__} has {task.vocab_size:,} ids and the model only {usable:,}; "
            "use another model, or give the task a smaller vocab_size"
        )


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


@register_task("induction")
class Induction(Task):
    """Gu and Dao (2023). Id 0 comes twice, the second time last. Say what followed it the first time."""

    vocab_size: int = 16

    def __post_init__(self) -> None:
        _require(self.vocab_size >= 3, "vocab_size must be at least 3")

    def row(self, length: int, rng: np.random.Generator) -> Row:
        _require(length >= 3, "it needs at least 3")
        ids, cue = rng.integers(1, self.vocab_size, length), rng.integers(length - 2)
        ids[cue] = ids[-1] = 0
        return Row(ids, length - 1, ids[cue + 1], cue + 1)

    @property
    def chance(self) -> float:
        return 1 / (self.vocab_size - 1)


@register_task("selective-copy")
class SelectiveCopy(Task):
    """Gu and Dao (2023). Some tokens lie scattered among zeros. Say them in order, one at each closing marker."""

    vocab_size: int = 16  # the last id is the marker
    tokens: int = 16

    def __post_init__(self) -> None:
        _require(self.vocab_size >= 4 and self.tokens >= 1, "vocab_size must be at least 4, and tokens at least 1")

    def row(self, length: int, rng: np.random.Generator) -> Row:
        _require(length >= 2 * self.tokens, f"with tokens={self.tokens} it needs at least {2 * self.tokens}")
        ids, markers = np.zeros(length, np.int64), np.arange(length - self.tokens, length)
        sources = np.sort(rng.choice(markers[0], self.tokens, replace=False))
        ids[sources], ids[markers] = rng.integers(1, self.vocab_size - 1, self.tokens), self.vocab_size - 1
        return Row(ids, markers, ids[sources], sources)

    @property
    def chance(self) -> float:
        return 1 / (self.vocab_size - 2)


@register_task("mqar")
class MQAR(Task):
    """Multi-query associative recall, Arora et al. (2023). Keys and values alternate; then each key comes again."""

    vocab_size: int = 8192  # keys are from its first half and values from its second
    pairs: int | None = None  # None: one for every 16 tokens, while there are keys
    noise: bool = True  # random ids between the queries, and not zeros
    power: float = 0.01  # the j-th place for a query has the weight j^(power − 1), so near ones are likelier

    def __post_init__(self) -> None:
        require_positive(self, "power")
        _require(self.vocab_size >= 4, "vocab_size must be at least 4")
        _require(self.pairs is None or 0 < self.pairs < self.vocab_size // 2, "pairs must be under half of vocab_size")

    def row(self, length: int, rng: np.random.Generator) -> Row:
        half = self.vocab_size // 2
        pairs = self.pairs or min(max(1, length // 16), half - 1)
        _require(length >= 4 * pairs, f"with pairs={pairs} it needs at least {4 * pairs}")
        ids = rng.integers(self.vocab_size, size=length) if self.noise else np.zeros(length, np.int64)
        sources = np.arange(1, 2 * pairs, 2)
        ids[sources - 1] = 1 + rng.choice(half - 1, pairs, replace=False)
        ids[sources] = half + rng.choice(self.vocab_size - half, pairs, replace=False)
        # Sorting log-weights with Gumbel noise draws in turn without replacement.
        logs = (self.power - 1) * np.log(np.arange(1, length // 2 - pairs + 1))
        places = 2 * pairs + 2 * np.argsort(-logs - rng.gumbel(size=len(logs)))[:pairs]
        ids[places] = ids[sources - 1]
        return Row(ids, places, ids[sources], sources)

    @property
    def chance(self) -> float:
        return 1 / (self.vocab_size - self.vocab_size // 2)


@register_task("parity")
class Parity(Task):
    """Random bits. At the last, say whether an odd number were ones."""

    vocab_size = 2
    shortest: int = 3  # training rows have every length from this up

    def __post_init__(self) -> None:
        require_positive(self, "shortest")

    def row(self, length: int, rng: np.random.Generator) -> Row:
        bits = rng.integers(2, size=length)
        return Row(bits, length - 1, bits.sum() % 2)

    def training_length(self, longest: int, rng: np.random.Generator) -> int:
        return int(rng.integers(min(self.shortest, longest), longest + 1))

    @property
    def chance(self) -> float:
        return 0.5
