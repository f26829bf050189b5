import numpy as np
import pytest
from corpora import PROSE, train_tokenizer
from transformers import AutoTokenizer, ByT5Tokenizer

from longzoo.models.loading import plan_model
from longzoo.utils import tokenizer as module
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
