"""Files that a release wrote keep opening. Never regenerate them: a new format version gets a folder of its own."""

import shutil
from pathlib import Path

import pytest
import torch
from launch import updates
from safetensors.torch import load_file

from longzoo import load_model
from longzoo.train.mamba_infinite import main

V1 = Path(__file__).parent / "v1"


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "ramba", "mamba-nsa", "llama", "megabyte", "d3pm"])
def test_model_folders(kind):
    model, ids = load_model(V1 / "models" / kind), (torch.arange(20) * 7 % 15)[None]
    logits = (model(ids) if model.causal else model(ids, t=torch.tensor([500]))).logits
    torch.testing.assert_close(logits[:, -4:], load_file(V1 / "logits.safetensors")[kind], rtol=0, atol=1e-4)


def test_a_run_resumes_as_its_writer_would_have(tmp_path, capsys):
    shutil.copytree(V1 / "run", tmp_path / "run")
    flags = "--holdout 0 --d-model 4 --n-layer 1 --d-state 2 --seq-length 8 --reset-schedule never --device cpu "
    flags += "--lr-schedule constant --warmup-steps 0 --max-steps 4"
    main([*flags.split(), "--data", str(V1 / "corpus.txt"), "--output-dir", str(tmp_path / "run")])
    assert "Resuming from step 2" in capsys.readouterr().out
    losses = [loss for (loss,) in updates(tmp_path / "run", "loss")]
    assert losses == pytest.approx([5.5909915, 5.5737295, 5.5438771, 5.5409980], rel=2e-6)
