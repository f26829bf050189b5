"""Start and end tokens, on their way through generation, training and conversion."""

import json

import pytest
from corpora import write_jsonl
from scripted import save_tokenizer, scripted
from transformers import AutoConfig, GenerationConfig
from zoo import losses

from longzoo import load_model
from longzoo.eval import perplexity
from longzoo.tools import convert, generate
from longzoo.train import amber, lm
from longzoo.utils.tokenizer import tokenizer_of

SCRIPT = "▁p r <|end|> z </s>"


def said(capsys, model):
    capsys.readouterr()
    generate.main(["-m", model, "--prompt", "p", "--temperature", 0, "--max-new-tokens", 8])
    return capsys.readouterr().out.strip()


def train(folder, records, *flags, main=lm.main):
    data = write_jsonl(folder.with_suffix(".jsonl"), records * 100)
    small = ["--seq-length", 8, "--global-batch-size", 2, "--max-steps", 1, "--num-proc", 1, "--preset", "demo"]
    main([*small, "--data", data, "--output-dir", folder, *flags])
    return folder


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "prz"),
        ({"eos_token_id": [2, 3]}, "pr"),
        ({"eos_token_id": 3}, "pr"),
        ({"generation": {"eos_token_id": [3, 2]}}, "pr"),
        ({"generation": {"eos_token_id": 7}, "eos_token_id": [3]}, "p"),
    ],
)
def test_every_end_token_stops_generation_after_training_and_conversion_too(tmp_path, capsys, options, expected):
    model = scripted(tmp_path / "m", SCRIPT, **options)
    run = train(tmp_path / "run", [{"text": "prz"}], "--model", model, "--learning-rate", 1e-9)
    convert.main(["-m", run, "--format", "transformers", "--output-dir", tmp_path / "hf"])
    assert [said(capsys, folder) for folder in (model, run, tmp_path / "hf")] == [expected] * 3


def test_state_spaces_format_keeps_the_end_tokens_beside_its_config(tmp_path):
    load_model("mamba-tiny", eos_token_id=[256, 10]).save_pretrained(tmp_path / "m")
    convert.main(["-m", tmp_path / "m", "--format", "state-spaces", "--output-dir", tmp_path / "theirs"])
    convert.main(["-m", tmp_path / "theirs", "--tokenizer", "bytes", "--output-dir", tmp_path / "back"])
    assert GenerationConfig.from_pretrained(tmp_path / "back").eos_token_id == [256, 10]


@pytest.mark.parametrize("way", ["convert", "train"])
def test_a_saved_config_names_its_tokenizers_ids_and_not_a_presets(tmp_path, way):
    load_model("mamba-130m", d_model=8, n_layer=1, vocab_size=11).save_pretrained(tmp_path / "m")  # all three are 0
    flags = ["--model", tmp_path / "m", "--tokenizer", save_tokenizer(tmp_path / "tokenizer")]
    if way == "convert":
        convert.main([*flags, "--output-dir", tmp_path / "out"])
    else:
        train(tmp_path / "out", [{"text": "prz"}], *flags)
    config = AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (1, 2, None)


@pytest.mark.parametrize(
    ("main", "record", "start"),
    [
        (lm.main, {"text": "prz"}, 2),
        (amber.main, {"text": "prz"}, 2),
        (lm.main, {"input_ids": [9, 7, 8, 2]}, 2),
        (lm.main, {"input_ids": [1, 9, 7, 8, 2]}, 1),
    ],
)
def test_a_model_starts_behind_the_token_that_it_was_trained_behind(tmp_path, main, record, start):
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    run = train(tmp_path / "run", [record], "--model", "llama-tiny", "--tokenizer", tokenizer, main=main)
    tuned = train(tmp_path / "tuned", [{"text": "zz"}], "--model", next(run.glob("checkpoints/step-*")))
    assert tokenizer_of(load_model(tuned)).prompt_start == [start]
    perplexity.main(["-m", run, "-d", run.with_suffix(".jsonl"), "--samples", 1, "--output-file", tmp_path / "o.csv"])
    loss = json.loads((tmp_path / "o.json").read_text())["results"][0]["overall"]["loss"]
    assert loss == pytest.approx(losses(load_model(run), [start, 9, 7, 8]).mean(), rel=1e-5)
