"""The optimiser that the settings name, and the schedule of its rate."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ...models.base import LanguageModel
from ...models.roles import DECAYING
from ..config.settings import TrainSettings
from .adafactor import Adafactor
from .muon import Muon

# The default rates for a model that is already trained. docs/fine-tuning.md says what they were tried on.
FINE_TUNING_RATE, LORA_RATE = 3e-5, 3e-4


def make_optimizer(
    s: TrainSettings,
    model: LanguageModel,
    parameters: Iterable[tuple[str, nn.Parameter]],
    rate_share: Callable[[str], float] = lambda name: 1.0,
) -> torch.optim.Optimizer:
    """Roles decide which parameters decay, except that AdamW can follow the rule of the model's own paper.

    `rate_share` gives each parameter's rate as a share of the run's.
    """
    follows_paper = s.optimizer == "adamw" and s.weight_decay_rule == "paper"
    kinds: dict[tuple[bool, bool, float], list[nn.Parameter]] = {}  # by decay, by whether Muon takes them, and by rate
    for name, parameter in parameters:
        role = model.role(name)
        decays = model.decays(name) if follows_paper else role in DECAYING
        kinds.setdefault((decays, s.optimizer == "muon" and role == "matrix", rate_share(name)), []).append(parameter)
    matrices, groups = list[dict[str, Any]](), list[dict[str, Any]]()
    for (decays, is_matrix, share), own in sorted(kinds.items(), reverse=True):
        group = {"params": own, "lr": share * s.learning_rate, "weight_decay": s.weight_decay if decays else 0.0}
        (matrices if is_matrix else groups).append(group)
    if s.optimizer == "sgd":
        return torch.optim.SGD(groups, s.learning_rate)
    if s.optimizer == "adafactor":
        return Adafactor(
            groups, s.learning_rate, relative_step=False, scale_parameter=False, dynamic_weight_decay=False
        )

    def adamw() -> torch.optim.AdamW:
        return torch.optim.AdamW(groups, s.learning_rate, (s.beta1, s.beta2), s.adam_eps, fused=True)

    if not matrices:
        return adamw()
    dtype = torch.bfloat16 if s.precision == "bf16-mixed" else torch.float32
    return Muon(matrices, s.learning_rate, dtype=dtype, others=adamw() if groups else None)


def scheduled_rate(
    step: int, total_steps: int, peak: float, warmup: int, schedule: str, floor: float = 0.0, decay: int | None = None
) -> float:
    """The rate of update `step`. As in the originals, the schedule is read at the number of updates already made."""
    done = step - 1
    if done < warmup:
        return peak * done / warmup
    start = max(warmup, total_steps - (total_steps // 5 if decay is None else decay)) if schedule == "wsd" else warmup
    progress = min(1.0, max(0, done - start) / max(1, total_steps - start))
    share = {"constant": 1.0, "cosine": (1 + math.cos(math.pi * progress)) / 2}.get(schedule, 1 - progress)
    return peak * (floor + (1 - floor) * share)
