"""--teacher: the parts that make a run learn another model's next-token distributions.

The teacher reads a micro-batch's whole rows once, before they are divided, and its last hidden states go with the
batch. So it need not have a state of fixed size, nor know of windows or ranks. Each rank holds all of it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...eval.scoring.divergence import divergences, prepare_lesson
from ...models.base import IGNORE, LanguageModel
from ...models.causal import CausalModel
from ...models.state import map_tensors, tensors
from ...models.teacher import Teacher
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from ...utils.tokenizer import Tokenizer, own_tokenizer
from ..config.settings import TrainSettings
from .engines import Engine
from .next_token import HeldOutLoss, NextToken
from .parts import Batch, Carry, Validation


def require_teachable(student: LanguageModel, teacher: LanguageModel, name: str) -> None:
    for role, model in (("student", student), ("teacher", teacher)):
        if not isinstance(model, CausalModel):
            raise UserError(f"--teacher: a {model.family} model cannot be the {role}; that takes a causal stack")
    if student.vocab_size != teacher.vocab_size:
        raise UserError(
            f"--teacher {name} has a vocabulary of {teacher.vocab_size:,}, and the model one of "
            f"{student.vocab_size:,}; they must be the same, as they are if the model is converted from the teacher"
        )


def require_same_tokenizer(tokenizer: Tokenizer, teacher: LanguageModel, name: str) -> None:
    theirs = own_tokenizer(teacher)
    if theirs and tokenizer.identity["fingerprint"] not in ("none", theirs.identity["fingerprint"]):
        raise UserError(f"--teacher {name} has another vocabulary than this run's tokenizer; give --tokenizer {name}")


class Distillation(NextToken):
    """KL(teacher ‖ model), wherever the next token would have been a target."""

    def __init__(self, teacher: Teacher, sources: Sequence[str] = (), carries: bool = False) -> None:
        """If it `carries`, the carry is the model's state and the teacher's memory, as `BothCarried` keeps them."""
        super().__init__(sources=sources)
        self._teacher, self._carries = teacher, carries

    def around(self, batch: Batch, carry: Any, train: Callable[[Batch, Any], Any]) -> Any:
        batch = batch.to(self._teacher.model.lm_head.weight.device)
        state, memory = carry if self._carries else (carry, None)
        hidden, memory = self._teacher.read(batch.input_ids, batch.reset, memory)
        state = train(replace(batch, extra={**batch.extra, "teacher": hidden}), state)
        return (state, memory) if self._carries and state is not None else state

    def call(self, model: nn.Module, batch: Batch, carry: Any) -> Any:
        teaching = self._teacher.teaching(batch.extra["teacher"])
        return model(batch.input_ids, carry, targets=batch.targets, reset=batch.reset, teaching=teaching)


class BothCarried(Carry):
    """The model's carried state, and the teacher's memory of the same text.

    Without that, the teacher would begin each row knowing less than the student, and would teach it to forget.
    """

    needs_loss_carry = needs_same_text = True

    def __init__(self, own: Carry, teacher: Teacher, length: int) -> None:
        self._own, self._teacher, self._length = own, teacher, length

    def new_carry(self, rows: int) -> Any:
        return self._own.new_carry(rows), self._teacher.blank_memory(rows, self._length)

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        """The teacher forgets a row whenever the student starts it from zero."""
        state, (zero, blank) = self._own.carry_in(step, rows, carry[0]), self.new_carry(len(rows))
        same = [(x == y).reshape(len(x), -1).all(1) for x, y in zip(tensors(state), tensors(zero), strict=True)]
        is_fresh = torch.stack(same).all(0)
        return state, map_tensors(lambda x, y: x.where(is_fresh.view(-1, *[1] * (x.dim() - 1)), y), blank, carry[1])

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        return self._own.after_update(step, engine, carry[0])


class HeldOutKL(Validation):
    """The held-out loss, and `eval_kl` on the same rows."""

    def __init__(self, loss: HeldOutLoss, teacher: Teacher, settings: TrainSettings, ranks: Ranks) -> None:
        self._loss, self._teacher, self._settings, self._ranks = loss, teacher, settings, ranks

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s, sums = self._settings, torch.zeros(2, dtype=torch.float64)
        for rows in self._loss.rows().values():
            filler = replace(rows[0], scored_from=len(rows[0]))  # so that all ranks make the same calls
            for batch in self._ranks.deal(len(rows), s.rows_per_eval):
                lesson = prepare_lesson(self._teacher, [filler if index is None else rows[index] for index in batch])
                total = divergences(model, self._teacher, lesson, s.segment_length).double().sum()
                sums += torch.stack((total, (lesson.targets != IGNORE).sum())).cpu()
        total, count = self._ranks.sum(sums).tolist()
        return {**self._loss.evaluate(step, model), **({"eval_kl": total / count} if count else {})}
