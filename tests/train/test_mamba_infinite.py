import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from launch import ROOT, make_recipe, read_metrics, run_script, updates, with_data
from probe_recipe import TINY, run, write_corpus
from run_checks import assert_alike, assert_identical, refusal

from longzoo import load_model
from longzoo.models.mamba import SSMState
from longzoo.models.state import map_tensors
from longzoo.train.config.settings import StateSettings
from longzoo.train.mamba_infinite import MambaInfinite, main
from longzoo.train.trainer.initial_state import draw_noise, fit_noise, starts_from_zero
from longzoo.train.trainer.optimizers import scheduled_rate
from longzoo.utils.ranks import Ranks


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def stream(corpus):
    return torch.tensor(
        [n for line in corpus.read_text().splitlines() for n in (*json.loads(line)["text"].encode(), 256)]
    )


def test_lanes_skip_no_token_and_continue_themselves(corpus):
    flags = ["--data", corpus, "--holdout", 0, "--global-batch-size", 3, "--seq-length", 50, "--epochs", 1]
    recipe = with_data(make_recipe(MambaInfinite, [*flags, "--document-resets", "--output-dir", corpus.parent]))
    batches = [recipe.batch(update + 1, range(3)) for update in range(recipe.parts.rows.available_steps())]
    inputs, targets, resets = (
        torch.cat([getattr(batch, name) for batch in batches], 1).flatten()
        for name in ("input_ids", "targets", "reset")
    )
    tokens = stream(corpus)
    assert len(tokens) - len(inputs) <= 3 * 50
    assert torch.equal(inputs, tokens[: len(inputs)])
    assert torch.equal(targets, tokens[1 : len(inputs) + 1])
    assert torch.equal(resets[1:], inputs[:-1] == 256)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("doubling", [0, 2, 4, 8, 16]), ("never", [0]), ("interval", [0, 7, 14]), ("every-window", list(range(20)))],
)
def test_reset_schedules(schedule, expected):
    s = StateSettings(reset_schedule=schedule, reset_interval=7, global_batch_size=4)
    for lane in range(4):
        assert [update for update in range(20) if starts_from_zero(update, lane, s)] == expected


@pytest.mark.parametrize(("lanes", "longest"), [(1, 49), (3, 128), (4, 128), (16, 128)])
def test_by_default_some_rows_start_from_zero_all_through_a_run_and_others_carry_far(lanes, longest):
    s = StateSettings(global_batch_size=lanes)
    starts = np.array([[starts_from_zero(update, lane, s) for lane in range(lanes)] for update in range(129, 257)])
    assert starts[:64].sum() == (64 * lanes / 4 if lanes >= 4 else 16)
    gaps = [np.diff([-1, *np.flatnonzero(lane)]).max() for lane in starts.T]
    assert max(gaps) == longest


def test_the_rate_warms_up_from_zero_and_decays_per_update():
    assert [scheduled_rate(step, 6, 8.0, 2, "linear") for step in range(1, 7)] == [0, 4, 8, 6, 4, 2]
    assert [scheduled_rate(step, 4, 8.0, 2, "constant") for step in range(1, 5)] == [0, 4, 8, 8]


@pytest.mark.parametrize(
    ("flags", "starts"),
    [
        (["--reset-schedule", "never", "--delta_ratio", 0.5], [0]),
        (["--reset-schedule", "doubling"], [0, 2, 4]),
        (["--reset-interval", 3, "--model-type", "mamba2"], [0, 3]),
        (["--initial-state", "zero"], range(6)),
        (["--initial-state", "passed", "--state-dropout", 1], range(6)),
    ],
)
def test_each_loss_is_that_of_one_pass_since_the_last_reset(corpus, tmp_path, flags, starts):
    run("--data", corpus, "--holdout", 0, "--max-steps", 6, "--learning-rate", 0, "--output-dir", tmp_path, *flags)
    tokens, model = stream(corpus), load_model(tmp_path)
    assert model.config.delta_ratio == (0.5 if "--delta_ratio" in flags else 1)
    lane = (len(tokens) - 1) // 48 * 12
    rows = torch.stack([tokens[row * lane :][:73] for row in range(4)])
    for update, (loss, norm) in enumerate(updates(tmp_path, "loss", "state_norm_1")):
        first, stop = 12 * max(start for start in starts if start <= update), 12 * update + 12
        output = model(rows[:, first:stop])
        expected = torch.nn.functional.cross_entropy(output.logits[:, -12:].mT, rows[:, stop - 11 : stop + 1])
        assert loss == pytest.approx(expected.item(), rel=2e-6)
        assert norm == pytest.approx(output.state[1].ssm.flatten(1).norm(dim=1).mean().item(), rel=1e-4)


def test_by_default_every_fourth_lane_starts_each_update_from_zero(corpus, tmp_path):
    run("--data", corpus, "--holdout", 0, "--max-steps", 2, "--learning-rate", 0, "--output-dir", tmp_path)
    tokens, model = stream(corpus), load_model(tmp_path)
    rows = torch.stack([tokens[row * ((len(tokens) - 1) // 48 * 12) :][:25] for row in range(4)])
    logits = torch.cat([model(rows[:3, :24]).logits[:, 12:], model(rows[3:, 12:24]).logits])
    expected = torch.nn.functional.cross_entropy(logits.mT, rows[:, 13:])
    assert updates(tmp_path, "loss")[1] == pytest.approx((expected.item(),), rel=2e-6)


def test_a_passed_state_comes_from_another_lane(corpus, tmp_path):
    flags = ["--initial-state", "passed", "--state-dropout", 0, "--learning-rate", 0, "--holdout", 0]
    run("--data", corpus, "--max-steps", 2, "--output-dir", tmp_path, *flags)
    tokens = stream(corpus)
    rows = torch.stack([tokens[row * ((len(tokens) - 1) // 48 * 12) :][:24] for row in range(4)])
    state = load_model(tmp_path)(torch.cat([rows[:, :12], rows[:, 12:].roll(-1, 0)], 1)).state
    expected = state[0].ssm.flatten(1).norm(dim=1).mean().item()
    assert updates(tmp_path, "state_norm_0")[1] == pytest.approx((expected,), rel=1e-5)


def test_noise_has_the_moments_of_the_final_states():
    torch.manual_seed(0)
    mean, deviation = torch.tensor([-2.0, 0.0, 5.0])[:, None], torch.tensor([0.5, 1.0, 3.0])[:, None]
    finals = (SSMState(torch.ones(64, 3, 2), mean + deviation * torch.randn(64, 3, 200)),)
    moments = fit_noise(torch.zeros(1, 2, 3), finals, Ranks(), momentum=0.0)
    [drawn] = draw_noise(
        moments, map_tensors(torch.zeros_like, finals), [np.random.default_rng(row) for row in range(64)]
    )
    torch.testing.assert_close(drawn.ssm.mean((0, 2)), finals[0].ssm.mean((0, 2)), atol=0.1, rtol=0)
    torch.testing.assert_close(drawn.ssm.std((0, 2)), finals[0].ssm.std((0, 2)), atol=0, rtol=0.05)
    assert not drawn.conv.any()


@pytest.mark.parametrize("state", ["passed", "noise"])
def test_random_states_do_not_depend_on_how_the_batch_is_divided(corpus, tmp_path, state):
    flags = ["--data", corpus, "--initial-state", state, "--lr-schedule", "constant"]
    flags += ["--state-dropout", 0.5] if state == "passed" else []
    run(*flags, "--max-steps", 5, "--output-dir", tmp_path / "whole")
    run(*flags, "--max-steps", 5, "--output-dir", tmp_path / "pieces", "--micro-batch-size", 1)
    assert_alike(tmp_path / "pieces", tmp_path / "whole")
    for steps in (3, 5):
        run(*flags, "--max-steps", steps, "--output-dir", tmp_path / "resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def test_windows_train_as_one_long_row_does(corpus, tmp_path):
    flags = ["--data", corpus, "--max-steps", 4, "--document-resets", "--reset-schedule", "never"]
    run(*flags, "--output-dir", tmp_path / "row", "--seq-length", 36, "--eval-windows", 1)
    run(*flags, "--output-dir", tmp_path / "windows", "--bptt-windows", 3)
    assert_alike(tmp_path / "windows", tmp_path / "row")


def test_compiled_blocks_train_alike(corpus, tmp_path):
    flags = ["--data", corpus, "--max-steps", 3, "--holdout", 0]
    run(*flags, "--output-dir", tmp_path / "eager")
    run(*flags, "--output-dir", tmp_path / "compiled", "--compile")
    compiled, eager = (torch.tensor(updates(tmp_path / name, "loss", "grad_norm")) for name in ("compiled", "eager"))
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=0)


def test_the_originals_command_line(tmp_path):
    datasets = pytest.importorskip("datasets")
    torch.manual_seed(0)
    datasets.Dataset.from_dict({"input_ids": torch.randint(257, (60, 16)).tolist()}).save_to_disk(tmp_path / "rows")
    start = load_model("mamba-tiny", d_model=16, n_layer=2)
    config, weights = start.to_state_spaces()
    (tmp_path / "start").mkdir()
    (tmp_path / "start/config.json").write_text(json.dumps(config))
    torch.save(weights, tmp_path / "start/pytorch_model.bin")
    command = (
        f"--batch-size 2 --gradient-accumulate-every 3 --output-dir {tmp_path}/run --seed 1 --max-train-steps 8 "
        f"--warmup-steps 2 --learning-rate 1e-4 --model {tmp_path}/start --dataset {tmp_path}/rows --num-proc 2 "
        f"--lr-schedule constant --log-loss {tmp_path}/loss.txt --debug --delta_ratio 0.5"
    )
    assert "preset paper" in run_script("train/mamba_infinite.py", *command.split()).stdout
    expected = [(step, step * 6 * 16, rate) for step, rate in enumerate([0, 5e-5, 1e-4, 1e-4, 1e-4], 1)]
    assert updates(tmp_path / "run", "step", "tokens", "lr") == expected  # the rows' length is the window
    assert len((tmp_path / "loss.txt").read_text().split()) == 5
    tuned = load_model(tmp_path / "run")
    assert tuned.config.delta_ratio == 0.5
    assert (
        0 < max((new - old).abs().max() for new, old in zip(tuned.parameters(), start.parameters(), strict=True)) < 1e-3
    )


def test_a_model_whose_state_grows_is_refused(capsys):
    assert "needs a state of fixed size" in refusal(capsys, main, ["--model", "llama-tiny", "--dry-run"])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("mamba-130m", {"d_model": 48, "n_layer": 3, "d_state": 16}),
        ("mamba2-130m", {"hidden_size": 48, "num_hidden_layers": 3, "state_size": 128, "num_heads": 3}),
        ("hybrid-tiny --set layers=mamba", {"d_model": 48, "n_layer": 3, "layers": ("mamba",)}),
    ],
)
def test_size_flags_change_the_model_beside_them(model, expected, tmp_path):
    argv = f"--model {model} --d-model 48 --n-layer 3 --dry-run --output-dir {tmp_path}".split()
    config = make_recipe(MambaInfinite, argv).plan.model.config
    assert {key: getattr(config, key) for key in expected} == expected


def test_size_flags_that_do_not_fit_trained_weights_are_refused(tmp_path, capsys):
    load_model("mamba-tiny", d_model=16).save_pretrained(tmp_path)
    assert "but the config calls for" in refusal(
        capsys, main, ["--model", tmp_path, "--d-model", 32, "--preset", "demo"]
    )


def test_the_demo_under_torchrun(tmp_path):
    torchrun = Path(sys.executable).with_name("torchrun")
    command = [torchrun, ROOT / "train/mamba_infinite.py", "--max-steps", "3", "--eval-tokens", "512"]
    command += ["--eval-windows", "4", "--sample-tokens", "20", "--device", "cpu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    for words in ("preset demo", "Backend: cpu (native kernels)", "Sample:", "Held-out bits per byte: "):
        assert words in result.stdout
    folder = tmp_path / "runs/mamba_infinite-demo"
    assert {"loss.png", "loss_by_position.png", "run.json"} <= set(os.listdir(folder))  # noqa: PTH208
    assert json.loads((folder / "loss_by_position.json").read_text())[-1]["stop"] == 4 * 256
    assert read_metrics(folder)[0]["model_flops_per_s"] > 0


def test_without_a_compiler_or_the_optional_packages_it_warns_once_and_trains_alike(corpus, tmp_path):
    for package in ("datasets", "deepspeed", "wandb"):
        (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    flags = ["--data", corpus, "--max-steps", 3, "--device", "cpu", "--sample-tokens", 4]
    env = {"CXX": tmp_path / "no-compiler", "LONGZOO_CACHE": tmp_path / "cache", "PYTHONPATH": tmp_path}
    result = run_script("train/mamba_infinite.py", *TINY, *flags, "--output-dir", tmp_path / "slow", env=env)
    assert "Backend: reference" in result.stdout
    assert result.stderr.count("Warning") == 1
    assert "install g++" in result.stderr
    run(*flags, "--output-dir", tmp_path / "fast")
    assert_alike(tmp_path / "slow", tmp_path / "fast")


def test_with_document_resets_validation_reads_each_document_afresh(corpus, tmp_path):
    texts = ["a first document, longer than a window", "two", "and the third"]
    (tmp_path / "valid.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    flags = ["--valid-data", tmp_path / "valid.jsonl", "--eval-windows", 9, "--output-dir", tmp_path / "run"]
    run("--data", corpus, "--max-steps", 5, "--document-resets", *flags)
    model, ids = load_model(tmp_path / "run"), [torch.tensor([*text.encode(), 256]) for text in texts]
    logits = torch.cat([model(document[None]).logits[0] for document in ids])
    expected = torch.nn.functional.cross_entropy(logits[:-1], torch.cat(ids)[1:]).item()
    assert read_metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(expected, rel=2e-6)


def test_long_pre_tokenized_rows_are_read_whole_in_windows_that_fit(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(f"{json.dumps({'input_ids': [7] * 16384})}\n" * 3)
    flags = ["--preset", "paper", "--model", "mamba-tiny", "--tokenizer", "bytes", "--data", str(rows)]
    shapes = [make_recipe(MambaInfinite, flags + more).settings for more in ([], ["--seq-length", "8192"])]
    assert [(s.seq_length, s.bptt_windows) for s in shapes] == [(4096, 4), (8192, 1)]
