"""Filler text from a corpus, and rows made by hiding needles in it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...utils.data import Corpus
from ...utils.errors import UserError

Ids: TypeAlias = NDArray[np.int64]


class Example(NamedTuple):
    """A row that ends in its answer."""

    ids: Ids
    answer_start: int  # the prompt is everything before
    scored: slice  # the tokens of `ids` that a hit needs


def gather_text(corpus: Corpus, length: int, rng: np.random.Generator) -> Ids:
    """`length` tokens, in runs that go from a uniformly drawn token to at most the end of its document."""
    if len(corpus) == 0:
        raise UserError(f"{corpus.name} holds no text to hide needles in; give more data")
    text, filled = np.empty(length, dtype=np.int64), 0
    while filled < length:
        start = int(rng.integers(len(corpus)))
        taken = min(length - filled, corpus.document_span(corpus.document_at(start))[1] - start)
        text[filled : filled + taken] = corpus.read(start, taken)[0]
        filled += taken
    return text


def one_window(corpus: Corpus, length: int, rng: np.random.Generator) -> Ids:
    """`length` tokens from inside one document, drawn in proportion to its size, or all of a shorter document."""
    start, stop = corpus.document_span(corpus.document_at(int(rng.integers(len(corpus)))))
    length = min(length, stop - start)
    return corpus.read(int(rng.integers(start, stop - length + 1)), length)[0]


def hide(filler: Ids, needles: Sequence[Sequence[int]], places: Sequence[int], ending: Sequence[int]) -> Ids:
    """`filler` with each needle in front of the token at its place, which must not decrease, and then `ending`."""
    *runs, rest = np.split(filler, places)
    parts = [part for run, needle in zip(runs, needles, strict=True) for part in (run, needle)]
    return np.concatenate([np.asarray(part, dtype=np.int64) for part in (*parts, rest, ending)])
