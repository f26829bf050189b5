import json
import os
from types import SimpleNamespace

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from corpora import documents, write_jsonl, write_repository

from longzoo.utils.data import DataSettings, load_corpora, load_corpus, write_store
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import ByteTokenizer

BYTES = ByteTokenizer(None)
COMMIT = "c0ffee" * 6 + "abcd"


def naming(*names, **flags):
    return DataSettings(data=tuple(map(str, names)), **flags)


def texts(corpus):
    return [bytes(ids).decode().strip() for ids in documents(corpus)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def test_side_files_runs_and_models_are_passed_over_and_named(tmp_path, capsys):
    write(tmp_path, {"a.txt": "one", "b\x1b[2J.txt": "two", "metadata.csv": "title\nx\n", "SHA256SUMS": "00 a.txt"})
    write(tmp_path, {"run/run.json": '{"script": "lm", "settings": {}}', "run/samples.txt": "sampled"})
    write(tmp_path, {"model/config.json": '{"longzoo": {}}', "model/vocab.txt": "a b"})
    assert texts(load_corpus(naming(tmp_path), BYTES)) == ["one", "two"]
    read, passed = capsys.readouterr().err.split("passing over")
    assert "a.txt, b\\x1b[2J.txt (2 as text)" in read
    assert all(f"{tmp_path / name}" in passed for name in ("metadata.csv", "SHA256SUMS", "run", "model"))
    assert texts(load_corpus(naming(tmp_path / "**" / "*.txt"), BYTES)) == ["one", "two"]


def test_a_readme_does_not_replace_a_table_that_is_named_like_a_side_file(tmp_path):
    write(tmp_path, {"README.md": "About", "films_metadata.csv": "text\nplot\n"})
    assert texts(load_corpus(naming(tmp_path), BYTES)) == ["plot"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("authors.data", "Zoë, Renée\r\n".encode("cp1252"), "is not UTF-8"),
        ("userdata", b"\1\0" * 500, "holds token ids"),
        ("data", b"\1\0", "holds token ids"),
        ("b.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_stray_file_neither_replaces_nor_joins_the_corpus(tmp_path, name, content, message):
    write(tmp_path, {"a.txt": "a book", name: content})
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_corpus(naming(tmp_path), BYTES)


def test_a_source_listed_twice_is_never_both_trained_on_and_held_out(tmp_path):
    rows = {name: [f"{name}{n:02d}" for n in range(count)] for name, count in {"a": 50, "b": 50, "c": 1}.items()}
    a, b, c = (write_jsonl(tmp_path / "in" / f"{n}.jsonl", [{"text": t} for t in own]) for n, own in rows.items())
    os.link(a, link := tmp_path / "link.jsonl")
    write_store(naming(a), BYTES, store := tmp_path / "store")
    for names in (a, a), (a, link), (a, store), (store, store), (a, a, c), (tmp_path / "in", b):
        train, valid = map(texts, load_corpora(naming(*names, holdout=0.1), BYTES))
        assert valid and not set(train) & set(valid) and {*train, *valid} >= set(rows["a"])
    train, valid = map(texts, load_corpora(naming(a, a, b, holdout=0.1), BYTES))
    assert train == [text for text in rows["a"] * 2 + rows["b"] if text not in valid]
    assert texts(load_corpora(naming(a, a, holdout=0), BYTES)[0]) == rows["a"] * 2
    inside = naming(tmp_path / "in", valid_data=(str(b),))
    assert texts(load_corpora(inside, BYTES)[0]) == texts(load_corpus(inside, BYTES)) == rows["a"] + rows["c"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository whose English training split cannot be read to its end, and the calls that reach it."""
    card, calls, real = {"configs": [], "dataset_info": []}, [], datasets.load_dataset
    for subset in ("en", "fr"):
        splits = {"train": 1000, "validation": 2, "test": 3}
        for split, count in splits.items():
            (tmp_path / subset).mkdir(exist_ok=True)
            table = pyarrow.table({"text": [f"{subset} {split} {n}" for n in range(count)]})
            pyarrow.parquet.write_table(table, tmp_path / subset / f"{split}-0.parquet")
        files = [{"split": split, "path": f"{subset}/{split}-*"} for split in splits]
        counts = [{"name": split, "num_examples": count, "num_bytes": 1} for split, count in splits.items()]
        card["configs"].append({"config_name": subset, "data_files": files})
        card["dataset_info"].append({"config_name": subset, "splits": counts})
    write(tmp_path, {"README.md": f"---\n{json.dumps(card)}\n---\n", "en/train-1.parquet": "broken"})

    def load_dataset(name, subset, **options):
        calls.append(options)
        return real(str(tmp_path), subset, cache_dir=str(tmp_path / "downloads"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: SimpleNamespace(sha=COMMIT))
    monkeypatch.setenv("LONGZOO_CACHE", str(tmp_path / ".cache"))
    return calls


@pytest.mark.parametrize("workers", [1, 2])
def test_a_dataset_is_streamed_up_to_a_limit_and_fetched_once(hub, workers):
    settings = naming("me/web,subset=en,tokens=25", "me/web,subset=fr,split=train[5:7]", num_proc=workers)
    train, valid = load_corpora(settings, BYTES)
    assert texts(train) == ["en train 0", "en train 1", "en tr", "fr train 5", "fr train 6"]
    assert texts(valid) == ["en validation 0", "en validat", "fr validation 0", "fr validation 1"]
    assert f"me/web (en, train, commit {COMMIT[:12]})" in train.name
    assert all(call["streaming"] for call in hub) and hub[-1]["revision"] == COMMIT
    hub.clear()
    assert load_corpora(settings, BYTES)[0].fingerprint == train.fingerprint and not hub


def test_shares_files_and_revisions_of_a_dataset(hub):
    share = load_corpus(naming("me/web", data_config="en", data_split="train[1%:2%]"), BYTES)
    assert texts(share) == [f"en train {n}" for n in range(10, 20)]
    for name in "hf://datasets/me/web@v1/fr/test-*,subset=fr", "me/web,subset=fr,files=fr/test-*,revision=v1":
        assert texts(load_corpus(naming(name + ",split=train[-50%:]"), BYTES)) == ["fr test 1", "fr test 2"]
    assert "v1" in [call["revision"] for call in hub]
    for option, message in ("rows=3", "not rows="), ("tokens=0", "positive number"), ("subset=en,tokens=1e9", "me/web"):
        with pytest.raises(UserError, match=message):
            load_corpus(naming(f"me/web,{option}"), BYTES)


def test_evaluation_prefers_the_test_split_and_says_so(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "test")}
    for best in ("test", "validation", "train"):
        datasets.DatasetDict(splits).save_to_disk(tmp_path / best)
        corpus = load_corpus(naming(tmp_path / best), BYTES, evaluation=True)
        assert texts(corpus) == [best] and f"({best}): " in corpus.description
        del splits[best]
    assert texts(load_corpus(naming(tmp_path / "test", data_split="train"), BYTES, evaluation=True)) == ["train"]


def test_a_copy_of_a_dataset_is_read_as_it_is_now(tmp_path):
    for folder, rows in ("one", ["a"]), ("one", ["b", "c"]), ("two", ["d", "e", "f", "g"]):
        copy = write_repository(tmp_path / folder / "copy", [{"text": text} for text in rows])
        assert texts(load_corpus(naming(copy), BYTES)) == rows
    assert texts(load_corpus(naming(copy, data_split="train[50%:]"), BYTES)) == ["f", "g"]
