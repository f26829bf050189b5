"""The training loop."""

import dataclasses
import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...kernels.runtime.peers import take_served
from ...models.formats.checkpoint import Checkpoint, list_checkpoints
from ...utils.bptt import seed_torch
from ...utils.errors import UserError
from .carry_store import CarryStore
from .checkpoints import AsyncCheckpointer
from .engines import engine_class
from .gradient import NO_CARRY, Gradient
from .prefetch import Prefetcher
from .recipe import Recipe
from .scores import describe_validation

_FIRST_WEIGHTS, _UPDATES = 1, 0  # streams of random numbers


@dataclasses.dataclass
class Progress:
    """Together with the settings, `step` also decides the position in the data and all noise."""

    step: int = 0
    tokens: int = 0
    bad_steps: int = 0  # the latest updates in a row whose gradient was not finite


class Loop:
    def __init__(self, recipe: Recipe[Any], checkpoint: Checkpoint | None) -> None:
        s, ranks, parts, device = recipe.settings, recipe.ranks, recipe.parts, recipe.device
        self.recipe, self.settings, self.ranks, self.parts = recipe, s, ranks, parts
        self.progress = Progress(**checkpoint.progress) if checkpoint else Progress()
        self.flops_per_token = recipe.plan.flops_per_token(s.seq_length)

        # This rank's rows of the global batch. The adjacent ranks of a context-parallel group all get the same ones.
        share = s.rows_per_step * s.context_parallel // ranks.world_size
        first = ranks.rank // s.context_parallel * share
        self.micro_batches = [range(at, at + s.rows_per_pass) for at in range(first, first + share, s.rows_per_pass)]

        engine = engine_class(s.strategy)
        self.engine = engine(recipe.plan, self._first_weight, recipe.optimizer, s, ranks, device, checkpoint)
        # Attention need not return its keys and values to our losses, which saves memory. A user's loss might call the
        # model again from that state, so it gets them.
        self.engine.module.caches_in_training = self.engine.module.fixed_state or recipe.has_own_loss
        group = ranks.context_group(s.context_parallel, device) if s.context_parallel > 1 else None
        self.gradient = Gradient(self.engine, recipe.loss, recipe.carry_after, s.windows, ranks, group)
        self.carry = CarryStore(parts.carry.new_carry, self.micro_batches)
        self._modules = [vars(module) for module in self.engine.module.modules()]

        workers = parts.rows.workers(device) if type(recipe).batch is Recipe.batch else 0  # a hook may keep state
        self._batches = Prefetcher(recipe.batch, workers, device, recipe.total_steps, parts.rows.milestone)
        self._checkpointer = AsyncCheckpointer(s.folder, ranks, self.engine, checkpoint, recipe.tracker.sync)
        if checkpoint:
            self.carry.restore(checkpoint)
            for key in checkpoint.shapes("memory/"):
                recipe.memory[key.removeprefix("memory/")] = checkpoint.read(key)
        for part in parts.all():
            part.start(recipe.total_steps)

    def run(self, stop_requested: Callable[[], bool]) -> bool:
        """Train to the last step, or until any rank asks to stop. Returns whether the last step was reached."""
        with closing(self._batches), closing(self._checkpointer):
            finished = self._train(stop_requested)
            saved = self._checkpointer.wait()
        if not finished:
            step = self.progress.step
            self.ranks.say(f"Stopped by a signal after step {step}, saved in {saved}. The same command resumes.")
        return finished

    def _train(self, stop_requested: Callable[[], bool]) -> bool:
        s, progress, total_steps = self.settings, self.progress, self.recipe.total_steps
        if progress.step == total_steps and not self.ranks.on_main(lambda: list_checkpoints(s.folder)):
            self._save(keep=0)  # a branch with no update to make still gets a checkpoint of its own
        if progress.step == 0 and self.recipe.fine_tunes:
            self._evaluate(0)  # so that the run shows whether it made the model better
        first = progress.step + 1
        take_served()  # forget the calls that came before this run's updates
        while progress.step < total_steps:
            step = progress.step = progress.step + 1
            metrics = self._update(step)
            if step == first and self.recipe.device.type == "cuda":
                self.ranks.say(_describe_kernels(take_served()))
            self.recipe.log(step, metrics)
            if progress.bad_steps:
                self._report_bad_step()
            last = step == total_steps
            always = last or self.parts.rows.milestone(step)
            if always or _is_due(step, s.eval_every):
                self._evaluate(step)
            # A failed write ends the run as a signal does, since saving begins by raising its error.
            asked = stop_requested() or self._checkpointer.has_failed()
            stopping = not last and bool(self.ranks.sum(torch.tensor(int(asked))))
            if always or stopping or (_is_due(step, s.save_every) and not progress.bad_steps):
                self._save(s.keep_checkpoints)
            if stopping:
                return False
        return True

    def _update(self, step: int) -> dict[str, float]:
        for part in self.parts.all():
            part.before_update(step)
        started = time.perf_counter()
        batches = [self._batches(step, rows) for rows in self.micro_batches]
        loading = time.perf_counter() - started
        self.recipe.require_masks_honoured()

        tokens = self.gradient.begin(batches)
        for rows, batch in zip(self.micro_batches, batches, strict=True):
            self._seed(_UPDATES, step, rows.start)
            carry = self.parts.objective.around(batch, self._carry_in(step, rows), self.gradient.add)
            if carry is not None:
                self.carry[rows] = carry
            elif self.parts.carry.needs_loss_carry:
                raise UserError(f"this run carries its state, but {NO_CARRY}")
        rate = self.recipe.learning_rate(step)
        norm, means, count = self.gradient.apply(rate)

        if not count:
            self.ranks.say(
                f"warning: step {step} has no targets, so its loss is null and it learned nothing from its rows"
            )
        skipped = not math.isfinite(norm)
        self.progress.bad_steps = self.progress.bad_steps + 1 if skipped else 0
        if skipped:
            self.carry.clear()  # it may hold NaN, which would spoil every later step
        self.progress.tokens += tokens
        seconds = time.perf_counter() - started
        metrics = {
            "loss": means.pop("loss"),
            "lr": rate,
            "grad_norm": norm,
            "tokens": self.progress.tokens,
            "tokens_per_s": tokens / seconds,
            "model_flops_per_s": tokens / seconds * self.flops_per_token,
            "data_share": loading / seconds,
            **({"skipped": True} if skipped else {}),
            **means,
        }
        with self._inference():
            carry = self.carry.joined()
            for part in self.parts.all():
                metrics |= part.after_update(step, self.engine, carry)
        return metrics

    def _carry_in(self, step: int, rows: range) -> Any:
        carry = self.parts.carry
        is_unrelated = carry.needs_same_text and not self.parts.rows.continues(step)
        return carry.carry_in(step, rows, carry.new_carry(len(rows)) if is_unrelated else self.carry[rows])

    def _report_bad_step(self) -> None:
        step, streak = self.progress.step, self.progress.bad_steps
        self.ranks.say(f"warning: step {step} has a non-finite gradient and was skipped")
        if streak >= self.settings.max_bad_steps:
            self._checkpointer.wait()
            saved = list_checkpoints(self.settings.folder)
            kept = f"The last good checkpoint, {saved[-1]}, is intact" if saved else "No checkpoint was saved yet"
            raise UserError(
                f"stopped at step {step} after {streak} non-finite steps in a row (--max-bad-steps).\n"
                f"{kept}. A lower --learning-rate or --precision fp32 may help."
            )

    def _evaluate(self, step: int) -> None:
        with torch.no_grad():
            metrics = self.parts.validation.evaluate(step, self.engine.module.eval())
        self.engine.module.train()
        if metrics:
            self.recipe.tracker.log(step, metrics)
            self.ranks.say(f"step {step}: {describe_validation(metrics)}")

    def _save(self, keep: int) -> None:
        memory = {f"memory/{name}": tensor for name, tensor in self.recipe.memory.items()}
        self._checkpointer.save(dataclasses.asdict(self.progress), self.carry.state() | memory, keep)

    def _first_weight(self, name: str) -> Tensor:
        """Each weight has a seed of its own, so that it does not depend on the engine or on the other weights."""
        self._seed(_FIRST_WEIGHTS, zlib.crc32(self.recipe.plan.model.stored_name(name).encode()))
        return self.recipe.plan.weight(name)

    def _seed(self, *keys: int) -> None:
        seed_torch(int(self.recipe.rng(2**31, *keys).integers(2**63)), self.recipe.device)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Eval mode without gradients. Calling `eval` and `train` would take a tenth of a small model's update."""
        for fields in self._modules:
            fields["training"] = False
        with torch.no_grad():
            yield
        for fields in self._modules:
            fields["training"] = True


def _describe_kernels(peers: Mapping[str, str]) -> str:
    """Which peers serve a model is known only once it has made its calls."""
    served = ", ".join(f"{release} for {op}" for op, release in sorted(peers.items()))
    return f"Kernels: {served}; ours for the rest" if peers else "Kernels: ours for every op, and no peer's"


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
