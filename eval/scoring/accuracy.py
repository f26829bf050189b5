"""How many answers of generated rows a model gets right, and how sure that figure is."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import torch

from ...models.base import IGNORE, LanguageModel, device_of
from ...models.generation import evaluating, prefill
from ..tasks.answers import Graded, grade_logits
from ..tasks.synthetic import Row
from .slices import fitting_slice

Z = NormalDist().inv_cdf(0.975)


@torch.no_grad()
def grade(model: LanguageModel, rows: Sequence[Row], slice_length: int, *, skip: bool = True) -> list[Graded]:
    """Each row's answers, in the order of its places. Rows are equally long, and read in slices.

    With `skip`, no logits are made before the first answer. Without it, the calls depend on the rows' shape alone, as
    the ranks of a sharded model need.
    """
    ids = torch.from_numpy(np.stack([row.ids for row in rows]))
    first = min(int(row.places.min()) for row in rows) if skip else 0
    state = prefill(model, ids[:, :first], slice_length)[1] if first else None
    targets = torch.from_numpy(np.stack([row.targets[first:] for row in rows]))
    right, nats = torch.zeros(targets.shape, dtype=torch.bool), torch.zeros(targets.shape)
    device = device_of(model)
    width = fitting_slice(model, len(rows), slice_length)
    for piece in (slice(start, start + width) for start in range(0, targets.shape[1], width)):
        with evaluating(model):
            output = model(ids[:, first:][:, piece].to(device), state)
        asked, state = targets[:, piece] != IGNORE, output.state
        graded = grade_logits(model, output.logits[asked.to(device)], targets[:, piece][asked])
        right[:, piece][asked], nats[:, piece][asked] = graded
    return [Graded(right[at, row.places - first], nats[at, row.places - first]) for at, row in enumerate(rows)]


def wilson(share: float, trials: int) -> tuple[float, float]:
    """A 95 % interval, which unlike ± 2 standard errors is not empty at 0 and 1.

    Count rows as the trials: the answers of one row are not independent.
    """
    pull = Z**2 / trials
    centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(0.0, min(share, (centre - reach) / (1 + pull))), min(1.0, max(share, (centre + reach) / (1 + pull)))
