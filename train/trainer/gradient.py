"""The gradient of one update, for any loss.

An update's rows are divided three times, and only this file knows it:

    rows       into micro-batches, whose gradients add up;
    length     into windows, with exact backpropagation through the state between them;
    a window   into one segment for each rank of a context-parallel group.

The loss is called on one segment at a time. Its sums are added over all of them and all ranks, and divided by the total
of its counts, so no division changes the result. What the model's layers report is summed in the same way.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...models.base import IGNORE
from ...models.layers.reports import Listener, Reports, add_to
from ...models.layers.split import ContextGroup, Split
from ...utils.bptt import backward_through_time
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from .engines import Engine
from .parts import Batch, Loss

LossFunction = Callable[[nn.Module, Batch, Any], Loss]
CarryFunction = Callable[[nn.Module, Batch, Any], Any]  # gives only the `carry` of that loss

_LOOPS_METRICS = {"step", "loss", "lr", "grad_norm", "tokens", "tokens_per_s", "model_flops_per_s", "data_share"}
NO_CARRY = (
    "the loss returned no state to carry on; give `carry` to the model, and return Loss(sum, count, output.state)"
)


class Gradient:
    """Call `begin` with an update's micro-batches, then `add` for each of them, then `apply`."""

    def __init__(
        self,
        engine: Engine,
        loss: LossFunction,
        carry_after: CarryFunction,
        windows: int,
        ranks: Ranks,
        group: ContextGroup | None,
    ) -> None:
        self._engine, self._loss, self._carry_after = engine, loss, carry_after
        self._windows, self._ranks, self._group = windows, ranks, group

    def begin(self, batches: Sequence[Batch]) -> int:
        """Returns the update's tokens over all ranks."""
        sizes = [[float((batch.targets != IGNORE).sum()), batch.input_ids.numel()] for batch in batches]
        copies = self._group.size if self._group else 1  # the ranks of a group all hold the same rows
        targets, tokens = (self._ranks.sum(torch.tensor(sizes, dtype=torch.float64).sum(0)) / copies).tolist()
        # Backward needs a scale before the loss has counted anything. The targets are nearly always what it will count.
        self._expected_count = targets or 1.0
        self._sums: dict[str, Tensor] = {}  # name -> (sum, count)
        self._layers = Reports.blank()
        self._engine.begin(sum(len(self._cut(batch)) for batch in batches))
        return int(tokens)

    def add(self, batch: Batch, carry: Any) -> Any:
        """Add one micro-batch's gradient, and return what its rows carry on."""
        engine, windows = self._engine, self._cut(batch.to(self._engine.device))

        def advance(index: int, state: Any) -> Any:
            state = self._carry_after(engine.model, self._segment(windows[index]), state)
            if state is None:
                raise UserError(f"--bptt-windows {self._windows}: {NO_CARRY}")
            return state

        def score(index: int, state: Any) -> tuple[Tensor, Any]:
            segment = self._segment(windows[index])
            listener = engine.module.listener = Listener(segment.real)
            loss = self._loss(engine.model, segment, state)
            engine.module.listener = None
            if not isinstance(loss, Loss) or not isinstance(loss.sum, Tensor) or loss.sum.dim():
                raise UserError("a loss must return Loss(sum, count, carry), where sum is a tensor of one number")
            is_spare = bool(engine.module.split and engine.module.split.spare)  # it repeats another rank's segment
            self._record(loss, is_spare)
            self._record_layers(listener.calls, is_spare)
            total = sum((own for call in listener.calls for own in call.losses.values()), loss.sum)
            scale = self._ranks.world_size / self._expected_count  # engines average over ranks
            return total * (0.0 if is_spare else scale), loss.carry

        if len(windows) > 1:
            return backward_through_time(len(windows), carry, advance, score, engine.backward, engine.device)
        objective, carry = score(0, carry)
        engine.backward(objective)
        return carry

    def apply(self, learning_rate: float) -> tuple[float, dict[str, float], float]:
        """Update the weights. Returns the gradient's norm, the means of the loss and its metrics, and its count."""
        layers, sums = self._layers, self._sums
        reported = {
            f"loss/{name}": torch.stack((x, sums["loss"][1])) for name, x in layers.losses.items()
        } | layers.logs
        _refuse_taken(reported, sums)
        names = ["loss", *sorted({*sums, *reported} - {"loss"})]  # the same order on every rank
        pairs = self._ranks.sum(torch.stack([(sums | reported)[name] for name in names])).tolist()
        totals, count = dict(zip(names, pairs, strict=True)), pairs[0][1]
        norm = self._engine.step(learning_rate, rescale=self._expected_count / count if count else 1.0)
        means = {name: totals[name][0] / (totals[name][1] or math.nan) for name in (*sums, *reported)}
        later = self._after_update(layers.counts) if layers.counts and math.isfinite(norm) else {}
        _refuse_taken(later, means)
        return norm, means | later, count

    @torch.no_grad()
    def _after_update(self, counts: dict[str, Tensor]) -> dict[str, float]:
        """Hand each block's counts to its modules that have an `after_update`, and gather what they want logged."""
        keys, by_block = sorted(counts), dict[int, dict[str, Tensor]]()
        totals = self._ranks.sum(torch.cat([counts[key] for key in keys])).split([len(counts[key]) for key in keys])
        for key, total in zip(keys, totals, strict=True):
            name, _, number = key.rpartition("/")
            by_block.setdefault(int(number), {})[name] = total
        metrics: dict[str, Tensor] = {}
        for index, own in sorted(by_block.items()):
            for module in self._engine.module.blocks()[index].modules():
                values = module.after_update(own) if hasattr(module, "after_update") else None  # type: ignore[operator]
                metrics |= {f"{name}/{index}": torch.as_tensor(x).to(totals[0]) for name, x in (values or {}).items()}
        return dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True)) if metrics else {}

    def _cut(self, batch: Batch) -> list[Batch]:
        length = batch.input_ids.shape[1]
        if (count := min(self._windows, length)) <= 1:
            return [batch]
        return [batch.tokens(length * index // count, length * (index + 1) // count) for index in range(count)]

    def _segment(self, window: Batch) -> Batch:
        """This rank's part of a window. The model is told where in the window that lies."""
        if self._group is None:
            return window
        split = self._engine.module.split = Split(self._group, window.input_ids.shape[1])
        return window.tokens(split.start, split.stop)

    def _record(self, loss: Loss, is_spare: bool) -> None:
        def as_double(value: Tensor | float) -> Tensor:
            if isinstance(value, Tensor):
                return value.detach().to(loss.sum.device, torch.float64)
            return loss.sum.new_full((), value, dtype=torch.float64)

        pairs = {"loss": (loss.sum, loss.count)}
        for name, value in loss.metrics.items():
            if _is_reserved(name):
                raise UserError(f"the trainer logs {name!r} itself; give the loss's metric another name")
            pairs[name] = value if isinstance(value, tuple) else (value, 1)
        for name, pair in pairs.items():
            if len(pair) != 2 or any(isinstance(x, Tensor) and x.dim() for x in pair):
                raise UserError(f"{name} must be one number, or a tuple of two: its sum and its count")
            added = torch.stack([as_double(x) for x in pair])
            self._sums[name] = self._sums.get(name, 0.0) + (torch.zeros_like(added) if is_spare else added)

    def _record_layers(self, calls: Sequence[Reports], is_spare: bool) -> None:
        for call in calls:
            for sums, added in zip(self._layers, call, strict=True):
                for name, x in added.items():
                    add_to(sums, name, (torch.zeros_like(x) if is_spare else x.detach()).double())


def _is_reserved(name: str) -> bool:
    return name in _LOOPS_METRICS or name.startswith("eval_")


def _refuse_taken(reported: Collection[str], others: Collection[str]) -> None:
    if taken := [name for name in reported if name in others or _is_reserved(name)]:
        raise UserError(f"a layer reports {taken[0]!r}, which the trainer or the loss logs too; rename the layer's")
