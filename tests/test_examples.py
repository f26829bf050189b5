"""Each file of examples/ runs at a tiny size. Shell scripts are expanded by bash, and their commands run here."""

import csv
import json
import os
import re
import runpy
import statistics
import subprocess

import pytest
import yaml
from corpora import PROSE, train_tokenizer
from launch import ROOT, read_metrics, updates
from run_checks import refusal
from zoo import tiny

import longzoo
from longzoo.__main__ import main
from longzoo.utils.tokenizer import load_tokenizer


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["longzoo"])
    (tmp_path / "a.txt").write_text(PROSE)


def shell(name, flags, **env):
    record = 'longzoo() { printf \'%s\\0\' "$@"; echo; }; export -f longzoo; bash "$@"'
    command = ["bash", "-c", record, "-", ROOT / "examples" / name, *flags.split()]
    for line in subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | env
    ).stdout.splitlines():
        main(line.split("\0")[:-1])


def python(name, monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / name))


def test_the_ablation_and_its_comparison(tmp_path, capsys):
    sizes = "--max-steps 3 --seq-length 16 --global-batch-size 2 --set d_model=32 n_layer=2"
    shell("ablation.sh", f"--data a.txt --holdout 0.02 {sizes}")
    assert "warning" not in capsys.readouterr().err
    folder = tmp_path / "runs/ablation"
    assert (folder / "curves.pdf").read_bytes().startswith(b"%PDF")
    rows = list(csv.DictReader((folder / "table.csv").open()))
    assert [(row["layers"], row["seeds"]) for row in rows] == [
        ("attention", "2"),
        ("mamba2 window", "2"),
        ("mamba2", "2"),
    ]
    assert list(rows[0])[:3] == ["run", "layers", "seeds"]  # nothing else differs
    last = [read_metrics(folder / f"attention-seed{seed}")[-1]["eval_loss"] for seed in (1, 2)]
    model = longzoo.load_model(folder / "attention-seed1")
    expected = {"eval_loss": statistics.mean(last), "eval_loss_spread": statistics.stdev(last), "tokens": 96}
    expected |= {"parameters": sum(x.numel() for x in model.parameters()), "flops": 96 * model.flops_per_token(16)}
    assert {key: float(rows[0][key]) for key in expected} == pytest.approx(expected)

    main(["train", "lm", "--config", str(folder / "mamba2-seed1"), "--holdout", "0.1", "--output-dir", "=other"])
    main(["compare", *map(str, folder.glob("[!.]*")), "=other", "--against", "steps", "time"])
    assert "scored on different tokens, as their held-out data differs" in capsys.readouterr().err
    assert "\n'=other," in (tmp_path / "runs/compare/table.csv").read_text()
    assert "is not a run folder" in refusal(capsys, main, ["compare", "a.txt"])


def test_the_sweep_of_a_layer_against_two_baselines(tmp_path, capsys):
    values = yaml.safe_load((ROOT / "examples/sweep.yaml").read_text()) | {"learning_rates": [0.01], "seeds": [0]}
    values["settings"] |= {"data": "a.txt", "holdout": 0.1, "max_steps": 12, "seq_length": 16}
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    main(["sweep", "sweep.yaml"])
    rows = list(csv.DictReader((tmp_path / "runs/sweep/table.csv").open()))
    assert [row["model"] for row in rows] == ["Mamba-2", "Attention", "minGRU"] and rows[0]["verdict"] == "baseline"

    capsys.readouterr()
    main(["compare", "runs/sweep/runs"])  # minGRU's FLOPs are estimated, as it does not count its own
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1].partition("-")[0] for line in lines[2:5] if "≈" in line] == ["minGRU"]


def test_the_speedrun_has_a_fixed_state_and_learns(tmp_path):
    flags = "--data a.txt --max-steps 30 --decay-steps 10 --global-batch-size 4 --eval-windows 2 --eval-tokens 256"
    main(["train", "lm", "--config", str(ROOT / "examples/speedrun.yaml"), *flags.split(), "--output-dir", "run"])
    (first,), *_, (last,) = updates("run", "loss")
    assert last < 0.7 * first and (model := longzoo.load_model("run")).fixed_state and model.vocab_size == 257


def test_the_cooldowns(tmp_path):
    shell("cooldowns.sh", "--data a.txt --seq-length 8 --warmup-steps 1 --min-lr-ratio 0", STEPS="8")
    trunk, short, long = (updates(f"runs/wsd/{name}", "loss", "lr") for name in ("trunk", "cooldown-8", "cooldown-16"))
    assert short[:9] == trunk[:9] and long[:16] == trunk and (len(short), len(long)) == (10, 20)
    assert [rate / trunk[-1][1] for _, rate in long[16:]] == pytest.approx([1, 0.75, 0.5, 0.25])
    assert (tmp_path / "runs/wsd/curves.png").exists()


def test_lora_on_chat_rows(tmp_path, monkeypatch):
    model = longzoo.load_model("llama-tiny", vocab_size=500, num_hidden_layers=1)
    model.tokenizer_files = load_tokenizer(train_tokenizer(tmp_path / "tokenizer")).files()
    model.save_pretrained("base")
    found = python("lora_chat.py", monkeypatch, "base", 16)
    assert found["after"].loss < found["before"].loss
    assert isinstance(longzoo.generate(found["run"].model, found["conversation"](1, 2)[:1], 3), str)


def test_questions_from_a_saved_state(monkeypatch):
    (model := tiny("hybrid-window")).save_pretrained("model")
    found = python("long_document.py", monkeypatch, "model", "a.txt")
    assert found["answers"][2] == longzoo.generate(model, PROSE + found["questions"][2], 40, temperature=0)


def test_stock_mamba(monkeypatch):
    assert python("stock_mamba.py", monkeypatch, 16, 16)["error"] < 1e-4


@pytest.mark.parametrize("line", ["long_document.py", "lora_chat.py base many", "stock_mamba.py 16 16 16"])
def test_wrong_arguments_get_the_usage(line, monkeypatch, capsys):
    name, *arguments = line.split()
    with pytest.raises(SystemExit):
        python(name, monkeypatch, *arguments)
    assert capsys.readouterr().err.startswith("usage:")


def test_any_model_and_a_case_from_outside_are_timed_and_compared(tmp_path, capsys):
    (tmp_path / "my_case.py").write_text(
        "from longzoo.tools.benchmarks import Case, Entrant, benchmark\n"
        "@benchmark('kernels', lengths=(8,))\n"
        "def my_tanh(setup):\n"
        "    return Case(shape='', tokens=8, ours=Entrant('mine', lambda: setup.randn(8).tanh))\n"
    )
    for name in "ab":
        main(["bench-kernels", "--import", "my_case.py", "--cases", "my_*", "--smoke", "--output-dir", name])
    main(["compare", "a", "b/results.json"])
    before, after = (json.loads((tmp_path / n / "results.json").read_text())["results"][0]["rows"][0] for n in "ab")
    assert re.search(rf"my_tanh .* {before['seconds'] / after['seconds']:.2f} ", capsys.readouterr().out)
    mine = ["--import", str(ROOT / "examples/mingru.py"), "--model", "hybrid-tiny", "--set", "layers=mingru"]
    for flags, cases, rival in (
        (mine, 3, False),
        (["--model", "llama-tiny"], 3, True),
        (["--model", "d3pm-demo"], 1, False),
    ):
        main(["bench-train", *flags, "--smoke"])
        results = json.loads((tmp_path / "runs/bench-train/results.json").read_text())["results"]
        rows = [row for own in results for row in own["rows"] if not row["name"].startswith("llama.cpp")]  # an extra
        assert len(results) == cases and all(row["status"] == "ok" for row in rows)
        assert (results[0]["rows"][-1]["name"] == "transformers") == rival
