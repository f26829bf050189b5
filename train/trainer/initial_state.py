"""The state that an update starts from, for any model whose state has a fixed size."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models.base import LanguageModel
from ...models.state import from_named, map_tensors, memories, named_tensors
from ...utils.errors import UserError
from ...utils.flags import flag
from ...utils.ranks import Ranks
from ..config.settings import StateSettings
from .engines import Engine
from .parts import Carry, seeded_rng


def check_state_settings(s: StateSettings, model: LanguageModel) -> None:
    for name, plain in (("initial_state", "zero"), ("bptt_windows", 1)):
        if getattr(s, name) != plain and not model.fixed_state:
            raise UserError(
                f"{flag(name)} {getattr(s, name)} needs a state of fixed size, and this {model.family} model's "
                f"grows with the text; use {flag(name)} {plain}, or a model without full attention"
            )
    if s.initial_state == "passed" and s.rows_per_step < 2:
        raise UserError("--initial-state passed needs another row to pass from: raise --global-batch-size")


class InitialState(Carry):
    """Follows --initial-state. `model` is on the meta device, and `memory` is saved in checkpoints."""

    def __init__(
        self,
        model: LanguageModel,
        settings: StateSettings,
        ranks: Ranks,
        device: torch.device,
        memory: dict[str, Tensor],
    ) -> None:
        self._model, self._settings, self._ranks, self._device, self._memory = model, settings, ranks, device, memory
        self.needs_loss_carry = settings.initial_state != "zero"
        self.needs_same_text = settings.initial_state == "carried"

    def new_carry(self, rows: int) -> Any:
        zero = self._model.zero_state(rows, self._device) if self._model.fixed_state else None
        if on_meta := [name for name, tensor in named_tensors(zero) if tensor.is_meta]:
            raise UserError(
                f"a mixer's zero_state must make its tensors on `device`, not from its weights: see {on_meta[0]}"
            )
        return zero

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        s = self._settings
        if s.initial_state == "carried":
            return self._zeroed(carry, [starts_from_zero(step - 1, row, s) for row in rows])
        if s.initial_state == "passed":
            return self._zeroed(carry, [seeded_rng(s.seed, step, row).random() < s.state_dropout for row in rows])
        zero = self.new_carry(len(rows))
        if s.initial_state == "noise" and "moments" in self._memory:
            generators = [seeded_rng(s.seed, step, row) for row in rows]
            return draw_noise(self._memory["moments"], zero, generators, self._model)
        return zero

    def _zeroed(self, carry: Any, chosen: list[bool]) -> Any:
        """`carry` with the zero state in the `chosen` rows."""
        if not any(chosen):
            return carry
        zero, flags = self.new_carry(len(chosen)), torch.tensor(chosen).to(self._device, non_blocking=True)
        return map_tensors(lambda x, kept: x.where(flags.view(-1, *[1] * (x.dim() - 1)), kept), zero, carry)

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        """Per layer, the L2 norm of a row's state, averaged over all rows."""
        s, memory, model = self._settings, self._memory, self._model
        found = (memories(own, model) for own in carry or ())
        layers = {index: list(own.values()) for index, own in enumerate(found) if own}
        if not layers:
            return {}
        if s.initial_state == "noise":
            memory["moments"] = fit_noise(memory.get("moments"), carry, self._ranks, s.noise_momentum, model)
        own = torch.stack([torch.cat([x.flatten(1) for x in layer], 1).norm(dim=1).mean() for layer in layers.values()])
        norms = (self._ranks.sum(own) / self._ranks.world_size).tolist()
        return {f"state_norm_{index}": norm for index, norm in zip(layers, norms, strict=True)}


def starts_from_zero(update: int, lane: int, s: StateSettings) -> bool:
    """Whether a lane's carried state is zeroed before this update, counted from 0."""
    is_doubling = update != 1 and update & (update - 1) == 0  # 0, 2, 4, 8, 16, ...
    if s.reset_schedule == "mixed":
        # Under doubling alone a model hardly ever meets the zero state, and so reads the start of a prompt badly. Every
        # fourth lane therefore never carries. With fewer than four lanes, the last does so a quarter of the time.
        lanes = s.rows_per_step
        return is_doubling or (lane % 4 == 3 if lanes >= 4 else lane == lanes - 1 and update % 64 >= 48)
    return {
        "doubling": is_doubling,
        "never": update == 0,
        "interval": update % s.reset_interval == 0,
        "every-window": True,
    }[s.reset_schedule]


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
