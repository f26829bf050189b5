"""Training on a synthetic task: generated rows, and validation on their answers."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...eval.scoring.accuracy import grade
from ...eval.tasks.synthetic import Task, draw
from ...models.base import IGNORE, LanguageModel
from .parts import Batch, Rows, Validation
from .recipe import Recipe
from .settings import TrainSettings

TRAINING, VALIDATION = 2**30, 2**30 + 1  # streams of random numbers
VALIDATION_ROWS = 256


class TaskRows(Rows[TrainSettings]):
    """Every row is new."""

    thread_safe = True

    def __init__(self, recipe: Recipe[Any], task: Task) -> None:
        super().__init__(recipe)
        self.task = task

    def prepare(self) -> None:
        draw(self.task, self.recipe.row_length, self.recipe.rng(VALIDATION, 0))  # to refuse a length at once

    def batch(self, step: int, rows: range) -> Batch:
        longest = self.recipe.row_length
        ids, targets = np.zeros((len(rows), longest), np.int64), np.full((len(rows), longest), IGNORE)
        for index, rng in enumerate(self.recipe.rng(TRAINING, step, row) for row in rows):
            row = draw(self.task, self.task.training_length(longest, rng), rng)
            ids[index, : len(row.ids)], targets[index, row.places] = row.ids, row.answers
        return Batch(torch.from_numpy(ids), torch.from_numpy(targets))

    def fingerprints(self) -> dict[str, str]:
        return {"task": json.dumps([type(self.task).__name__, vars(self.task)], default=str)}


class TaskAccuracy(Validation[TrainSettings]):
    """On the same rows each time, all of the full length."""

    def __init__(self, recipe: Recipe[Any], task: Task) -> None:
        super().__init__(recipe)
        self.task = task

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s, length = self.settings, self.recipe.row_length
        count = max(1, s.eval_tokens // length) if s.eval_tokens else VALIDATION_ROWS
        sums = torch.zeros(2, dtype=torch.float64)
        for share in self.ranks.deal(count, s.rows_per_eval):
            rows = [draw(self.task, length, self.recipe.rng(VALIDATION, index or 0)) for index in share]
            for index, graded in zip(share, grade(model, rows, s.segment_length, skip=False), strict=True):
                if index is not None:
                    sums += torch.stack([part.double().mean() for part in graded])
        accuracy, loss = (self.ranks.sum(sums) / count).tolist()
        return {"eval_loss": loss, "eval_accuracy": accuracy}
