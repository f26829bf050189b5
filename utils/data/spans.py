"""From spans of a text to the tokens that cover them, in time that is linear in the text's length."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..tokenizer import Tokenizer
from .template import Span

_CONTEXT = 256  # characters, beyond which text is taken not to change a token


def encode_with_spans(
    tokenizer: Tokenizer, text: str, spans: Sequence[Span]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The ids of `text`, and whether each belongs to one of the `spans`, which are in order and do not overlap.

    A token that reaches across a span's start belongs to it. So does one that reaches across its end, unless all that
    it has of the span is white space.
    """
    if not tokenizer.knows_offsets:
        ids = np.concatenate([np.empty(0, np.int64), *tokenizer.encode_stream([text])])
        counts = _tokens_before(tokenizer, text, ids, [place for span in spans for place in span])
        inside = np.zeros(len(ids), np.bool_)
        for first, stop in zip(counts[::2], counts[1::2], strict=True):
            inside[first:stop] = True
        return ids, inside

    ids, ends = _measure(tokenizer, text)
    starts, inside = np.concatenate([[0], ends[:-1]]), np.zeros(len(ids), np.bool_)
    done = stop = 0  # in characters and in bytes
    for span in spans:
        own = text[span[0] : span[1]]
        start = stop + len(text[done : span[0]].encode())
        done, stop = span[1], start + len(own.encode())
        first, last = ends.searchsorted([start, stop], "right")
        if last < len(ids) and starts[last] < start + len(own.rstrip().encode()):
            last += 1
        if first < last and starts[first] < start and not tokenizer.token_bytes[ids[first]]:
            first += 1  # a special token of the header that has swallowed the white space after it
        inside[first:last] = bool(own)
    return ids, inside


def _measure(tokenizer: Tokenizer, text: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The ids, and the byte of the text at which each ends."""
    ids, ends, done = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0
    for context, piece in tokenizer.cut([text]):
        own, sizes = tokenizer.measure_piece(context, piece)
        ids.append(own)
        ends.append(done + np.cumsum(sizes))
        done += len(piece.encode())
    return np.concatenate(ids), np.concatenate(ends)


def _tokens_before(tokenizer: Tokenizer, text: str, ids: NDArray[np.int64], places: Sequence[int]) -> list[int]:
    """How many of `ids` end before each place. The text is tokenized again from one place to the next."""
    counts, total = [], 0
    for previous, place in itertools.pairwise([0, *places]):
        start = max(0, previous - _CONTEXT)
        own = tokenizer.encode(text[start:place])
        total += len(own) - len(tokenizer.encode(text[start:previous]))
        first = total - len(last := own[-16:])  # these may merge with what follows
        differs = [mine != true for mine, true in zip(last, ids[first:total], strict=False)]
        counts.append(first + [*differs, True].index(True))
    return counts
