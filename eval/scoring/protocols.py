"""The protocols of eval/perplexity.py: which tokens are scored, and in what context."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ...models.base import LanguageModel
from ...utils.data import Corpus
from ...utils.ranks import Ranks
from ...utils.tokenizer import Tokenizer
from .rows import Row, Score, Tally, score_rows
from .sizes import Measured

Span = tuple[int, int]


def text_span(corpus: Corpus, tokenizer: Tokenizer, document: int) -> Span:
    """A document without the start and end tokens around it."""
    start, stop = corpus.document_span(document)
    if start < stop and corpus.read(start, 1)[0][0] == tokenizer.bos_id:
        start += 1
    if start < stop and corpus.read(stop - 1, 1)[0][0] == tokenizer.eos_id:
        stop -= 1
    return start, stop


def text_tokens(length: int, tokenizer: Tokenizer) -> int:
    """How many tokens of text a row of `length` ids holds."""
    return length - (tokenizer.start_id is not None)


def cut(spans: Sequence[Span], size: int) -> list[Span]:
    """Whole runs of `size` tokens. What is left at the end of a span is dropped."""
    return [(first, first + size) for start, stop in spans for first in range(start, stop - size + 1, size)]


@dataclass(frozen=True)
class Scorer:
    """Scores spans of a corpus with a causal model. Each rank does a share, and all get the whole result."""

    model: LanguageModel
    tokenizer: Tokenizer
    text: Measured
    ranks: Ranks
    batch_size: int = 8
    slice_length: int = 4096

    def by_position(self, spans: Sequence[Span], buckets: Sequence[Span]) -> list[Score]:
        """One pass over each span, tallied in each range of positions."""
        longest_first = sorted(spans, key=lambda span: span[0] - span[1])  # so that a batch holds little filler
        rows = (Row(self.text, start, stop, self.tokenizer.start_id) for start, stop in longest_first)
        tally = self._score_share(rows, buckets)
        tally.sums = self.ranks.sum(tally.sums)
        return tally.scores()

    def truncated(self, spans: Sequence[Span], lengths: Sequence[int]) -> list[Score]:
        """The first ids of each span. A prefix's loss ignores what follows, so one pass serves all lengths."""
        size = text_tokens(max(lengths), self.tokenizer)
        return self.by_position([(start, start + size) for start, _ in spans], [(1, length) for length in lengths])

    def sliding(self, spans: Sequence[Span], length: int, stride: int) -> Score:
        """Every token once, in windows of `length` ids from a fresh state. Errors are between spans, not windows."""
        totals = [self._score_share(self._windows(span, length, stride), None).totals for span in spans]
        tally = Tally()
        tally.add(self.ranks.sum(torch.stack(totals)))
        return tally.score()

    def _windows(self, span: Span, length: int, stride: int) -> Iterator[Row]:
        bos_id = self.tokenizer.start_id
        size, scored_to = text_tokens(length, self.tokenizer), span[0]
        for start in range(span[0], span[1], min(stride, length - 1)):  # a longer stride would skip tokens
            stop = min(start + size, span[1])
            yield Row(self.text, start, stop, bos_id, scored_from=max(1, scored_to - start + (bos_id is not None)))
            if (scored_to := stop) == span[1]:
                return

    def _score_share(self, rows: Iterator[Row], buckets: Sequence[Span] | None) -> Tally:
        own = itertools.islice(rows, self.ranks.rank, None, self.ranks.world_size)
        sizes = self.tokenizer.token_bytes
        return score_rows(self.model, own, sizes, buckets, batch_size=self.batch_size, slice_length=self.slice_length)
