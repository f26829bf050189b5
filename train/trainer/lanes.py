"""A token stream cut into contiguous lanes, so that each row of a batch continues itself in the next."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .engines import Engine
from .parts import Batch, Rows
from .recipe import Recipe


class Lanes(Rows[Any]):
    """Lane i follows lane i − 1 with no gap. Only the corpus's end, less than one update's worth, is left out."""

    def __init__(
        self, recipe: Recipe[Any], epochs: int | None = None, resets: bool = False, rotate: bool = False
    ) -> None:
        """`resets` marks where documents start. With `rotate` the text moves on by one row each update."""
        super().__init__(recipe)
        self._epochs, self._resets, self._rotate = epochs, resets, rotate

    @property
    def updates(self) -> int:
        """In one pass."""
        return int(max(0, len(self.recipe.train_data) - 1) // (self.settings.rows_per_step * self.recipe.row_length))

    def batch(self, step: int, rows: range) -> Batch:
        """At update m a lane feeds its tokens [mL, mL + L) and predicts [mL + 1, mL + L]. Lanes wrap around."""
        length, update, updates = self.recipe.row_length, step - 1, self.updates
        lanes = [(row + update * self._rotate) % self.settings.rows_per_step for row in rows]
        read = [self.recipe.train_data.read((lane * updates + update % updates) * length, length + 1) for lane in lanes]
        ids, opens = (torch.from_numpy(np.stack(part)) for part in zip(*read, strict=True))
        return Batch(ids[:, :-1], ids[:, 1:], opens[:, :-1] if self._resets else None)

    def continues(self, step: int) -> bool:
        return not self._rotate and (step - 1) % self.updates > 0

    def available_steps(self) -> int | None:
        return None if self._epochs is None and self.updates else self.updates * (self._epochs or 0)

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        if step == self.updates < self.recipe.total_steps:
            self.recipe.say(
                f"The data ran out after step {step}; the lanes start over, as they will every {step} steps"
            )
        return {}
