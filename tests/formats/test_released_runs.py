"""What the releases computed and wrote, as record_release.py recorded it. Never record it again."""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from record_release import ARCHIVES, LATER_RUNS, RUNS, command, lines_of
from safetensors.torch import load_file

from longzoo import load_model
from longzoo.__main__ import main

V1 = Path(__file__).parent / "v1"
TIMED = {"tokens_per_s", "model_flops_per_s", "data_share"}


@pytest.fixture
def released(name, tmp_path, monkeypatch):
    with tarfile.open(V1 / next(file for file, runs in ARCHIVES.values() if name in runs)) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["longzoo"])


def assert_as_released(folder, name):
    lines = [line for line in lines_of(folder) if line["step"]]  # a trained model is now scored at step 0 too
    for line, expected in zip(lines, lines_of(f"finished/{name}"), strict=True):
        kept = {key for key, value in expected.items() if value is not None or line[key] is not None} - TIMED
        assert {key: line[key] for key in kept} == pytest.approx({key: expected[key] for key in kept}, rel=1e-4)
    weights = load_file(f"{folder}/model.safetensors")
    torch.testing.assert_close(weights, load_file(f"finished/{name}/model.safetensors"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", RUNS | LATER_RUNS)
def test_an_unfinished_run_resumes(name, released, capsys):
    words = " ".join(command(name, f"unfinished/{name}")).replace(" --preset robust", "").split()
    main(words)
    assert "Resuming from step 2" in capsys.readouterr().out
    assert_as_released(f"unfinished/{name}", name)


@pytest.mark.parametrize("name", ["lm-lora", "lm-mixture"])
def test_it_resumes_without_the_model_that_it_started_from(name, released):
    shutil.rmtree("base")
    main(command(name, f"unfinished/{name}"))
    assert_as_released(f"unfinished/{name}", name)


@pytest.mark.parametrize("name", ["mamba", "ramba", "d3pm", "megabyte", "lm-llama", "lm-chats", "ramba-robust"])
def test_its_record_repeats_the_run(name, released):
    main([*command(name, "again")[:2], "--config", f"finished/{name}", "--output-dir", "again"])
    assert_as_released("again", name)


@pytest.mark.parametrize("name", ["lm-llama"])
def test_a_finished_run_can_be_made_longer(name, released):
    main(["train", "lm", "--output-dir", f"finished/{name}", "--max-steps", "5"])
    assert lines_of(f"finished/{name}")[-1]["step"] == 5


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens_as_a_model_and_as_a_checkpoint(name, released):
    main(["convert", "--model", f"finished/{name}", "--output-dir", "converted"])
    torch.testing.assert_close(
        load_model("converted").state_dict(), load_model(f"finished/{name}").state_dict(), rtol=0, atol=0
    )
    assert load_file("converted/model.safetensors").keys() == load_file(f"finished/{name}/model.safetensors").keys()
