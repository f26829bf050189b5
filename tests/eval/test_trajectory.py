import csv
import json
import shutil
import time

import pytest
import torch
from corpora import write_chunks, write_jsonl
from launch import Job, read_metrics
from run_checks import refusal

from longzoo.eval import trajectory
from longzoo.eval.harness import run_tasks
from longzoo.train import amber
from longzoo.utils.errors import UserError
from longzoo.utils.inference import open_model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    data = write_chunks(tmp_path_factory.mktemp("amber"), [8, 5, 8])
    tiny = ["--preset", "demo", "--model", "llama-tiny", "--seq-length", "16", "--global-batch-size", "4"]
    amber.main([*tiny, "--warmup-steps", "1", "--data", str(data), "--output-dir", str(data / "run")])
    return data / "run"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def score(run, *flags):
    trajectory.main(list(map(str, ["--workdir", run, *flags])))
    return table(run)


def table(run):
    return list(csv.DictReader((run / "trajectory.csv").read_text().splitlines()))


def test_scores_are_those_of_training_and_are_kept(run, monkeypatch):
    rows = score(run)
    assert [(row["chunk"], row["step"], row["tokens"]) for row in rows] == [
        ("0", "2", "128"), ("1", "4", "208"), ("2", "6", "336")
    ]  # fmt: skip
    for row, line in zip(rows, (line for line in read_metrics(run) if "eval_loss" in line), strict=True):
        for key in ("loss", "loss/web", "loss/code", "bits_per_byte"):
            assert float(row[key]) == pytest.approx(line[f"eval_{key}"], rel=1e-5)
    assert (run / "trajectory.png").read_bytes().startswith(b"\x89PNG")
    calls, real = [], trajectory.held_out_scores
    monkeypatch.setattr(trajectory, "held_out_scores", lambda *args: calls.append(1) or real(*args))
    (run / "ckpt_1" / "eval_loss.json").write_text("running")
    assert score(run) == rows and len(calls) == 1
    assert score(run, "--eval-tokens", 32)[0]["scored_tokens"] == "32" and len(calls) == 4


def test_scores_in_int8_are_not_taken_from_those_in_float32(run):
    wide, narrow = (float(score(run, "--dtype", dtype)[-1]["loss"]) for dtype in ("float32", "int8"))
    assert 0 < abs(narrow - wide) < 0.01


def test_unfinished_checkpoints_are_passed_over_and_damaged_ones_reported(run, capsys):
    (run / "ckpt_best").mkdir()
    shutil.copytree(run / "ckpt_2", run / ".ckpt_3.partial")
    (shutil.copytree(run / "ckpt_2", run / "ckpt_4") / "chunk.json").unlink()
    weights = run / "ckpt_2" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    weights = run / "ckpt_0" / "model.safetensors"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert "1 of 2 checkpoints were not scored" in refusal(capsys, score, run)
    assert [row["chunk"] for row in table(run)] == ["1"]


def test_a_killed_watcher_carries_on_and_stops_with_the_run(run, tmp_path, monkeypatch):
    late = ["ckpt_2", "metrics.jsonl"]
    for name in late:
        (run / name).rename(tmp_path / name)
    job = Job("eval/trajectory.py", "--workdir", run, "--watch")
    while job.running() and not (run / "ckpt_0" / "eval_loss.json").exists():
        time.sleep(0.01)
    assert job.kill().returncode == -9
    written = (run / "ckpt_0" / "eval_loss.json").stat().st_mtime_ns

    class TrainingGoesOn:
        def sleep(self, seconds):
            name = late.pop(0)
            (tmp_path / name).rename(run / name)

    monkeypatch.setattr(trajectory, "time", TrainingGoesOn())
    assert [row["chunk"] for row in score(run, "--watch")] == ["0", "1", "2"] and not late
    assert (run / "ckpt_0" / "eval_loss.json").stat().st_mtime_ns == written


def test_checkpoints_are_scored_by_a_harness_task(run, tmp_path):
    pytest.importorskip("lm_eval")
    questions = [{"q": "ab" * n, "choices": ["abcd", "zzzz"], "answer": int(n == 3)} for n in (1, 2, 3)]
    data = {"data_files": {"test": str(write_jsonl(tmp_path / "q.jsonl", questions))}, "cache_dir": str(tmp_path / "c")}
    task = {"task": "pick", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    task["metric_list"] = [{"metric": "acc"}, {"metric": "brier_score", "aggregation": "brier_score"}]
    (tmp_path / "pick.yaml").write_text(json.dumps(task))
    rows = score(run, "--tasks", f"{tmp_path / 'pick.yaml'}:1")
    model, tokenizer = open_model(str(run / "ckpt_0"))
    expected = run_tasks(model, tokenizer, [str(tmp_path / "pick.yaml")], num_fewshot=1)["pick"]
    assert float(rows[0]["brier_score/pick"]) == pytest.approx(expected["brier_score"])
    assert float(rows[2]["acc/pick"]) == pytest.approx(2 / 3)
    assert (run / "trajectory_acc.png").is_file() and (run / "ckpt_2" / "eval_pick.json").is_file()


def test_the_batch_is_halved_until_it_fits_but_not_for_ever():
    def run(most, batch_size):
        if batch_size > most:
            raise torch.OutOfMemoryError
        return batch_size

    assert trajectory.with_smaller_batches(lambda size: run(5, size), 32) == 4
    with pytest.raises(UserError, match="--batch-size 1"):
        trajectory.with_smaller_batches(lambda size: run(0, size), 32)


def test_mistakes_end_in_one_line(run, tmp_path, capsys):
    assert "is not a folder" in refusal(capsys, score, tmp_path / "missing")
    assert "no finished checkpoint" in refusal(capsys, score, tmp_path)
    assert "--poll-seconds must be above 0" in refusal(capsys, score, run, "--poll-seconds", 0)
    (run / "run.json").unlink()
    assert "give --valid-data or --tasks" in refusal(capsys, score, run)
