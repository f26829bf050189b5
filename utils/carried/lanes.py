"""A token stream cut into contiguous lanes, so that each row of a batch continues itself in the next."""

from collections.abc import Iterable

import numpy as np
import torch

from ..data import Corpus
from ..training import Batch


class Lanes:
    """Lane i follows lane i − 1 with no gap. Only the corpus's end, less than one update's worth, is left out."""

    def __init__(self, corpus: Corpus, count: int, row_length: int) -> None:
        self._corpus, self._row_length = corpus, row_length
        self.updates = max(0, len(corpus) - 1) // (count * row_length)  # in one pass

    def read(self, update: int, lanes: Iterable[int], document_resets: bool = False) -> Batch:
        """At update m a lane feeds its tokens [mL, mL + L) and predicts [mL + 1, mL + L]. Lanes wrap around."""
        length = self._row_length
        starts = [(lane * self.updates + update % self.updates) * length for lane in lanes]
        rows = [self._corpus.read(start, length + 1) for start in starts]
        ids, opens = (torch.from_numpy(np.stack(part)) for part in zip(*rows, strict=True))
        return Batch(ids[:, :-1], ids[:, 1:], opens[:, :-1] if document_resets else None)


def common_row_length(corpus: Corpus) -> int | None:
    """The length of a pre-tokenized dataset's rows, if it has several and they look alike."""
    if corpus.is_text or corpus.document_count < 3:
        return None
    length = corpus.document_span(0)[1]
    last = corpus.document_count - 1  # the hold-out may have cut this one
    return length if all(corpus.document_span(row)[0] == row * length for row in (2, last // 2, last)) else None
