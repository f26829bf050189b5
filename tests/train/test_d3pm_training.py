import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launch import ROOT, free_port, read_metrics, run_script, updates, with_data
from run_checks import assert_alike, assert_identical, refusal
from safetensors.torch import load_file

from longzoo import load_model
from longzoo.tools import bench_train, convert, reproduce
from longzoo.train.d3pm import DiffusionRecipe, Settings, main
from longzoo.utils.ranks import Ranks

TEXTS = [f"document {n}: " + "é<script>" * (n % 5) for n in range(30)]
SAMPLES = "samples/step-00000004.html"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "texts.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return file


def small(data, folder, steps=4):
    sizes = ["--dim", 16, "--n-layers", 2, "--seq-length", 16, "--global-batch-size", 4, "--warmup-steps", 1]
    logging = ["--eval-tokens", 48, "--num-samples", 3, "--sample-steps", 3, "--lr-schedule", "constant"]
    return [
        *map(
            str, ["--data", data, "--valid-data", data, "--max-steps", steps, *sizes, *logging, "--output-dir", folder]
        )
    ]


def recipe(data, **changes):
    values = {"model": "d3pm-demo", "data": (str(data),), "holdout": 0, "seq_length": 16, "global_batch_size": 1}
    return with_data(
        DiffusionRecipe(Settings(**values | changes, output_dir=data.parent), Ranks(), torch.device("cpu"))
    )


def test_an_epoch_holds_every_byte_once_and_the_next_has_another_order(data):
    expected = sorted(text[n : n + 16] for text in map(str.encode, TEXTS) for n in range(0, len(text), 16))
    made = recipe(data, global_batch_size=len(expected))
    first, second = (
        [bytes(row[row >= 0].tolist()) for row in made.batch(n, range(len(expected))).targets] for n in (1, 2)
    )
    assert sorted(first) == sorted(second) == expected and first != second


def test_noise_depends_on_seed_step_and_row_alone(data):
    def noise(step, rows, **changes):
        batch = recipe(data, **changes).batch(step, rows)
        return batch.extra["t"].tolist(), (batch.input_ids == 256).tolist()

    times, masked = noise(3, range(8), global_batch_size=8)
    assert noise(3, range(5, 7), global_batch_size=64) == (times[5:7], masked[5:7])
    assert noise(4, range(8))[0] != times != noise(3, range(8), seed=1)[0]
    counts = torch.tensor(noise(1, range(500), timesteps=10)[0]).bincount()
    assert len(counts) == 11 and counts[0] == 0 and (counts[1:] - 50).abs().max() <= 3  # step T is trained too


@pytest.mark.parametrize("flags", [["--chain", "uniform", "--loss", "vb", "--reverse-form", "joint"], []])
def test_resume_is_exact(data, tmp_path, flags):
    main([*small(data, tmp_path / "unbroken"), *flags])
    for steps in (2, 4):
        main([*small(data, tmp_path / "resumed", steps), *flags])
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")
    assert (tmp_path / "resumed" / SAMPLES).read_bytes() == (tmp_path / "unbroken" / SAMPLES).read_bytes()


def test_two_ranks_match_one_under_every_engine(data, tmp_path):
    pytest.importorskip("deepspeed")
    engines = [["--strategy", "ddp"], ["--strategy", "fsdp"], *(["--zero-stage", str(stage)] for stage in range(4))]
    main(small(data, tmp_path / "one"))
    runs = [[*small(data, tmp_path / str(n)), *engine, "--micro-batch-size", "1"] for n, engine in enumerate(engines)]
    run_script(__file__, json.dumps(runs), ranks=2, env={"PYTHONPATH": ROOT / "tests/support"})
    for folder in (tmp_path / str(n) for n in range(len(engines))):
        assert_alike(folder, tmp_path / "one")
        parts = updates(tmp_path / "one", "ce_loss", "vb_loss")
        assert updates(folder, "ce_loss", "vb_loss") == [pytest.approx(line, rel=1e-4) for line in parts]
        assert (folder / SAMPLES).read_bytes() == (tmp_path / "one" / SAMPLES).read_bytes()
        convert.main(["-m", folder, "--output-dir", folder / "converted"])  # from the shards of two ranks
        weights = (load_file(path / "model.safetensors") for path in (folder, folder / "converted"))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_originals_command_line_runs_under_the_deepspeed_launcher(data, tmp_path):
    pytest.importorskip("deepspeed")
    launcher = [shutil.which("deepspeed", path=Path(sys.executable).parent), "--master_port", free_port()]
    original = "--max_seq_length 16 --num_train_epochs 2 --learning_rate 1e-3 --offload True --train_batch_size 32 "
    original += "--per_device_train_batch_size 16 --zero_stage 3 --seed 7 --run_name trial"
    shrunk = ["--preset", "paper", "--dim", 32, "--n-layers", 1, "--data", data, "--holdout", 0, "--sample-steps", 2]
    command = [*launcher, "--num_gpus", 1, ROOT / "train/d3pm.py", *original.split(), *shrunk, "--warmup-steps", 0]
    done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "deepspeed ZeRO-3" in done.stdout
    # 72 rows twice over make 4 updates, and the rate decays over those, not over micro-batches.
    assert updates(tmp_path / "runs/d3pm-paper", "lr") == [pytest.approx((n * 2.5e-4,)) for n in (4, 3, 2, 1)]
    assert load_model(tmp_path / "runs/d3pm-paper").config.chain == "uniform"


def test_the_paper_preset_has_the_originals_defaults(capsys):
    main(["--preset", "paper", "--dry-run"])
    out = capsys.readouterr().out
    assert "87,383,296" in out and "wikimedia/wikipedia" in out and "deepspeed" in out


@pytest.mark.parametrize("chain", ["uniform", "absorbing"])
def test_training_lowers_the_bound_and_logs_samples(data, tmp_path, chain, monkeypatch):
    sent = []
    monkeypatch.setattr("longzoo.train.trainer.tracking.Tracker.log_html", lambda _, *page: sent.append(page))
    changes = ["--chain", chain, "--learning-rate", 0.02, "--eval-tokens", 1024, "--sample-every", 25]
    changes += ["--global-batch-size", 32]
    main([*small(data, tmp_path, 50), *changes])
    lines = read_metrics(tmp_path)
    assert lines[-1]["eval_bits_per_byte"] < 5  # it starts at 8 or more
    assert [line["step"] for line in lines if "correctly_parsed" in line] == [25, 50]
    assert sent[-1] == (50, "generated_text", (tmp_path / "samples/step-00000050.html").read_text(encoding="utf-8"))
    assert sent[-1][2].count("<pre>") == 3 and (tmp_path / "samples/denoising.html").is_file()


def test_training_goes_on_from_the_originals_file(data, tmp_path, shared):
    source = shared / "reference/d3pm/pytorch_model.bin"
    main(
        [
            "--preset",
            "demo",
            "--model",
            source,
            "--data",
            data,
            "--max-steps",
            1,
            "--warmup-steps",
            1,
            "--sample-every",
            0,
            "--output-dir",
            tmp_path,
        ]
    )
    torch.testing.assert_close(load_model(tmp_path).state_dict(), load_model(source).state_dict())  # step 1 has rate 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preset", "demo", "--model", "llama-tiny"], "not a D3PM"),
        (["--n-heads", 3], "3 heads"),
        (["--loss", "ce", "--hybrid-loss-coeff", 0.1], "needs --loss hybrid"),
        (["--num-samples", 0], "--num-samples"),
        (["--num-train-epochs", 1, "--global-batch-size", 4096], "too short for one update"),
    ],
)
def test_mistakes_end_in_one_line(data, tmp_path, capsys, flags, message):
    assert message in refusal(capsys, main, [*small(data, tmp_path), *flags])


def test_the_experiment_and_the_benchmarks_run(data, tmp_path):
    reproduce.main(["d3pm", "--scale", "smoke", "--data", data, "--valid-data", data, "--output-dir", tmp_path])
    assert "inconclusive" in (tmp_path / "report.md").read_text(encoding="utf-8")
    bench_train.main(["--cases", "d3pm_process", "streaming_memory", "--smoke", "--output-dir", str(tmp_path)])
    results = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "absorbing, hybrid" in results and "2,000 tokens" in results


if __name__ == "__main__":  # the ranks of one test, which share a process group among several runs
    dist.init_process_group("gloo")
    for run in json.loads(sys.argv[1]):
        main(run)
    dist.destroy_process_group()
