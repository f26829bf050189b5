import json
from collections import Counter

import pytest
from corpora import train_tokenizer, write_chunks, write_jsonl

from longzoo.eval.chunks.files import read_manifest
from longzoo.tools.prepare_data import main
from longzoo.utils.data import DataSettings, load_corpus
from longzoo.utils.tokenizer import ByteTokenizer


def prepare(*flags):
    main(list(map(str, flags)))


def refusal(capsys, *flags):
    with pytest.raises(SystemExit, match="2"):
        prepare(*flags)
    return capsys.readouterr()


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_prepared_store_is_data(tmp_path):
    (tmp_path / "a.txt").write_text("some text\n")
    for _ in range(2):  # the first store lies inside the source, and is not read into the second
        prepare("--data", tmp_path, "--output-dir", tmp_path / "store")
    assert (tmp_path / "store" / "tokens.bin").read_bytes() == b"some text\n"
    assert len(load_corpus(DataSettings(data=(str(tmp_path / "store"),)), ByteTokenizer())) == 11


def test_chunks_that_record_a_tokenizers_splitting_have_version_2(tmp_path):
    train_tokenizer(tmp_path / "own", "byte-level")
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "some text"}] * 20)
    for version, tokenizer in ((1, "bytes"), (2, tmp_path / "own")):
        home = tmp_path / f"version-{version}"
        prepare("--data", source, "--tokenizer", tokenizer, "--n-chunks", 1, "--seq-length", 4, "--output-dir", home)
        manifest = read_manifest(home)
        assert (manifest["version"], "splitting" in manifest["tokenizer"]) == (version, version == 2)


def test_chunks_are_equally_mixed_and_no_row_is_used_twice(tmp_path, capsys):
    sizes = {"web": 103, "code": 31}
    for name, count in sizes.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name[0]}{row:03d}"} for row in range(count)])
    flags = ("--data", tmp_path / "web.jsonl", tmp_path / "code.jsonl", "--n-chunks", 4, "--seq-length", 4)
    for workers in (1, 2):
        prepare(*flags, "--valid-rows", 5, "--num-proc", workers, "--output-dir", tmp_path / f"by-{workers}")
    assert "web: 24 rows in each chunk (80.0%), 5 held out, 10 tokens left over" in capsys.readouterr().out
    files = {path.relative_to(tmp_path / "by-1").as_posix(): records(path) for path in tmp_path.glob("by-1/*/*.jsonl")}
    assert all(rows == records(tmp_path / "by-2" / name) for name, rows in files.items())
    mixes = {name: Counter(row["source"] for row in rows) for name, rows in files.items()}
    chunks = {f"train/train_{chunk}.jsonl": {"web": 24, "code": 6} for chunk in range(4)}
    assert mixes == chunks | {"valid/web.jsonl": {"web": 5}, "valid/code.jsonl": {"code": 5}}
    used = {tuple(row["token_ids"]) for rows in files.values() for row in rows}
    every = {(*f"{name[0]}{row:03d}".encode(), 256) for name, count in sizes.items() for row in range(count)}
    assert len(used) == 130 and used < every
    prepare("--check", "--data", tmp_path / "by-1")
    said = capsys.readouterr().out
    assert "train_3.jsonl: 30 good rows, 0 bad; code 20.0%, web 80.0%" in said and "warning" not in said
    assert "not an empty folder" in refusal(capsys, *flags, "--output-dir", tmp_path / "by-1").err
    assert "code.jsonl fills 31 rows" in refusal(capsys, *flags, "--valid-rows", 28, "--output-dir", tmp_path / "x").err


def test_chunks_refuse_a_source_twice_unless_nothing_is_held_out(tmp_path, capsys):
    source = write_jsonl(tmp_path / "in" / "a.jsonl", [{"text": "some text"}] * 9)
    flags = ("--data", source, source.parent, "--n-chunks", 2, "--seq-length", 4, "--output-dir", tmp_path / "out")
    assert "lists a source twice" in refusal(capsys, *flags).err
    prepare(*flags, "--valid-rows", 0)
    assert len(records(tmp_path / "out" / "train" / "train_0.jsonl")) == 18


def test_no_chunk_has_text_that_a_held_out_row_has(tmp_path, capsys):
    """Each document counts upwards from a hundred of its own, and a third of them are in both sources."""
    rows = [list(range(100 * n, 100 * n + 3 + n % 9)) for n in range(150)]
    data = [
        write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": row} for row in own])
        for name, own in (("a", rows[:100]), ("b", rows[50:]))
    ]
    flags = ("--n-chunks", 1, "--seq-length", 4, "--valid-rows", 20, "--vocab-size", 15_000)
    prepare("--data", *data, *flags, "--output-dir", tmp_path / "out")
    held, dealt = (
        {token for file in tmp_path.glob(f"out/{part}/*") for row in records(file) for token in row["token_ids"]}
        for part in ("valid", "train")
    )
    assert not held & dealt and len(held | dealt) > 0.9 * sum(map(len, rows))
    assert "that repeat held-out text" in capsys.readouterr().err


def test_a_source_of_nothing_but_copies_is_dealt_only_if_there_is_no_other(tmp_path, capsys):
    same = write_jsonl(tmp_path / "same.jsonl", [{"text": "same"}] * 9)
    other = write_jsonl(tmp_path / "other.jsonl", [{"text": f"{n:04d}"} for n in range(9)])
    flags = ("--n-chunks", 1, "--seq-length", 4, "--output-dir", tmp_path / "out")
    assert "same.jsonl is too short" in refusal(capsys, "--data", same, other, *flags).err
    prepare("--data", same, *flags)
    assert len(records(tmp_path / "out/train/train_0.jsonl")) == 8 and "is not held out" in capsys.readouterr().err


def test_the_check_reports_every_bad_line_and_an_uneven_mix(tmp_path, capsys):
    write_chunks(tmp_path, [4, 4], length=2)
    with (tmp_path / "train" / "train_1.jsonl").open("a") as file:
        file.write('{"token_ids": [1, 2]}\n\nnot json\n{"token_ids": [1, 2, 300]}\n')
        file.write('{"token_ids": [1, 2, 3], "source": "\\u001b[2Jodd"}\n')
    (tmp_path / "valid" / "web.jsonl").write_text("")
    said = refusal(capsys, "--check", "--data", tmp_path, "--seq-length", 2, "--vocab-size", 300)
    for expected in ("line 5: the row has 2 ids, not 3", "line 7: broken JSON", "line 8: token id 300", "has no rows"):
        assert expected in said.out
    assert "train_1.jsonl is unevenly mixed" in said.out and "\x1b" not in said.out
    assert "2 of 4 files have bad lines" in said.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--n-chunks 0", "--n-chunks must be at least 1"),
        ("--n-chunks 2", "needs --output-dir"),
        ("--seq-length 8", "--seq-length has no use without --n-chunks"),
        ("--output-dir out --valid-data a.txt", "prepare a second store"),
        ("--n-chunks 2 --output-dir out --source-names ../x", "--source-names"),
        ("--check", "--check needs --data"),
    ],
)
def test_bad_flags(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(capsys, *flags.split()).err


def test_the_benchmark_prepares_what_it_wrote(tmp_path, capsys):
    from longzoo.tools import bench_train

    bench_train.main(["--cases", "prepare_data_tenfold", "prepare_formats", "--smoke", "--output-dir", str(tmp_path)])
    assert "peak MB" in capsys.readouterr().out


def test_a_store_is_not_replaced_by_what_was_to_be_added_to_it(tmp_path, capsys):
    (text := tmp_path / "a.txt").write_text("first\n")
    prepare("--data", text, "--output-dir", store := tmp_path / "store")
    text.write_text("second\n")
    assert "is in --data" in refusal(capsys, "--data", store, text, "--output-dir", store).err
    assert (store / "tokens.bin").read_bytes() == b"first\n"


@pytest.mark.parametrize("stored", [False, True])
def test_show_prints_the_first_rows_with_what_is_learned(tmp_path, capsys, stored):
    turns = [{"role": "user", "content": "Clear\x1b[2J it"}, {"role": "assistant", "content": "No.\nNever."}]
    flags = ["--data", write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}] * 2), "--chat-template", "chatml"]
    prepare(*flags, "--show", 9, *(["--output-dir", tmp_path / "store"] if stored else []))
    row = r"""83 tokens, 21 learned
  context | <|im_start|>user\n
  context | Clear\x1b[2J it<|im_end|>\n
  context | <|im_start|>assistant\n
  LEARNED | No.\n
  LEARNED | Never.<|im_end|>\n

"""
    assert capsys.readouterr().out.startswith(f"Row 1: {row}Row 2: {row}")
