"""`longzoo sweep`, on real runs."""

import csv
import json
import os
import random
import shlex
import signal
import statistics
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import yaml
from launch import read_metrics
from markdown_it import MarkdownIt
from run_checks import refusal

from longzoo import load_model
from longzoo.tools.sweep import main
from longzoo.train import lm
from longzoo.train.trainer.tasks import TaskRows

# Words in random order. To finish one, a model must see more than the last letter.
WORDS = "state token layer window attention recurrence sequence gradient kernel memory transformer retrieval"
SALAD = " ".join(random.Random(0).choices(WORDS.split(), k=6000)) + "\n"
SMALL = {"d_model": 32, "n_layer": 1, "mlp_width": 32}
TEXT = {"data": "a.txt", "valid_data": "b.txt", "set": SMALL, "seq_length": 32, "global_batch_size": 8}
TEXT |= {"max_steps": 80, "warmup_steps": 8, "eval_every": 40}
TASK = {"task": "mqar,vocab_size=64,pairs=2", "set": SMALL | {"layers": "gated_delta"}, "seq_length": 8}
TASK |= {"global_batch_size": 32, "max_steps": 8, "warmup_steps": 0, "eval_tokens": 512}
ODD_NAME = "=_my_ *layer* [a](b) <i>$x$</i> a|b \\ &amp; ../50%"
LAYER = """
import torch
from longzoo.models.layers import Mixer, register_mixer

@register_mixer("swept")
class Swept(Mixer):
    def __init__(self, d_model):
        super().__init__()
        self.out = torch.nn.Linear(d_model, d_model)

    def zero_state(self, batch, device):
        return ()

    def forward(self, x, state, context):
        return self.out(x) * 1.0, state
"""


def write(folder, settings, models, **grid):
    (folder / "a.txt").write_text(SALAD[:-4000])
    (folder / "b.txt").write_text(SALAD[-4000:])
    values = {"settings": settings, "models": models, **grid}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(values, sort_keys=False))


def sweep(*flags):
    main(["sweep.yaml", "--output-dir", "out", *flags])


def table(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def models_in(folder):
    return {file.parent.name: file.stat().st_mtime_ns for file in folder.glob("runs/*/model.safetensors")}


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_model_ties_with_itself_and_a_window_of_one_token_is_worse(tmp_path):
    models = {
        "Mamba-2": {"set": {"layers": "mamba2"}},
        "itself": {"set": {"layers": "mamba2"}},
        ODD_NAME: {"set": {"layers": "window", "mixers.window.size": 1}},
    }
    write(tmp_path, TEXT, models, learning_rates=[1e-2, 3e-2], seeds=[0, 1, 2], match="flops")
    sweep("--plot-format", "svg")
    rows, runs = table("out/table.csv"), table("out/runs.csv")
    assert list(rows[0])[:5] == ["model", "learning_rate", "loss", "loss_error", "verdict"]
    assert [(row["model"], row["verdict"]) for row in rows] == [
        ("Mamba-2", "baseline"), ("itself", "tie"), (f"'{ODD_NAME}", "worse")
    ]  # fmt: skip
    assert float(rows[1]["difference_low"]) < 0 < float(rows[1]["difference_high"])

    held_out, spent = torch.tensor([*SALAD[-4000:].encode(), 256]), []
    for row in (rows[0], rows[2]):
        logs = {}
        for run in (run for run in runs if run["model"] == row["model"]):
            settings = json.loads((tmp_path / "out" / run["folder"] / "run.json").read_text())["settings"]
            logs[settings["learning_rate"], settings["seed"]] = read_metrics(folder := tmp_path / "out" / run["folder"])
        tried = {rate: lines[-1]["eval_loss"] for (rate, seed), lines in logs.items() if seed == 0}
        best = min(tried, key=tried.get)
        assert min(tried) < best == float(row["learning_rate"]) < max(tried)
        losses = [logs[best, seed][-1]["test_loss"] for seed in range(3)]
        assert float(row["loss"]) == pytest.approx(statistics.mean(losses))
        assert float(row["loss_error"]) == pytest.approx(statistics.stdev(losses) / 3**0.5)
        spent.append(logs[best, 2][-2]["tokens"] * (model := load_model(folder)).flops_per_token(32))
        assert float(row["flops"]) == pytest.approx(spent[-1])

        # The even rows chose the rate and the odd ones give the verdict.
        ids = held_out.unfold(0, 33, 32)
        nats = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.mT, ids[:, 1:], reduction="none")
        for half, key in enumerate(("eval_loss", "test_loss")):
            assert logs[best, 2][-1][key] == pytest.approx(nats[half::2].mean().item(), rel=1e-5)
    assert spent[1] == pytest.approx(spent[0], rel=0.01) and rows[0]["tokens"] != rows[2]["tokens"]

    html = MarkdownIt("js-default", {"html": True}).render((tmp_path / "out/table.md").read_text())
    cells = [row.find("td") for row in ElementTree.fromstring(f"<div>{html}</div>").find("table/tbody")]
    assert [cell.text for cell in cells] == list(models)
    assert r"../50\%" in (tmp_path / "out/table.tex").read_text()
    for figure in ("rates", "curves"):
        assert {*models} <= {*ElementTree.parse(tmp_path / f"out/{figure}.svg").getroot().itertext()}
    last = table("out/curves.csv")[-1]
    assert float(last["standard error"]) > 0 and float(last["training compute (FLOPs)"]) == pytest.approx(spent[1])


def test_a_job_array_gives_what_an_interrupted_sweep_gives_and_both_outlive_a_divergence(tmp_path, capsys, monkeypatch):
    models = {"a; $(b) 'c'": None, "wide": {"set": {"mlp_width": 64}, "run_name": "--x y"}}
    settings = TASK | {"max_bad_steps": 2}
    write(tmp_path, settings, models, learning_rates=[1e-6, 0.01, 1e30], seeds=[3, 4], match="tokens")
    waves = []
    while True:
        sweep("--print-commands")
        if not (lines := capsys.readouterr().out.splitlines()):
            break
        waves.append(len(lines))
        assert not (tmp_path / "out/table.csv").exists() and len(waves) < 3
        for line in lines:
            shell = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True, check=True)
            words = shell.stdout.split("\0")[:-1]
            assert words[:3] == ["longzoo", "train", "lm"]
            if "1e+30" in words:
                assert "non-finite steps in a row" in refusal(capsys, lm.main, words[3:])
            else:
                lm.main(words[3:])
        capsys.readouterr()
    assert waves == [6, 2]
    expected = (tmp_path / "out/table.csv").read_text()
    assert [row["loss"] == "inf" for row in table("out/runs.csv")] == [False, False, True, False] * 2
    assert "'wide' diverged at the rate 1e+30" in (tmp_path / "out/table.md").read_text()
    assert [(row["tokens"], row["learning_rate"]) for row in table("out/table.csv")] == [("2048", "0.01")] * 2
    assert 0 <= float(table("out/table.csv")[1]["accuracy"]) <= 1

    (tmp_path / "out").rename(tmp_path / "from the array")
    batch, steps = TaskRows.batch, []

    def interrupt_once(self, step, rows):
        steps.append(step)
        if len(steps) == 11:
            os.kill(os.getpid(), signal.SIGINT)
        return batch(self, step, rows)

    monkeypatch.setattr(TaskRows, "batch", interrupt_once)
    with pytest.raises(SystemExit, match="0"):
        sweep()
    assert not (tmp_path / "out/table.csv").exists()
    sweep()
    assert steps[8:17] == [*range(1, 9), 1] and (tmp_path / "out/table.csv").read_text() == expected


def test_only_a_model_that_has_changed_is_trained_again(tmp_path, capsys):
    (tmp_path / "layer.py").write_text(LAYER)
    mine = {"import": "layer.py", "set": {"layers": "swept"}, "global_batch_size": 48}
    grid = dict(learning_rates=[1e-2], seeds=[0], match="tokens")
    write(tmp_path, TASK, {"base": None, "mine": mine}, **grid)
    sweep()
    said, first = capsys.readouterr().out, models_in(tmp_path / "out")
    assert "One seed shows no spread" in said and "'mine' had 94% of the baseline's budget" in said
    assert [row["flops_estimated"] for row in table("out/table.csv")] == ["False", "True"]
    assert ["≈" in line for line in (tmp_path / "out/table.md").read_text().splitlines()[2:4]] == [False, True]

    write(tmp_path, TASK | {"save_every": 4}, {"base": None, "renamed": mine}, **grid)
    sweep()
    assert models_in(tmp_path / "out") == first and (before := table("out/table.csv"))[1]["model"] == "renamed"

    (tmp_path / "layer.py").write_text(LAYER.replace("1.0", "9.0"))
    sweep("--print-commands")
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("longzoo")]
    sweep()
    after = table("out/table.csv")
    assert after[0] == before[0] and after[1]["loss"] != before[1]["loss"]
    assert len(now := models_in(tmp_path / "out")) == 3 and first.items() <= now.items()

    # A job that starts late finds the file edited once more.
    (tmp_path / (words := shlex.split(line))[-1]).rename(tmp_path / "moved")
    (tmp_path / "layer.py").write_text(LAYER.replace("1.0", "5.0"))
    lm.main(words[3:])
    (tmp_path / "layer.py").write_text(LAYER.replace("1.0", "9.0"))
    assert "was trained with other code" in refusal(capsys, sweep)

    write(tmp_path, TASK, {"base": {"set": {"layers": "swept"}}, "mine": mine}, **grid)
    assert "'base': it uses layer.py, which only another model imports" in refusal(capsys, sweep)


def test_models_are_resized_to_the_baselines_parameters(tmp_path, capsys):
    models = {
        "base": {"set": {"layers": "mamba2", "d_model": 128, "mlp_width": 256}},
        "attention": {"set": {"layers": "attention", "d_model": 128}, "global_batch_size": 4},
        "llama": {"model": "llama-tiny", "set": {"num_hidden_layers": 1}},
        "mamba": {"model": "mamba-tiny", "set": {"n_layer": 1}},
    }
    for own in list(models.values())[:2]:
        own["set"]["n_layer"] = 1
    write(tmp_path, TEXT | {"set": None}, models, learning_rates=[0.01], match="parameters")
    sweep("--print-commands")
    sizes = []
    for line in capsys.readouterr().out.splitlines():
        lm.main([*shlex.split(line)[3:], "--dry-run"])
        said = capsys.readouterr().out
        assert f"{80 * 8 * 32:,} in all" in said
        sizes.append(int(said.partition(" parameters")[0].rpartition(" ")[2].replace(",", "")))
    assert sizes[1:3] == pytest.approx([sizes[0]] * 2, rel=0.01) and sizes[3] == pytest.approx(sizes[0], rel=0.05)


def test_a_model_with_a_teacher_is_tested_on_the_same_rows(tmp_path):
    write(tmp_path, TEXT | {"max_steps": 2}, {"plain": None}, learning_rates=[0.01], seeds=[0])
    sweep()
    [teacher] = (tmp_path / "out/runs").iterdir()
    models = {"plain": None, "taught": {"teacher": str(teacher)}}
    write(tmp_path, TEXT | {"max_steps": 2}, models, learning_rates=[0.01], seeds=[0])
    sweep()
    plain, taught = (read_metrics(tmp_path / "out" / run["folder"])[-1] for run in table("out/runs.csv"))
    assert plain["test_tokens"] == taught["test_tokens"] and 0 < taught["test_kl"] != taught["eval_kl"]


def test_names_stay_as_they_were_typed(tmp_path, capsys):
    (tmp_path / "sweep.yaml").write_text("settings: {task: parity}\nmodels:\n  no: &a {}\n  1.10: {<<: *a}\n  010:\n")
    sweep("--dry-run")
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[2:]] == ["no", "1.10", "010"]
    assert not (tmp_path / "out").exists()


TWO = "settings: {data: a.txt, valid_data: b.txt, seq_length: 32}\nmodels:\n  a:\n  b: "


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: {a: {}}", "there is no key 'model'"),
        ("models: [a, b]", "models must map names to flags"),
        ("models: {a: mamba2}", "the model 'a': it must map flags"),
        ("models:\n  a:\n  a:", "line 3: 'a' is there twice"),
        ("models: {a: {layers: mamba2}}", "the model 'a': there is no setting 'layers'"),
        ("settings: {seed: 1}\nmodels: {a: }", "settings: the sweep sets seed for each run; give seeds"),
        ("settings: {max_steps: 1, max_flops: 1e9}\nmodels: {a: }", "give one of the two"),
        ("models: {a: }\nseeds: [1, 1]", "seeds must list at least one value, and none twice"),
        ("models: {a: }\nseeds: 3", "seeds must be a list"),
        ("models: {a: }\nlearning_rates: [0]", "learning_rates must be above 0"),
        ("models: {a: }\nmatch: time", "match cannot be 'time'"),
        (TWO + "{max_steps: 5}", "the model 'b': its length is matched"),
        (TWO + "{set: {layers: absent}}", "there is no mixer 'absent'"),
        (TWO + "{valid_data: a.txt}", "its held-out data is not the baseline's"),
        (TWO + "{seq_length: 16}", "its length of the scored rows is not the baseline's"),
        (TWO + "{epochs: 1}", "its epochs end after"),
        (TWO + "{seq_length: 4096, global_batch_size: 1}", "held-out tokens are too few"),
        (TWO + "{set: {n_layer: 16, mlp_width: 0}}\nmatch: parameters", "no width brings it within 5%"),
    ],
)
def test_a_mistake_is_named_before_any_run(tmp_path, capsys, text, cause):
    write(tmp_path, {}, {})
    (tmp_path / "sweep.yaml").write_text(text)
    said = refusal(capsys, sweep)
    assert cause in said and "sweep.yaml" in said and not (tmp_path / "out").exists()


def test_a_users_file_is_not_replaced(tmp_path, capsys):
    write(tmp_path, TASK, {"a": None})
    (tmp_path / "out").mkdir()
    (tmp_path / "out/table.tex").write_text("mine")
    assert "table.tex was not written by this command" in refusal(capsys, sweep)
    assert not (tmp_path / "out/runs").exists()
