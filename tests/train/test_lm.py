"""`train lm`, and what every script shares: the starting model and the settings."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from corpora import train_tokenizer
from launch import ROOT, make_recipe, read_metrics, run_script, settings_of, updates, with_data
from probe_recipe import write_corpus
from run_checks import assert_alike, assert_identical, refusal

from longzoo import load_model
from longzoo.__main__ import main as longzoo
from longzoo.train.lm import LanguageModelling, main
from longzoo.train.trainer import train

MODELS = ["mamba-tiny", "mamba2-tiny", "llama-tiny", "ramba-tiny", "megabyte-tiny", "hybrid-tiny"]
SMALL = ["--set", "d_model=32", "n_layer=2", "mlp_width=32", "mixers.window.size=20"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def flags(corpus, folder, *more):
    brief = (
        "--seq-length 12 --global-batch-size 4 --max-steps 4 --warmup-steps 1 --lr-schedule constant --sample-tokens 3"
    )
    return [*map(str, ["--data", corpus, "--output-dir", folder, "--threads", 1, *brief.split(), *more])]


def test_every_model_gets_the_same_settings_and_rows(corpus, tmp_path):
    recipes = [
        with_data(make_recipe(LanguageModelling, flags(corpus, tmp_path, "--model", model, "--tokenizer", "bytes")))
        for model in MODELS
    ]
    assert len({repr(dataclasses.replace(recipe.settings, model=None)) for recipe in recipes}) == 1
    for step in (1, 9):  # MEGABYTE has another id for the end token
        assert len({str(recipe.batch(step, range(4)).targets.clamp(max=256).tolist()) for recipe in recipes}) == 1


@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_and_is_scored_on_the_same_tokens(corpus, tmp_path, model):
    (valid := tmp_path / "valid.txt").write_text("12 times 3 is thirty-six\n")  # with its end token, two rows and a bit
    main(flags(corpus, tmp_path / "run", "--model", model, "--tokenizer", "bytes", "--valid-data", valid))
    trained, losses = load_model(tmp_path / "run"), updates(tmp_path / "run", "loss")
    ids = torch.tensor([*valid.read_bytes(), trained.config.eos_token_id])
    nats = [
        torch.nn.functional.cross_entropy(trained(ids[None, a:b]).logits[0], ids[a + 1 : b + 1], reduction="none")[
            first:
        ]
        for a, b, first in ((0, 12, 0), (12, 24, 0), (13, 25, 11))
    ]
    last = read_metrics(tmp_path / "run")[-1]
    assert (last["eval_tokens"], last["eval_loss"]) == (25, pytest.approx(torch.cat(nats).mean().item(), rel=1e-5))
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("state", ["carried", "passed", "noise"])
def test_a_hybrid_with_a_window_takes_every_state_in_exact_windows_and_resumes(corpus, tmp_path, state):
    more = [
        *SMALL,
        "--initial-state",
        state,
        "--document-resets",
        *["--reset-schedule", "never"] * (state == "carried"),
    ]
    main(flags(corpus, tmp_path / "row", *more, "--seq-length", 36))
    windows = [*more, "--bptt-windows", 3, "--eval-windows", 3, "--micro-batch-size", 2]
    main(flags(corpus, tmp_path / "windows", *windows))
    assert_alike(tmp_path / "windows", tmp_path / "row")
    for steps in (2, 4):
        main(flags(corpus, tmp_path / "resumed", *windows, "--max-steps", steps))
    assert_identical(tmp_path / "resumed", tmp_path / "windows")
    main(flags(corpus, tmp_path / "zero", *SMALL, "--document-resets", "--seq-length", 36))
    assert updates(tmp_path / "zero", "loss")[1:] != updates(tmp_path / "row", "loss")[1:]


def test_a_mixer_of_ones_own_from_outside_the_checkout(corpus, tmp_path):
    shutil.copy(ROOT / "examples/mingru.py", tmp_path)

    def run(*words, check=True):
        program = Path(sys.executable).with_name(words[0])
        done = subprocess.run([program, *map(str, words[1:])], cwd=tmp_path, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    own = ["--import", "mingru.py"]
    more = [
        *own,
        *SMALL,
        "n_layer=3",
        "layers=mingru,mamba,window",
        "--initial-state",
        "carried",
        "--reset-schedule",
        "never",
    ]
    assert "FAILED" not in run("longzoo", "check", *own, "--mixer", "mingru").stdout
    run("longzoo", "train", "lm", *flags(corpus, "one", *more, "--seq-length", 36))
    sharded = flags(corpus, "two", *more, "--bptt-windows", 3, "--eval-windows", 3, "--strategy", "fsdp")
    run("torchrun", "--standalone", "--nproc-per-node", 2, "-m", "longzoo.train.lm", *sharded)
    assert_alike(tmp_path / "two", tmp_path / "one")
    assert run(
        "longzoo", "generate", *own, "-m", "two", "--prompt", "3 times", "--max-new-tokens", 4
    ).stdout.startswith("3 times")
    assert (
        "bits/byte" in run("longzoo", "eval", "perplexity", *own, "-m", "two", "--data", corpus, "--samples", 3).stdout
    )
    missing = run("longzoo", "generate", "-m", "two", check=False)
    assert (missing.returncode, len(missing.stderr.splitlines())) == (2, 1) and "no mixer 'mingru'" in missing.stderr


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed"])
def test_buffers_frozen_weights_and_any_type_of_state_under_every_engine(corpus, tmp_path, strategy):
    if strategy == "deepspeed":
        pytest.importorskip("deepspeed")
    more = ["--import", ROOT / "tests/support/rotor.py", *SMALL, "layers=rotor,window", "--initial-state", "carried"]
    more += ["--reset-schedule", "never", "--eval-windows", 2]
    main(flags(corpus, tmp_path / "one", *more, "--bptt-windows", 2))
    engine = ["--bptt-windows", 2, "--strategy", strategy, *["--zero-stage", 3] * (strategy == "deepspeed")]
    runs = [
        flags(corpus, tmp_path / "two", *more, *engine, "--activation-checkpointing", "--max-steps", n) for n in (2, 4)
    ]
    run_script("tests/support/rotor.py", json.dumps(runs), ranks=2)
    assert_alike(tmp_path / "two", tmp_path / "one")


def test_a_resumed_run_takes_its_own_settings(corpus, tmp_path, capsys):
    more = [*SMALL, "--seed", 7, "--initial-state", "passed", "--learning-rate", 0.02]
    main(flags(corpus, tmp_path / "whole", *more))
    main(flags(corpus, tmp_path / "run", *more, "--max-steps", 2))
    main(["--output-dir", tmp_path / "run", "--max-steps", 4])
    assert_identical(tmp_path / "run", tmp_path / "whole")
    assert "--seed was 7, now 8" in refusal(capsys, main, ["--output-dir", tmp_path / "run", "--seed", 8])


def test_settings_are_frozen_during_a_run(corpus, tmp_path):
    class Meddler(LanguageModelling):
        def batch(self, step, rows):
            self.settings.seq_length += 1

    with pytest.raises(dataclasses.FrozenInstanceError, match="seq_length"):
        train(Meddler, flags(corpus, tmp_path, *SMALL))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("layers=mamba", {"layers": ("mamba",)}),
        ("layers=mamba,window tie-embeddings=false", {"layers": ("mamba", "window"), "tie_embeddings": False}),
        ('layers=["mamba","window"] norm_epsilon=1e-6', {"layers": ("mamba", "window"), "norm_epsilon": 1e-6}),
        ("layers=[mamba,window] eos_token_id=None", {"layers": ("mamba", "window"), "eos_token_id": None}),
        ('mixers={"window":{"size":4}} mixers.window.gate=True', {"mixers": {"window": {"size": 4, "gate": True}}}),
    ],
)
def test_set_reads_values_as_people_type_them(changes, expected, tmp_path):
    config = make_recipe(LanguageModelling, ["--output-dir", tmp_path, "--set", *changes.split()]).plan.model.config
    assert {key: getattr(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("script", "preset", "change"),
    [
        ("lm", "llama-tiny", {"num_hidden_layers": 1}),
        ("mamba-infinite", "mamba-tiny", {"n_layer": 1}),
        ("amber", "hybrid-tiny", {"n_layer": 2}),
        ("ramba-passkey", "ramba-tiny", {"retrieval_dim": 8}),
        ("d3pm", "d3pm-demo", {"n_layers": 1}),
        ("megabyte", "megabyte-tiny", {"g_nlayers": 1}),
    ],
)
def test_every_script_starts_its_model_alike(corpus, tmp_path, capsys, monkeypatch, script, preset, change):
    monkeypatch.setattr(sys, "argv", ["longzoo"])
    load_model(preset).save_pretrained(tmp_path / "start")
    argv = ["train", script, "--preset", "demo", "--model", tmp_path / "start", "--data", corpus, "--max-steps", 1]
    argv += ["--global-batch-size", 2, "--eval-tokens", 64, "--output-dir", tmp_path / "run", "--set"]
    argv = [*map(str, argv), *(f"{key}={value}" for key, value in change.items())]
    assert "config" in refusal(capsys, longzoo, argv)  # the weights no longer fit
    longzoo([*argv, "--from-scratch"])
    assert vars(load_model(tmp_path / "run").config).items() >= change.items()
    assert "from scratch" in capsys.readouterr().out


def test_a_preset_follows_the_tokenizer(tmp_path):
    tokenizer = train_tokenizer(tmp_path / "bpe")
    size = len(json.loads((tmp_path / "bpe/tokenizer.json").read_text())["model"]["vocab"])
    for model, name, expected in (("mamba-130m", "bytes", 257), ("hybrid-tiny", tokenizer, size)):
        argv = ["--model", model, "--tokenizer", name, "--output-dir", tmp_path / "run"]
        assert make_recipe(LanguageModelling, argv).plan.model.config.vocab_size == expected
    assert settings_of(LanguageModelling, ["--output-dir", tmp_path / "run"]).tokenizer == "bytes"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--model llama-tiny --initial-state carried", "--initial-state carried needs a state of fixed size"),
        ("--set layers=attention --bptt-windows 2", "--bptt-windows 2 needs a state of fixed size"),
        ("--model d3pm-demo", "needs a causal model"),
        ("--model megabyte-tiny --set variant=paper T_MAX=8", "--seq-length needs 12 positions"),
        ("--reset-schedule never", "--reset-schedule has no effect without --initial-state carried"),
        ("--initial-state noise --state-dropout 0.5", "--state-dropout has no effect"),
        ("--zero-stage 3", "--zero-stage has no effect"),
        ("--set n_layers=2", "unknown config key 'n_layers'; did you mean 'n_layer'"),
        ("--set n_layer", "--set takes KEY=VALUE"),
        ("--set n_layer=two", "'n_layer' must be int"),
    ],
)
def test_mistakes_end_in_one_line(corpus, tmp_path, capsys, more, message):
    assert message in refusal(capsys, main, flags(corpus, tmp_path / "run", *more.split()))
    assert not (tmp_path / "run").exists()
