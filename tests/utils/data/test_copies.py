"""Copies of held-out documents are not trained on."""

import datasets
import numpy as np
import pytest
from corpora import documents, letters, spelled, split, write_jsonl, write_texts

from longzoo.utils.data import DataSettings, copies, load_corpus, matching, write_store
from longzoo.utils.data.loading import load_mixture
from longzoo.utils.tokenizer import ByteTokenizer

TEXTS = [f"text {n}" for n in range(200)]


def mixture(paths, weights, **flags):
    return load_mixture(DataSettings(data=tuple(map(str, paths)), **flags), weights, ByteTokenizer())


@pytest.mark.parametrize("block", [7, 1 << 18])
def test_exactly_the_copies_are_left_out(tmp_path, monkeypatch, capsys, block):
    """Most of the texts differ from another in one letter, wherever that is."""
    monkeypatch.setattr(matching, "_BLOCK", block)
    pool = ["x" * at + "y" + "x" * (length - at) for length in (0, 3, 60) for at in range(length + 1)]
    texts, held = np.random.default_rng(0).choice(pool, 300).tolist(), pool[::3]
    data = [write_texts(tmp_path / f"{n}.jsonl", texts[150 * n :][:150]) for n in range(2)]
    valid_data = (str(write_texts(tmp_path / "held.jsonl", held)),)
    train, valid = split(*data, valid_data=valid_data)
    kept = [text for text in texts if text not in held]
    assert (spelled(train), spelled(valid)) == (kept, held)
    assert capsys.readouterr().err == f"Left out of training: {300 - len(kept)} documents that repeat held-out text\n"
    assert (
        spelled(load_corpus(DataSettings(data=tuple(map(str, data)), valid_data=valid_data), ByteTokenizer())) == kept
    )


def test_without_a_copy_nothing_is_said(tmp_path, capsys):
    train, valid = split(write_texts(tmp_path / "a.jsonl", TEXTS))
    assert train.document_count + valid.document_count == 200 and not capsys.readouterr().err


def test_a_copy_in_the_same_file_or_another_is_left_out(tmp_path, capsys):
    data = write_texts(tmp_path / "a.jsonl", TEXTS * 2), write_texts(tmp_path / "b.jsonl", TEXTS[::-1])
    train, valid = map(spelled, split(*data, holdout=0.05))
    assert train == [text for text in TEXTS * 2 + TEXTS[::-1] if text not in valid]
    assert f": {600 - len(train) - len(valid)} documents" in capsys.readouterr().err


def test_a_copy_of_a_row_of_the_validation_split_is_left_out(tmp_path):
    rows = {"train": TEXTS, "validation": ["new", TEXTS[7]]}
    splits = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in rows.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert spelled(split(tmp_path / "set")[0]) == TEXTS[:7] + TEXTS[8:]
    other = write_texts(tmp_path / "b.jsonl", ["new", *(f"other {n}" for n in range(20))])
    assert "new" not in spelled(mixture([tmp_path / "set", other], [1, 1])[0].sources["b"])


def test_ids_are_a_copy_of_the_text_that_they_spell(tmp_path):
    rows = [[*b"held", 256], [*b"kept", 256], [*b"held"], [256]]
    ids = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": row} for row in rows])
    valid_data = (str(write_texts(tmp_path / "held.jsonl", ["held"])),)
    assert documents(split(ids, valid_data=valid_data)[0]) == [rows[1], rows[3]]


@pytest.mark.parametrize("prepared", [False, True])
def test_a_second_copy_of_a_book_loses_the_end_that_the_first_gave(tmp_path, prepared):
    """The copy lies among many documents, where it is too short to give an end of its own."""
    book = letters(0, 9_999)
    first, second = write_texts(tmp_path / "a.jsonl", [book]), write_texts(tmp_path / "b.jsonl", [book, *TEXTS * 2])
    if prepared:
        write_store(DataSettings(data=(str(second),)), ByteTokenizer(), second := tmp_path / "store")
    train, valid = map(spelled, split(first, second))
    assert valid[0] == book[9_900:] and train[:2] == [book[:9_900]] * 2


def test_a_document_that_is_only_the_held_out_end_of_a_book_is_left_out(tmp_path):
    book = letters(0, 9_999)
    data = write_texts(tmp_path / "a.jsonl", [book]), write_texts(tmp_path / "b.jsonl", [book[9_900:], *TEXTS])
    assert spelled(split(*data)[0])[:2] == [book[:9_900], TEXTS[0]]


@pytest.mark.parametrize("name", ["a.jsonl", "copy.jsonl"])
def test_when_all_is_held_out_it_is_trained_on_with_one_warning(tmp_path, capsys, name):
    data, valid = write_texts(tmp_path / "a.jsonl", TEXTS), write_texts(tmp_path / name, TEXTS)
    assert spelled(split(data, valid_data=(str(valid),))[0]) == TEXTS
    [line] = capsys.readouterr().err.splitlines()
    assert "is in both --data and --valid-data, and is all there is to train on" in line


def test_rows_that_are_all_alike_are_trained_on_with_a_warning(tmp_path, capsys):
    train, valid = split(write_texts(tmp_path / "a.jsonl", ["same"] * 100))
    assert (train.document_count, valid.document_count) == (99, 1)
    assert "the validation loss is not held out" in capsys.readouterr().err


def test_no_source_of_a_mixture_trains_on_what_another_holds_out(tmp_path, capsys):
    texts = {"a": TEXTS, "b": TEXTS[::-1]}
    train, valid = mixture([write_texts(tmp_path / f"{n}.jsonl", own) for n, own in texts.items()], [1, 3], holdout=0.1)
    held = set(spelled(valid))
    assert len(held) > len(set(spelled(valid.sources["a"])))
    assert {n: spelled(own) for n, own in train.sources.items()} == {
        n: [text for text in own if text not in held] for n, own in texts.items()
    }
    assert capsys.readouterr().err.count("Left out") == 1


@pytest.mark.parametrize("name", ["b.jsonl", "copy.jsonl"])
def test_a_source_of_a_mixture_that_is_all_validation_data_gives_up_its_weight(tmp_path, capsys, name):
    data = [write_texts(tmp_path / f"{n}.jsonl", TEXTS[at::3]) for at, n in enumerate("abc")]
    valid_data = (str(write_texts(tmp_path / name, TEXTS[1::3])),)
    train = mixture(data, [1, 5, 3], valid_data=valid_data)[0]
    assert dict(zip(train.sources, train.shares, strict=True)) == {"a": 0.25, "c": 0.75}
    assert "the other sources take its weight" in capsys.readouterr().err
    assert set(spelled(mixture(data, [0, 1, 0], valid_data=valid_data)[0])) == set(TEXTS[1::3])
    assert "is all there is to train on" in capsys.readouterr().err


def test_only_documents_that_look_like_a_held_out_one_are_read(tmp_path, monkeypatch):
    read, hashes = [], matching._Passages.hashes
    monkeypatch.setattr(matching._Passages, "hashes", lambda self: read.append(len(self.starts)) or hashes(self))
    rows = np.random.default_rng(0).integers(256, size=(20_000, 50), dtype=np.uint8)
    rows[5] = rows[-1]
    np.save(tmp_path / "rows.npy", rows)
    train, valid = split(tmp_path / "rows.npy")
    assert (train.document_count, valid.document_count) == (19_799, 200)
    assert sum(read) == 2  # the copy and its original


def test_a_large_corpus_is_searched_once_for_each_hold_out(tmp_path, monkeypatch):
    searches, find = [], matching.Originals.find
    monkeypatch.setattr(matching.Originals, "find", lambda *args: searches.append(1) or find(*args))
    monkeypatch.setattr(copies, "_ALWAYS_SEARCHED", 0)
    data = write_texts(tmp_path / "a.jsonl", TEXTS * 2)

    def check(holdout):
        train, valid = map(spelled, split(data, holdout=holdout, cache_dir=tmp_path / "cache"))
        assert train == [text for text in TEXTS * 2 if text not in valid]
        return len(searches)

    assert [check(0.1), check(0.1), check(0.2)] == [1, 1, 2]
    for file in tmp_path.glob("cache/tokens/copies/[!.]*"):
        file.write_bytes(file.read_bytes()[:150])
    assert [check(0.1), check(0.1)] == [3, 3]
