"""Settings, run folders, validation and tracking."""

import json
import math
import sys
import time

import pytest
import torch
from launch import read_metrics, run_script, settings_of, updates
from probe_recipe import as_argument, run
from run_checks import PROBE, assert_identical, refusal

from longzoo import fit, load_model
from longzoo.eval.scoring.held_out import tile
from longzoo.train.mamba_infinite import MambaInfinite, main
from longzoo.train.trainer.lanes import Lanes
from longzoo.utils.data import DataSettings, load_corpus
from longzoo.utils.errors import UserError
from longzoo.utils.ranks import Ranks
from longzoo.utils.tokenizer import load_tokenizer


def resolve(command, ranks=1):
    return settings_of(MambaInfinite, [*command.split(), "--dry-run"], ranks)  # which opens no data


@pytest.mark.parametrize(
    ("command", "ranks", "shape"),
    [
        ("", 1, (16, 16, 1)),
        ("", 2, (16, 8, 1)),
        ("--global-batch-size 6", 1, (6, 6, 1)),
        ("--global-batch-size 40", 1, (40, 10, 4)),
        ("--global-batch-size 8 --gradient-accumulate-every 2", 2, (8, 2, 2)),
        ("--batch-size 3 --gradient_accumulate_every 2", 2, (12, 3, 2)),
        ("--model mamba-130m", 8, (64, 1, 8)),
        ("--preset paper --model mamba-tiny --global-batch-size 4", 2, (4, 1, 2)),
    ],
)
def test_batch_shape(command, ranks, shape, tmp_path):
    settings = resolve(f"{command} --output-dir {tmp_path}", ranks)
    assert (settings.global_batch_size, settings.micro_batch_size, settings.accumulation_steps) == shape


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--global-batch-size 5", "--global-batch-size 5 does not divide among 2 ranks"),
        ("--global-batch-size 8 --batch-size 3", r"\(--batch-size\) 3 does not divide the 4 rows"),
        ("--global-batch-size 8 --batch-size 2 --accumulation-steps 4", "leave one of them out"),
        ("--max-steps 0", "--max-steps must be at least 1"),
        ("--learning-rate nan", "--learning-rate must be at least 0"),
        ("--delta_ratio 0", "--delta-ratio must be above 0"),
        ("--offload", "--offload needs --strategy"),
        ("--preset huge", "--preset.*huge.*demo.*paper"),
    ],
)
def test_bad_settings_name_the_flag(command, message, tmp_path):
    with pytest.raises(UserError, match=message):
        resolve(f"{command} --output-dir {tmp_path}", 2)


def test_naming_a_model_implies_the_paper_preset():
    assert str(resolve("").folder) == "runs/mamba_infinite-demo"
    assert (resolve("--model mamba-tiny").preset, resolve("--model mamba-tiny").learning_rate) == ("paper", 2e-5)
    assert resolve("--model mamba-tiny --preset demo").preset == "demo"


def test_only_the_same_run_resumes(corpus, tmp_path, capsys):
    flags = ["--data", corpus, "--output-dir", tmp_path / "run", "--max-steps", 3]
    run(*flags)
    before = (tmp_path / "run/metrics.jsonl").read_text()
    message = refusal(capsys, run, *flags, "--seed", 1, "--global-batch-size", 2)
    assert "--global-batch-size was 4, now 2; --seed was 42, now 1" in message
    assert "cannot go below" in refusal(capsys, run, *flags, "--max-steps", 2)
    copy = tmp_path / "moved.jsonl"
    copy.write_text(corpus.read_text().replace("times", "tines", 1))
    assert "the training data has changed" in refusal(capsys, run, *flags[2:], "--data", copy)
    assert (tmp_path / "run/metrics.jsonl").read_text() == before
    copy.write_text(corpus.read_text())
    run(*flags[2:], "--data", copy, "--max-steps", 5, "--micro-batch-size", 2)
    assert updates(tmp_path / "run", "step", "tokens") == [(step, step * 4 * 12) for step in range(1, 6)]
    assert resolve(f"--batch-size 8 --output-dir {tmp_path / 'run'}", 2).global_batch_size == 4  # it keeps its own


def test_running_out_of_data_is_reported(corpus, tmp_path, capsys):
    flags = ["--data", corpus, "--output-dir", tmp_path, "--epochs", 1, "--max-steps", 50]
    assert "too short for one update" in refusal(capsys, run, *flags, "--seq-length", 10**5)
    run(*flags, "--seq-length", 500)
    assert f"the data runs out after {len(updates(tmp_path))} of the 50 steps" in capsys.readouterr().out


@pytest.mark.parametrize("row_length", [1, 7, 64, 10**6])
def test_validation_rows_score_each_token_once(corpus, row_length):
    tokens = load_corpus(DataSettings(data=(str(corpus),)), load_tokenizer("bytes")).part(5, 134)
    rows = tile(tokens, row_length)
    assert [at for row in rows for at in range(row.start + row.scored_from, row.stop)] == list(range(1, 129))
    assert len({len(row) for row in rows}) == 1


@pytest.mark.parametrize(("count", "size", "ranks"), [(1, 4, 3), (7, 2, 2), (8, 2, 2), (5, 8, 2)])
def test_ranks_are_dealt_each_item_once_in_equal_calls(count, size, ranks):
    hands = [list(Ranks(rank, ranks).deal(count, size)) for rank in range(ranks)]
    assert len({tuple(map(len, hand)) for hand in hands}) == 1
    assert sorted(item for hand in hands for batch in hand for item in batch if item is not None) == list(range(count))


def test_validation_equals_one_pass_over_the_text(corpus, tmp_path):
    text = "Held-out text, longer than a window: é.\n"
    (tmp_path / "valid.txt").write_text(text)
    flags = ["--valid-data", tmp_path / "valid.txt", "--eval-windows", 9, "--output-dir", tmp_path / "run"]
    run("--data", corpus, "--max-steps", 3, *flags)
    ids = torch.tensor([*text.encode(), 256])
    nats = torch.nn.functional.cross_entropy(
        load_model(tmp_path / "run")(ids[None, :-1]).logits[0], ids[1:], reduction="none"
    )
    expected = {"eval_loss": nats.mean().item(), "eval_bits_per_byte": nats[:-1].mean().item() / math.log(2)}
    assert read_metrics(tmp_path / "run")[-1] == pytest.approx({"step": 3, "eval_tokens": len(nats), **expected}, 1e-5)


def test_threads_are_divided_among_local_ranks(monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr("longzoo.utils.ranks.cpu_count", lambda: 16)  # a container's quota
    for name, value in {"RANK": "1", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    Ranks.detect().claim_device("cpu")
    assert asked == [4]


def test_a_dry_run_writes_nothing(tmp_path, capsys):
    main(["--preset", "paper", "--dry-run", "--output-dir", str(tmp_path / "run")])
    said = capsys.readouterr().out
    assert "2,768,345,600 parameters" in said
    assert f"8,192 per update, {400 * 8192:,} in all" in said
    assert f"optimiser state: {8 * 2_768_345_600 / 2**30:.2f} GiB" in said
    assert not (tmp_path / "run").exists()


def test_a_budget_in_flops_is_rounded_up_to_whole_updates_and_may_be_raised(tmp_path):
    options = dict(task="parity", set=["d_model=32", "n_layer=1"], seq_length=8, global_batch_size=2, eval_tokens=8)
    first = fit(max_flops=1, output_dir=tmp_path, **options)
    per_update = 16 * first.model.flops_per_token(8)
    for budget, steps in ((3, 3), (4.2, 5)):
        fit(max_flops=budget * per_update, output_dir=tmp_path)
        assert len(updates(tmp_path)) == steps
    assert fit(output_dir=tmp_path).metrics[-1]["step"] == 5
    assert fit(max_steps=6, output_dir=tmp_path).metrics[-1]["step"] == 6
    with pytest.raises(UserError, match="--max-tokens and --max-flops set the same thing"):
        fit(max_flops=1e9, max_tokens=9, output_dir=tmp_path)


def test_the_final_test_of_a_task_has_other_rows_which_no_seed_changes(tmp_path):
    load_model("hybrid-tiny", d_model=32, n_layer=1).save_pretrained(tmp_path / "start")
    options = dict(task="induction", seq_length=8, max_steps=2, eval_every=1, learning_rate=0, final_test=True)
    runs = [fit(tmp_path / "start", seed=seed, output_dir=tmp_path / str(seed), **options).metrics for seed in (0, 1)]
    assert ["test_loss" in line for line in runs[0] if "eval_loss" in line] == [False, False, True]
    first, second = (lines[-1] for lines in runs)
    assert first["test_loss"] == second["test_loss"] != first["eval_loss"] != second["eval_loss"]


def test_wandb_offline_receives_the_metrics(corpus, tmp_path):
    pytest.importorskip("wandb")
    homes = {f"WANDB_{kind}_DIR": tmp_path / "home" for kind in ("CONFIG", "CACHE", "DATA")}
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **homes}
    flags = ["--data", corpus, "--max-steps", 3, "--output-dir", tmp_path / "run", "--wandb", "a-project"]
    result = run_script(PROBE, as_argument(flags), env=env)
    assert "failed" not in result.stderr
    [log] = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    assert b"a-project" in log.read_bytes()
    assert all(json.dumps(loss).encode() in log.read_bytes() for (loss,) in updates(tmp_path / "run", "loss"))

    result = run_script(PROBE, as_argument([*flags, "--max-steps", 5, "--wandb", "not/a:name"]), env=env)
    assert "Weights & Biases failed" in result.stderr
    assert len(updates(tmp_path / "run")) == 5


@pytest.mark.parametrize(
    ("package", "flags"),
    [("wandb", ["--wandb", "p"]), ("tensorboard", ["--tensorboard"]), ("deepspeed", ["--strategy", "deepspeed"])],
)
def test_a_missing_extra_is_named(corpus, tmp_path, capsys, monkeypatch, package, flags):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"'.[{package}]'" in refusal(capsys, run, "--data", corpus, "--output-dir", tmp_path, *flags)


def test_batches_are_made_ahead_once_each_and_never_past_a_milestone(corpus, tmp_path, monkeypatch):
    made, batch = [], Lanes.batch
    monkeypatch.setattr(Lanes, "workers", lambda self, device: 2)
    monkeypatch.setattr(Lanes, "milestone", lambda self, step: step == 3)
    monkeypatch.setattr(Lanes, "batch", lambda self, step, rows: made.append(step) or batch(self, step, rows))

    def wait_for_the_threads(self, step, *_):
        while len(made) < (expected := 3 if step <= 3 else 5):
            time.sleep(0.01)
        assert sorted(made) == list(range(1, expected + 1))
        return {}

    monkeypatch.setattr(Lanes, "after_update", wait_for_the_threads)
    options = dict(seq_length=8, global_batch_size=2, max_steps=5, warmup_steps=0, sample_tokens=0, eval_tokens=8)
    ahead = fit("mamba-tiny", corpus, output_dir=tmp_path / "ahead", **options)
    monkeypatch.undo()
    assert_identical(ahead.folder, fit("mamba-tiny", corpus, output_dir=tmp_path / "in line", **options).folder)
