"""Every exported folder says what its model is, how it was trained and how to load it."""

import json
import re
import shlex
import shutil
import sys

import pytest
from corpora import PROSE
from huggingface_hub import ModelCard
from launch import ROOT, read_metrics
from markdown_it import MarkdownIt
from zoo import saved, tiny

import longzoo
from longzoo.__main__ import main
from longzoo.models.registry import registering_apart
from longzoo.tools import convert


def card_of(source, folder, *flags):
    convert.main(["-m", source, "--output-dir", folder, *flags])
    return ModelCard.load(folder / "README.md")


def fenced(card):
    return {token.info: token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("private")
    (home / "secret.txt").write_text(PROSE)
    flags = dict(seq_length=16, global_batch_size=2, max_steps=4, save_every=2, eval_every=2, sample_tokens=0)
    longzoo.fit("llama-tiny", home / "secret.txt", output_dir=home / "run", holdout=0.1, eval_tokens=512, **flags)
    return home / "run"


@pytest.mark.parametrize(("step", "kind"), [(2, "transformers"), (4, "gguf"), (4, "longzoo")])
def test_the_figures_are_those_of_the_exported_step(run, tmp_path, step, kind):
    card = card_of(run, tmp_path / "out", "--step", step, "--format", kind)
    facts = dict(re.findall(r"^- (.*?): (.*)", card.text, re.MULTILINE))
    [scores] = [line for line in read_metrics(run) if line["step"] == step and "eval_loss" in line]
    assert float(facts["Bits per byte"]) == pytest.approx(scores["eval_bits_per_byte"], rel=1e-4)
    assert (facts["Training tokens"], facts["Mixers"]) == (str(step * 2 * 16), "2 × Attention")
    assert facts["Parameters"] == f"{json.loads((run / 'run.json').read_text())['parameters']:,}"
    assert (card.data.library_name, card.data.pipeline_tag, card.data.base_model) == (kind, "text-generation", None)
    assert "private" not in card.content and "secret" not in card.content


def test_an_export_of_an_export_keeps_them(run, tmp_path):
    first, second = card_of(run, tmp_path / "a"), card_of(tmp_path / "a", tmp_path / "b", "--format", "gguf")
    assert re.search("(?s)## Training.*## How", first.text)[0] in second.text and "Bits per byte" in second.text
    assert (
        "without a record" in card_of(saved("mamba", tmp_path / "c"), tmp_path / "d", "--format", "state-spaces").text
    )


def test_a_name_stays_text_and_the_code_runs(tmp_path, monkeypatch, capsys):
    model = tiny("llama")
    model.generation_config = {"stop_strings": ["<|im_end|>"], "eos_token_id": 256}
    model.save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["longzoo"])
    name = "<b>*x* _y_ [a](b) ``` $(touch z) 'q\" &amp; é #"
    card = card_of("model", tmp_path / name, "--format", "transformers")
    heading = MarkdownIt().parse(card.text)[1]
    assert [(token.type, token.content) for token in heading.children] == [("text", name)]
    capsys.readouterr()
    exec(fenced(card)["python"], {})
    main(shlex.split(fenced(card)["sh"])[1:])
    assert capsys.readouterr().out.count("It was") == 2


def test_a_runs_layer_is_copied_and_an_edit_since_training_is_pointed_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["longzoo"])
    layer = tmp_path / shutil.copy(ROOT / "examples/mingru.py", "carded.py")
    export = ["--format", "transformers", "--import", layer]
    with registering_apart(lambda item: False):
        flags = (
            "--set layers=mingru d_model=16 n_layer=1 --seq-length 8 --max-steps 1 --eval-tokens 8 --sample-tokens 0"
        )
        main(["train", "lm", "--import", str(layer), "--output-dir", "run", *flags.split()])
        card_of("run", tmp_path / "same", *export)
        card_of("run", tmp_path / "plain", "--import", layer)
        assert not (tmp_path / "plain/code").exists()
        assert "warning" not in capsys.readouterr().err
        layer.write_text(layer.read_text().replace("gate.sigmoid()", "gate.tanh()"))
        card = card_of("run", tmp_path / "edited", *export)
        assert "carded.py has changed since training" in capsys.readouterr().err
    layer.unlink()
    with registering_apart(lambda item: False):
        main(shlex.split(fenced(card)["sh"])[1:])
    assert "It was" in capsys.readouterr().out
