"""Whether one model's loss differs from another's by more than their seeds do."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

CONFIDENCE = 0.95


class Comparison(NamedTuple):
    verdict: Literal["baseline", "better", "worse", "tie"]
    difference: float = math.nan  # of the mean loss from the baseline's, so below 0 is better
    low: float = math.nan  # the ends of its interval
    high: float = math.nan


def judge(losses: Sequence[float], baseline: Sequence[float]) -> Comparison:
    """From each model's loss by seed. It is a tie if Welch's interval holds 0, or if one seed shows no spread.

    A model with a seed that diverged is worse than one without.
    """
    from scipy.stats import t  # late, as it takes a second

    is_sound, is_baseline_sound = (all(map(math.isfinite, own)) for own in (losses, baseline))
    if not (is_sound and is_baseline_sound):
        return Comparison("better" if is_sound else "worse" if is_baseline_sound else "tie")
    (mean, error), (baseline_mean, baseline_error) = mean_and_error(losses), mean_and_error(baseline)
    difference = mean - baseline_mean
    if error is None or baseline_error is None:
        return Comparison("tie", difference)
    if reach := math.hypot(error, baseline_error):
        freedom = 1 / ((error / reach) ** 4 / (len(losses) - 1) + (baseline_error / reach) ** 4 / (len(baseline) - 1))
        reach *= float(t.ppf((1 + CONFIDENCE) / 2, freedom))
    low, high = difference - reach, difference + reach
    return Comparison("better" if high < 0 else "worse" if low > 0 else "tie", difference, low, high)


def mean_and_error(values: Sequence[float]) -> tuple[float, float | None]:
    """With the standard error, which needs two seeds."""
    has_error = len(values) > 1 and all(map(math.isfinite, values))
    return statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5 if has_error else None
