import hashlib
import json
import shutil

import numpy as np
import pytest
from corpora import PROSE, load, train_tokenizer, write_jsonl
from transformers import AutoTokenizer, ByT5Tokenizer, Qwen3_5Tokenizer

from longzoo.models.loading import load_model, plan_model
from longzoo.utils import tokenizer as module
from longzoo.utils.data import DataSettings, write_store
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import ByteTokenizer, check_fits, choose_tokenizer, load_tokenizer, tokenizer_of


def save(tokenizer, folder):
    folder.mkdir(exist_ok=True)
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def folder(request, tmp_path_factory):
    return train_tokenizer(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("specials", [{}, {"eos_id": None}, {"eos_id": 258, "bos_id": 258, "pad_id": 257}])
def test_stock_transformers_reads_a_byte_tokenizer(tmp_path, specials):
    ours, text = ByteTokenizer(**specials), "a <eos>\0 \r\n é字🙂­ ."
    stock = AutoTokenizer.from_pretrained(save(ours, tmp_path))
    assert stock.encode(text, add_special_tokens=False) == ours.encode(text) == list(text.encode())
    assert stock.encode("a") == [ours.bos_id] * ours.adds_bos + [97]
    assert stock.decode(list(text.encode())) == text
    assert (stock.eos_token_id, stock.pad_token_id, len(stock)) == (ours.eos_id, ours.pad_id, ours.vocab_size)
    stock.save_pretrained(tmp_path / "again")
    again = load_tokenizer(tmp_path / "again")
    assert (again.is_bytes, again.eos_id, again.bos_id, again.pad_id) == (True, ours.eos_id, ours.bos_id, ours.pad_id)


def test_decoding_bytes_never_fails():
    tokenizer = ByteTokenizer()
    assert tokenizer.decode([104, 256, 0xC3, -100, 999, 105]) == "h\ufffdi"
    assert tokenizer.token_bytes.tolist() == [1] * 256 + [0]


def test_a_hugging_face_tokenizer_agrees_with_transformers(folder, tmp_path):
    ours, stock = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    ids = ours.encode(PROSE)
    assert ids == stock.encode(PROSE, add_special_tokens=False)
    assert ours.adds_bos == (stock.encode(PROSE) != ids)
    assert ours.decode([*ids, ours.eos_id, 10**6]) == stock.decode(ids)
    spelt = b" " * ours.adds_bos + PROSE.encode()
    assert ours.to_bytes(ids) == spelt
    assert ours.token_bytes[[*ids, ours.eos_id]].sum() == len(spelt)
    assert load_tokenizer(save(ours, tmp_path)).fingerprint == ours.fingerprint != "bytes"


def test_a_text_in_pieces_gets_the_ids_of_one_call(folder, monkeypatch):
    monkeypatch.setattr(module, "_PIECE", 600)
    tokenizer, text = load_tokenizer(folder), PROSE + "width" * 700 + "</s> x" * 300 + " " * 2000 + PROSE
    for size in (97, len(text)):
        pieces = list(tokenizer.encode_stream(text[at : at + size] for at in range(0, len(text), size)))
        assert len(pieces) > 30
        assert np.concatenate(pieces).tolist() == tokenizer.encode(text)


def test_a_tokenizer_written_in_python_works(tmp_path):
    ByT5Tokenizer().save_pretrained(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("é") == [0xC3 + 3, 0xA9 + 3]
    assert tokenizer.to_bytes(tokenizer.encode("aé")) == "aé".encode()


def test_a_tokenizer_must_fit_its_model(folder):
    tokenizer, model = load_tokenizer(folder), plan_model("llama-tiny", vocab_size=512).model
    with pytest.raises(UserError, match=r"has 500 ids.* only 257"):
        check_fits(tokenizer, plan_model("llama-tiny").model)
    with pytest.raises(UserError, match="--tokenizer"):
        tokenizer_of(model)
    with pytest.raises(UserError, match="--tokenizer"):
        choose_tokenizer(None, model).encode("text")
    model.tokenizer_files = tokenizer.files()
    assert choose_tokenizer(None, model).encode(PROSE) == tokenizer.encode(PROSE)
    with pytest.raises(UserError, match="differs from the one saved"):
        choose_tokenizer("bytes", model)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    for source in (tmp_path, tmp_path / "config.json", tmp_path / "missing"):
        with pytest.raises(UserError, match="tokenizer"):
            load_tokenizer(source)


HINDI = "नमस्ते दुनिया"


def qwen_release(folder):
    """As Qwen3.5 is published: a config with a text part, and a tokenizer that names an older class."""
    trained = Qwen3_5Tokenizer().train_new_from_iterator([HINDI] * 9, 300, show_progress=False)
    trained.save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "Qwen2Tokenizer"}))
    load_model("qwen3.5-tiny", vocab_size=300, num_hidden_layers=1).save_pretrained(folder / "text")
    (folder / "text/model.safetensors").rename(folder / "model.safetensors")
    text = json.loads((folder / "text/config.json").read_text())
    del text["longzoo"]
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    return folder


def test_qwen3_5_keeps_its_own_tokenizer(tmp_path):
    release = qwen_release(tmp_path / "release")
    wanted = AutoTokenizer.from_pretrained(release).encode(HINDI)
    (model := load_model(release)).save_pretrained(tmp_path / "saved")
    assert tokenizer_of(model).encode(HINDI) == wanted
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode(HINDI) == wanted
    if not isinstance(AutoTokenizer.from_pretrained(release), Qwen3_5Tokenizer):
        pytest.skip("this release of transformers takes Qwen2's tokenizer for the published folder too")

    (release / "config.json").unlink()
    right, older = tokenizer_of(model), load_tokenizer(release)
    assert len(older.encode(HINDI)) > len(wanted) and older.fingerprint != right.fingerprint
    (tmp_path / "a.txt").write_text(HINDI, encoding="utf-8")
    write_store(DataSettings(data=(str(tmp_path / "a.txt"),)), right, tmp_path / "store")
    with pytest.raises(UserError, match="prepared with another tokenizer"):
        load(tmp_path / "store", older)


@pytest.mark.parametrize(("version", "row"), [(1, {"text": "the text"}), (2, {"prompt": "the", "completion": " text"})])
def test_a_store_that_records_only_the_released_fingerprint_opens(folder, tmp_path, version, row):
    tokenizer, stock = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    source = write_jsonl(tmp_path / "a.jsonl", [row])
    written = write_store(DataSettings(data=(str(source),)), tokenizer, tmp_path / "store")
    probe = stock.encode(
        "The 12345 quick  foxes don't\n\n\tjump: x_y=f(z)! Ünï\u0301code 字 🙂 ", add_special_tokens=False
    )
    released = hashlib.sha256(json.dumps([sorted(stock.get_vocab().items()), probe]).encode()).hexdigest()[:32]
    manifest = json.loads((file := tmp_path / "store/store.json").read_text())
    assert (manifest["version"], manifest["tokenizer"]["fingerprint"]) == (3, released)
    file.write_text(json.dumps(manifest | {"version": version, "tokenizer": {"name": "old", "fingerprint": released}}))
    assert load(tmp_path / "store", tokenizer).fingerprint == written.fingerprint


def test_a_published_mamba_3_gets_llamas_tokenizer(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, tmp_path / "meta-llama/Llama-3.1-8B")  # a folder wins over the hub
    assert tokenizer_of(plan_model("mamba3-siso-187m").model).fingerprint == load_tokenizer(folder).fingerprint
