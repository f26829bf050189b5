"""Bits per byte is the text's nats over its UTF-8 bytes, whatever the tokenizer does to it."""

import json
import math

import pytest
import torch
from corpora import PROSE, train_tokenizer, write_jsonl
from scripted import save_tokenizer
from zoo import losses

from longzoo import load_model
from longzoo.eval.perplexity import main
from longzoo.eval.scoring.held_out import tally_rows, tile
from longzoo.utils import tokenizer as module
from longzoo.utils.data import DataSettings, load_corpus
from longzoo.utils.ranks import Ranks
from longzoo.utils.tokenizer import load_tokenizer

TEXTS = ["pq r", " p  and\tﬁne Ｗide é ", "字Ω🙂 x</s>y", " ", "\u2603\u2603 p", PROSE[:3000]]


def word_piece(folder):
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordPiece(unk_token="<unk>"))
    inner.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.BertNormalizer()])
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    trainer = trainers.WordPieceTrainer(vocab_size=300, special_tokens=["<unk>", "</s>"], show_progress=False)
    inner.train_from_iterator([PROSE], trainer)
    PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", eos_token="</s>").save_pretrained(folder)


def sentencepiece_model(folder):
    """As old Llamas ship it: tokenizer.model with byte fallback, and no tokenizer.json."""
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    folder.mkdir()
    options = dict(vocab_size=450, model_type="bpe", byte_fallback=True, normalization_rule_name="identity")
    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.split("\n")), model_writer=file, minloglevel=2, **options
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    text = "Wrap the Ω lines"
    assert load_tokenizer(folder).encode(text) == SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text)


def model_for(folder):
    torch.manual_seed(0)
    load_model("llama-tiny", vocab_size=load_tokenizer(folder).vocab_size).save_pretrained(folder)
    return load_model(folder), load_tokenizer(folder)


@pytest.mark.parametrize("make", [train_tokenizer, save_tokenizer, word_piece, sentencepiece_model])
def test_perplexity_divides_by_the_bytes_of_the_text(tmp_path, monkeypatch, make):
    monkeypatch.setattr(module, "_PIECE", 600)
    make(tmp_path / "m")
    model, tokenizer = model_for(tmp_path / "m")
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])
    main(["-m", tmp_path / "m", "-d", data, "--num-proc", 1, "--slice-length", 99, "--output-file", tmp_path / "o.tsv"])
    report = json.loads((tmp_path / "o.json").read_text())
    texts = [text for text in TEXTS if tokenizer.encode(text)]
    nats = sum(losses(model, [tokenizer.start_id, *tokenizer.encode(text)]).sum() for text in texts)
    size, overall = len("".join(texts).encode()), report["results"][0]["overall"]
    assert overall["bytes"] == size and not report["notes"]
    assert overall["bits_per_byte"] == pytest.approx(nats / size / math.log(2), rel=1e-5)
    assert (tmp_path / "o.tsv").read_text().startswith("\t15\t31\t")


def test_the_start_of_a_document_has_its_own_bytes(tmp_path):
    model_for(save_tokenizer(tmp_path / "m"))
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": "pq字r🙂zzz"}])  # ▁pq <unk> r <unk> z z z
    main(["-m", tmp_path / "m", "-d", data, "--max-tokens", 4, "--num-proc", 1, "--output-file", tmp_path / "o.csv"])
    assert json.loads((tmp_path / "o.json").read_text())["results"][0]["overall"]["bytes"] == len("pq字r".encode())


def test_validation_does_not_count_the_space_that_a_tokenizer_adds(tmp_path):
    model, tokenizer = model_for(save_tokenizer(tmp_path / "m"))
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in ("z", "pq r", "z p", "r")])
    corpus = load_corpus(DataSettings(data=(str(data),), num_proc=1), tokenizer)
    assert tally_rows(model, tile(corpus, 5), tokenizer, Ranks(), 2, 3).score().bytes == 1 + 4 + 3 + 1
