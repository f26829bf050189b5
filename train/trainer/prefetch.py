"""Batches that are ready before the update that reads them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from .parts import Batch


class Prefetcher:
    """`make(step, rows)`, while `workers` threads make the same rows of the next steps. For a GPU they are pinned."""

    def __init__(
        self,
        make: Callable[[int, range], Batch],
        workers: int,
        device: torch.device,
        total_steps: int,
        is_milestone: Callable[[int], bool],
    ) -> None:
        self._make_batch, self._workers, self._device = make, workers, device
        self._total_steps, self._is_milestone = total_steps, is_milestone
        self._pool = ThreadPoolExecutor(workers) if workers else None
        self._ahead: dict[tuple[int, range], Future[Batch]] = {}

    def __call__(self, step: int, rows: range) -> Batch:
        if self._pool is None:
            return self._make(step, rows)
        for later in range(step, min(step + self._workers, self._total_steps) + 1):
            if (later, rows) not in self._ahead:
                self._ahead[later, rows] = self._pool.submit(self._make, later, rows)
            if self._is_milestone(later):  # the rows after it may come from other files, and these may be deleted
                break
        return self._ahead.pop((step, rows)).result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _make(self, step: int, rows: range) -> Batch:
        batch = self._make_batch(step, rows)
        return batch.pinned(self._device) if self._device.type == "cuda" else batch
