"""Which documents are held out when there is no validation data.

Each source gives its share of the tokens. It gives them in whole documents, from places spread over all of it. Only a
document that is longer than its source's whole share, such as a book, gives its end instead.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import UserError
from .corpus import Corpus
from .settings import DataSettings
from .streams import Selection

Span = tuple[int, int]

_MOST_SOURCES = 32  # More words or files than this count as one source, so that no tiny file owes a document.
_MANY_DOCUMENTS = 10  # A source with this many can spare a whole one.
_LEAST_SHARE = 16  # A source with few documents counts as one with its small neighbours, unless it gives these tokens.
_LEAST_END = 256  # Among many documents, one is cut only for an end of this many tokens.
_MOST_RUNS = 1024  # Whole documents are taken in about this many runs at most, which keeps reading fast.
_GOLDEN = 0.6180339887498949


def held_out_size(corpus: Corpus, settings: DataSettings) -> int:
    size = min(max(2, round(len(corpus) * settings.holdout)), settings.holdout_max_tokens) if settings.holdout else 0
    if len(corpus) - size < 2:
        raise too_little(corpus)
    return size


def too_little(corpus: Corpus) -> UserError:
    return UserError(f"{corpus.description} is too little to train on and hold out a part; give more --data")


def start_of_end(corpus: Corpus, size: int) -> int:
    """Where to cut off about `size` tokens: between documents if that gives at least half of them, else inside one.

    Stored runs resume on this cut, so it must not change.
    """
    cut = len(corpus) - size
    if size:
        start, stop = corpus.document_span(corpus.document_at(cut))
        if start < cut and len(corpus) - stop >= max(2, size / 2):
            return stop
    return cut


def select_end(corpus: Corpus, size: int) -> Selection:
    return _selection(corpus, [(start_of_end(corpus, size), len(corpus))] if size else [])


def select_from_each(corpus: Corpus, words: Sequence[Sequence[int]], size: int, most: int) -> Selection:
    """About `size` tokens, and never more than `most`. `words` gives the first document of each file of each word."""
    share, spans = size / len(corpus), list[Span]()
    # The largest source goes last, so that it is the one to give less if the others have used up `most`.
    for start, stop in sorted(_sources(corpus, words, share, most), key=lambda span: span[1] - span[0]):
        room = most - sum(high - low for low, high in spans)
        if size and room:
            own_size = min(max(2, round(share * (stop - start))), room)
            drawn = _draw(corpus.part(start, stop), own_size, room, most, max(1, _MOST_RUNS * own_size // size))
            spans += [(start + low, start + high) for low, high in drawn]
    return _selection(corpus, sorted(spans))


def _sources(corpus: Corpus, words: Sequence[Sequence[int]], share: float, most: int) -> list[Span]:
    """The parts of the corpus that each give their share."""
    firsts = {0}
    if len(words) <= _MOST_SOURCES:
        firsts.update(*(files if len(files) <= _MOST_SOURCES else files[:1] for files in words))
    starts = [corpus.document_span(first)[0] for first in sorted(firsts) if first < corpus.document_count]

    def is_small(span: Span) -> bool:
        source = corpus.part(*span)
        gives_an_end = share * len(source) >= _LEAST_SHARE and _may_cut(source, 0, most)
        return source.document_count < _MANY_DOCUMENTS and not gives_an_end

    sources: list[Span] = []
    for small, group in itertools.groupby(itertools.pairwise([*starts, len(corpus)]), is_small):
        spans = list(group)
        sources += [(spans[0][0], spans[-1][1])] if small else spans
    return sources


def _may_cut(source: Corpus, document: int, most: int) -> bool:
    """A conversation or a prompt with its answer is never cut. Nor is a ready-made row, if it can be held out whole."""
    store = source.store_of(document)
    if len(store.ignored) or (store.tokenizer and not store.is_text):
        return False
    if store.is_text or source.document_count < 3:
        return True
    lengths = {stop - start for start, stop in map(source.document_span, range(3))}
    return len(lengths) > 1 or min(lengths) > most


def _draw(source: Corpus, size: int, room: int, most: int, runs: int) -> list[Span]:
    """About `size` tokens of one source, and at most `room`."""
    long = list(_long_documents(source, size, most))
    ends = [(stop - (stop - start) * size // len(source), stop) for start, stop in long]
    edges = [0, *itertools.chain(*long), len(source)]
    between = [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]
    whole = _whole_documents(source, between, size, room - sum(stop - start for start, stop in ends), runs)
    return [*ends, *whole] or _least(source, size, room, most)


def _long_documents(source: Corpus, size: int, most: int) -> Iterator[Span]:
    """Those that give their end. Looking at one token in so many finds them all, without visiting the short ones."""
    least_end = _LEAST_END if source.document_count >= _MANY_DOCUMENTS else 2
    least_length, position = max(size + 1, -(-least_end * len(source) // size)), 0
    while position < len(source):
        start, stop = source.document_span(document := source.document_at(position))
        if stop - start >= least_length and _may_cut(source, document, most):
            yield start, stop
        position = max(position + least_length, stop)


def _whole_documents(source: Corpus, stretches: Sequence[Span], size: int, room: int, runs: int) -> Iterator[Span]:
    """Cut the stretches into segments, and take the segment's share from each in a run of whole documents."""
    share, owed = size / len(source), 0.0
    stride = max(1, round(1 / share), -(-source.document_count // runs))
    for turn, (first, stop) in enumerate(_segments(source, stretches, stride)):
        low, high = source.document_span(first)[0], source.document_span(stop - 1)[1]
        owed += share * (high - low)  # What whole documents miss of one segment's share is made up in the next.
        # Each run has another place in its segment, or kinds of rows that take turns could all be missed but one.
        slack = (stop - first) * (1 - share)
        end = source.document_span(stop - 1 - int(turn * _GOLDEN % 1 * slack))[1]
        if (wanted := min(round(owed), room, end - low)) > 0:
            before, after = source.document_span(source.document_at(end - wanted))
            start = before if end - wanted - before <= after - (end - wanted) and end - before <= room else after
            if start < end:
                yield start, end
                owed, room = owed - (end - start), room - (end - start)


def _segments(source: Corpus, stretches: Sequence[Span], stride: int) -> Iterator[Span]:
    """Ranges of about `stride` documents, from the last to the first."""
    for start, stop in reversed(stretches):
        first = source.document_at(start)
        count = source.document_at(stop - 1) + 1 - first
        parts = max(1, round(count / stride))
        for part in reversed(range(parts)):
            yield first + count * part // parts, first + count * (part + 1) // parts


def _least(source: Corpus, size: int, room: int, most: int) -> list[Span]:
    """For a share of less than a document: one of typical length if the source can spare it, or the source's end."""
    count = source.document_count
    may_cut = _may_cut(source, count - 1, most)
    if count >= _MANY_DOCUMENTS or (count > 1 and not may_cut):
        last = map(source.document_span, reversed(range(count)[-_MANY_DOCUMENTS:]))
        if fitting := [(start, stop) for start, stop in last if stop - start <= room]:
            return [min(fitting, key=lambda span: abs(span[1] - span[0] - len(source) / count))]
    start = max(len(source) - size, source.document_span(count - 1)[0])
    return [(start, len(source))] if may_cut and start else []


def _selection(corpus: Corpus, spans: Sequence[Span]) -> Selection:
    """The documents of `spans`, which are in order and each stop where a document does."""
    runs = [np.arange(corpus.document_at(start), corpus.document_at(stop - 1) + 1) for start, stop in spans]
    selection, at = Selection.whole(np.concatenate([np.empty(0, np.int64), *runs])), 0
    for (start, _), run in zip(spans, runs, strict=True):
        selection.offsets[at] = start - corpus.document_span(run[0])[0]
        at += len(run)
    return selection
