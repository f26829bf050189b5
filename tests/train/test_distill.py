"""`longzoo distill` and `--teacher`, on a small Llama that has learned some text."""

import json
import os
import signal

import numpy as np
import pytest
import torch
from corpora import PROSE
from launch import ROOT, read_metrics, run_script
from run_checks import assert_alike, assert_identical, refusal
from zoo import saved

from longzoo import fit, load_model
from longzoo.__main__ import main as longzoo
from longzoo.train import distill, lm
from longzoo.train.distilling.stages import Aligning, Distilling
from longzoo.train.trainer import train

STUDENT = "--set layers=window+gated_delta mixers.window.size=3 mixers.window.sinks=1"
STEPS = "--global-batch-size 4 --max-steps 3 --warmup-steps 0 --learning-rate 3e-4 --sample-tokens 0 --eval-tokens 120"
WHOLE, WINDOWS = "--seq-length 24 --initial-state carried", "--seq-length 8 --bptt-windows 3 --initial-state carried"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("distill")
    (home / "text.txt").write_text(PROSE)
    sizes = dict(d_model=32, n_layer=3, intermediate_size=64, num_key_value_heads=1)
    fit(
        "llama-tiny", home / "text.txt", set=sizes, seq_length=32, max_steps=150, learning_rate=1e-2, sample_tokens=0,
        output_dir=home / "teacher",
    )  # fmt: skip
    return home


def flags(home, folder, more):
    return [
        *map(str, ["--model", home / "teacher", "--data", home / "text.txt", "--output-dir", folder]),
        *more.split(),
    ]


def taught(home, folder, more):
    return flags(home, folder, f"--teacher {home / 'teacher'} {STEPS} {more}")


def stages(home, folder, more=""):
    sizes = "--seq-length 32 --align-share 0.5 --align-rate 1e-2 --eval-tokens 256 --report-length 64 --threads 1"
    return flags(home, folder, f"{STUDENT} {sizes} {more}")


def test_the_loss_is_the_kl_at_the_targets_alone(home, tmp_path):
    rows = [{"prompt": PROSE[at : at + 9], "completion": PROSE[at + 9 : at + 14]} for at in range(0, 600, 15)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    seen = []

    class Watched(lm.LanguageModelling):
        def batch(self, step, rows):
            seen.append(super().batch(step, rows))
            return seen[-1]

    words = taught(home, tmp_path / "run", f"{STUDENT} --seq-length 40 --max-steps 1 --learning-rate 0 --holdout 0")
    words[words.index("--data") + 1] = str(data)
    train(Watched, words)
    [batch], [line], student = seen, read_metrics(tmp_path / "run"), load_model(tmp_path / "run")
    log_p, log_q = (
        m(batch.input_ids, reset=batch.reset).logits.log_softmax(-1) for m in (load_model(home / "teacher"), student)
    )
    kl = (log_p.exp() * (log_p - log_q)).sum(-1)[batch.targets >= 0].mean()
    norm = torch.cat([x.flatten() for x in torch.autograd.grad(kl, list(student.parameters()))]).norm()
    assert (line["loss"], line["grad_norm"]) == pytest.approx((kl.item(), norm.item()), rel=1e-4)


def test_windows_ranks_and_adapters_change_nothing(home, tmp_path):
    ways = {
        "fsdp": f"{WINDOWS} --eval-windows 3 --strategy fsdp",
        "split": f"{WINDOWS} --eval-windows 3 --context-parallel 2 --micro-batch-size 2 --activation-checkpointing",
    }
    kinds = {"whole": STUDENT, "lora": f"{STUDENT} --lora-rank 2 --lora-targets q_proj down_proj lm_head"}
    runs = [
        ["lm", *taught(home, tmp_path / kind / way, f"{kinds[kind]} {ways[way]}")] for kind in kinds for way in ways
    ]
    run_script("tests/support/own_losses.py", json.dumps(runs), ranks=2)
    for kind, words in kinds.items():
        lm.main(taught(home, tmp_path / kind / "one", f"{words} {WHOLE}"))
        first, *_, last = read_metrics(tmp_path / kind / "one")
        assert 0 < last["eval_kl"] < first["eval_kl"]
        assert load_model(tmp_path / kind / "one").blocks()[0].mixer.gated_delta.out_proj.weight.any()  # under LoRA too
        for way in ways:
            found, wanted = (read_metrics(tmp_path / kind / name) for name in (way, "one"))
            for key in ("loss", "grad_norm", "eval_kl"):
                values, expected = ([x[key] for x in lines if key in x] for lines in (found, wanted))
                assert values == pytest.approx(expected, rel=2e-4), (kind, way, key)


@pytest.mark.parametrize("transformer", [False, True])
def test_under_a_carried_state_the_teacher_knows_the_earlier_text_too(home, tmp_path, transformer):
    """A student that is its teacher, or whose window holds all that the teacher reads, has nothing to learn."""
    model = home / "teacher" if transformer else saved("mamba2", tmp_path / "mamba")
    words = f"--model {model} --teacher {model} --data {home / 'text.txt'} --output-dir {tmp_path / 'run'} {STEPS}"
    words += " --seq-length 8 --initial-state carried --learning-rate 0 --max-steps 5"
    lm.main([*words.split(), *(["--set", "layers=window"] if transformer else [])])
    assert all(abs(line.get("loss", 0)) + abs(line.get("eval_kl", 0)) < 1e-5 for line in read_metrics(tmp_path / "run"))


def test_teachers_that_do_not_fit_are_refused(home, tmp_path, capsys):
    def said(teacher, folder="new"):
        return refusal(capsys, lm.main, [*taught(home, tmp_path / folder, "--seq-length 8"), "--teacher", str(teacher)])

    assert "a vocabulary of 300, and the model one of 257" in said(saved("llama", tmp_path / "a", vocab_size=300))
    assert "is a preset" in said("llama-tiny")
    assert "cannot be the teacher" in said(saved("d3pm", tmp_path / "b"))
    lm.main(taught(home, tmp_path / "run", "--seq-length 8"))
    assert "the teacher has changed" in said(saved("llama", tmp_path / "c"), "run")


def test_the_stages_share_the_budget_and_the_report_is_true(home, tmp_path, capsys):
    longzoo(["distill", *stages(home, tmp_path, "--set layers=gated_delta --max-tokens 9600 --keep-attention 0.34")])
    out, aligned, distilled = capsys.readouterr().out, read_metrics(tmp_path / "align"), read_metrics(tmp_path)
    assert "inherited: " in out and "gated_delta.in_proj_qkv" in out and "| recurrence off" in out
    assert aligned[-1]["tokens"] + distilled[-2]["tokens"] == 9600
    assert np.mean([x["loss"] for x in aligned[-20:]]) < 0.7 * np.mean([x["loss"] for x in aligned[:5]])

    report, student, teacher = (
        json.loads((tmp_path / "report.json").read_text())["models"],
        *map(load_model, (tmp_path, home / "teacher")),
    )
    assert report["teacher"]["kl"] == pytest.approx(0, abs=1e-6)
    assert report["trained student"]["kl"] < 0.7 * report["untrained student"]["kl"]
    assert report["trained student"]["kl"] < report["recurrence off"]["kl"]
    for key in ("kl", "loss"):
        assert report["trained student"][key] == pytest.approx(distilled[-1][f"eval_{key}"], rel=1e-4)

    found = json.loads((tmp_path / "choice.json").read_text())["kl_with_layer_restored"]
    best = int(min(found, key=found.get))
    assert student.config.layers == tuple("attention" if n == best else "gated_delta" for n in range(3))
    kept = {name: x for name, x in student.state_dict().items() if ".mixer." not in name or f".{best}." in name}
    assert len(kept) > 20 and all(torch.equal(x, teacher.state_dict()[name]) for name, x in kept.items())


def test_it_resumes_from_either_stage_and_runs_on_two_ranks(home, tmp_path, monkeypatch):
    def words(name):
        own = (
            f"--import {ROOT / 'examples' / 'kda.py'} --set layers=window+my_kda --max-tokens 768 --global-batch-size 2"
        )
        return stages(home, tmp_path / name, f"{own} --keep-attention 0.3 --kept-rate-share 0.1 --recall-trials 0")

    distill.main(words("whole"))
    for stage in (Aligning, Distilling):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            usual = stage.batch

            def stopping(self, step, rows, usual=usual):
                if step == 3:
                    os.kill(os.getpid(), signal.SIGUSR1)
                return usual(self, step, rows)

            patch.setattr(stage, "batch", stopping)
            distill.main(words("resumed"))
        assert not (tmp_path / "resumed" / "report.md").exists()
    distill.main(words("resumed"))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    run_script("train/distill.py", *words("two"), "--strategy", "fsdp", ranks=2)
    assert_alike(tmp_path / "two", tmp_path / "whole")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (STUDENT, "a budget for all its stages as --max-tokens"),
        ("--max-tokens 99", "other layers than it has"),
        ("--max-tokens 99 --set layers=attention", "other layers than it has"),
        ("--max-tokens 99 --set layers=nothing", "no mixer 'nothing'"),
        (f"{STUDENT} --max-tokens 99 --keep-attention 0.5 --initial-state carried", "--keep-attention"),
    ],
)
def test_mistakes_end_it_before_anything_is_written(home, tmp_path, capsys, words, message):
    assert message in refusal(capsys, distill.main, flags(home, tmp_path / "run", words))
    assert not (tmp_path / "run").exists()


def test_it_does_not_write_into_the_teachers_folder(home, capsys):
    assert "holds a run of lm" in refusal(capsys, distill.main, stages(home, home / "teacher", "--max-tokens 99"))
    load_model(home / "teacher").save_pretrained(home / "copy")
    assert "holds config.json" in refusal(capsys, distill.main, stages(home, home / "copy", "--max-tokens 99"))
    assert not (home / "copy" / "align").exists()


def test_a_dry_run_shows_both_stages(home, tmp_path, capsys):
    distill.main(stages(home, tmp_path / "run", "--max-tokens 6400 --align-share 0.25 --dry-run"))
    out = capsys.readouterr().out
    assert "1,600 in all" in out and "4,800 in all" in out and not (tmp_path / "run").exists()
