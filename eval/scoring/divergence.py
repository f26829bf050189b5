"""How far a student's next-token distributions are from a teacher's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.base import IGNORE, LanguageModel, watching_losses
from ...models.teacher import Teacher
from .rows import Row


class Lesson(NamedTuple):
    """Rows that the teacher has read, so that any number of students can be scored on them."""

    ids: Tensor  # (rows, length), like the next two
    targets: Tensor
    reset: Tensor | None
    hidden: Tensor  # (rows, length, width): what the teacher's head reads


def prepare_lesson(teacher: Teacher, rows: Sequence[Row]) -> Lesson:
    """The rows must be equally long."""
    length, device = len(rows[0]), teacher.model.lm_head.weight.device

    def stacked(parts: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(parts)).to(device)

    ids, scored = stacked([row.read(0, length) for row in rows]), stacked([row.scored(1, length) for row in rows])
    reset = stacked([row.starts(0, length - 1) for row in rows]) if any(row.resets for row in rows) else None
    return Lesson(ids[:, :-1], ids[:, 1:].where(scored, IGNORE), reset, teacher.read(ids[:, :-1], reset)[0])


@torch.no_grad()
def divergences(model: LanguageModel, teacher: Teacher, lesson: Lesson, window: int) -> Tensor:
    """KL(teacher ‖ model) in nats, (rows, length), and 0 where there is no target. A call reads `window` tokens."""
    state = None
    with watching_losses() as parts:
        for start in range(0, lesson.ids.shape[1], window):
            ids, targets, reset, hidden = (None if x is None else x[:, start : start + window] for x in lesson)
            teaching = teacher.teaching(hidden)  # type: ignore[arg-type]
            state = model(ids, state, targets=targets, reset=reset, teaching=teaching).state
    return torch.cat(parts, 1)
