import json
import shlex

import numpy as np
import pytest
import torch
from filelock import FileLock

from longzoo import load_model
from longzoo.tools import reproduce
from longzoo.tools.experiments.findings import is_lower, line_over_seeds
from longzoo.tools.experiments.lab import Experiment, Figure, Findings, Lab, Table
from longzoo.train import mamba_infinite
from longzoo.utils.errors import UserError

TINY = {"d_model": 8, "n_layer": 1, "seq_length": 16, "global_batch_size": 2, "eval_tokens": 64, "eval_windows": 1}
TINY |= {"sample_tokens": 0, "save_every": 2, "device": "cpu"}


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "my text.txt"
    path.write_bytes(np.random.default_rng(0).integers(97, 123, 20_000, dtype=np.uint8).tobytes())
    return path


def new_lab(text, name="lab"):
    return Lab(text.parent / name, [str(text)], smoke=True)


def test_a_stage_runs_again_only_when_something_that_it_depends_on_changes(text):
    calls = []

    def last_step(run, offset):
        calls.append(offset)
        return run.curve("loss")[0][-1] + offset

    def recipe(steps, offset):
        lab = new_lab(text)
        return lab.measure("last", last_step, lab.train("a", "mamba_infinite", max_steps=steps, **TINY), offset)

    assert recipe(2, 10) == 12
    saved = (text.parent / "lab/a/model.safetensors").stat().st_mtime_ns
    assert [recipe(2, 10), recipe(2, 20)] == [12, 22]
    assert (text.parent / "lab/a/model.safetensors").stat().st_mtime_ns == saved
    assert recipe(3, 20) == 23
    assert calls == [10, 20, 20]


def test_changed_data_is_not_served_from_the_cache(text):
    def size(lab):
        return sum(map(len, lab.corpora))

    def recipe():
        lab = new_lab(text)
        return lab.measure("size", size, lab)

    first = recipe()
    text.write_bytes(text.read_bytes() + b"more")
    assert recipe() == first + 4


def test_interrupted_training_resumes_and_its_recorded_command_gives_the_same_model(text, monkeypatch):
    batch, steps = mamba_infinite.MambaInfinite.batch, []

    def interrupt_once(self, step, rows):
        steps.append(step)
        if steps == [1, 2, 3]:
            raise KeyboardInterrupt
        return batch(self, step, rows)

    monkeypatch.setattr(mamba_infinite.MambaInfinite, "batch", interrupt_once)
    with pytest.raises(SystemExit):
        new_lab(text).train("a", "mamba_infinite", max_steps=4, **TINY)
    stopped = json.loads((text.parent / "lab/stages/a.json").read_text())
    lab = new_lab(text)
    run = lab.train("a", "mamba_infinite", max_steps=4, **TINY)
    assert steps == [1, 2, 3, 3, 4]
    assert run.cpu_seconds > stopped["cpu_seconds"] > 0 and lab.costs["a"].complete

    mamba_infinite.main([*shlex.split(lab.costs["a"].command)[2:-1], str(text.parent / "by hand")])
    torch.testing.assert_close(load_model(run).state_dict(), load_model(text.parent / "by hand").state_dict())


def test_a_killed_stage_runs_again_and_its_time_is_marked_as_a_lower_bound(text):
    new_lab(text).measure("sum", max, 1, 2)
    path = text.parent / "lab/stages/sum.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "running", "result": 0}))
    lab = new_lab(text)
    assert lab.measure("sum", max, 1, 2) == 2
    assert not lab.costs["sum"].complete
    path.write_text("{")
    with pytest.raises(UserError, match=r"sum\.json is damaged"):
        new_lab(text).measure("sum", max, 1, 2)


def test_the_report_sets_published_figures_beside_ours_and_keeps_their_marks(text, monkeypatch):
    def run(lab):
        return Findings(
            claim="Two is more.",
            verdict="did not hold",
            reason="It was not.",
            figures=[Figure("loss", "1.45", str(lab.measure("most", max, 2, 3)), "second-hand"), Figure("n", "7", "8")],
            tables=[Table("Sizes", ["name", "MB"], [["a", 1234.5]])],
            plots=[lab.plot("my curve", {"a": ([1, 2], [3, 4])}, xlabel="x", ylabel="y")],
        )

    monkeypatch.setattr(reproduce, "load_experiment", lambda name: Experiment("Title", run))
    reproduce.main(["any", "--data", str(text), "--output-dir", str(text.parent / "out")])
    report = " ".join((text.parent / "out/report.md").read_text().split())
    for part in (
        "Two is more.",
        "did not hold",
        "| loss | 1.45 † | 3 |",
        "| n | 7 | 8 |",
        "† second-hand",
        "| a | 1,234 |",
    ):
        assert part in report
    assert "](my%20curve.png)" in report and (text.parent / "out/my curve.png").exists()
    assert "core-minutes" in report and "builtins.max" in report and "unconfirmed" not in report


def test_a_comparison_is_decided_only_where_the_seeds_do_not_overlap():
    assert [is_lower([1, 2, 3], theirs) for theirs in ([4, 5, 6], [2.5, 9, 9], [0, 0, 0])] == [
        "held", "inconclusive", "did not hold"
    ]  # fmt: skip
    line = line_over_seeds({8: [0.1, 0.2, 0.6], 2: [0.5]}, 100)
    assert list(line.x) == [2, 8] and line.y == pytest.approx((50, 30))
    assert line.error == (None, pytest.approx(np.std([10, 20, 60], ddof=1) / 3**0.5))


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("mamba", "| Mamba-2, window 4 | carried |"),
        ("megabyte", "| Llama ("),
        ("conversion", "| recurrence off |"),
        ("int8", "| longzoo, int8, decoding |"),
    ],
)
def test_a_recipe_runs_to_its_report(name, row, text):
    reproduce.main([name, "--scale", "smoke", "--data", text, "--valid-data", text, "--output-dir", text.parent])
    assert row in " ".join((text.parent / "report.md").read_text().split())


def test_every_paper_has_a_recipe_with_a_full_size_training_command():
    experiments = reproduce.find_experiments()
    assert "compare" in experiments
    for name in ("mamba", "ramba", "amber", "d3pm", "megabyte"):
        assert any(" train/" in command for command in experiments[name].paper_commands)


def test_paper_scale_checks_commands_without_training(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    commands = ["torchrun --nproc-per-node 8 train/amber.py --preset paper", "torchrun train/amber.py --no-such-flag"]
    monkeypatch.setattr(reproduce, "load_experiment", lambda name: Experiment("Title", None, commands))
    with pytest.raises(SystemExit):
        reproduce.main(["any", "--scale", "paper"])
    printed = capsys.readouterr()
    assert commands[0] in printed.out and "6,738,415,616" in printed.out
    assert "--no-such-flag" in printed.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["gpt"], "choose from amber, compare"),
        (["lab"], "no experiment 'lab'"),
        (["compare", "--scale", "paper"], "no larger scale"),
        (["induction", "--data", "my text.txt"], "generates its rows"),
        (["compare", "--data", "absent.txt"], "absent.txt"),
        (["compare", "--data", "my text.txt"], "the comparison needs"),
        (["compare", "--data", "my text.txt", "--output-dir", "my text.txt"], "can't be written"),
        (["compare", "--data", "my text.txt", "--output-dir", "busy"], "is writing busy"),
    ],
)
def test_mistakes_name_their_cause(words, cause, text, monkeypatch, capsys):
    monkeypatch.chdir(text.parent)
    with FileLock("busy/reproduce.lock"), pytest.raises(SystemExit) as stop:
        reproduce.main(words)
    assert stop.value.code == 2 and cause in capsys.readouterr().err
