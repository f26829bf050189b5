"""Rows with needles, memory reset with state passing, and validation on the answers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ....kernels.cross_entropy import cross_entropy
from ....models.base import IGNORE, LanguageModel
from ....models.ramba.base import PiecewiseModel
from ....models.state import map_tensors
from ....utils.ranks import Ranks
from ...trainer import Batch, Carry, Loss, Objective, Rows, Validation
from .rows import Collator
from .settings import RambaSettings


class NeedleRows(Rows):
    def __init__(self, collator: Collator, settings: RambaSettings) -> None:
        self.collator, self._settings = collator, settings

    def workers(self, device: torch.device) -> int:
        return self._settings.num_workers

    def batch(self, step: int, rows: range) -> Batch:
        s = self._settings
        primes = s.task == "passkey" and step <= s.primer_steps < self.total_steps
        return (self.collator.primer if primes else self.collator.batch)(step, rows)


class PassedPieces(Carry):
    """Under memory reset, each piece of a row starts from the SSM state in which it ended the update before."""

    def __init__(self, model: LanguageModel, settings: RambaSettings, device: torch.device) -> None:
        self._model, self._settings, self._device = model, settings, device

    def new_carry(self, rows: int) -> Any:
        model = self._model
        if isinstance(model, PiecewiseModel) and model.config.segment_size > 0 and self._settings.pass_init_state:
            return model.zero_pieces(rows, self._settings.seq_length, self._device)
        return None

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        every = self._settings.reset_state_samples
        if every > 0 and (step - 1) % every == 0:
            return self.new_carry(len(rows))
        if self._settings.zero_first_piece:  # (rows, pieces, ...)
            return map_tensors(lambda ssm: torch.cat((torch.zeros_like(ssm[:, :1]), ssm[:, 1:]), 1), carry)
        return carry


class MemoryReset(Objective):
    """Next-token loss, with the Mamba layers reading each row in pieces. `planned` is the model on the meta device."""

    def __init__(self, planned: LanguageModel) -> None:
        self._planned = planned

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        ids, targets, extra = batch.input_ids, batch.targets, batch.extra
        options: dict[str, Any] = {"noise_seeds": extra["seeds"]} if isinstance(self._planned, PiecewiseModel) else {}
        if options and "segment_size" in extra and self._planned.config.segment_size > 0:
            # The primer's rows have pieces of their own size, so they leave the carried states as they are.
            output = model(ids, targets=targets, segment_size=int(extra["segment_size"][0]), **options)
            return Loss(output.loss_sum, output.count, carry)
        if "weights" not in extra:
            output = model(ids, carry, targets=targets, **options)
            return Loss(output.loss_sum, output.count, output.state)
        output = model(ids, carry, **options)
        nats = cross_entropy(output.logits.flatten(0, 1), targets.flatten(), reduction="none")
        return Loss((nats * extra["weights"].flatten()).sum(), (targets != IGNORE).sum(), output.state)


class Answers(Validation):
    """Recall on held-out rows, and the loss on plain `text` if the model is trained on that."""

    def __init__(self, collator: Collator, text: Validation, ranks: Ranks) -> None:
        self._collator, self._text, self._ranks = collator, text, ranks

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        answers = self._collator.validate(model, self._ranks)
        if answers and self._collator.settings.text_fraction == 0:
            return {**answers, "eval_loss": answers["eval_answer_loss"]}
        return {**answers, **self._text.evaluate(step, model)}
