"""Held-out loss by source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ...models.base import LanguageModel
from ..data import Corpus
from ..scoring import Row, Score, Tally
from ..tokenizer import Tokenizer
from ..training.ranks import Ranks
from ..training.validation import spread, tally_rows, tile


@dataclass(frozen=True)
class HeldOut:
    """One source's validation data."""

    corpus: Corpus
    picked: Sequence[int] | None = None  # only these of its ready-made rows

    @property
    def fingerprint(self) -> str:
        return self.corpus.fingerprint + ("" if self.picked is None else f"/{len(self.picked)}")

    def rows(self, length: int, most_tokens: int | None = None) -> list[Row]:
        """Ready-made rows one by one, since neighbours are unrelated; other data as one stream."""
        corpus, size, most = self.corpus, length + 1, most_tokens and max(most_tokens, length)
        if corpus.is_text or len(corpus) != corpus.document_count * size or corpus.document_span(0) != (0, size):
            return tile(corpus, length, most)
        own = range(corpus.document_count) if self.picked is None else self.picked
        return [Row(corpus, own[at] * size, (own[at] + 1) * size) for at in spread(len(own), most and most // length)]


@dataclass(frozen=True)
class _Packed:
    """A corpus whose documents start after each end token, as they do inside a ready-made row."""

    corpus: Corpus
    eos_id: int

    def read(self, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        behind = min(1, start)
        ids = self.corpus.read(start - behind, length + behind)[0]
        return ids[behind:], np.pad(ids == self.eos_id, (1, 0))[behind:-1]


def score_sources(
    model: LanguageModel,
    sources: Mapping[str, HeldOut],
    tokenizer: Tokenizer,
    ranks: Ranks,
    *,
    length: int,
    most_tokens: int | None,
    batch_size: int,
    mask_documents: bool,
) -> tuple[Score, dict[str, Score]]:
    """The overall score and each source's. Sources share `most_tokens` equally. All ranks must call this."""
    total, scores = Tally(), {}
    for name, held in sources.items():
        rows = held.rows(length, most_tokens and max(1, most_tokens // len(sources)))
        if mask_documents and tokenizer.eos_id is not None:
            rows = [replace(row, source=_Packed(held.corpus, tokenizer.eos_id), resets=True) for row in rows]
        tally = tally_rows(model, rows, tokenizer, ranks, batch_size, length)
        total.sums += tally.sums
        scores[name] = tally.score()
    return total.score(), scores
