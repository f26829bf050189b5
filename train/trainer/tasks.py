"""Training on a synthetic task: generated rows, and validation on their answers."""

from collections.abc import Mapping

import numpy as np
import torch

from ...eval.scoring.accuracy import grade
from ...eval.scoring.slices import fitting_slice
from ...eval.tasks.synthetic import Task, draw
from ...models.base import IGNORE, LanguageModel
from ...utils.ranks import Ranks
from ..config.settings import TrainSettings
from .parts import Batch, Rows, Validation, seeded_rng

TRAINING, VALIDATION, TEST = 2**30, 2**30 + 1, 2**30 + 2  # streams of random numbers
VALIDATION_ROWS = 256


class TaskRows(Rows):
    """Every row is new."""

    thread_safe = True

    def __init__(self, task: Task, length: int, seed: int) -> None:
        self._task, self._length, self._seed = task, length, seed
        draw(task, length, seeded_rng(seed, VALIDATION, 0))  # so that a length that the task refuses is refused now

    def batch(self, step: int, rows: range) -> Batch:
        ids, targets = np.zeros((len(rows), self._length), np.int64), np.full((len(rows), self._length), IGNORE)
        for index, rng in enumerate(seeded_rng(self._seed, TRAINING, step, row) for row in rows):
            row = draw(self._task, self._task.training_length(self._length, rng), rng)
            ids[index, : len(row.ids)], targets[index, row.places] = row.ids, row.answers
        return Batch(torch.from_numpy(ids), torch.from_numpy(targets))


class TaskAccuracy(Validation):
    """On the same rows each time, all of the full length. A test has other rows, which are the same for every seed."""

    def __init__(self, task: Task, settings: TrainSettings, ranks: Ranks, *, is_test: bool = False) -> None:
        self._task, self._settings, self._ranks = task, settings, ranks
        self._stream = (0, TEST) if is_test else (settings.seed, VALIDATION)

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s, length = self._settings, self._settings.row_length
        count = max(1, s.eval_tokens // length) if s.eval_tokens else VALIDATION_ROWS
        sums = torch.zeros(2, dtype=torch.float64)
        # The ranks of a sharded model must make the same calls, though their cards may differ.
        piece = min(self._ranks.gather(fitting_slice(model, min(count, s.rows_per_eval), s.segment_length)))
        for share in self._ranks.deal(count, s.rows_per_eval):
            rows = [draw(self._task, length, seeded_rng(*self._stream, index or 0)) for index in share]
            for index, graded in zip(share, grade(model, rows, piece, skip=False), strict=True):
                if index is not None:
                    sums += torch.stack([part.double().mean() for part in graded])
        accuracy, loss = (self._ranks.sum(sums) / count).tolist()
        return {"eval_loss": loss, "eval_accuracy": accuracy}
