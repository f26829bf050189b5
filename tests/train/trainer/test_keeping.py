"""What a run must leave alone, and what it must say."""

import contextlib
import json
import shutil
import signal
import tracemalloc
from unittest import mock

import pytest
from launch import read_metrics, run_script, updates
from probe_recipe import TINY, Probe, as_argument, run
from run_checks import PROBE, refusal

from longzoo import load_model
from longzoo.files import LEDGER
from longzoo.models.base import IGNORE
from longzoo.train import mamba_infinite
from longzoo.train.trainer import TrainSettings, tracking
from longzoo.utils.metrics import read_series
from longzoo.utils.tokenizer import load_tokenizer


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def flags(corpus, folder):
    return ["--data", corpus, "--save-every", 2, "--max-steps", 4, "--output-dir", folder]


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.json", "run.json", "loss.png", "loss_by_position.json"])
def test_a_users_file_stops_a_run_before_it_trains(flags, folder, capsys, name):
    (folder / name).write_text("mine")
    assert name in refusal(capsys, mamba_infinite.main, [*map(str, TINY + flags)])
    assert (folder / name).read_text() == "mine"
    assert not updates(folder)


def test_files_put_in_a_run_folder_outlive_its_resume(flags, folder):
    run(*flags)
    mine = [folder / "vocab.txt", folder / "checkpoints/step-00000002/notes.txt"]
    for file in mine:
        file.write_text("mine")
    run(*flags, "--max-steps", 10)
    assert [file.read_text() for file in mine] == ["mine", "mine"]
    assert not (folder / "checkpoints/step-00000004").exists()


def test_a_folder_copied_without_its_ledger_resumes(flags, folder, tmp_path):
    flags += ["--log-loss", tmp_path / "losses.txt"]
    run(*flags)
    for home in (folder, tmp_path):
        (home / LEDGER).unlink()
    run(*flags, "--max-steps", 6)
    assert [(float(line),) for line in (tmp_path / "losses.txt").read_text().split()] == updates(folder, "loss")
    assert len(updates(folder)) == 6


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "metrics.jsonl"])
def test_the_loss_file_replaces_nothing_else(flags, folder, capsys, name):
    run(*flags)
    (folder / "notes.txt").write_text("1.5\n")
    before = (folder / name).read_bytes()
    assert name in refusal(capsys, run, *flags, "--log-loss", folder / name)
    assert (folder / name).read_bytes() == before


def test_the_loss_file_is_none_of_a_new_runs_files_nor_what_took_its_place(flags, folder, corpus, tmp_path, capsys):
    assert "--log-loss" in refusal(capsys, run, *flags, "--log-loss", folder / "config.json")
    run(*flags, "--log-loss", file := tmp_path / "losses.txt")
    shutil.copy(corpus, file)
    assert "--log-loss" in refusal(capsys, run, *flags)
    assert file.read_bytes() == corpus.read_bytes()


def test_an_older_run_that_trained_on_its_validation_data_resumes(flags, folder, corpus, tmp_path):
    flags += ["--data", shutil.copy(corpus, tmp_path / "twice.jsonl"), "--valid-data", tmp_path / "twice.jsonl"]
    with mock.patch.dict(Probe.presets["demo"], split_rule="end-with-repeats"):
        run(*flags)
    record = json.loads((folder / "run.json").read_text())
    del record["settings"]["split_rule"]
    (folder / "run.json").write_text(json.dumps(record | {"format": 1}))
    (folder / LEDGER).unlink()
    run(*flags, "--max-steps", 6)
    assert len(updates(folder)) == 6


def test_an_unfinished_run_lends_its_tokenizer(flags, folder):
    run(*flags)
    expected = load_tokenizer(folder).fingerprint
    for file in (*folder.glob("tokenizer*"), folder / "model.safetensors", folder / "config.json"):
        file.unlink()
    assert load_tokenizer(folder).fingerprint == expected


@pytest.mark.parametrize(("lost", "steps"), [("", 4), ("", 9), ("step-00000004", 3)])
def test_a_finished_model_outlives_its_checkpoints(flags, folder, capsys, lost, steps):
    run(*flags)
    weights = (folder / "model.safetensors").read_bytes()
    shutil.rmtree(folder / "checkpoints" / lost)
    assert "finished model" in refusal(capsys, run, *flags, "--max-steps", steps)
    assert (folder / "model.safetensors").read_bytes() == weights
    assert len(updates(folder)) == 4


def test_saving_a_model_deletes_no_stray_tokenizer_file(flags, folder, tmp_path):
    run(*flags)
    (tmp_path / "vocab.txt").write_text("mine")
    for _ in range(2):
        load_model(folder).save_pretrained(tmp_path)
    assert (tmp_path / "vocab.txt").read_text() == "mine"


def test_ctrl_c_saves_and_exits_as_sigterm_does(flags, folder):
    result = run_script(PROBE, as_argument([*flags, "--save-every", 0, "--signal-at", 3, 0, signal.SIGINT.value]))
    assert "Stopped by a signal after step 3" in result.stdout
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-00000003"]


def test_an_update_without_targets_is_reported(flags, folder, capsys, monkeypatch):
    def batch(self, step, rows, whole=Probe.batch):
        found = whole(self, step, rows)
        if step == 2:
            object.__setattr__(found, "targets", found.targets.clone().fill_(IGNORE))
        return found

    monkeypatch.setattr(Probe, "batch", batch)
    run(*flags)
    assert [loss is None for (loss,) in updates(folder, "loss")] == [False, True, False, False]
    assert "step 2 has no targets" in capsys.readouterr().out


def test_a_config_with_infinity_is_valid_json_and_resumes(flags, folder):
    flags += ["--model-type", "mamba2", "--set", "time_step_limit=[0.001,Infinity]"]
    for steps in (2, 4):
        run(*flags, "--max-steps", steps)
    for file in folder.rglob("*.json"):
        json.loads(file.read_text(), parse_constant=pytest.fail)
    assert load_model(folder).config.time_step_limit == (0.001, float("inf"))


def test_resuming_and_plotting_hold_few_of_many_lines(folder):
    lines = (json.dumps({"step": step, "loss": 1 / step}) + "\n" for step in range(1, 200_001))
    (folder / "metrics.jsonl").write_text("".join(lines) + '{"step": 2')
    tracker = tracking.Tracker(TrainSettings(output_dir=folder))
    tracker.start({"total_steps": 200_000}, 199_999)  # for the imports
    tracemalloc.start()
    tracker.start({"total_steps": 200_000}, 199_990)
    steps, losses = read_series(folder, "loss", most=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    tracker.close()
    assert peak < 1e6
    assert (len(steps), steps[-1], losses) == (100, 199_990, [1 / step for step in steps])
    assert [line["step"] for line in read_metrics(folder)] == list(range(1, 199_991))


@pytest.mark.parametrize(
    ("trouble", "code", "preempted"),
    [([], 0, False), (["--poison", 2, "--max-bad-steps", 1], 1, False), (["--signal-at", 2, 0, 15], 1, True)],
)
def test_wandb_hears_how_the_run_ended(flags, monkeypatch, trouble, code, preempted):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setattr(wandb, "init", lambda **_: record)
    record = mock.create_autospec(wandb.Run, instance=True)
    with contextlib.suppress(SystemExit):
        run(*flags, "--wandb", "p", *trouble)
    record.finish.assert_called_once_with(exit_code=code)
    assert record.mark_preempting.called == preempted
