"""What is held out when there is no validation data."""

import json
from collections import Counter

import datasets
import numpy as np
import pytest
from corpora import documents, letters, spelled, split, write_jsonl, write_texts

from longzoo.utils.data import DataSettings, write_store
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import ByteTokenizer


def numbered(letter, count):
    return [f"{letter}{n:05d}" for n in range(count)]


def prepared(folder, *sources):
    write_store(DataSettings(data=tuple(map(str, sources))), ByteTokenizer(), folder)
    return folder


def chats(numbers):
    turns = (("user", "What follows {}?"), ("assistant", "One more than {}."))
    return [{"messages": [{"role": role, "content": text.format(n)} for role, text in turns]} for n in numbers]


def test_files_stores_and_datasets_each_give_their_share_in_whole_documents(tmp_path):
    texts = {letter: numbered(letter, count) for letter, count in {"a": 12, "b": 3000, "c": 500, "d": 1000}.items()}
    files = [write_texts(tmp_path / f"{letter}.jsonl", texts[letter]) for letter in "abc"]
    datasets.Dataset.from_dict({"text": texts["d"]}).save_to_disk(tmp_path / "d")
    train, valid = map(spelled, split(*files[:2], prepared(tmp_path / "store", files[2]), tmp_path / "d"))
    assert Counter(text[0] for text in valid) == {"a": 1, "b": 30, "c": 5, "d": 10}
    assert sorted(train + valid) == sorted(text for own in texts.values() for text in own)


def test_a_small_word_is_drawn_on_beside_a_folder_of_many_files(tmp_path):
    for text in numbered("a", 200):
        (tmp_path / "many").mkdir(exist_ok=True)
        (tmp_path / "many" / f"{text}.txt").write_text(text * 50)
    valid = spelled(split(write_texts(tmp_path / "few.jsonl", numbered("b", 12)), tmp_path / "many")[1])
    assert [(text[0], len(text)) for text in valid] == [("b", 6), ("a", 301), ("a", 301)]


@pytest.mark.parametrize("kinds", [lambda n: n % 2, lambda n: n // 1000], ids=["in turns", "sorted"])
def test_each_kind_of_row_in_one_file_is_drawn_on(tmp_path, kinds):
    texts = [f"{kinds(n)}{n:05d}" for n in range(4000)]
    counts = Counter(text[0] for text in spelled(split(write_texts(tmp_path / "a.jsonl", texts))[1]))
    expected = {kind: count / 100 for kind, count in Counter(text[0] for text in texts).items()}
    assert counts == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("form", ["folder", "words", "store", "rows"])
def test_each_of_nine_books_gives_its_end(tmp_path, form):
    books = [letters(n, 1000 * (n + 2) - 2) + "\n" for n in range(9)]  # whole thousands, with the end token
    (folder := tmp_path / "books").mkdir()
    for n, book in enumerate(books):
        (folder / f"{n}.txt").write_text(book)
    forms = {
        "folder": [folder],
        "words": sorted(folder.iterdir()),
        "store": [prepared(tmp_path / "store", folder)],
        "rows": [write_texts(tmp_path / "books.jsonl", books)],
    }
    train, valid = map(spelled, split(*forms[form]))
    assert [len(head) for head in train] == [990 * (n + 2) for n in range(9)]
    assert [head + end for head, end in zip(train, valid, strict=True)] == books


def test_a_long_document_among_short_ones_is_the_only_one_that_is_cut(tmp_path):
    texts = [*numbered("a", 1000), letters(0, 49_999), *numbered("b", 1000)]
    valid = spelled(split(write_texts(tmp_path / "a.jsonl", texts))[1])
    assert [text for text in valid if text not in texts] == [texts[1000][49_500:]]
    assert len(valid) == 21


@pytest.mark.parametrize(("files", "held"), [(1, 1), (2, 2), (10, 1), (40, 1)])
def test_forty_chats_stay_whole_and_almost_all_are_trained_on(tmp_path, files, held):
    for n in range(files):
        write_jsonl(tmp_path / "chats" / f"{n}.jsonl", chats(range(n, 40, files)))
    train, valid = map(documents, split(tmp_path / "chats", chat_template="chatml"))
    every = documents(split(tmp_path / "chats", chat_template="chatml", holdout=0)[0])
    assert len(valid) == held and sorted(train + valid) == sorted(every)


def test_a_single_chat_is_not_cut(tmp_path, capsys):
    train, valid = split(write_jsonl(tmp_path / "a.jsonl", chats([1])), chat_template="chatml")
    assert spelled(train)[0].endswith("than 1.<|im_end|>\n") and len(valid) == 0
    assert "nothing is held out" in capsys.readouterr().err


@pytest.mark.parametrize(("count", "held"), [(4, 1), (300, 6)])
def test_ready_made_rows_keep_their_length(tmp_path, count, held):
    for n in range(2):
        np.save(tmp_path / f"{n}.npy", np.random.default_rng(n).integers(256, size=(count, 500), dtype=np.uint8))
    train, valid = map(documents, split(tmp_path))
    assert {len(row) for row in train + valid} == {500} and len(valid) == held


@pytest.mark.parametrize("seed", range(4))
def test_uneven_documents_give_the_share_and_never_more_than_the_limit(tmp_path, seed):
    lengths = np.random.default_rng(seed).lognormal(3, 0.8, (3, 1000)).astype(int)
    for at, own in enumerate(lengths):
        write_texts(tmp_path / f"{at}.jsonl", [f"{at}{n:04d}" + "x" * length for n, length in enumerate(own)])
    assert len(split(tmp_path, holdout=0.1)[1]) == pytest.approx(0.1 * (lengths + 6).sum(), rel=0.03)
    valid = split(tmp_path, holdout=0.1, holdout_max_tokens=2000)[1]
    assert 1800 < len(valid) <= 2000 and {text[0] for text in spelled(valid)} == {"0", "1", "2"}


def test_one_document_gives_its_end(tmp_path):
    one = write_texts(tmp_path / "one.jsonl", ["x" * 999])
    for flags, lengths in [({}, [990, 10]), ({"holdout_max_tokens": 4}, [996, 4]), ({"holdout": 0}, [1000, 0])]:
        assert list(map(len, split(one, **flags))) == lengths
    assert list(map(len, split(one, holdout_max_tokens=0))) == [1000, 0]


def test_the_fingerprints_follow_the_content_and_the_share(tmp_path):
    def fingerprints(*sources, **flags):
        return [corpus.fingerprint for corpus in split(*sources, **flags)]

    for folder in ("here", "there"):
        for letter, count in (("a", 330), ("b", 20)):
            write_texts(tmp_path / folder / f"{letter}.jsonl", numbered(letter, count))
    same = fingerprints(tmp_path / "here")
    assert same == fingerprints(tmp_path / "there") == fingerprints(prepared(tmp_path / "store", tmp_path / "here"))
    assert same == fingerprints(prepared(tmp_path / "again", tmp_path / "store"))
    write_texts(tmp_path / "there/b.jsonl", numbered("c", 20))
    assert len({*same, *fingerprints(tmp_path / "there"), *fingerprints(tmp_path / "here", holdout=0.02)}) == 6


def test_a_cached_store_that_does_not_know_its_files_is_made_again(tmp_path):
    files = [write_texts(tmp_path / f"{letter}.jsonl", numbered(letter, n)) for letter, n in (("a", 12), ("b", 300))]
    manifest = split(*files, cache_dir=tmp_path / "cache")[0].stores[0].folder / "store.json"
    manifest.write_text(json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "source_starts"}))
    assert spelled(split(*files, cache_dir=tmp_path / "cache")[1])[0] == "a00011"


@pytest.mark.parametrize("starts", [[], [0, 99], [-1, 0], ["0"], 3])
def test_a_store_with_impossible_source_starts_is_refused(tmp_path, starts):
    manifest = prepared(tmp_path / "store", write_texts(tmp_path / "a.jsonl", numbered("a", 5))) / "store.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"source_starts": starts}))
    with pytest.raises(UserError, match="is damaged"):
        split(tmp_path / "store")


def test_the_built_in_corpus_is_validated_on_the_same_text_under_every_rule():
    assert documents(split()[1]) == documents(split(split_rule="end")[1])
