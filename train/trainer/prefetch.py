"""Batches that are ready before the update that reads them."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .parts import Batch
from .recipe import Recipe


class Prefetcher:
    """`recipe.batch`, with the same rows of the next steps made by other threads, and in pinned memory for a GPU."""

    def __init__(self, recipe: Recipe[Any]) -> None:
        self._recipe = recipe
        self._workers = recipe.workers() if type(recipe).batch is Recipe.batch else 0  # a hook may keep state
        self._pool = ThreadPoolExecutor(self._workers) if self._workers else None
        self._ahead: dict[tuple[int, range], Future[Batch]] = {}

    def __call__(self, step: int, rows: range) -> Batch:
        if self._pool is None:
            return self._make(step, rows)
        for later in range(step, min(step + self._workers, self._recipe.total_steps) + 1):
            if (later, rows) not in self._ahead:
                self._ahead[later, rows] = self._pool.submit(self._make, later, rows)
            if self._recipe.milestone(later):  # after which other files may be opened, and these deleted
                break
        return self._ahead.pop((step, rows)).result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _make(self, step: int, rows: range) -> Batch:
        batch, device = self._recipe.batch(step, rows), self._recipe.device
        return batch.pinned(device) if device.type == "cuda" else batch
