"""The state that an update starts from, for any model whose state has a fixed size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ...models.state import from_named, map_tensors, memories, named_tensors
from ...utils.cli import flag
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from .engines import Engine
from .parts import Carry
from .recipe import Recipe
from .settings import ModelSettings

ResetSchedule = Literal["doubling", "never", "interval", "every-window"]


@dataclass(kw_only=True)
class StateSettings(ModelSettings):
    initial_state: Literal["zero", "carried", "passed", "noise"] = "zero"
    """What an update starts from: zero, the lane's own state, another lane's, or noise fitted to the final states."""
    bptt_windows: int = 1
    """Windows per update. The gradient is exact across them, in the memory of one."""
    reset_schedule: ResetSchedule = "doubling"
    """When a carried state is zeroed: before updates 0, 2, 4, 8, ...; never; at an interval; or always."""
    reset_interval: int = 64
    """Updates between resets. Giving it selects --reset-schedule interval."""
    state_dropout: float = 0.1
    """The chance that a passed state is zeroed."""
    noise_momentum: float = 0.1
    """The weight of the past in the noise's running mean and variance."""

    def check(self) -> None:
        super().check()
        self.require_positive("bptt_windows", "reset_interval")
        self.require_between(0, 1, "state_dropout", "noise_momentum")


class InitialState(Carry[StateSettings]):
    def __init__(self, recipe: Recipe[Any]) -> None:
        super().__init__(recipe)
        s, model = self.settings, recipe.plan.model
        for name, plain in (("initial_state", "zero"), ("bptt_windows", 1)):
            if getattr(s, name) != plain and not model.fixed_state:
                raise UserError(
                    f"{flag(name)} {getattr(s, name)} needs a state of fixed size, and this {model.family} model's "
                    f"grows with the text; use {flag(name)} {plain}, or a model without full attention"
                )
        if s.initial_state == "passed" and s.rows_per_step < 2:
            raise UserError("--initial-state passed needs another row to pass from: raise --global-batch-size")

    def new_carry(self, rows: int) -> Any:
        model = self.recipe.plan.model  # on the meta device
        zero = model.zero_state(rows, self.recipe.device) if model.fixed_state else None
        for name in (name for name, tensor in named_tensors(zero) if tensor.is_meta):
            raise UserError(f"a mixer's zero_state must make its tensors on `device`, not from its weights: see {name}")
        return zero

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        s, recipe = self.settings, self.recipe
        if (
            s.initial_state == "carried"
            and recipe.continues(step)
            and not resets_before(step - 1, s.reset_schedule, s.reset_interval)
        ):
            return carry
        zero = recipe.new_carry(len(rows))
        if s.initial_state == "passed":
            dropped = torch.tensor([recipe.rng(step, row).random() < s.state_dropout for row in rows])
            dropped = dropped.to(recipe.device, non_blocking=True)
            return map_tensors(lambda x, kept: x.where(dropped.view(-1, *[1] * (x.dim() - 1)), kept), zero, carry)
        if s.initial_state == "noise" and "moments" in recipe.memory:
            generators = [recipe.rng(step, row) for row in rows]
            return draw_noise(recipe.memory["moments"], zero, generators, recipe.plan.model)
        return zero

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        """Per layer, the L2 norm of a row's state, averaged over all rows."""
        s, memory, model = self.settings, self.recipe.memory, self.recipe.plan.model
        found = (memories(own, model) for own in carry or ())
        layers = {index: list(own.values()) for index, own in enumerate(found) if own}
        if not layers:
            return {}
        if s.initial_state == "noise":
            memory["moments"] = fit_noise(memory.get("moments"), carry, self.ranks, s.noise_momentum, model)
        own = torch.stack([torch.cat([x.flatten(1) for x in layer], 1).norm(dim=1).mean() for layer in layers.values()])
        norms = (self.ranks.sum(own) / self.ranks.world_size).tolist()
        return {f"state_norm_{index}": norm for index, norm in zip(layers, norms, strict=True)}


def resets_before(update: int, schedule: ResetSchedule, interval: int) -> bool:
    """Whether the state is zeroed before this update, counted from 0. Doubling fires at 0, 2, 4, 8, 16, ..."""
    return {
        "doubling": update != 1 and update & (update - 1) == 0,
        "never": update == 0,
        "interval": update % interval == 0,
        "every-window": True,
    }[schedule]


def fit_noise(
    moments: Tensor | None, state: Any, ranks: Ranks, momentum: float, model: nn.Module | None = None
) -> Tensor:
    """Update the running mean and mean square of each channel or head: for one tensor after another, in one vector."""
    means = [power.mean((0, 2)) for x in memories(state, model).values() for power in (x, x.square())]
    latest = ranks.sum(torch.cat(means)) / ranks.world_size
    return latest if moments is None else latest.lerp(moments.flatten(), momentum)


def draw_noise(
    moments: Tensor, zero: Any, generators: list[np.random.Generator], model: nn.Module | None = None
) -> Any:
    """`zero` with Gaussian memories of those moments, each row's from its own generator."""
    named, blanks = dict(named_tensors(zero)), memories(zero, model)
    for (name, x), own in zip(
        blanks.items(), moments.flatten().split([2 * x.shape[1] for x in blanks.values()]), strict=True
    ):
        mean, square = own.view(2, -1, 1)
        noise = torch.from_numpy(np.stack([rng.standard_normal(x.shape[1:], dtype=np.float32) for rng in generators]))
        drawn = mean + (square - mean.square()).clamp_min(0).sqrt() * noise
        named[name] = drawn.view_as(named[name]).to(named[name], non_blocking=True)
    return from_named(named, zero)
