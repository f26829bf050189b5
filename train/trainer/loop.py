"""The training loop."""

import dataclasses
import math
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...models.bptt import seed_torch
from ...models.formats.checkpoint import FROZEN, Checkpoint, list_checkpoints
from ...models.formats.folder import write_description
from ...models.lora import stored_adapters
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from .carry import CarryStore
from .checkpoint import write_checkpoint
from .checkpoints import Publisher
from .engines import engine_class
from .prefetch import Prefetcher
from .recipe import Recipe


@dataclasses.dataclass
class Progress:
    """With the settings, `step` is also the data position and the state of all noise."""

    step: int = 0
    tokens: int = 0
    bad_steps: int = 0  # in a row


class Loop:
    def __init__(self, recipe: Recipe[Any], checkpoint: Checkpoint | None) -> None:
        self.recipe, self.settings, self.ranks = recipe, recipe.settings, recipe.ranks
        self._sharing = self.settings.standard.context_parallel  # so many adjacent ranks read the same rows
        share, size = self.settings.rows_per_step * self._sharing // self.ranks.world_size, self.settings.rows_per_pass
        first = self.ranks.rank // self._sharing * share
        self.micro_batches = [range(start, start + size) for start in range(first, first + share, size)]
        self.engine = engine_class(self.settings.strategy)(
            recipe.plan, self._first_weight, recipe.optimizer, self.settings, self.ranks, recipe.device, checkpoint
        )
        if self._sharing > 1:
            self.engine.module.peers = self.ranks.peers(self._sharing, recipe.device)
        self._modules = [vars(module) for module in self.engine.module.modules()]
        self.carry = CarryStore(recipe.new_carry, self.micro_batches)
        self.progress = Progress(**checkpoint.progress) if checkpoint else Progress()
        self.flops_per_token = recipe.plan.flops_per_token(self.settings.seq_length)
        self._frozen_saved = checkpoint is not None and checkpoint.folder.parent.parent == self.settings.folder
        self._batches, self._publisher = Prefetcher(recipe), Publisher(self.settings.folder, self.ranks)
        if checkpoint:
            self.carry.restore(checkpoint)
            for key in checkpoint.shapes("memory/"):
                recipe.memory[key.removeprefix("memory/")] = checkpoint.read(key)

    def run(self, stop_requested: Callable[[], bool]) -> bool:
        """Train to the last step, or until any rank asks to stop. Returns whether the last step was reached."""
        with closing(self._batches), closing(self._publisher):
            finished = self._train(stop_requested)
            saved = self._publisher.wait()
        if not finished:
            step = self.progress.step
            self.recipe.say(f"Stopped by a signal after step {step}, saved in {saved}. The same command resumes.")
        return finished

    def _train(self, stop_requested: Callable[[], bool]) -> bool:
        recipe, settings, progress = self.recipe, self.settings, self.progress
        if progress.step == recipe.total_steps and not self.ranks.on_main(lambda: list_checkpoints(settings.folder)):
            self._save(keep=0)  # a branch with nothing to do
        while progress.step < recipe.total_steps:
            step = progress.step = progress.step + 1
            recipe.log(step, self._update(step))
            if progress.bad_steps:
                self._report_bad_step()
            last = step == recipe.total_steps
            always = last or recipe.milestone(step)
            if always or _due(step, settings.eval_every):
                self._evaluate(step)
            # A failed write ends the run as a signal does, since saving begins by raising its error.
            asked = stop_requested() or self._publisher.has_failed()
            stopping = not last and bool(self.ranks.sum(torch.tensor(int(asked))))
            if always or stopping or (_due(step, settings.save_every) and not progress.bad_steps):
                self._save(settings.keep_checkpoints)
            if stopping:
                return False
        return True

    def _update(self, step: int) -> dict[str, float]:
        recipe, engine, ranks = self.recipe, self.engine, self.ranks
        recipe.before_update(step)
        started = time.perf_counter()
        batches = [self._batches(step, rows) for rows in self.micro_batches]
        loading = time.perf_counter() - started
        sizes = [[float(recipe.count(batch)), batch.input_ids.numel()] for batch in batches]
        count, tokens = (ranks.sum(torch.tensor(sizes, dtype=torch.float64).sum(0)) / self._sharing).tolist()
        scale = ranks.world_size / (count or 1)  # engines average over ranks

        sums: dict[str, Tensor] = {}
        engine.begin(len(batches) * recipe.backward_passes())
        for rows, batch in zip(self.micro_batches, batches, strict=True):
            self._seed(0, step, rows.start)
            start = recipe.carry_in(step, rows, self.carry[rows])
            loss = recipe.backpropagate(engine, batch.to(recipe.device), start, scale)
            self.carry[rows] = loss.carry
            for name, value in {"loss": torch.stack((loss.sum.double(), loss.count)), **loss.metrics}.items():
                pair = value if value.dim() else torch.stack((value, torch.ones_like(value)))  # (sum, count)
                sums[name] = sums.get(name, 0.0) + pair.detach().double()
        rate = recipe.learning_rate(step)
        norm = engine.step(rate)

        totals = ranks.sum(torch.stack(list(sums.values()))).tolist()
        means = {name: total / (terms or math.nan) for name, (total, terms) in zip(sums, totals, strict=True)}
        if not count:
            recipe.say(f"warning: step {step} has no targets, so its loss is null and it learned nothing from its rows")
        skipped = not math.isfinite(norm)
        self.progress.bad_steps = self.progress.bad_steps + 1 if skipped else 0
        if skipped:
            self.carry.clear()  # it may hold NaN, which would spoil every later step
        self.progress.tokens += round(tokens)
        speed = tokens / (seconds := time.perf_counter() - started)
        with self._inference():
            extra = recipe.after_update(step, engine, self.carry.joined())
        return {
            "loss": means.pop("loss"),
            "lr": rate,
            "grad_norm": norm,
            "tokens": self.progress.tokens,
            "tokens_per_s": speed,
            "model_flops_per_s": speed * self.flops_per_token,
            "data_share": loading / seconds,
            **({"skipped": True} if skipped else {}),
            **means,
            **extra,
        }

    def _report_bad_step(self) -> None:
        step, streak = self.progress.step, self.progress.bad_steps
        self.recipe.say(f"warning: step {step} has a non-finite gradient and was skipped")
        if streak >= self.settings.max_bad_steps:
            self._publisher.wait()
            saved = list_checkpoints(self.settings.folder)
            kept = f"The last good checkpoint, {saved[-1]}, is intact" if saved else "No checkpoint was saved yet"
            raise UserError(
                f"stopped at step {step} after {streak} non-finite steps in a row (--max-bad-steps).\n"
                f"{kept}. A lower --learning-rate or --precision fp32 may help."
            )

    def _evaluate(self, step: int) -> None:
        with torch.no_grad():
            metrics = self.recipe.evaluate(step, self.engine.module.eval())
        self.engine.module.train()
        if metrics:
            self.recipe.tracker.log(step, metrics)
            self.recipe.say(f"step {step}: {summarise(metrics)}")

    def _save(self, keep: int) -> None:
        self._publisher.wait()
        memory = {f"memory/{name}": tensor for name, tensor in self.recipe.memory.items()}
        tensors, run = self.engine.state() | self.carry.state() | memory, self.settings.folder
        progress, description = dataclasses.asdict(self.progress), self.engine.module.description()
        adapters = stored_adapters(self.recipe.plan.model)
        frozen = sorted(self.engine.frozen() & tensors.keys()) if adapters else []
        first, self._frozen_saved = not self._frozen_saved, True
        tensors = {key: x for key, x in tensors.items() if first or key not in frozen}

        def describe(folder: Path) -> None:
            self.recipe.tracker.sync()
            write_description(folder, description)
            shutil.copyfile(run / "run.json", folder / "run.json")  # for a branch, wherever it is moved

        def write(tensors: dict[str, Tensor], ranks: Ranks, folder: Path) -> None:
            if adapters and first:
                with ranks.publishing(run / FROZEN) as draft:
                    write_checkpoint(draft, {key: tensors.pop(key) for key in frozen}, {}, ranks)
            write_checkpoint(folder, tensors, progress, ranks, lambda: describe(folder), adapters)

        self._publisher.start(self.progress.step, keep, tensors, write)

    def _first_weight(self, name: str) -> Tensor:
        self._seed(1, zlib.crc32(self.recipe.plan.model.stored_name(name).encode()))
        return self.recipe.plan.weight(name)

    def _seed(self, *keys: int) -> None:
        seed_torch(int(self.recipe.rng(2**31, *keys).integers(2**63)), self.recipe.device)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """`eval` and `train` themselves would take a tenth of a small model's update."""
        for fields in self._modules:
            fields["training"] = False
        with torch.no_grad():
            yield
        for fields in self._modules:
            fields["training"] = True


def summarise(metrics: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key} {value:.4f}" if isinstance(value, float) else f"{key} {value}"
        for key, value in metrics.items()
        if not key.endswith("_error")
    )


def _due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
