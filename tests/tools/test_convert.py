import json

import pytest
import torch
from run_checks import refusal
from safetensors.torch import load_file
from zoo import saved, tiny

from longzoo import load_model
from longzoo.tools.convert import main
from longzoo.train import d3pm

IDS = torch.arange(40).view(2, 20)


def test_any_checkpoint_of_a_run_becomes_a_model_folder(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("some text to learn\n" * 40)
    flags = ["--data", tmp_path / "text.txt", "--save-every", 2, "--sample-every", 0, "--dim", 16, "--output-dir"]
    for steps in (2, 4):
        d3pm.main([*flags, tmp_path / f"run{steps}", "--max-steps", steps])
    for name, source, expected in [
        ("step", [tmp_path / "run4", "--step", 2], "run2"),
        ("folder", [tmp_path / "run4/checkpoints/step-00000002"], "run2"),
        ("newest", [tmp_path / "run4"], "run4"),
    ]:
        main(["--output-dir", tmp_path / name, "--model", *source])
        for file in ("model.safetensors", "config.json", "tokenizer.json"):
            assert (tmp_path / name / file).read_bytes() == (tmp_path / expected / file).read_bytes()
    assert "it has 2, 4" in refusal(
        capsys, main, ["-m", tmp_path / "run4", "--step", 3, "--output-dir", tmp_path / "x"]
    )


@pytest.mark.parametrize(("kind", "ratio"), [("mamba", 0.5), ("mamba2", 1.0)])
@torch.no_grad()
def test_both_formats_keep_the_logits(tmp_path, kind, ratio):
    from transformers import AutoModelForCausalLM

    expected, source = tiny(kind, delta_ratio=ratio)(IDS).logits, saved(kind, tmp_path / "ours", delta_ratio=ratio)
    main(["-m", source, "--format", "state-spaces", "--output-dir", tmp_path / "theirs"])
    assert "model_type" not in json.loads((tmp_path / "theirs/config.json").read_text())
    for name in ("ours", "theirs"):
        main(["-m", tmp_path / name, "--format", "transformers", "--output-dir", tmp_path / f"{name}-hf"])
        for load in (AutoModelForCausalLM.from_pretrained, load_model):
            torch.testing.assert_close(load(tmp_path / f"{name}-hf")(IDS).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_round_trip_gives_back_the_originals_own_file(tmp_path, shared):
    main(["-m", shared / "reference/mamba", "--format", "transformers", "--output-dir", tmp_path / "hf"])
    main(["-m", tmp_path / "hf", "--format", "state-spaces", "--output-dir", tmp_path / "back"])
    files = (tmp_path / "back/pytorch_model.bin", shared / "reference/mamba/pytorch_model.bin")
    torch.testing.assert_close(*(dict(torch.load(file, weights_only=True)) for file in files), rtol=0, atol=0)


def test_a_narrower_dtype_and_a_tokenizer(tmp_path):
    load_model("llama-tiny").save_pretrained(tmp_path / "bare")
    main(["-m", tmp_path / "bare", "--dtype", "bfloat16", "--tokenizer", "bytes", "--output-dir", tmp_path / "out"])
    assert {weight.dtype for weight in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}
    assert "tokenizer.json" in load_model(tmp_path / "out").tokenizer_files


def test_a_routers_bias_is_not_rounded(tmp_path):
    main(["-m", saved("nemotron", tmp_path / "model"), "--dtype", "bfloat16", "--output-dir", tmp_path / "out"])
    weights = load_file(tmp_path / "out/model.safetensors")
    assert [key.rpartition(".")[2] for key, x in weights.items() if x.dtype != torch.bfloat16] == [
        "e_score_correction_bias"
    ]


def test_a_step_scale_that_cannot_be_folded_is_not_dropped(tmp_path, capsys):
    flags = ["-m", saved("mamba2", tmp_path / "model", delta_ratio=0.5), "--output-dir", tmp_path / "out", "--format"]
    assert all("delta_ratio" in refusal(capsys, main, [*flags, name]) for name in ("gguf", "state-spaces"))


def test_nothing_is_overwritten_or_left_half_made(tmp_path, capsys):
    source = saved("d3pm", tmp_path / "model")
    assert "not an empty folder" in refusal(capsys, main, ["-m", source, "--output-dir", source])
    for name in ("transformers", "gguf", "state-spaces"):
        assert "d3pm" in refusal(capsys, main, ["-m", source, "--format", name, "--output-dir", tmp_path / "out"])
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
