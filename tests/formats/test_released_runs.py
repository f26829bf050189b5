"""What commit 59cb7b4 computed and wrote, as record_release.py recorded it. Never record it again."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from record_release import DEMOS, RUNS, command, lines_of, start_demo
from safetensors.torch import load_file

from longzoo import load_model
from longzoo.__main__ import main

V1 = Path(__file__).parent / "v1"
TIMED = {"tokens_per_s", "model_flops_per_s", "data_share"}


@pytest.fixture
def released(tmp_path, monkeypatch):
    with tarfile.open(V1 / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["longzoo"])


def assert_as_released(folder, name):
    for line, expected in zip(lines_of(folder), lines_of(f"finished/{name}"), strict=True):
        kept = expected.keys() - TIMED
        assert {key: line[key] for key in kept} == pytest.approx({key: expected[key] for key in kept}, rel=1e-4)
    weights = load_file(f"{folder}/model.safetensors")
    torch.testing.assert_close(weights, load_file(f"finished/{name}/model.safetensors"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("script", DEMOS)
def test_a_demo_keeps_its_settings_and_losses(script, released):
    expected, actual = json.loads((V1 / "demos.json").read_text())[script], start_demo(script)
    assert {key: actual["settings"][key] for key in expected["settings"]} == expected["settings"]
    assert actual["model"] == expected["model"] | ({"attention_dropout": 0} if script == "amber" else {})
    assert actual["updates"] == [pytest.approx(update, rel=1e-5) for update in expected["updates"]]


@pytest.mark.parametrize("name", RUNS)
def test_an_unfinished_run_resumes(name, released, capsys):
    main(command(name, f"unfinished/{name}"))
    assert "Resuming from step 2" in capsys.readouterr().out
    assert_as_released(f"unfinished/{name}", name)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_makes_the_same_run(name, released):
    main(command(name, "again"))
    assert_as_released("again", name)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens_as_a_model_and_as_a_checkpoint(name, released):
    main(["convert", "--model", f"finished/{name}", "--output-dir", "converted"])
    torch.testing.assert_close(
        load_model("converted").state_dict(), load_model(f"finished/{name}").state_dict(), rtol=0, atol=0
    )
    assert load_file("converted/model.safetensors").keys() == load_file(f"finished/{name}/model.safetensors").keys()
