"""A flag is one declaration, and its sources are merged by one function."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from launch import settings_of
from run_checks import refusal

from longzoo import fit
from longzoo.train import lm
from longzoo.train.config.merge import Sources, merge
from longzoo.train.mamba_infinite import MambaInfinite
from longzoo.train.trainer import train
from longzoo.utils.config_file import read_values
from longzoo.utils.errors import UserError
from longzoo.utils.flags import Needs, setting


@dataclass(kw_only=True)
class Settings(lm.Settings):
    nesterov: float = setting(0.5, "Optimiser", at_least=0, below=1, needs=Needs("optimizer", "sgd"), may_change=True)
    """A new flag, 100% of it."""
    colour: str = "red"
    """One that declares nothing more."""


class Script(lm.LanguageModelling):
    settings_class = Settings


def test_one_declaration_gives_help_limits_needs_and_the_rule_for_a_resume(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(Script, ["--help"])
    section = " ".join(capsys.readouterr().out.split("Optimiser:")[1].split("\n\n")[0].split())
    assert "--nesterov X A new flag, 100% of it. Default: 0.5." in section
    assert "must be at least 0 and below 1, not 1.0" in refusal(capsys, train, Script, ["--nesterov", 1])
    assert "no effect without --optimizer sgd" in refusal(capsys, train, Script, ["--nesterov", 0.1])

    options = dict(task="parity", set=["d_model=32"], seq_length=8, optimizer="sgd", output_dir=tmp_path, eval_tokens=8)
    fit(script=Script, max_steps=1, **options)
    fit(script=Script, max_steps=2, nesterov=0.1, **options)
    with pytest.raises(ValueError, match="--colour was red, now blue"):
        fit(script=Script, max_steps=3, colour="blue", **options)


NO_BUDGET = {"max_steps": None, "max_tokens": None, "max_flops": None}


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (Sources(preset={"seed": 1}, resumed={"seed": 2}, file={"seed": 3}), {"seed": 3}),
        (Sources(fitted={"seed": 1}, inherited={"seed": 2}, flags={"seed": 4}, implied={"seed": 5}), {"seed": 5}),
        (Sources(file={"max_steps": 9}, flags={"max_tokens": 99}), NO_BUDGET | {"max_tokens": 99}),
        (Sources(resumed={"max_tokens": 99}, flags={"max_steps": 9}), NO_BUDGET | {"max_steps": 9}),
        (Sources(resumed={"max_flops": 1e9}, flags={"max_tokens": 99}), NO_BUDGET | {"max_tokens": 99}),
        (Sources(inherited={"set": ("a",)}, file={"set": ("b",)}, flags={"set": ("c",)}), {"set": ("a", "b", "c")}),
        (Sources(resumed={"set": ("a=1", "b=1")}, flags={"set": ("a=1",)}), {"set": ("a=1",)}),
        (Sources(inherited={"model": "x", "set": ("a=1",)}, flags={"model": "y"}), {"model": "y", "set": ()}),
    ],
)  # fmt: skip
def test_merge(sources, expected):
    assert merge(Settings, sources) == expected


@pytest.mark.parametrize("flags", ["--zero-stage 3", "--state-dropout 0.5", "--initial-state zero --reset-interval 4"])
def test_a_flag_without_effect_is_an_error_in_a_papers_script_too(flags):
    with pytest.raises(UserError, match="has no effect without"):
        settings_of(MambaInfinite, flags.split())


@pytest.mark.parametrize("name", ["split-rule", "ignores-masks", "keep-repeats"])
def test_what_exists_for_stored_runs_is_no_flag(name):
    with pytest.raises(UserError, match="there is no flag"):
        settings_of(Script, [f"--{name}"])


def test_values_are_typed_as_on_a_command_line():
    values = dict(data=Path("a b"), valid_data=None, run_name=2024, max_tokens="2e3", seed=np.int64(3), zero_stage="3")
    values |= dict(learning_rate="1e-3", max_steps=1e3, document_resets="no", tokenizer=None, text_field="--help")
    assert read_values(Settings, values, {}) == dict(
        data=("a b",), valid_data=(), run_name="2024", max_tokens=2000, seed=3, zero_stage=3, learning_rate=1e-3,
        max_steps=1000, document_resets=False, tokenizer=None, text_field="--help",
    )  # fmt: skip
    for name, value in dict(max_steps=True, seed=None, seq_length=1.5, data=[["a"]], model=["a"]).items():
        with pytest.raises(UserError, match=f"--{name.replace('_', '-')} cannot be"):
            read_values(Settings, {name: value}, {})


def doubling(merged):
    use = "{{<<: [*a{0}, *a{0}]}}" if merged else "[*a{0}, *a{0}, *a{0}, *a{0}, *a{0}, *a{0}]"
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {use.format(n)}\n" for n in range(40))


PAST_THE_LIMITS = {
    "deep.json": json.dumps({"data": "@"}).replace('"@"', "[" * 3000 + "]" * 3000),
    "deep.toml": "data = " + "[" * 3000 + "]" * 3000,
    "dotted.toml": "set" + ".a" * 100_000 + " = 1",
    "deep.yaml": "data: " + "[" * 3000 + "]" * 3000,
    "twenty.yaml": "set: " + "{a: " * 20 + "1" + "}" * 20,
    "itself.yaml": "set: &a {x: *a}",
    "aliases.yaml": doubling(merged=False),
    "merges.yaml": doubling(merged=True),
    "large.yaml": "data:\n" + "- a\n" * 300_000,
}


@pytest.mark.parametrize("name", PAST_THE_LIMITS)
def test_a_config_past_the_limits_is_refused(name, tmp_path):
    (tmp_path / name).write_text(PAST_THE_LIMITS[name])
    with pytest.raises(UserError, match=r"levels|more than 100,000 values|over the limit"):
        settings_of(Script, ["--config", tmp_path / name])


@pytest.mark.parametrize(
    "change", ["layers=" + "[" * 3000 + "]" * 3000, "mixers" + ".a" * 3000 + "=1"], ids=["value", "key"]
)
def test_a_change_that_is_nested_too_deep_is_refused(change, capsys):
    assert "16" in refusal(capsys, train, Script, ["--dry-run", "--set", change])
