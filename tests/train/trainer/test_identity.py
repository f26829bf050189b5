"""A run knows what it is: its first weights, its trunk and the user's code."""

import copy
import csv
import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from launch import ROOT, run_script, updates
from record_release import after_update
from run_checks import assert_identical, refusal
from torch import nn

from longzoo import fit, load_model
from longzoo.__main__ import main
from longzoo.train.lm import LanguageModelling
from longzoo.utils.user_code import find_sources

TINY = "--set d_model=32 n_layer=2 layers=mamba2"
FOUR = "--seq-length 16 --global-batch-size 2 --warmup-steps 1 --sample-tokens 0 --max-steps 4 --save-every 2"
QUICK = dict(seq_length=16, global_batch_size=2, max_steps=2, warmup_steps=0, sample_tokens=0)
LAYER = """
import torch
from longzoo.models.layers import Mixer, register_mixer

@register_mixer("gate")
class Gate(Mixer):
    def __init__(self, d_model):
        super().__init__()
        self.proj = torch.nn.Linear(d_model, d_model)

    def zero_state(self, batch, device):
        return torch.zeros(batch, 1, device=device)

    def forward(self, x, state, context):
        from gate_helpers.constants import SCALE
        return SCALE * self.proj(x).relu(), state
"""


@pytest.fixture(autouse=True)
def _here(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["longzoo"])
    monkeypatch.setattr("sys.path", sys.path[:])
    shutil.copy(corpus, "text.jsonl")


def lm(folder, flags=""):
    main(["train", "lm", "--output-dir", folder, *flags.split()])


def start(folder, flags):
    lm(folder, f"--data text.jsonl {FOUR} {flags}")


def crash(step, function, *args):
    def die():
        raise ZeroDivisionError

    with after_update(step, die), pytest.raises(ZeroDivisionError):
        function(*args)


def record(folder):
    return json.loads(Path(folder, "run.json").read_text())


def compared(*folders):
    main(["compare", *folders, "--output-dir", "table"])
    with Path("table/table.csv").open() as file:
        return list(csv.DictReader(file))


def test_other_first_weights_make_another_run_and_the_same_ones_may_move(capsys):
    start("a", TINY)
    start("b", f"{TINY} --seed 1")
    start("tuned", "--model a")
    before = record("tuned")
    for other in ("--model b", TINY + " --model hybrid-tiny --tokenizer bytes"):
        assert "started from other weights" in refusal(capsys, start, "tuned", other)
    start("tuned", "--model a/checkpoints/step-00000004 --eval-every 7")
    assert record("tuned") == before  # nothing was trained with those flags

    shutil.rmtree("a")
    shutil.copytree("b", "a")
    assert "started from other weights" in refusal(capsys, start, "tuned", "--model a")
    start("of the new a", "--model a")
    assert len(compared("tuned", "of the new a")) == 2
    lm("tuned", "--max-steps 5")  # which names no model
    assert record("tuned")["start"] == before["start"] and len(updates("tuned")) == 5


@pytest.mark.parametrize("flags", ["", "--lora-rank 2 --lora-targets in_proj lm_head", "--freeze layers.0"])
def test_a_run_resumes_and_branches_after_its_starting_model_is_gone(flags):
    start("base", TINY)
    start("whole", f"--model base {flags}")
    crash(3, start, "run", f"--model base {flags}")
    shutil.rmtree("base")
    lm("branch", "--branch-from run")
    start("run", f"--model base {flags}")
    assert_identical(Path("run"), Path("whole"))
    assert_identical(Path("branch"), Path("whole"))


def test_a_mistyped_model_does_not_resume_a_run(capsys):
    start("base", TINY)
    start("run", "--model base")
    assert "bsae is not a folder" in refusal(capsys, start, "run", "--model bsae")


def test_branches_are_seeds_only_if_their_trunks_are(capsys):
    for name, flags in (("a", "--seed 1"), ("b", "--seed 2"), ("c", "--seed 3 --learning-rate 0.1")):
        start(name, f"{TINY} {flags}")
        lm(f"cool/{name}", f"--branch-from {name}/checkpoints/step-00000002 --learning-rate 0.001")
    assert [row["seeds"] for row in compared("cool")] == ["2", "1"]
    assert "cannot change the weights" in refusal(capsys, lm, "other", "--branch-from a --model b --max-steps 9")
    shutil.rmtree("a")
    shutil.copytree("b", "a")
    assert "not this branch" in refusal(capsys, lm, "cool/a", "--branch-from a/checkpoints/step-00000002")


def test_a_run_that_was_made_longer_says_so_and_opens_as_its_newest_weights():
    start("planned", f"{TINY} --max-steps 8 --seed 1")
    start("run", TINY)
    crash(3, lm, "run", "--max-steps 8")
    newest = load_model("run/checkpoints/step-00000006").state_dict()
    torch.testing.assert_close(load_model("run").state_dict(), newest, rtol=0, atol=0)
    assert not record("run")["finished"]
    start("undone", TINY)
    crash(1, lm, "undone", "--max-steps 8")
    lm("undone", "--max-steps 4")
    assert record("undone")["history"] == []  # none of its updates was made under the longer schedule
    lm("run")
    assert record("run")["history"] == [{"step": 4, "changed": {"max_steps": [4, 8], "total_steps": [4, 8]}}]
    assert record("run")["finished"] and len(compared("run", "planned")) == 2


def test_edits_to_imported_files_and_to_what_they_import_are_noticed_and_can_be_accepted(capsys):
    Path("mine/gate_helpers").mkdir(parents=True)
    (layer := Path("mine/gate_layer.py")).write_text(LAYER)
    (constants := Path("mine/gate_helpers/constants.py")).write_text("SCALE = 1\n")
    flags = f"--import {layer} --set d_model=32 layers=gate"
    start("run", flags)
    assert Path("run/code/gate_layer.py").read_text() == LAYER
    assert Path("run/code/gate_helpers/constants.py").read_text() == "SCALE = 1\n"

    layer.write_text(LAYER.replace("relu", "tanh"))
    assert "gate_layer.py changed" in refusal(capsys, start, "run", flags)
    start("edited", flags)
    assert updates("edited", "loss") != updates("run", "loss") and len(compared("run", "edited")) == 2

    layer.write_text(LAYER)
    constants.write_text("SCALE = 2\n")
    start("doubled", flags)
    assert updates("doubled", "loss") != updates("run", "loss")  # the helper was run again, in this same process
    constants.write_text("SCALE = 1  # one\n")
    assert "constants.py changed" in refusal(capsys, start, "run", flags)
    start("run", f"{flags} --accept-edits --max-steps 5")
    start("run", f"{flags} --max-steps 6")  # it need not be said again
    assert Path("run/code/gate_helpers/constants.py").read_text() == "SCALE = 1\n"
    assert Path("run/code/from-step-4/gate_helpers/constants.py").read_text() == constants.read_text()


def test_an_edited_script_is_noticed_and_ours_is_no_part_of_a_run():
    def script(factor):
        Path("mine.py").write_text(
            "from longzoo.train.lm import LanguageModelling\nfrom longzoo.train.trainer import train\n"
            "class Mine(LanguageModelling):\n    def loss(self, *args):\n        loss = super().loss(*args)\n"
            f"        return loss._replace(sum={factor} * loss.sum)\ntrain(Mine)\n"
        )
        return run_script(Path("mine.py").absolute(), *f"--data text.jsonl {FOUR} {TINY}".split(), check=False)

    assert script(2).returncode == 0
    assert (done := script(3)).returncode == 2 and "mine.py changed" in done.stderr
    run_script(ROOT / "train/lm.py", *f"--data text.jsonl {FOUR} {TINY} --output-dir by-path".split())
    assert record("by-path")["code"] == {}


def test_a_class_that_is_redefined_at_a_prompt_is_noticed():
    program = f"""
import longzoo
from longzoo.train.lm import LanguageModelling
for FACTOR in (2, 2, 3):
    class Mine(LanguageModelling):
        def loss(self, *args):
            loss = super().loss(*args)
            return loss._replace(sum=FACTOR * loss.sum)
    try:
        longzoo.fit(data="text.jsonl", script=Mine, set=["d_model=32"], output_dir="run", **{QUICK})
        print("outcome: ran")
    except ValueError as error:
        print("outcome:", "refused" if "Mine.txt changed" in str(error) else error)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert [line.split()[1] for line in said.splitlines() if line.startswith("outcome")] == ["ran", "ran", "refused"]


def test_values_that_a_recipe_has_captured_are_part_of_the_run():
    def weighed(weight):
        class Weighed(LanguageModelling):
            def loss(self, *args):
                loss = super().loss(*args)
                return loss._replace(sum=weight * loss.sum)

        return Weighed

    model = tiny()
    for name, weight, seed in (("a", 1, 0), ("a", 1, 0), ("b", 1, 1), ("c", 5, 2)):
        fit(model, "text.jsonl", script=weighed(weight), seed=seed, output_dir=name, **QUICK)
    assert [row["seeds"] for row in compared("a", "b", "c")] == ["2", "1"]
    with pytest.raises(ValueError, match=r"Weighed\.txt changed"):
        fit(model, "text.jsonl", script=weighed(5), seed=0, output_dir="a", **QUICK)


def test_the_record_holds_the_code_that_ran_and_not_a_later_edit(monkeypatch):
    (file := Path("edited_script.py")).write_text(
        text := "from longzoo.train.lm import LanguageModelling\nclass Mine(LanguageModelling):\n"
        "    def load_data(self):\n        super().load_data()\n        open(__file__, 'a').write('# edited')\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module("edited_script")
    fit(data="text.jsonl", script=module.Mine, output_dir="run", **QUICK)
    assert Path("run/code/edited_script.py").read_text() == text != file.read_text()
    with pytest.raises(ValueError, match="restart or reload"):
        fit(data="text.jsonl", script=module.Mine, output_dir="stale", **QUICK)
    text = file.read_text()
    fit(data="text.jsonl", script=importlib.reload(module).Mine, output_dir="reloaded", **QUICK)
    assert Path("reloaded/code/edited_script.py").read_text() == text


def test_an_installed_packages_module_is_not_the_users_code():
    from transformers.activations import NewGELUActivation

    assert find_sources([], [NewGELUActivation, nn.Linear]) == {}


def test_amber_runs_on_other_data_are_not_seeds():
    Path("other.jsonl").write_text(Path("text.jsonl").read_text().replace("times", "tines"))
    Path("valid.txt").write_text("Held-out text. " * 10)
    for seed, data in enumerate(("text.jsonl", "text.jsonl", "other.jsonl")):
        options = dict(preset="demo", seq_length=16, global_batch_size=2, max_steps=1, valid_data="valid.txt")
        fit("llama-tiny", data, script="amber", seed=seed, output_dir=f"runs/{seed}", **options)
    assert [(row["data"], row["seeds"]) for row in compared("runs")] == [("text.jsonl", "2"), ("other.jsonl", "1")]


def test_a_finished_run_does_not_pass_for_one_with_another_decay(capsys):
    start("run", f"{TINY} --lr-schedule wsd --decay-steps 0")
    assert "would change nothing" in refusal(capsys, lm, "run", "--decay-steps 3")


def tiny():
    return load_model("hybrid-tiny", d_model=32, n_layer=2)


def changed_weights(before, after):
    return {name for name, x in before.named_parameters() if not torch.equal(x, after.get_parameter(name))}


def test_fit_leaves_frozen_weights_alone():
    model = tiny()
    for frozen in (model.get_input_embeddings(), model.blocks()[1].mlp):
        frozen.requires_grad_(False)
    trained = fit(model, "text.jsonl", output_dir="run", weight_decay=1, **QUICK).model
    assert changed_weights(model, trained) == {name for name, x in model.named_parameters() if x.requires_grad}
    with pytest.raises(ValueError, match="--freeze was"):
        fit(model.requires_grad_(True), "text.jsonl", output_dir="run", weight_decay=1, **QUICK)


def test_lora_leaves_a_frozen_layer_alone_unless_all_are_frozen():
    (model := tiny()).blocks()[1].requires_grad_(False)
    changed = changed_weights(model, fit(model, "text.jsonl", output_dir="some", lora_rank=2, **QUICK).model)
    assert changed and all(".layers.0." in name for name in changed)
    trained = fit(model.requires_grad_(False), "text.jsonl", output_dir="all", lora_rank=2, **QUICK).model
    assert changed < changed_weights(model, trained)


def test_freeze_takes_whole_parts_of_names(capsys):
    (model := load_model("hybrid-tiny", d_model=32, n_layer=11, layers=("short_conv",))).save_pretrained("base")
    trained = fit(
        "base", "text.jsonl", output_dir="run", freeze=["layers.1", "mlp", "lm_head"], learning_rate=0.1, **QUICK
    )
    kept = {name for name, _ in model.named_parameters()} - changed_weights(model, trained.model)
    assert kept == {n for n, _ in model.named_parameters() if ".layers.1." in n or ".mlp." in n or "embeddings" in n}
    assert "no parameter has that" in refusal(capsys, start, "typo", "--model base --freeze mixers")
    assert "nothing to train" in refusal(capsys, start, "all", "--model base --freeze backbone")


def test_what_a_script_freezes_in_its_plan_stays_frozen():
    class HeadOnly(LanguageModelling):
        def plan_model(self):
            plan = super().plan_model()
            plan.model.backbone.layers.requires_grad_(False)
            return plan

    (model := tiny()).save_pretrained("base")
    trained = fit("base", "text.jsonl", script=HeadOnly, output_dir="run", **QUICK).model
    assert changed_weights(model, trained) == {"backbone.embeddings.weight", "backbone.norm_f.weight"}


SURGERY = {
    "in place of a": lambda m: setattr(m.backbone, "norm_f", nn.Identity()),
    "was added": lambda m: m.backbone.add_module("extra", nn.Dropout()),
    "was removed": lambda m: m.backbone.layers.pop(1),
    "has a hook": lambda m: m.lm_head.register_forward_hook(lambda *_: None),
    "another `forward`": lambda m: setattr(m.blocks()[0].mlp, "forward", torch.tanh),
    "another `multiplier`": lambda m: setattr(m.blocks()[0], "multiplier", 0.5),
    "another `logit_multiplier`": lambda m: setattr(m, "logit_multiplier", 2.0),
    "tied or untied": lambda m: setattr(m.lm_head, "weight", nn.Parameter(m.lm_head.weight.clone())),
    "weight .* has a hook": lambda m: m.lm_head.weight.register_hook(torch.zeros_like),
}


@pytest.mark.parametrize("complaint", SURGERY)
def test_fit_refuses_an_object_that_its_config_does_not_describe(complaint):
    SURGERY[complaint](model := tiny())
    with pytest.raises(ValueError, match=complaint):
        fit(model, "text.jsonl", output_dir="run", **QUICK)
    assert not Path("run").exists()


@pytest.mark.parametrize("preset", ["hybrid-tiny", "ramba-tiny", "megabyte-tiny", "llama-tiny"])
def test_fit_takes_an_object_that_has_been_used_and_copied(preset):
    from longzoo import generate

    model = load_model(preset)
    generate(model, [[1, 2, 3]], 4)
    run = fit(copy.deepcopy(model).train(), "text.jsonl", output_dir="run", learning_rate=0, **QUICK)
    assert not changed_weights(model, run.model)
