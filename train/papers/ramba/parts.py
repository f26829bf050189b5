"""Rows with needles, memory reset with state passing, and validation on the answers."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ....kernels.cross_entropy import cross_entropy
from ....models.base import LanguageModel
from ....models.formats.checkpoint import list_checkpoints
from ....models.ramba.base import PiecewiseModel
from ....models.state import map_tensors
from ....utils.data import Corpus
from ....utils.errors import UserError
from ...trainer import Batch, Carry, Loss, NextToken, Recipe, Rows, Validation
from .rows import Collator
from .settings import RambaSettings


class NeedleRows(Rows[RambaSettings]):
    def prepare(self) -> None:
        s, recipe = self.settings, self.recipe
        if s.continue_training and not list_checkpoints(s.folder):
            raise UserError(f"--continue-training: {s.folder} holds no checkpoint; drop the flag to start a run")
        self.collator = Collator(s, recipe.tokenizer, recipe.train_data, recipe.valid_data)

    def workers(self) -> int:
        return self.settings.num_workers

    def typical_data(self) -> Corpus | None:
        return None if self.collator.needles and self.recipe.tokenizer.adds_bos else super().typical_data()

    def planned_steps(self) -> int | None:
        s = self.settings
        return s.max_steps or (s.total_steps and math.ceil(s.total_steps / s.rows_per_step))

    def batch(self, step: int, rows: range) -> Batch:
        s = self.settings
        primes = s.task == "passkey" and step <= s.primer_steps < self.recipe.total_steps
        return (self.collator.primer if primes else self.collator.batch)(step, rows)


class PassedPieces(Carry[RambaSettings]):
    def new_carry(self, rows: int) -> Any:
        model = self.recipe.plan.model
        if isinstance(model, PiecewiseModel) and model.config.segment_size > 0 and self.settings.pass_init_state:
            return model.zero_pieces(rows, self.settings.seq_length, self.recipe.device)
        return None

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        every = self.settings.reset_state_samples
        if every > 0 and (step - 1) % every == 0:
            return self.new_carry(len(rows))
        if self.settings.zero_first_piece:  # (rows, pieces, ...)
            return map_tensors(lambda ssm: torch.cat((torch.zeros_like(ssm[:, :1]), ssm[:, 1:]), 1), carry)
        return carry


class MemoryReset(NextToken[RambaSettings]):
    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        plan, ids, targets, extra = self.recipe.plan.model, batch.input_ids, batch.targets, batch.extra
        options: dict[str, Any] = {"noise_seeds": extra["seeds"]} if isinstance(plan, PiecewiseModel) else {}
        if options and "segment_size" in extra and plan.config.segment_size > 0:  # primer rows have pieces of their own
            output = model(ids, targets=targets, segment_size=int(extra["segment_size"][0]), **options)
            return Loss(output.loss_sum, output.count, carry)
        if "weights" not in extra:
            output = model(ids, carry, targets=targets, **options)
            return Loss(output.loss_sum, output.count, output.state)
        output = model(ids, carry, **options)
        nats = cross_entropy(output.logits.flatten(0, 1), targets.flatten(), reduction="none")
        return Loss((nats * extra["weights"].flatten()).sum(), self.count(batch), output.state)


class Answers(Validation[RambaSettings]):
    def __init__(self, recipe: Recipe[Any], rows: NeedleRows) -> None:
        super().__init__(recipe)
        self._rows = rows

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        answers = self._rows.collator.validate(model, self.ranks)
        if answers and self.settings.text_fraction == 0:  # it never learned text, so its loss there says nothing
            return {**answers, "eval_loss": answers["eval_answer_loss"]}
        return {**answers, **super().evaluate(step, model)}
