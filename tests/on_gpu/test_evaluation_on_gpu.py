"""Each command gives in bfloat16 on a GPU what it gives in float32 on a CPU."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from corpora import PROSE, write_chunks
from zoo import saved

from longzoo.__main__ import main
from longzoo.eval import synthetic
from longzoo.eval.scoring.slices import fitting_slice
from longzoo.eval.tasks import answers

PLACES = "--device cpu", "--device cuda --dtype bfloat16"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(PROSE[:3000])
    saved("mamba2", "model", num_hidden_layers=1, num_heads=1, head_dim=64)


def assert_alike(command, read):
    expected, found = ((main(f"eval {command} {place}".split()), read())[1] for place in PLACES)
    assert found != expected and found == pytest.approx(expected, rel=2e-2)


def last_number(file):
    return float(list(csv.reader(Path(file).read_text().splitlines()))[-1][-1])


@pytest.mark.parametrize("kind", ["model", "d3pm"])
def test_perplexity(kind):
    model = kind if kind == "model" else saved(kind, kind)
    rows = "--data a.txt --max-tokens 32" + " --rows stream --samples 2 --slice-length 16" * (kind == "model")
    assert_alike(f"perplexity --model {model} {rows} --output-file out.csv", lambda: last_number("out.csv"))


@pytest.mark.parametrize(("name", "flags"), [("passkey", "--depths 0.5 --lengths 80"), ("ruler", "--lengths 350")])
def test_needles(name, flags, monkeypatch):
    marks, make = [], answers.Marks
    monkeypatch.setattr(answers, "Marks", lambda *values: marks.append(values) or make(*values))
    command = f"{name} --model model --data a.txt --trials 1 --output-dir . {flags}"
    assert_alike(command, lambda: marks[-1][-1])


def test_synthetic(monkeypatch):
    graded, grade = [], synthetic.grade
    monkeypatch.setattr(synthetic, "grade", lambda *arguments: graded.append(grade(*arguments)) or graded[-1])
    command = "synthetic --model model --task mqar,vocab_size=64 --lengths 32 --trials 1 --slice-length 16"
    assert_alike(command, lambda: graded[-1][0].nats.tolist())


def test_slices_are_as_long_as_the_cards_memory_allows(monkeypatch):
    """Eight rows with Qwen3.5's vocabulary."""
    model, card = SimpleNamespace(vocab_size=248_320, compute_device=torch.device("cuda", 0)), SimpleNamespace()
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    for card.total_memory in (16 << 30, 80 << 30):
        logits = 8 * fitting_slice(model, 8, 4096) * model.vocab_size
        assert 0.05 < 12 * logits / card.total_memory < 0.1
    assert fitting_slice(model, 1, 512) == 512


def test_harness():
    pytest.importorskip("lm_eval")
    Path("q.jsonl").write_text('{"q": "One, two,", "a": " three"}')
    task = {"task": "next", "dataset_path": "json", "dataset_kwargs": {"data_files": "q.jsonl", "cache_dir": "cache"}}
    task |= {"test_split": "train", "output_type": "loglikelihood", "doc_to_text": "q", "doc_to_target": "a"}
    Path("next.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "perplexity"}]}))
    assert_alike(
        "harness --model model --tasks next.yaml --output-file out.json",
        lambda: json.loads(Path("out.json").read_text())["scores"]["next"]["perplexity"] ** (1 / 6),  # per byte
    )


def test_trajectory(tmp_path):
    sizes = "--preset demo --model llama-tiny --seq-length 16 --global-batch-size 4 --warmup-steps 1 --device cpu"
    main(["train", "amber", *sizes.split(), "--data", str(write_chunks(tmp_path / "data", [4])), "--output-dir", "run"])
    assert_alike(
        "trajectory --workdir run --eval-tokens 32",
        lambda: float(next(csv.DictReader(Path("run/trajectory.csv").read_text().splitlines()))["loss"]),
    )
