"""Config files, budgets, schedules and branches."""

import json
import shutil
import subprocess

import pytest
from launch import ROOT, read_metrics, settings_of, updates
from probe_recipe import Probe, run
from run_checks import assert_identical, refusal

from longzoo.train.lm import LanguageModelling, main
from longzoo.train.trainer import train
from longzoo.train.trainer.optimizers import scheduled_rate
from longzoo.train.trainer.starting_model import plan_start

FILES = {
    "a.yaml": "learning-rate: 1e-2\nmax_steps: 1.0e+2\ndata: a b\ndocument_resets: yes\nlora_targets: []\n"
    "set:\n  layers: [mamba, window]\n  norm_epsilon: 1e-6\n  mixers: {window: {size: 8}}\n",
    "a.TOML": 'learning_rate = 0.01\nmax-steps = 100\ndata = ["a b"]\ndocument_resets = true\n'
    'set = ["layers=mamba,window", "norm_epsilon=1e-6", "mixers.window.size=8"]\n',
    "a.json": '{"learning_rate": 0.01, "max_steps": 100, "data": ["a b"], "document-resets": true, "set": '
    '{"layers": ["mamba", "window"], "norm_epsilon": 1e-6, "mixers.window.size": 8}}',
}


@pytest.mark.parametrize("name", FILES)
def test_a_config_file_is_its_flags_and_flags_win(tmp_path, name):
    (file := tmp_path / name).write_text(FILES[name].replace("\n", "\r\n"), encoding="utf-8-sig")
    s = settings_of(LanguageModelling, ["--config", file])
    assert (s.learning_rate, s.max_steps, s.data, s.document_resets) == (0.01, 100, ("a b",), True)
    flags = ["--max-tokens", "2e3", "--no-document-resets", "--set", "mixers.window.size=4"]
    s = settings_of(LanguageModelling, ["--config", file, *flags])
    assert (s.learning_rate, s.max_steps, s.max_tokens, s.document_resets) == (0.01, None, 2000, False)
    config = plan_start(s).model.config
    assert (config.layers, config.norm_epsilon, config.mixers) == (("mamba", "window"), 1e-6, {"window": {"size": 4}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: 1", "no setting 'learning_rat'; did you mean learning-rate?"),
        ("seed: 1\n  seq_length: [", "line 2"),
        ("- a", "must map"),
        ("seq_length: long", "--seq-length"),
        ("max_steps: 1\nmax_tokens: 9", "give one of the two"),
        ("data: {a: 1}", "not a mapping"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
    ],
)
def test_a_mistake_in_a_config_names_the_file(tmp_path, capsys, text, message):
    (file := tmp_path / "a.yml").write_text(text)
    said = refusal(capsys, main, ["--config", file, "--dry-run"])
    assert message in said and "a.yml" in said


def test_a_flag_may_switch_off_what_a_config_sets_up(tmp_path, capsys):
    (file := tmp_path / "a.yaml").write_text("lr_schedule: wsd\ndecay_steps: 3")
    assert settings_of(LanguageModelling, ["--config", file, "--lr-schedule", "cosine"]).lr_schedule == "cosine"
    assert "without --lr-schedule wsd" in refusal(capsys, main, ["--decay-steps", 3])


def test_wsd_warms_up_holds_and_decays():
    rates = [scheduled_rate(step, 10, 1.0, 2, "wsd", 0.0, 4) for step in range(1, 11)]
    assert rates == [0, 0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert scheduled_rate(10, 10, 1.0, 2, "wsd", 0.0, 0) == 1


@pytest.fixture(scope="module")
def trunk(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trunk")
    schedule = ["--lr-schedule", "wsd", "--decay-steps", 0, "--reset-schedule", "never", "--optimizer", "muon"]
    saving = ["--save-every", 3, "--keep-checkpoints", 0, "--log-loss", folder / "losses.txt"]
    run("--data", corpus, "--max-tokens", 5 * 48 + 1, *schedule, *saving, "--output-dir", folder)
    return folder


def from_file(*flags):
    """With none of the probe's own flags."""
    train(Probe, list(map(str, flags)))


def test_a_budget_is_rounded_up_and_the_code_is_recorded(trunk):
    assert updates(trunk, "step", "tokens")[-1] == (6, 288)
    record = json.loads((trunk / "run.json").read_text())
    assert {"longzoo", "python", "torch", "transformers"} <= record["versions"].keys()
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    assert (record["git_commit"] or "").removesuffix("-dirty") == (head if (ROOT / ".git").exists() else "")


def test_a_run_json_repeats_its_run_and_leaves_it_alone(trunk, tmp_path):
    before = (trunk / "losses.txt").stat().st_mtime_ns
    from_file("--config", trunk / "run.json", "--output-dir", tmp_path)
    assert_identical(tmp_path, trunk)
    assert (trunk / "losses.txt").stat().st_mtime_ns == before


@pytest.mark.parametrize("step", [3, 6])
def test_an_unchanged_branch_is_its_trunk(trunk, tmp_path, step):
    from_file("--branch-from", trunk / f"checkpoints/step-{step:08d}", "--output-dir", tmp_path)
    assert_identical(tmp_path, trunk)


def test_a_cooldown_equals_the_run_that_planned_it_and_outlives_its_trunk(trunk, tmp_path):
    shutil.copytree(trunk / "checkpoints/step-00000003", moved := tmp_path / "kept")
    cooldown = ["--decay-steps", 3, "--max-steps", 7]
    from_file("--config", trunk, *cooldown, "--output-dir", tmp_path / "planned")
    branch = ["--branch-from", moved, *cooldown, "--output-dir", tmp_path / "branch"]
    with pytest.raises(SystemExit, match="0"):
        from_file(*branch, "--signal-at", 4, 0, 2)
    shutil.rmtree(moved)
    from_file(*branch)
    assert updates(tmp_path / "branch", "step", "loss", "lr") == updates(tmp_path / "planned", "step", "loss", "lr")[3:]


def test_a_branch_leaves_behind_what_no_longer_fits(trunk, tmp_path, capsys):
    changes = ["--optimizer", "adamw", "--global-batch-size", 2, "--set", "delta_ratio=0.5"]
    from_file("--branch-from", trunk, *changes, "--max-tokens", 288 + 48, "--output-dir", tmp_path)
    said = capsys.readouterr().out
    assert "optimiser differs" in said and "each row starts from zero" in said
    assert updates(tmp_path, "step", "tokens")[-2:] == [(7, 312), (8, 336)]
    assert read_metrics(tmp_path)[-1]["eval_loss"] < updates(trunk, "loss")[0][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--d-model", 32], "cannot change the model's shapes"),
        (["--lora-rank", 2], "cannot change --lora-rank"),
        (["--decay-steps", 2], "give --max-steps above 6"),
        (["--branch-from", "."], "is not a checkpoint"),
    ],
)
def test_a_branch_that_cannot_be_is_refused(trunk, tmp_path, capsys, flags, message):
    assert message in refusal(capsys, from_file, "--branch-from", trunk, "--output-dir", tmp_path, *flags)


def test_a_branch_never_lands_on_its_trunk_or_in_another_script(trunk, capsys):
    assert "of its own" in refusal(capsys, from_file, "--branch-from", trunk, "--output-dir", trunk)
    assert "use that script" in refusal(capsys, main, ["--branch-from", trunk])


def test_a_profile_changes_nothing_and_names_the_kernels(trunk, tmp_path, capsys):
    from_file("--config", trunk, "--profile", "--plot-format", "svg", "--output-dir", tmp_path)
    assert_identical(tmp_path, trunk)
    assert "ms per update" in capsys.readouterr().out
    assert any(
        "longzoo_mamba" in event["name"] for event in json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    )
    assert "loss (nats per token)" in (tmp_path / "loss.svg").read_text()
    assert (tmp_path / "loss.csv").read_text().count("training") == 6


def test_a_dry_run_describes_the_model_that_is_used(capsys):
    from_file("--dry-run", "--model", "hybrid-tiny", "--set", "d_model=64", "--max-tokens", "1e6", "--lora-rank", 2)
    said = capsys.readouterr().out
    assert "  d_model: 64" in said and "--d-model" not in said and "are trained" in said
    assert "Updates: 123\n" in said
