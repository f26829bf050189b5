"""Giving a model the same budget, or the same size, as the baseline."""

from collections.abc import Callable
from typing import Any

from ...models.errors import ModelError
from ...utils.errors import UserError

CLOSE, TOLERATED = 0.01, 0.05  # shares by which a match may be off: one that counts as exact, and the most for a size

# The keys by which the families' configs are resized.
_MLP_WIDTHS = ("mlp_width", "intermediate_size")
_WIDTHS = ("d_model", "hidden_size")
_ALIGNMENT = 8  # matmuls are slow on widths that are no multiple of it


def updates_for(budget: float, per_update: float) -> int:
    """The number of updates that comes nearest to a budget of FLOPs or of tokens."""
    return max(1, round(budget / per_update))


def resize(config: Any, count: Callable[[dict[str, int]], int], target: int) -> dict[str, int]:
    """The change to a config that brings it nearest to `target` parameters. `count` counts them after a change.

    The MLP's width is tried first, since it takes any value and leaves the mixers alone, and then the model's width.
    """
    now = count({})
    best: tuple[int, dict[str, int]] = (now, {})
    for keys, candidates in ((_MLP_WIDTHS, _mlp_widths), (_WIDTHS, _widths)):
        for key in (key for key in keys if getattr(config, key, None)):
            if abs(best[0] / target - 1) > (CLOSE if keys is _MLP_WIDTHS else TOLERATED):
                sizes = candidates(getattr(config, key), now, target, lambda size, key=key: count({key: size}))
                tried = [best, *((parameters, {key: size}) for size, parameters in sizes.items())]
                best = min(tried, key=lambda pair: abs(pair[0] - target))
    if abs(best[0] / target - 1) > TOLERATED:
        raise UserError(
            f"no width brings it within {TOLERATED:.0%} of the baseline's {target:,} parameters; the nearest has "
            f"{best[0]:,}.\nChange its number of layers, give it an MLP, or use `match: flops`."
        )
    return best[1]


def _mlp_widths(width: int, now: int, target: int, count: Callable[..., int]) -> dict[int, int]:
    """The parameters at the best aligned width or, if that is not close, at the best of all. They grow in a line."""
    slope = (count(width + _ALIGNMENT) - now) / _ALIGNMENT
    found: dict[int, int] = {}
    for multiple in (_ALIGNMENT, 1) if slope > 0 else ():
        size = multiple * round((width + (target - now) / slope) / multiple)
        if size >= _ALIGNMENT:
            found[size] = count(size)
            if abs(found[size] / target - 1) <= CLOSE:
                break
    return found


def _widths(width: int, now: int, target: int, count: Callable[..., int]) -> dict[int, int]:
    """The parameters at each width that the model takes, from its own until the target is passed."""
    aligned = width // _ALIGNMENT * _ALIGNMENT
    wider, narrower = range(aligned + _ALIGNMENT, 4 * width, _ALIGNMENT), range(aligned, 0, -_ALIGNMENT)
    found: dict[int, int] = {}
    for size in wider if now < target else narrower:
        try:
            found[size] = count(size)
        except ModelError:  # as when its heads do not divide that width
            continue
        if (found[size] < target) != (now < target):
            break
    return found
