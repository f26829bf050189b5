import struct

import numpy as np
import pytest
from corpora import documents

from longzoo.utils.data import DataSettings, load_corpus, text, tokens
from longzoo.utils.errors import UserError

IDS = [50256, 6, 7, 0, 9, 300]


def load(*names, vocab_size=50257, **flags):
    return documents(load_corpus(DataSettings(data=tuple(map(str, names)), **flags), None, vocab_size=vocab_size))


def llmc(magic, version, dtype, count=6):
    return np.array([magic, version, count] + [0] * 253, "<i4").tobytes() + np.array(IDS, dtype).tobytes()


def write_megatron(prefix, docs, dtype, code):
    """Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for doc in docs for sequence in doc]
    prefix.with_suffix(".bin").write_bytes(b"".join(sequence.tobytes() for sequence in sequences))
    index = b"MMIDIDX\0\0" + struct.pack("<Q", 1) + bytes([code]) + struct.pack("<QQ", len(sequences), len(docs) + 1)
    index += np.array([len(sequence) for sequence in sequences], "<i4").tobytes()
    index += np.cumsum([0] + [sequence.nbytes for sequence in sequences[:-1]], dtype="<i8").tobytes()
    prefix.with_suffix(".idx").write_bytes(index + np.cumsum([0, *map(len, docs)], dtype="<i8").tobytes())


@pytest.mark.parametrize("data_format", ["auto", "uint16", "uint32"])
def test_a_header_is_never_tokens(tmp_path, data_format):
    for at, dtype in enumerate(["<u2", ">i4", "<i8"]):
        np.save(tmp_path / f"{at}.npy", np.array(IDS, dtype))
    np.save(tmp_path / "3.npy", np.reshape(IDS, (3, 2)))
    (tmp_path / "gpt2.bin").write_bytes(llmc(20240520, 1, "<u2"))
    (tmp_path / "llama3.bin").write_bytes(llmc(20240801, 7, "<u4"))
    assert load(tmp_path, data_format=data_format) == [IDS] * 3 + [IDS[:2], IDS[2:4], IDS[4:]] + [IDS] * 2


def test_bare_ids_are_16_bit_unless_that_is_in_doubt(tmp_path):
    np.array(IDS, "<u2").tofile(tmp_path / "train.bin")
    (tmp_path / "meta.pkl").write_bytes(b"\x80\4}.")
    (tmp_path / "prepare.py").write_text("import tiktoken")
    assert load(tmp_path) == [IDS]
    np.array(IDS, "<u4").tofile(tmp_path / "wide.bin")
    for name, vocab_size in ("wide.bin", 50257), ("train.bin", 128256):
        with pytest.raises(UserError, match="give --data-format uint16 or uint32"):
            load(tmp_path / name, vocab_size=vocab_size)


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
def test_megatrons_documents_by_any_name(tmp_path, monkeypatch, dtype, code):
    monkeypatch.setattr(text, "BLOCK", 8)
    monkeypatch.setattr(tokens, "_AT_ONCE", 2)
    monkeypatch.chdir(tmp_path)
    write_megatron(tmp_path / "web", [[[1, 2], [3]], [[50000]], [[]], [[5, 6, 7, 8, 9]], [[4]], [[3]]], dtype, code)
    for names in ".", "web", "web.bin", "web.idx", "web.*", "web.bin web.idx":
        assert load(*names.split()) == [[1, 2, 3], [50000], [5, 6, 7, 8, 9], [4], [3]]
    (tmp_path / "web.bin").write_bytes((tmp_path / "web.bin").read_bytes()[:-4])
    with pytest.raises(UserError, match=r"web.idx lists 11 tokens"):
        load("web")
    (tmp_path / "web.idx").write_bytes((tmp_path / "web.idx").read_bytes()[:-8])
    with pytest.raises(UserError, match="not a whole Megatron index"):
        load("web")


def test_what_is_not_whole_token_ids_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(4))
    np.save(tmp_path / "b.npy", np.array([1, 2, -100, 3]))
    np.save(tmp_path / "c.npy", np.reshape(IDS, (2, 3)).T)
    np.savez(tmp_path / "d.npz", np.array(IDS))
    (tmp_path / "e.bin").write_bytes(llmc(20240520, 1, "<u2", count=7))
    messages = ["holds float64", "token 3: token id -100", "Fortran order", "more than token ids", "lists 7 tokens"]
    for path, message in zip(sorted(tmp_path.iterdir()), messages, strict=True):
        with pytest.raises(UserError, match=message):
            load(path, data_format="uint16")
