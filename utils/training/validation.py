"""Held-out loss during training, shared among the ranks."""

from ...models.base import LanguageModel
from ..data import Corpus
from ..errors import UserError
from ..scoring import Row, score_rows
from ..tokenizer import Tokenizer
from .ranks import Ranks
from .settings import TrainSettings


def spread(count: int, most: int | None) -> list[int]:
    """All of 0..count-1, or `most` of them at even distances."""
    taken = count if most is None else max(1, min(count, most))
    return [index * count // taken for index in range(taken)]


def tile(corpus: Corpus, row_length: int, most_tokens: int | None = None) -> list[Row]:
    """Rows of equal length that predict every token but the first exactly once, or an even sample of those rows."""
    targets = len(corpus) - 1
    if targets < 1:
        raise UserError("the validation data has fewer than two tokens; give more with --valid-data")
    length = min(row_length, targets, most_tokens or targets)
    rows = []
    for index in spread(-(-targets // length), most_tokens and most_tokens // length):
        start = min(index * length, targets - length)  # the last row reaches back and scores only what is new
        rows.append(Row(corpus, start, start + length + 1, scored_from=1 + index * length - start))
    return rows


def held_out_metrics(
    model: LanguageModel, corpus: Corpus, tokenizer: Tokenizer, row_length: int, settings: TrainSettings, ranks: Ranks
) -> dict[str, float]:
    rows = tile(corpus, row_length, settings.eval_tokens and max(settings.eval_tokens, row_length))
    filler = Row(corpus, 0, len(rows[0]), scored_from=len(rows[0]))
    size = settings.eval_batch_size or settings.rows_per_pass
    own = [filler if index is None else rows[index] for batch in ranks.deal(len(rows), size) for index in batch]
    tally = score_rows(model, own, tokenizer.token_bytes, batch_size=size, slice_length=settings.seq_length)
    tally.sums = ranks.sum(tally.sums)
    score = tally.score()
    return {"loss": score.loss, "tokens": score.tokens} | (
        {"bits_per_byte": score.bits_per_byte} if score.bytes else {}
    )
