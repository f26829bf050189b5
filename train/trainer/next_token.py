"""The usual objective of a language model, and the validation that goes with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...eval.scoring.held_out import metrics_by_source, tally_rows, tile
from ...eval.scoring.rows import Row
from ...models.base import IGNORE, LanguageModel, watching_losses
from ...utils.data import Corpus
from ...utils.data.cuts import resets_documents
from ...utils.data.mixture import sources_of
from ...utils.ranks import Ranks
from ...utils.tokenizer import Tokenizer
from ..config.settings import TrainSettings
from .parts import Batch, Loss, Objective, Validation


class NextToken(Objective):
    """Cross entropy of the next token. If a batch names each row's source, that is an index into `sources`."""

    def __init__(self, recipe: Any = None, *, sources: Sequence[str] = ()) -> None:
        super().__init__(recipe)
        self._sources = sources

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        if not self._sources or "source" not in batch.extra:
            output = self.call(model, batch, carry)
            return Loss(output.loss_sum, output.count, output.state)
        with watching_losses() as token_losses:
            output = self.call(model, batch, carry)
        by_row = torch.stack((token_losses[0].sum(1), (batch.targets != IGNORE).sum(1)), 1)  # (rows, 2): sum, count
        by_source = by_row.new_zeros(len(self._sources), 2).index_add_(0, batch.extra["source"], by_row)
        metrics = {f"loss/{name}": tuple(pair) for name, pair in zip(self._sources, by_source, strict=True)}
        return Loss(output.loss_sum, output.count, output.state, metrics)

    def call(self, model: nn.Module, batch: Batch, carry: Any) -> Any:
        return model(batch.input_ids, carry, targets=batch.targets, reset=batch.reset)


class HeldOutLoss(Validation):
    """Loss and bits per byte on held-out rows of `length` predictions, each from the zero state.

    With `resets`, each document starts from the zero state too. None does so if the data has loss masks.
    """

    def __init__(
        self, data: Corpus, tokenizer: Tokenizer, settings: TrainSettings, ranks: Ranks, length: int,
        resets: bool | None = None,
    ) -> None:  # fmt: skip
        self._data, self._tokenizer, self._settings, self._ranks = data, tokenizer, settings, ranks
        self._length, self._resets = length, resets_documents(data, resets)

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s, tallies = self._settings, {}
        for name, rows in self.rows().items():
            tallies[name] = tally_rows(model, rows, self._tokenizer, self._ranks, s.rows_per_eval, s.segment_length)
        return metrics_by_source(tallies) if tallies else {}

    def rows(self) -> dict[str, list[Row]]:
        """By the name of their source, which is empty if there is only one."""
        if len(self._data) < 2:  # nothing to predict, as with --holdout 0
            return {}
        s, sources = self._settings, sources_of(self._data) or {"": self._data}
        most_tokens = s.eval_tokens and max(s.eval_tokens // len(sources), self._length)
        return {name: tile(source, self._length, most_tokens, self._resets) for name, source in sources.items()}
