"""What a run does when the user says nothing: fine-tuning, loss masks, weight decay and the closing score."""

import json
from pathlib import Path

import pytest
import torch
from launch import make_recipe, read_metrics, updates, with_data
from run_checks import refusal

from longzoo import fit, load_model, perplexity
from longzoo.__main__ import main
from longzoo.models.roles import DECAYING
from longzoo.train.amber import Amber
from longzoo.train.lm import LanguageModelling
from longzoo.train.megabyte import MegabyteRecipe
from longzoo.train.trainer import Batch
from longzoo.train.trainer.optimizers import FINE_TUNING_RATE, LORA_RATE

FITTED = ("learning_rate", "warmup_steps", "global_batch_size", "max_steps")


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["longzoo"])
    pairs = ({"prompt": f"What is {n} squared? ", "completion": f"It is {n * n}."} for n in range(100, 160))
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    load_model("hybrid-tiny", d_model=32, n_layer=2).save_pretrained("base")


def fitted(run):
    settings = json.loads((run.folder / "run.json").read_text())["settings"]
    return tuple(settings[name] for name in FITTED)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (FINE_TUNING_RATE, 1, 2, 15)),  # the examples fill 9 rows, and the run is three epochs
        ({"lora_rank": 2, "max_steps": 20}, (LORA_RATE, 2, 2, 20)),
        ({"learning_rate": 0.01, "warmup_steps": 3, "global_batch_size": 4}, (0.01, 3, 4, 9)),
        ({"micro_batch_size": 8, "max_steps": 2}, (FINE_TUNING_RATE, 0, 16, 2)),
        ({"from_scratch": True, "max_steps": 2}, (3e-3, 50, 16, 2)),
    ],
)
def test_a_trained_model_gets_defaults_for_fine_tuning_and_keeps_them_on_resume(flags, expected):
    run = fit("base", "pairs.jsonl", output_dir="run", sample_tokens=0, **flags)
    assert fitted(run) == expected
    assert (run.metrics[0]["step"] == 0) != ("from_scratch" in flags)
    assert fitted(fit(output_dir="run", max_steps=21)) == (*expected[:3], 21)


def test_an_object_is_fine_tuned_only_if_its_weights_were_loaded():
    options = dict(max_steps=1, seq_length=16, sample_tokens=0)
    fresh = fit(load_model("hybrid-tiny", d_model=32), "pairs.jsonl", output_dir="fresh", **options)
    again = fit(fresh.model, "pairs.jsonl", output_dir="again", **options)
    assert (fitted(fresh)[0], fitted(again)[0]) == (3e-3, FINE_TUNING_RATE)


def test_megabytes_adafactor_uses_the_rate_that_is_recorded():
    load_model("megabyte-tiny").save_pretrained("bytes")
    run = fit("bytes", "pairs.jsonl", script="megabyte", preset="demo", max_steps=1, seq_length=16, output_dir="run")
    assert updates("run", "lr") == [(fitted(run)[0],)] == [(1e-3,)]


def test_chunks_with_masks_need_a_choice(capsys):
    main(["prepare-data", "--data", "pairs.jsonl", "--n-chunks", "2", "--seq-length", "64", "--output-dir", "chunks"])
    argv = ["train", "amber", "--data", "chunks", "--seq-length", "64", "--global-batch-size", "2", "--max-steps", "1"]
    assert "--no-mask-documents to let them" in refusal(capsys, main, argv)
    main([*argv, "--mask-documents"])


def test_a_dry_run_shows_the_rate_of_fine_tuning(capsys):
    main(["train", "lm", "--model", "base", "--dry-run"])
    assert f"--learning-rate {FINE_TUNING_RATE}" in capsys.readouterr().out


def test_the_score_before_training_is_the_starting_models_and_the_result_is_set_beside_it(capsys):
    Path("valid.txt").write_text(text := "A held-out sentence. " * 20)
    options = dict(valid_data="valid.txt", seq_length=512, max_steps=2, sample_tokens=0)
    run = fit("base", "pairs.jsonl", output_dir="run", learning_rate=10, **options)
    before = perplexity("base", text).bits_per_byte
    assert run.metrics[0]["eval_bits_per_byte"] == pytest.approx(before, rel=2e-3)  # which also scores the first byte
    assert "before training. The model has become worse" in capsys.readouterr().out


def test_a_score_on_a_few_tokens_is_not_the_result(capsys):
    run = fit("base", "pairs.jsonl", output_dir="run", max_steps=1, sample_tokens=0)
    said = capsys.readouterr().out
    assert read_metrics(run.folder)[-1]["eval_tokens"] < 50
    assert "There is no held-out score" in said and "bits per byte" not in said and "eval_loss" not in said


@pytest.mark.parametrize(
    ("script", "flags", "switch"),
    [
        (LanguageModelling, "--model base", "document-resets"),
        (Amber, "--preset demo", "mask-documents"),
        (MegabyteRecipe, "", "document-resets"),
    ],
)
def test_examples_with_masks_do_not_see_each_other_unless_asked_to(script, flags, switch):
    def effect_of_the_first_example(*more):
        argv = [*flags.split(), "--data", "pairs.jsonl", "--seq-length", 128, "--global-batch-size", 1, *more]
        recipe = with_data(make_recipe(script, argv))
        model, batch = recipe.plan.build(), recipe.batch(1, range(1))
        targets = batch.targets.masked_fill(torch.arange(128) < 40, -100)  # no example is that long
        other = batch.input_ids.clone()
        other[0, 0] += 1
        losses = [recipe.loss(model, Batch(ids, targets, batch.reset), None).sum for ids in (batch.input_ids, other)]
        return abs(losses[0] - losses[1]).item()

    assert effect_of_the_first_example() == 0
    assert effect_of_the_first_example(f"--no-{switch}") > 0


@pytest.mark.parametrize("script", ["d3pm", "ramba-passkey"])
def test_a_script_that_cannot_honour_masks_refuses_them(script, capsys):
    argv = ["train", script, "--data", "pairs.jsonl", "--max-steps", "1", "--global-batch-size", "2"]
    assert "--no-loss-masks" in refusal(capsys, main, argv)
    main([*argv, "--no-loss-masks"])


def test_an_own_batch_is_trusted_with_masks_only_if_it_builds_on_ours_or_says_so():
    class Wraps(LanguageModelling):
        def batch(self, step, rows):
            return super().batch(step, rows)

    class Replaces(LanguageModelling):
        def batch(self, step, rows):
            ids = torch.from_numpy(self.train_data.read(0, 17)[0]).repeat(len(rows), 1)
            return Batch(ids[:, :-1], ids[:, 1:])

    options = dict(max_steps=1, sample_tokens=0)
    fit("base", "pairs.jsonl", script=Wraps, output_dir="wraps", **options)
    with pytest.raises(ValueError, match="do not honour them"):
        fit("base", "pairs.jsonl", script=Replaces, output_dir="replaces", **options)
    assert not updates("replaces")
    Replaces.honours_masks = True
    fit("base", "pairs.jsonl", script=Replaces, output_dir="replaces", **options)


@pytest.mark.parametrize(
    "model", ["llama-tiny", "mamba-tiny", "mamba2-tiny", "megabyte-tiny", "ramba-tiny", "hybrid-tiny"]
)
def test_train_lm_decays_the_same_roles_in_every_model(model):
    recipe = make_recipe(LanguageModelling, ["--model", model])
    named = dict(recipe.plan.build().named_parameters())
    decayed = {
        x for group in recipe.optimizer(named.items()).param_groups if group["weight_decay"] for x in group["params"]
    }
    assert {name for name, x in named.items() if x in decayed} == {
        n for n in named if recipe.plan.model.role(n) in DECAYING
    }
    assert all(x.dim() == 2 for x in decayed)
