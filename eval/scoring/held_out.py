"""Held-out loss during training, shared among the ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...models.base import LanguageModel
from ...utils.data import Corpus
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from ...utils.tokenizer import Tokenizer
from .rows import Row, Score, Tally, score_rows
from .sizes import Measured
from .slices import fitting_slice


def spread(count: int, most: int | None) -> list[int]:
    """All of 0..count-1, or `most` of them at even distances."""
    taken = count if most is None else max(1, min(count, most))
    return [index * count // taken for index in range(taken)]


def tile(corpus: Corpus, row_length: int, most_tokens: int | None = None, resets: bool = False) -> list[Row]:
    """Rows of equal length that predict every token but the first exactly once, or an even sample of those rows."""
    targets = len(corpus) - 1
    if targets < 1:
        raise UserError("the validation data has fewer than two tokens; give more with --valid-data")
    length = min(row_length, targets, most_tokens or targets)
    rows, most = [], most_tokens and most_tokens // length
    if resets and corpus.has_masks:  # no example is cut from its prompt, unless it is longer than a row
        packs = corpus.pack(length + 1)
        for first, stop in (packs[index] for index in spread(len(packs), most)):
            start = min(first, targets - length)
            rows.append(Row(corpus, start, start + length + 1, None, 1 + first - start, True, stop - start))
        return rows
    for index in spread(-(-targets // length), most):
        start = min(index * length, targets - length)  # the last row reaches back and scores only what is new
        rows.append(Row(corpus, start, start + length + 1, scored_from=1 + index * length - start, resets=resets))
    return rows


def tally_rows(
    model: LanguageModel, rows: Sequence[Row], tokenizer: Tokenizer, ranks: Ranks, batch_size: int, window: int
) -> Tally:
    """Score rows of equal length, `window` tokens at a time. All ranks share the work and make the same calls."""
    rows = [replace(row, source=Measured(row.source, tokenizer)) for row in rows]
    filler = replace(rows[0], scored_from=len(rows[0]))
    own = [filler if index is None else rows[index] for batch in ranks.deal(len(rows), batch_size) for index in batch]
    window = min(ranks.gather(fitting_slice(model, min(batch_size, len(own)), window)))  # their cards may differ
    tally = score_rows(model, own, tokenizer.token_bytes, batch_size=batch_size, slice_length=window)
    tally.sums = ranks.sum(tally.sums)
    return tally


def metrics_by_source(tallies: Mapping[str, Tally]) -> dict[str, float]:
    """Of all sources together, and the loss of each that has a name."""
    total = Tally()
    total.sums += sum(tally.sums for tally in tallies.values())
    return score_metrics(total.score()) | {
        f"eval_loss/{name}": own.score().loss for name, own in tallies.items() if name
    }


def score_metrics(score: Score) -> dict[str, float]:
    bits = {"eval_bits_per_byte": score.bits_per_byte} if score.bytes else {}
    error = {} if score.loss_error is None else {"eval_loss_error": score.loss_error}
    return {"eval_loss": score.loss, **error, "eval_tokens": score.tokens, **bits}
