import bz2
import codecs
import gzip
import json
import lzma
import pickle
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from corpora import PROSE, documents, train_tokenizer, write_jsonl
from transformers import AutoTokenizer

from longzoo.utils import tokenizer as tokenizer_module
from longzoo.utils.data import DataSettings, load_corpora, load_corpus, text, write_store
from longzoo.utils.data.sources import Finder
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import ByteTokenizer, load_tokenizer

BYTES = ByteTokenizer()
TEXTS = ["First é\r\n", "second 字\u2028line", "third 🙂"]
ENDED = [[*text.encode(), 256] for text in TEXTS]
ROWS = [[5, 256, 7], [9], [0, 1]]


def load(*names, tokenizer=BYTES, vocab_size=None, **flags):
    return load_corpus(DataSettings(data=tuple(map(str, names)), **flags), tokenizer, vocab_size=vocab_size)


def two_frames(data):
    return zstandard.compress(data[:9]) + zstandard.compress(data[9:])


AS_SAVED = {
    "clean": ("a.{}", str.encode),
    "bom": ("a.{}", lambda s: s.encode("utf-8-sig")),
    "crlf": ("a.{}", lambda s: s.replace("\n", "\r\n").encode()),
    "cr": ("a.{}", lambda s: s.replace("\n", "\r").encode()),
    "blank lines": ("a.{}", lambda s: f"\n\n{s}\n\n".encode()),
    "no last newline": ("a.{}", lambda s: s[:-1].encode()),
    "utf-16": ("a.{}", lambda s: s.replace("\n", "\r\n").encode("utf-16")),
    "utf-16-be": ("a.{}", lambda s: codecs.BOM_UTF16_BE + s.encode("utf-16-be")),
    "utf-32": ("a.{}", lambda s: s.encode("utf-32")),
    "odd name": ("my [new] file.{}", str.encode),
    "gz": ("a.{}.gz", lambda s: gzip.compress(s.encode("utf-8-sig"))),
    "zst": ("a.{}.zst", lambda s: two_frames(s.encode())),
    "bz2": ("a.{}.bz2", lambda s: bz2.compress(s.encode())),
    "xz": ("a.{}.xz", lambda s: lzma.compress(s.encode())),
}


@pytest.mark.parametrize("form", AS_SAVED)
@pytest.mark.parametrize("block", [5, 1 << 20])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr(text, "BLOCK", block)  # five bytes split characters and line ends
    name, encode = AS_SAVED[form]
    prose = "Héllo 🙂\n\n\n\n\n\n\n  wörld\n"
    lines = "\n".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
    for suffix, content, expected in (("txt", prose, [[*prose.encode(), 256]]), ("jsonl", lines, ENDED)):
        path = tmp_path / (name.format(suffix).upper() if block == 5 else name.format(suffix))
        path.write_bytes(encode(content))
        assert documents(load(path)) == expected


def test_raw_takes_bytes_as_they_are(tmp_path):
    content = codecs.BOM_UTF8 + bytes(range(256)) + b"\r\n\n"
    (tmp_path / "a.gz").write_bytes(content)
    assert documents(load(tmp_path, data_format="raw", tokenizer=ByteTokenizer(None))) == [list(content)]


def test_folders_and_globs_go_in_natural_order_without_litter(tmp_path):
    for name in ("b/Part10.txt", "b/part2.txt", "a.py", "metadata", ".git/x", "b/.DS_Store", "a.py~"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    names = [BYTES.decode(ids).strip() for ids in documents(load(tmp_path))]
    assert names == ["a.py", "b/part2.txt", "b/Part10.txt", "metadata"]
    (tmp_path / "b" / "loop").unlink()
    assert load(tmp_path / "**").fingerprint == load(tmp_path).fingerprint
    assert load(tmp_path / "**" / "*.txt").document_count == 2


@pytest.mark.parametrize("field", ["token_ids", "input_ids"])
def test_rows_of_ids_get_nothing_added(tmp_path, field):
    records = [{"text": "ignored", field: row} for row in ROWS]
    (tmp_path / "README.md").write_text("Not part of the data")
    write_jsonl(tmp_path / "a.jsonl", records)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "b.PARQUET", row_group_size=2)
    assert documents(load(tmp_path)) == ROWS + ROWS
    assert documents(load(tmp_path, text_field="text")) == [[*b"ignored", 256]] * 6


@pytest.mark.parametrize(("vocab_size", "width"), [(256, 1), (257, 2), (65536, 2), (65537, 4)])
def test_the_id_width_follows_the_vocabulary(tmp_path, vocab_size, width):
    source = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [0, vocab_size - 1]}])
    corpus = write_store(DataSettings(data=(str(source),)), None, tmp_path / "store", vocab_size=vocab_size)
    assert documents(corpus) == [[0, vocab_size - 1]]
    assert (tmp_path / "store" / "tokens.bin").stat().st_size == 2 * width


def test_raw_token_files_in_both_layouts(tmp_path):
    layout = {"valid/data": [1, 50000, 0, 4, 0], "train/Chunk10/a.data": [7, 0], "train/chunk2/10_data": [6, 0]}
    layout |= {"train/chunk2/9_data": [5, 0], "train/chunk2/empty.data": [], "train/stray.data": [9, 0]}
    for name, ids in layout.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.array(ids, "<u2").tofile(tmp_path / name)
    ids_only = {"tokenizer": None, "vocab_size": 50277}
    assert documents(load(tmp_path / "train", **ids_only)) == [[5, 0], [6, 0], [7, 0]]
    assert documents(load(tmp_path / "train" / "chunk2", **ids_only)) == [[5, 0], [6, 0]]
    assert documents(load(tmp_path / "valid", **ids_only)) == [[1, 50000, 0, 4, 0]]
    (tmp_path / "valid" / "data.len.pkl").write_bytes(pickle.dumps([3, 2]))
    assert documents(load(tmp_path / "valid", **ids_only)) == [[1, 50000, 0], [4, 0]]
    np.array([70000, 1], "<u4").tofile(tmp_path / "wide.bin")
    assert documents(load(tmp_path / "wide.bin", tokenizer=None, vocab_size=10**5, data_format="uint32")) == [
        [70000, 1]
    ]


def test_a_saved_dataset_brings_its_own_splits_and_columns(tmp_path):
    def split(texts):
        return datasets.Dataset.from_dict({"page": texts, "input": [[1, 2]] * len(texts)})

    splits = {"train": split(TEXTS), "validation": split(["v"]), "test": split(["t"])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "all")
    splits["test"].save_to_disk(tmp_path / "one")

    def both(**flags):
        return list(map(documents, load_corpora(DataSettings(data=(str(tmp_path / "all"),), **flags), BYTES)))

    assert both() == [ENDED, [[*b"v", 256]]]
    assert both(data_split="train[1:]", valid_split="test") == [ENDED[1:], [[*b"t", 256]]]
    assert both(text_field="input", valid_data=(str(tmp_path / "one"),)) == [[[1, 2]] * 3, [[1, 2]]]
    with pytest.raises(UserError, match="no split 'tarin'; choose one of train, validation, test with --data-split"):
        both(data_split="tarin")
    with pytest.raises(UserError, match="no column body; choose one of 'page', 'input' with --text-field"):
        both(text_field="body")


def test_a_hub_dataset_with_subsets(tmp_path, monkeypatch):
    copy, card = tmp_path / "copy", ["---", "configs:"]
    for subset, texts in {"en": TEXTS, "fr": ["un"]}.items():
        write_jsonl(copy / subset / "train.jsonl", [{"text": text} for text in texts])
        card += [f"- config_name: {subset}", f"  data_files: {subset}/train.jsonl"]
    (copy / "README.md").write_text("\n".join([*card, "---", ""]))
    real = datasets.load_dataset

    def from_the_copy(name, *args, **options):
        if name not in ("someone/corpus", str(copy)):
            raise FileNotFoundError(f"Dataset {name!r} doesn't exist on the Hub")
        return real(str(copy), *args, cache_dir=str(tmp_path / "downloads"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_the_copy)
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: SimpleNamespace(sha="c0ffee"))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert documents(load("someone/corpus", data_config="en")) == ENDED
    assert documents(load(copy, data_config="fr")) == [[*b"un", 256]]
    with pytest.raises(UserError, match="--data-config"):
        load("someone/corpus")
    with pytest.raises(UserError, match="boks is not a file or folder, nor a dataset"):
        load("boks")


def test_the_result_does_not_depend_on_the_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 1000)
    monkeypatch.setattr(tokenizer_module, "_PIECE", 600)
    folder = train_tokenizer(tmp_path / "tokenizer")
    paragraphs = PROSE.split("\n\n")
    write_jsonl(tmp_path / "in" / "a.jsonl", [{"text": paragraph} for paragraph in paragraphs])
    (tmp_path / "in" / "b.txt").write_text(PROSE, encoding="utf-8")
    stock = AutoTokenizer.from_pretrained(folder)
    expected = [[*stock.encode(part), stock.eos_token_id] for part in [*paragraphs, PROSE] if part]
    for workers in (1, 3):
        corpus = load(tmp_path / "in", tokenizer=load_tokenizer(folder), num_proc=workers, overwrite_cache=True)
        assert documents(corpus) == expected


def test_the_built_in_corpus_is_the_standard_library_alone():
    root = Path(sysconfig.get_path("stdlib"))
    paths = [file.path.relative_to(root) for file in Finder(DataSettings()).sources(())]
    assert {Path("os.py"), Path("json/decoder.py")} <= set(paths)
    assert not {"site-packages", "test", "tests"} & {part for path in paths for part in path.parts}
    corpus = load()
    start, stop = corpus.document_span(0)
    assert BYTES.decode(corpus.read(start, stop - start)[0]).strip() == (root / paths[0]).read_text().strip()
    assert len(corpus) > 5_000_000
