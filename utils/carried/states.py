"""When a lane's state is zeroed, and what may stand in for it."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ...models.ssm import LayerState
from ..training.ranks import Ranks

ResetSchedule = Literal["doubling", "never", "interval", "every-window"]
State = Sequence[LayerState]


def resets_before(update: int, schedule: ResetSchedule, interval: int) -> bool:
    """Whether the state is zeroed before this update, counted from 0. Doubling fires at 0, 2, 4, 8, 16, ..."""
    return {
        "doubling": update != 1 and update & (update - 1) == 0,
        "never": update == 0,
        "interval": update % interval == 0,
        "every-window": True,
    }[schedule]


def zero_rows(state: State, dropped: Sequence[bool]) -> State:
    mask = torch.tensor(dropped, device=state[0].ssm.device)
    return tuple(
        LayerState(*(leaf.masked_fill(mask.view(-1, *[1] * (leaf.dim() - 1)), 0.0) for leaf in layer))
        for layer in state
    )


def state_norms(state: State, ranks: Ranks) -> list[float]:
    """Per layer, the L2 norm of a lane's SSM state, averaged over all lanes."""
    own = torch.stack([layer.ssm.flatten(1).norm(dim=1).mean() for layer in state])
    return (ranks.sum(own) / ranks.world_size).tolist()


def fit_noise(moments: Tensor | None, state: State, ranks: Ranks, momentum: float) -> Tensor:
    """Update the running mean and mean square of the final SSM states: (layers, 2, channels or heads)."""
    flat = torch.stack([layer.ssm.flatten(2) for layer in state])  # (layers, rows, channels or heads, rest)
    latest = ranks.sum(torch.stack([flat.mean((1, 3)), flat.square().mean((1, 3))], 1)) / ranks.world_size
    return latest if moments is None else latest.lerp(moments, momentum)


def draw_noise(moments: Tensor, like: State, rows: range, rng: Callable[[int], np.random.Generator]) -> State:
    """Gaussian SSM states with those moments, each row's from its own generator, and zero conv states."""
    shape = (len(like), *like[0].ssm.flatten(2).shape[1:])
    noise = torch.from_numpy(np.stack([rng(row).standard_normal(shape, dtype=np.float32) for row in rows], 1))
    mean, square = moments[:, :, None, :, None].unbind(1)
    drawn = mean + (square - mean.square()).clamp_min(0).sqrt() * noise
    return tuple(
        LayerState(torch.zeros_like(layer.conv), ssm.reshape(layer.ssm.shape).to(layer.ssm.device))
        for layer, ssm in zip(like, drawn, strict=True)
    )
