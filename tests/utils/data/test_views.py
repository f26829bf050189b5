"""Corpora that are made from others: excerpts, mixtures, and their packs."""

import itertools

import numpy as np
import pytest
from corpora import load, write_jsonl

from longzoo.eval.scoring.bound import Pieces
from longzoo.utils.data import streams
from longzoo.utils.data.mixture import Mixture
from longzoo.utils.data.streams import Selection
from longzoo.utils.errors import UserError


def examples(path, lengths):
    """Each has this many tokens, with its one of prompt and its end token."""
    rows = [{"prompt": "p", "completion": chr(97 + n % 26) * (length - 2)} for n, length in enumerate(lengths)]
    return load(write_jsonl(path, rows))


@pytest.mark.parametrize("gap", [4, 1024])
@pytest.mark.parametrize(
    "cuts", [{}, {0: 0, 1: 0, 3: 2, 4: 0, 5: 1, 8: 0}, {0: 1, 2: 0, 7: 4}, dict.fromkeys(range(9), 0)]
)
def test_every_read_of_an_excerpt_equals_plain_lists(tmp_path, monkeypatch, gap, cuts):
    monkeypatch.setattr(streams, "_WORTH_SKIPPING", gap)
    lengths = [3, 4, 3, 6, 3, 4, 3, 5, 3]
    corpus = examples(tmp_path / "a.jsonl", lengths)
    every = [[ord("p"), *[97 + n] * (length - 2), 256] for n, length in enumerate(lengths)]
    selection = Selection(np.array([*cuts], np.int64), np.array([*cuts.values()], np.int64))
    for view, expected in (
        (corpus.only(selection, "held"), [every[n][offset:] for n, offset in cuts.items()]),
        (corpus.without(selection), [ids[: cuts.get(n)] for n, ids in enumerate(every) if cuts.get(n) != 0]),
    ):
        ids, bounds = [*itertools.chain(*expected)], [0, *itertools.accumulate(map(len, expected))]
        assert view.document_bounds().tolist() == bounds
        assert list(map(view.document_span, range(view.document_count))) == list(itertools.pairwise(bounds))
        assert list(map(view.document_at, range(len(view)))) == [n for n, own in enumerate(expected) for _ in own]
        for start, stop in itertools.combinations(range(len(ids) + 1), 2):
            read, opens = view.read(start, stop - start)
            assert (read.tolist(), opens.tolist()) == (ids[start:stop], [at in bounds for at in range(start, stop)])
            assert view.ignored(start, stop - start).tolist() == [token == ord("p") for token in ids[start:stop]]


@pytest.fixture
def sources(tmp_path):
    lengths = {"a": np.random.default_rng(0).integers(3, 30, 40), "b": [5] * 7, "c": [4, 50, 9], "d": [3]}
    return {name: examples(tmp_path / f"{name}.jsonl", own) for name, own in lengths.items()}


def documents_by_reading(corpus):
    return list(itertools.pairwise([*np.flatnonzero(corpus.read(0, len(corpus))[1]).tolist(), len(corpus)]))


@pytest.mark.parametrize("weights", [[1, 9, 7, 2], [5, 0, 1, 1], [40, 1, 0, 0], None])
def test_a_mixture_has_the_packs_and_pieces_of_its_documents_one_by_one(sources, weights):
    mixture = Mixture(sources, "all", weights)
    spans = documents_by_reading(mixture)
    for size in (2, 11, 16, 45, 700, 10**6):
        expected, start = [], 0
        for first, stop in spans:
            if stop - start > size and first > start:
                expected.append((start, first))
                start = first
            while stop - start > size:
                expected.append((start, start + size))
                start += size - 1
        packs = mixture.pack(size)
        assert list(packs) == [*expected, (start, len(mixture))] and packs[-1] == (start, len(mixture))
        pieces = Pieces(mixture, size)
        rows = [(at, min(size, stop - at)) for first, stop in spans for at in range(first, stop, size)]
        assert list(map(pieces.place, range(len(pieces)))) == rows
        assert pieces.short == sum(length < size for _, length in rows)


def test_a_source_that_is_repeated_for_ever_is_packed_at_once(sources):
    mixture = Mixture({name: sources[name] for name in "ab"}, "all", [1, 1e12])
    packs, pieces, repeated = mixture.pack(16), Pieces(mixture, 16), len(mixture) - len(sources["a"])
    assert len(packs) == pytest.approx(repeated / 15, abs=100) and len(pieces) == pytest.approx(repeated / 5, abs=100)
    start, stop = packs[len(packs) // 2]
    assert mixture.read(start, stop - start)[1].tolist() == [True, False, False, False, False] * 3


def test_weights_too_uneven_to_count_are_refused(sources):
    with pytest.raises(UserError, match="--data-weights are so uneven"):
        Mixture(sources, "all", [1, 1, 1, 1e30])
