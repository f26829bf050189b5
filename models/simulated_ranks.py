"""Ranks as threads of one process, so that split rows can be checked without a launcher or a network.

Only one thread runs at a time, and it gives way at each exchange. So a run repeats exactly, a mixer need not be safe
for threads, and ranks that disagree about their exchanges get an error where real ones would hang.
"""

import contextvars
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from .layers.split import ContextGroup

T = TypeVar("T")


def on_ranks(size: int, work: Callable[[ContextGroup], T]) -> list[T]:
    """What `work` returns on each of `size` ranks. The first error on any of them is raised."""
    world, results, errors = _World(size), dict[int, T](), list[BaseException]()

    def run(rank: int) -> None:
        with world.turn:
            try:
                results[rank] = work(ContextGroup(cast(Any, _Group(world, rank))))
            except BaseException as error:
                errors.append(error)
            world.has_ended = True
            world.turn.notify_all()

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(run, rank), daemon=True) for rank in range(size)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[rank] for rank in range(size)]


class _World:
    def __init__(self, size: int) -> None:
        self.size, self.turn = size, threading.Condition()  # a rank holds `turn` while it runs
        self.offers: dict[int, tuple[str, Tensor]] = {}  # by rank, for the exchange that is not yet complete
        self.has_ended = False  # whether any rank has, after which no exchange can complete

    def exchange(self, rank: int, kind: str, sent: Tensor) -> list[Tensor]:
        """What every rank sent, once all have."""
        offers = self.offers
        offers[rank] = f"{kind} of {sent.numel()} × {sent.dtype}", sent.clone()
        if len(offers) == self.size:
            self.offers = {}
            self.turn.notify_all()
        self.turn.wait_for(lambda: len(offers) == self.size or self.has_ended)
        rule = "every rank must make the same calls of context.split, and use their results"
        if len(offers) < self.size:
            raise AssertionError(f"rank {rank} waits for {kind} that another rank never makes; {rule}")
        if len(kinds := sorted({kind for kind, _ in offers.values()})) > 1:
            raise AssertionError(f"one rank makes {kinds[0]} while another makes {kinds[1]}; {rule}")
        return [offers[sender][1] for sender in range(self.size)]


class _Group:
    """The methods of a process group that `torch.distributed` calls for `Split`."""

    def __init__(self, world: _World, rank: int) -> None:
        self._world, self._rank = world, rank

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._world.size

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], *options: Any) -> None:
        for output, sent in zip(outputs[0], self._world.exchange(self._rank, "an exchange", inputs[0]), strict=True):
            output.copy_(sent)

    def all_to_all_single(self, output: Tensor, own: Tensor, *options: Any) -> None:
        for sender, sent in enumerate(self._world.exchange(self._rank, "an exchange of gradients", own)):
            output[sender] = sent[self._rank]

    alltoall_base = all_to_all_single  # its name in older releases of torch
