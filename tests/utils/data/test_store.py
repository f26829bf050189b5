import contextlib
import json
import os
import resource
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from corpora import documents, texts_and_answers, write_jsonl
from launch import Job, run_script

from longzoo.utils.data import DataSettings, cache, load_corpus, loading, write_store
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import ByteTokenizer

BYTES = ByteTokenizer()
VERSION_1 = Path(__file__).parent / "store-v1"


def naming(*paths, **flags):
    return DataSettings(data=tuple(map(str, paths)), **flags)


@pytest.mark.parametrize("eos_id", [256, None])
def test_every_read_of_every_part_equals_plain_lists(tmp_path, eos_id):
    texts, rows, tokenizer = ["a", "bcd", "e", "fghij"], [[1, 2], [3]], ByteTokenizer(eos_id)
    write_store(
        naming(write_jsonl(tmp_path / "i.jsonl", [{"input_ids": r} for r in rows])), tokenizer, tmp_path / "ids"
    )
    source = write_jsonl(tmp_path / "t.jsonl", [{"text": text} for text in texts])
    whole = load_corpus(naming(source, tmp_path / "ids", source), tokenizer)
    ended = [[*text.encode(), *[256] * bool(eos_id)] for text in texts]
    ids = [token for document in ended + rows + ended for token in document]
    firsts = [at == 0 for document in ended + rows + ended for at in range(len(document))]
    assert documents(whole) == ended + rows + ended
    for low, high in [(0, len(ids)), (3, len(ids) - 2), (4, 5), (7, 7)]:
        part, own, starts = whole.part(low, high), ids[low:high], [True, *firsts[low + 1 : high]][: high - low]
        assert [document[0] for document in documents(part)] == np.compress(starts, own).tolist()
        for start in range(len(own) + 1):
            for stop in range(start, len(own) + 1):
                assert [a.tolist() for a in part.read(start, stop - start)] == [own[start:stop], starts[start:stop]]
        with pytest.raises(IndexError):
            part.read(len(own), 1)


def test_the_cache_is_used_until_a_file_changes(tmp_path, monkeypatch):
    conversions, real = [], loading.write_blocks
    monkeypatch.setattr(loading, "write_blocks", lambda *args: conversions.append(real(*args)))
    source, cache = tmp_path / "a.txt", tmp_path / "cache"
    source.write_text("before\n")
    first = load_corpus(naming(source, cache_dir=cache), BYTES)
    load_corpus(naming(source, cache_dir=cache), ByteTokenizer(258), vocab_size=264)
    assert len(conversions) == 1
    was = source.stat()
    source.write_text("after!\n")
    os.utime(source, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert documents(load_corpus(naming(source, cache_dir=cache), BYTES)) == [[*b"after!\n", 256]]
    assert documents(first) == [[*b"before\n", 256]]
    (stored,) = cache.rglob("tokens.bin")
    stored.write_bytes(b"cut")
    assert len(load_corpus(naming(source, cache_dir=cache), BYTES)) == 8
    load_corpus(naming(source, cache_dir=cache, overwrite_cache=True), BYTES)
    assert len(conversions) == 4


def test_a_cached_id_outside_a_smaller_vocabulary_is_still_found_by_line(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1]}, {"input_ids": [900]}])
    load_corpus(naming(source), None, vocab_size=1000)
    with pytest.raises(UserError, match="line 2: token id 900"):
        load_corpus(naming(source), None, vocab_size=900)


def test_the_fingerprint_follows_the_content(tmp_path):
    def fingerprint(name, *texts):
        return load_corpus(naming(write_jsonl(tmp_path / name, [{"text": t} for t in texts])), BYTES).fingerprint

    same = fingerprint("a.jsonl", "ab", "c")
    assert same == fingerprint("elsewhere/b.jsonl", "ab", "c")
    assert same == write_store(naming(tmp_path / "a.jsonl"), BYTES, tmp_path / "store").fingerprint
    assert same == write_store(naming(tmp_path / "store"), BYTES, tmp_path / "copy").fingerprint
    assert len({same, fingerprint("c.jsonl", "a", "bc"), fingerprint("d.jsonl", "ab", "d")}) == 3


def test_a_version_1_store_keeps_opening_with_the_same_fingerprint(tmp_path):
    corpus = load_corpus(naming(VERSION_1), BYTES)
    assert documents(corpus) == [[*b"long", 256], [*"zoö".encode(), 256]]
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "long"}, {"text": "zoö"}])
    assert corpus.fingerprint == load_corpus(naming(source), BYTES).fingerprint == "8715920fedf2849f7da36e59afadffb5"


def test_a_version_2_store_keeps_opening_with_its_masks(tmp_path):
    corpus = load_corpus(naming(VERSION_1.with_name("store-v2")), BYTES)
    assert texts_and_answers(corpus) == [("longzoo<eos>", "zoo<eos>")]
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "long", "completion": "zoo"}])
    assert corpus.fingerprint == load_corpus(naming(source), BYTES).fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "format version 4; upgrade"),
        ({"tokens": 9}, "damaged .tokens.bin has 8 bytes, not 9"),
        ({"tokenizer": {"name": "gpt2", "fingerprint": "0"}}, "another tokenizer, gpt2"),
        ({"max_id": 257}, "outside the vocabulary"),
    ],
)
def test_a_store_that_does_not_fit_is_refused(tmp_path, change, message):
    manifest = shutil.copytree(VERSION_1, tmp_path / "store") / "store.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(UserError, match=message):
        load_corpus(naming(tmp_path / "store"), BYTES)


def test_a_store_replaces_only_a_store_and_only_once_it_is_whole(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "new"}])
    with pytest.raises(UserError, match="holds more than a token store"):
        write_store(naming(source), BYTES, tmp_path)
    store = shutil.copytree(VERSION_1, tmp_path / "store")
    big = write_jsonl(tmp_path / "big.jsonl", [{"text": "x" * 50_000}])

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    full = run_script("tools/prepare_data.py", "--data", big, "--output-dir", store, check=False, preexec_fn=fill_disk)
    assert full.returncode == 2 and full.stderr.startswith(f"error: cannot write {store}")
    assert load_corpus(naming(store), BYTES).document_count == 2
    assert documents(write_store(naming(source), BYTES, store)) == [[*b"new", 256]]


def test_a_killed_preparation_leaves_nothing_whole_and_rivals_share_one(tmp_path):
    source, cache = tmp_path / "a.jsonl", tmp_path / "cache"
    source.write_text((json.dumps({"input_ids": list(range(20))}) + "\n") * 100_000)
    flags = ("--data", source, "--cache-dir", cache, "--num-proc", 2)
    job = Job("tools/prepare_data.py", *flags)
    while job.running() and not any(path.stat().st_size for path in cache.rglob("tokens.bin")):
        time.sleep(0.01)
    assert job.kill().returncode == -9
    assert not list(cache.rglob("store.json"))
    assert run_script("tools/prepare_data.py", *flags, ranks=2).stdout.count("1,980,000 tokens") == 2
    assert len(list(cache.rglob("tokens.bin"))) == 1


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("name", "at"), [("tokens.bin", 2), ("offsets.bin", 8)])
def test_a_changed_byte_is_noticed_and_a_large_store_is_hashed_once(tmp_path, monkeypatch, is_large, name, at):
    checks, real = [], cache.check_fingerprint
    monkeypatch.setattr(cache, "check_fingerprint", lambda store: checks.append(real(store)))
    monkeypatch.setattr(cache, "_ALWAYS_CHECKED", 0 if is_large else 100)
    store = shutil.copytree(VERSION_1, tmp_path / "store")
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "long"}, {"text": "zoö"}])
    expected = documents(load_corpus(naming(source, cache_dir=tmp_path / "cache"), BYTES))
    assert [documents(load_corpus(naming(store), BYTES)) for _ in range(3)] == [expected] * 3
    assert len(checks) == (1 if is_large else 3)
    time.sleep(0.02)  # file times are coarse
    for path in tmp_path.rglob(name):
        with path.open("r+b") as file:
            file.seek(at)
            file.write(b"\3")
    with pytest.raises(UserError, match="no longer matches its fingerprint"):
        load_corpus(naming(store), BYTES)
    assert documents(load_corpus(naming(source, cache_dir=tmp_path / "cache"), BYTES)) == expected


def test_rivals_that_no_lock_holds_off_keep_the_first_store(tmp_path, monkeypatch):
    settings = naming(write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}]), cache_dir=tmp_path / "cache")
    real, first = loading.write_blocks, []

    def overtaken(*args):
        monkeypatch.setattr(loading, "write_blocks", real)
        real(*args)
        first.append((load_corpus(settings, BYTES).stores[0].folder / "tokens.bin").stat().st_ino)

    monkeypatch.setattr(loading, "locked", contextlib.nullcontext)
    monkeypatch.setattr(loading, "write_blocks", overtaken)
    assert documents(load_corpus(settings, BYTES)) == [[*b"abc", 256]]
    assert [path.stat().st_ino for path in tmp_path.rglob("tokens.bin")] == first


def test_the_cache_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("LONGZOO_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    load_corpus(naming(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])), BYTES)
    assert list((tmp_path / "xdg" / "longzoo" / "tokens").rglob("tokens.bin"))
