"""--final-test: a score on held-out rows that no validation has seen, so that settings can be chosen on the others."""

from collections.abc import Mapping

from ...eval.scoring.held_out import tile
from ...eval.scoring.rows import Row
from ...models.base import LanguageModel
from ...utils.data import Corpus
from ...utils.data.mixture import sources_of
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from ...utils.tokenizer import Tokenizer
from ..config.settings import TrainSettings
from .next_token import HeldOutLoss
from .parts import Validation


class FinalTest(Validation):
    """`validation` and, after the last update, `test` too, whose metrics start with `test_` in place of `eval_`."""

    def __init__(self, validation: Validation, test: Validation) -> None:
        self._validation, self._test = validation, test

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        metrics = dict(self._validation.evaluate(step, model))
        if step == self.total_steps:
            tested = self._test.evaluate(step, model)
            metrics |= {"test_" + name.removeprefix("eval_"): value for name, value in tested.items()}
        return metrics


class HeldOutHalf(HeldOutLoss):
    """The loss on the even (`half` 0) or the odd (1) held-out rows, so that both halves come from all over the data."""

    def __init__(
        self, half: int, data: Corpus, tokenizer: Tokenizer, settings: TrainSettings, ranks: Ranks, length: int,
        resets: bool | None,
    ) -> None:  # fmt: skip
        super().__init__(data, tokenizer, settings, ranks, length, resets)
        sources = sources_of(data) or {"": data}
        if (shortest := min(map(len, sources.values()))) <= 2 * length:
            raise UserError(
                f"{shortest:,} held-out tokens are too few for a row of {length:,} to validate on and another to test "
                "on; give more --valid-data, or raise --holdout"
            )
        both = settings.eval_tokens and 2 * max(settings.eval_tokens // len(sources), length)
        self._rows = {name: tile(source, length, both, self._resets)[half::2] for name, source in sources.items()}

    def rows(self) -> dict[str, list[Row]]:
        return self._rows
