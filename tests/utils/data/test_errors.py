import gzip
import os
import pickle

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from longzoo.utils.data import DataSettings, load_corpora, text
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import ByteTokenizer

GOOD = b'{"text": "fine"}\n\n'
IDS = b'{"token_ids": [1, 2]}\n\n'


def refusal(*paths, **flags):
    with pytest.raises(UserError) as caught:
        load_corpora(DataSettings(data=tuple(map(str, paths)), **flags), ByteTokenizer())
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"text": "cut', "line 3: broken JSON at column 10"),
        (
            "a.jsonl",
            GOOD + b'{"body": "x"}',
            "line 3: the field token_ids or input_ids or text is missing; it has 'body'",
        ),
        ("a.jsonl", GOOD + b'{"text": null}', "line 3: the field token_ids or input_ids or text is null"),
        ("a.jsonl", GOOD + b'{"text": 7}', "line 3: expected a list of whole numbers or text, not 7"),
        ("a.jsonl", GOOD + b'["text"]', "line 3: each line must be one JSON object"),
        ("a.jsonl", GOOD + b'{"a": ' * 100_000, "line 3: unreadable JSON"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 3: the text holds half a surrogate pair"),
        ("a.jsonl", GOOD + IDS, "line 3: text and token ids are mixed"),
        ("a.jsonl", IDS + b'{"token_ids": [257]}', "line 3: token id 257 is outside the vocabulary of 257"),
        ("a.jsonl", IDS + b'{"token_ids": [3, -1]}', "line 3: token id -1 is outside"),
        ("a.jsonl", IDS + b'{"token_ids": [1, 100000000000000000000]}', "line 3: token id 100000000000000000000 is"),
        ("a.jsonl", IDS + b'{"token_ids": [1, 2.5]}', "line 3: expected a list of whole numbers"),
        ("a.jsonl", IDS + b'{"token_ids": [1, true]}', "line 3: expected a list of whole numbers"),
        ("a.txt", "one\r\ntwo\r\ncafé\n".encode("cp1252"), "line 3: byte 0xE9 is not UTF-8"),
        ("a.txt", "one\né".encode()[:-1], "line 2: byte 0xC3 is not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "line 1: a NUL byte"),
        ("a.txt", b"\n\n", "the corpus is empty"),
        ("a.jsonl", b'{"text": ""}', "the corpus is empty"),
        ("a.jsonl.gz", gzip.compress(GOOD)[:-9], "cannot read"),
        ("a.jsonl.zst", zstandard.compress(GOOD * 9)[:-3], "cut short"),
        ("a.jsonl.zst", GOOD, "cannot read"),
        ("a.parquet", GOOD, "as Parquet"),
        ("data", b"\1\0\2", "ends in the middle of a uint16 id"),
        ("data", b"\1\0\2\2", "token 2: token id 514 is outside"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    said = refusal(tmp_path / name, cache_dir=tmp_path / "cache")
    assert message in said and str(tmp_path / name) in said
    assert not list((tmp_path / "cache").rglob("*.bin"))


@pytest.mark.parametrize("workers", [1, 2])
def test_the_first_fault_is_reported_from_any_worker(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(text, "BLOCK", 50)
    (tmp_path / "a.jsonl").write_bytes(GOOD * 100 + b"{\n" + GOOD * 5 + b"\xff")
    assert "line 201: broken JSON" in refusal(tmp_path / "a.jsonl", num_proc=workers)


@pytest.mark.parametrize("bad", [None, [1, None], [1, 300]])
def test_a_bad_row_of_a_table_is_named(tmp_path, bad):
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[1, 2]] * 200 + [bad]}), tmp_path / "a.parquet")
    assert "a.parquet, row 201: " in refusal(tmp_path / "a.parquet")


def test_pickled_lengths_can_call_nothing_and_must_add_up(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "data").write_bytes(b"\1\0" * 5)
    for content, message in ([Maker()], "plain integers"), ([2, -1], "plain integers"), ([2, 2], "lists 4 tokens"):
        (tmp_path / "data.len.pkl").write_bytes(pickle.dumps(content))
        assert message in refusal(tmp_path / "data")
    assert not (tmp_path / "made").exists()


def test_bad_names_and_flags(tmp_path):
    assert "no files in" in refusal(tmp_path)
    assert "no file or folder matches" in refusal(tmp_path / "*.txt")
    assert "no file or folder matches 'missing.txt'" in refusal("missing.txt")
    assert "no file or folder matches ''" in refusal("")
    (tmp_path / ".link").symlink_to("gone")
    assert "is a link to nothing" in refusal(tmp_path / ".l*")
    os.mkfifo(tmp_path / ".pipe")
    assert "is a pipe" in refusal(tmp_path / ".pipe")
    (tmp_path / "a.txt").write_text("a")
    assert "too little" in refusal(tmp_path)
    for name, value in {"holdout": 1.0, "num_proc": 0, "data_split": "test", "valid_split": "test"}.items():
        assert "--" + name.replace("_", "-") in refusal(tmp_path / "a.txt", **{name: value})
    assert "cannot write in" in refusal(tmp_path, cache_dir=tmp_path / "a.txt")
    (tmp_path / "b.jsonl").write_bytes(IDS)
    assert "a.txt holds text but" in refusal(tmp_path)
