"""`longzoo reproduce mixers`."""

import pytest

from longzoo import load_model
from longzoo.models.registry import MIXERS
from longzoo.tools import reproduce
from longzoo.tools.experiments import mixers
from longzoo.utils.config_file import read_value


@pytest.mark.parametrize("trial", mixers.TRIALS, ids=lambda trial: trial.name)
def test_every_built_in_mixer_takes_part_with_valid_options(trial):
    ours = {build for build in MIXERS.all().values() if build.__module__.startswith("longzoo.")}  # some have two names
    assert {MIXERS.all()[mixer.split()[0]] for mixer in trial.mixers.values()} == ours

    def values(words):
        return {key: read_value(text) for key, text in (word.split("=") for word in words)}

    for layer, *options in map(str.split, trial.mixers.values()):
        load_model("hybrid-tiny", layers=[layer], mixers={layer: values(options)}, **values(trial.model.split()))


@pytest.mark.parametrize(
    ("task", "title", "other"), [("parity", "## Parity", "## MQAR"), ("mqar", "## MQAR", "## Parity")]
)
def test_only_runs_what_it_names(tmp_path, task, title, other):
    reproduce.main(["mixers", "--scale", "smoke", "--only", task, "short_conv", "--output-dir", str(tmp_path)])
    report = (tmp_path / "report.md").read_text()
    assert f"Only: {task}, short_conv." in report and title in report and other not in report
    assert [str(path.relative_to(tmp_path / "stages")) for path in tmp_path.glob("stages/*/*")] == [
        f"{task}/short_conv"
    ]
    assert ("inconclusive" in report) == (task == "mqar")


@pytest.mark.parametrize(("name", "remedy"), [("mixers", "choose from parity, mqar"), ("recall", "leave out --only")])
def test_an_unknown_part(tmp_path, capsys, name, remedy):
    with pytest.raises(SystemExit, match="2"):
        reproduce.main([name, "--only", "lstm", "--output-dir", str(tmp_path)])
    assert f"{name} has no part 'lstm'; {remedy}" in capsys.readouterr().err
