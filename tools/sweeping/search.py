"""Finding a model's best learning rate with one seed, and then running the other seeds at that rate."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Trial(NamedTuple):
    rate: float
    seed: int
    is_search: bool  # it serves to choose the rate. A caller may give it a shorter run than the seeds get


@dataclass(frozen=True)
class Tuned(Generic[T]):
    search: Mapping[float, T]  # the first seed's results, by rising rate
    rate: float
    seeds: Sequence[T]  # at that rate
    unstable: Sequence[float]  # rates that did better with the first seed, but at which another seed diverged


def tune(
    run: Callable[[Sequence[Trial]], Sequence[T]],
    loss: Callable[[T], float],
    rates: Sequence[float],
    seeds: Sequence[int],
    widenings: int = 0,
) -> Tuned[T]:
    """`run` gets trials that do not depend on each other, and gives a result for each. `loss` ranks the results.

    While the best rate is the lowest or the highest, the grid gets another beyond it, at most `widenings` times. A loss
    that is not finite means that the run diverged. If a seed does so at the best rate, the next best is taken.
    """
    search: dict[float, T] = {}

    def ranked() -> list[float]:
        """The rates that did not diverge, the best first. If all did, the lowest."""
        finite = [rate for rate in sorted(search) if math.isfinite(loss(search[rate]))]
        return sorted(finite, key=lambda rate: loss(search[rate])) or [min(search)]

    def try_rates(*new: float) -> None:
        search.update(zip(new, run([Trial(rate, seeds[0], True) for rate in new]), strict=True))

    try_rates(*sorted(rates))
    for _ in range(widenings if len(rates) > 1 else 0):
        if ranked()[0] == min(search):
            try_rates(_beyond(rates, -sum(rate <= min(rates) for rate in search)))
        elif ranked()[0] == max(search):
            try_rates(_beyond(rates, sum(rate >= max(rates) for rate in search)))

    for rate in (order := ranked()):
        results = run([Trial(rate, seed, False) for seed in seeds])
        if all(math.isfinite(loss(result)) for result in results):
            break
    return Tuned(dict(sorted(search.items())), rate, results, order[: order.index(rate)])


def _beyond(rates: Sequence[float], steps: int) -> float:
    """The rate so many steps above the grid or, if they are negative, below it.

    A step is the grid's mean ratio, and at most 10. A round number that is close is preferred, so that 0.001, 0.003 and
    0.01 go on with 0.03 and 0.1.
    """
    ratio = min(10, (max(rates) / min(rates)) ** (1 / (len(rates) - 1)))
    exact = (max(rates) if steps > 0 else min(rates)) * ratio**steps
    rounded = [float(f"1e{round(math.log10(exact))}"), *(float(f"{exact:.{digits}g}") for digits in range(1, 18))]
    return next(rate for rate in rounded if abs(math.log(rate / exact)) <= math.log(ratio) / 20)
