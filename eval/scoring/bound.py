"""A diffusion model's data, and its bound on a corpus."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...models.base import device_of
from ...models.d3pm.sampling import estimate_bound
from ...utils.data import Corpus
from ...utils.ranks import Ranks
from ...utils.tokenizer import Tokenizer
from .held_out import spread
from .rows import Score, Tally
from .sizes import Measured


class Pieces:
    """Every document cut into rows of `length` tokens. Its last row is shorter, and no row spans two documents."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        self.corpus, self.length = corpus, length
        # For each of the corpus's passes: its first token, and where its documents start in tokens and in rows.
        self._passes: list[tuple[int, NDArray[np.int64], NDArray[np.int64]]] = []
        self._first_rows, self.short, first_token = [0], 0, 0
        for part, count in corpus.passes():
            sizes = np.diff(bounds := part.document_bounds())
            rows = np.append(0, np.cumsum(-(-sizes // length)))
            self._passes.append((first_token, bounds, rows))
            self._first_rows.append(len(self) + count * int(rows[-1]))
            self.short += count * int(np.count_nonzero(sizes % length))
            first_token += count * len(part)

    def __len__(self) -> int:
        return self._first_rows[-1]

    def place(self, index: int) -> tuple[int, int]:
        """A row's start in the corpus, and its length."""
        at = bisect_right(self._first_rows, index) - 1
        first_token, bounds, rows = self._passes[at]
        repeats, row = divmod(index - self._first_rows[at], int(rows[-1]))
        document = int(rows.searchsorted(row, "right")) - 1
        start = int(bounds[document]) + (row - int(rows[document])) * self.length
        return first_token + repeats * int(bounds[-1]) + start, min(self.length, int(bounds[document + 1]) - start)

    def read(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Ids (rows, length), padded on the right, and the mask of the real ones."""
        ids = torch.zeros(len(indices), self.length, dtype=torch.int64)
        mask = torch.zeros_like(ids, dtype=torch.bool)
        for row, index in enumerate(indices):
            start, size = self.place(index)
            ids[row, :size], mask[row, :size] = torch.from_numpy(self.corpus.read(start, size)[0]), True
        return ids, mask


def score_bound(
    model: Any,
    pieces: Pieces,
    tokenizer: Tokenizer,
    ranks: Ranks,
    *,
    rows: int | None = None,
    steps: int | None = None,
    draws: int = 4,
    seed: int = 0,
    batch_size: int = 8,
    text: Measured | None = None,
) -> Score:
    """The upper bound on all pieces, or on `rows` of them at even distances. Its error covers both text and noise.

    A piece's noise depends on the seed and its index alone. All ranks make the same calls of the model.
    """
    device = device_of(model)
    chosen, text, tally = spread(len(pieces), rows), text or Measured(pieces.corpus, tokenizer), Tally()
    for batch in ranks.deal(len(chosen), batch_size):
        indices = [chosen[item or 0] for item in batch]
        clean, mask = pieces.read(indices)
        padding = None if mask.all() else mask.to(device)

        def logits(noisy: Tensor, t: Tensor, padding: Tensor | None = padding) -> Tensor:
            result: Tensor = model(noisy, t=t, mask=padding).logits
            return result

        lengths, generators = mask.sum(1), [np.random.default_rng([seed, index]) for index in indices]
        nats = estimate_bound(model.process, logits, clean.to(device), lengths.tolist(), generators, steps, draws).cpu()
        sizes = nats.new_tensor([int(text.sizes(*pieces.place(index)).clip(0).sum()) for index in indices])
        totals = torch.stack([nats, lengths.double(), nats, sizes], -1)
        tally.add(totals[[row for row, item in enumerate(batch) if item is not None], None])
    tally.sums = ranks.sum(tally.sums)
    return tally.score()
