"""Rows split over real processes, against one rank."""

import json
import re
import signal

import pytest
import torch
from launch import ROOT, Job, read_metrics, run_script, updates
from probe_recipe import as_argument
from run_checks import assert_alike, assert_identical, refusal
from split_rows import MODELS, OPTIONS

from longzoo.models.layers import register_mixer
from longzoo.models.mamba2 import Mamba2Config, Mamba2Mixer
from longzoo.train import amber, d3pm, lm, mamba_infinite, megabyte, ramba_passkey

RUNS = "tests/support/rotor.py"
RECURRENT = "mamba,window,mamba2,gated_delta,mamba3,leaky"


def flags(data, layers, *more):
    """Rows of 25 tokens, which neither 2 nor 3 divides."""
    names = layers.split(",")
    model = f"d_model=32 mlp_width=32 n_layer={len(names)} layers={layers}".split()
    model.append("mixers=" + json.dumps({name: OPTIONS[name] for name in names}))
    sizes = "--seq-length 25 --global-batch-size 4 --max-steps 4 --warmup-steps 1 --lr-schedule constant --threads 1"
    sizes += " --sample-tokens 0 --eval-tokens 200"
    return [*sizes.split(), "--import", ROOT / "examples/decay.py", "--set", *model, "--data", data, *more]


@pytest.fixture(scope="module", params=[2, 3])
def reports(request):
    lines = run_script("tests/support/split_rows.py", ranks=request.param).stdout.splitlines()
    assert len(lines) == request.param * len(MODELS)
    return [json.loads(line) for line in lines]


def test_every_mixer_has_the_loss_state_and_gradients_of_whole_rows_and_the_estimated_traffic(reports):
    for report in reports:
        assert max(report["errors"]) < 1e-4, report
        estimate, short, long = report["traffic"]
        assert (short == long) == (report["name"] in RECURRENT.split(",")), report
        assert report["name"] == "leaky" or estimate == pytest.approx(short, rel=0.05), report


def test_everything_combines_with_data_parallelism_and_resumes_with_another_split(corpus, tmp_path):
    chat = tmp_path / "chat.jsonl"
    chat.write_text("\n".join(json.dumps({"prompt": f"{n} + {n}?", "completion": f" {2 * n}"}) for n in range(400)))
    carried = ["--initial-state", "carried", "--reset-schedule", "never"]
    mixed = ["--data", chat, "--data-weights", 1, 1]
    jobs = {
        "windows": (flags(corpus, RECURRENT, *carried, "--bptt-windows", 2, "--document-resets"), "ddp"),
        "muon": (flags(corpus, RECURRENT, *carried, "--bptt-windows", 2, "--optimizer", "muon"), "fsdp"),
        "passed": (flags(corpus, "mamba,mamba2", "--initial-state", "passed", "--micro-batch-size", 1), "ddp"),
        "noise": (flags(corpus, "mamba2,window", "--initial-state", "noise", *mixed), "ddp"),
        "masks": (flags(chat, "mamba,attention", "--document-resets", "--lora-rank", 2), "fsdp"),
    }
    runs = []
    for name, (own, strategy) in jobs.items():
        lm.main([*map(str, own), "--output-dir", str(tmp_path / name)])
        own = [*own, "--strategy", strategy, "--output-dir", tmp_path / f"{name}-split"]
        runs += [[*own, "--context-parallel", 2, "--max-steps", 2, "--activation-checkpointing"]]
        runs += [[*own, "--context-parallel", 4, "--max-steps", 3, "--no-activation-checkpointing"]]
    run_script(RUNS, as_argument(*runs), ranks=4)
    for name, (own, _) in jobs.items():
        lm.main([*map(str, own), "--output-dir", str(tmp_path / f"{name}-split")])
        assert_alike(tmp_path / f"{name}-split", tmp_path / name)
    by_source = [
        [line for line in read_metrics(tmp_path / name) if "loss" in line] for name in ("noise", "noise-split")
    ]
    for whole, split in zip(*by_source, strict=True):
        keys = [key for key in whole if key.startswith(("loss/", "state_norm"))]
        assert len(keys) >= 3 and [split[key] for key in keys] == pytest.approx([whole[key] for key in keys], rel=1e-4)


def test_a_rank_killed_in_an_exchange_ends_the_job_and_the_run_resumes_exactly(corpus, tmp_path):
    (killer := tmp_path / "killer.py").write_text(
        "import itertools, os, torch.distributed as dist\n"
        "calls, exchange = itertools.count(), dist.all_to_all_single\n"
        "def dying(*args, **kwargs):\n"
        "    if next(calls) == 5 and dist.get_rank() == 1:\n"
        "        os.kill(os.getpid(), 9)\n"
        "    return exchange(*args, **kwargs)\n"
        "dist.all_to_all_single = dying\n"
    )
    own = flags(corpus, "mamba2,mamba2", "--initial-state", "carried", "--reset-schedule", "never", "--save-every", 1)
    own += ["--context-parallel", 3, "--precision", "bf16-mixed"]
    broken = Job("train/lm.py", *own, "--import", killer, "--output-dir", tmp_path / "a", ranks=3).wait(120)
    assert broken.returncodes == [2, -signal.SIGKILL, 2], broken.stderr
    assert broken.stderr.count("lost its connection to another rank") == 2 and "Traceback" not in broken.stderr
    assert len(updates(tmp_path / "a", "step")) == 2
    run_script(
        RUNS, as_argument(*([*own, "--accept-edits", "--output-dir", tmp_path / name] for name in "ab")), ranks=3
    )
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_mamba_infinite_starts_its_own_ranks(corpus, tmp_path):
    own = "--d-model 16 --n-layer 2 --seq-length 25 --global-batch-size 1 --max-steps 3 --eval-windows 2"
    own = [*own.split(), "--sample-tokens", "0", "--data", str(corpus)]
    mamba_infinite.main([*own, "--output-dir", str(tmp_path / "one")])
    said = run_script("train/mamba_infinite.py", *own, "--context-parallel", 2, "--output-dir", tmp_path / "two").stdout
    assert "ranks: 2 (2 to a row)" in said
    assert_alike(tmp_path / "two", tmp_path / "one")


@register_mixer("shifted")
class Shifted(Mamba2Mixer):
    def __init__(self, d_model):
        super().__init__(Mamba2Config(d_model, num_heads=4, head_dim=d_model // 2, n_groups=1))

    def forward(self, x, state, context):
        return super().forward(torch.roll(x, 1, 1), state, context)


@pytest.mark.parametrize(
    ("script", "more", "cause"),
    [
        (lm, "--set layers=mamba,shifted", "the mixer Shifted cannot split"),
        (lm, "--strategy deepspeed", "deepspeed"),
        (lm, "--compile", "--compile"),
        (lm, "--context-parallel 0", "--context-parallel must be at least 1"),
        (amber, "--n-devices-per-node 3", "--context-parallel 2 does not divide the 3 ranks"),
        (amber, "--n-devices-per-node 4 --global-batch-size 3", "among 2 groups of ranks"),
        (megabyte, "", "a megabyte model cannot split"),
        (d3pm, "", "a d3pm model cannot split"),
        (ramba_passkey, "--preset demo", "a ramba model cannot split"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(script, more, cause, tmp_path, capsys):
    own = ["--context-parallel", "2", *more.split(), "--output-dir", str(tmp_path / "run")]
    assert cause in refusal(capsys, script.main, own)
    assert not (tmp_path / "run").exists()


def test_a_dry_run_divides_the_activations_and_gives_the_traffic(capsys):
    def plan(length, ranks):
        sizes = f"--global-batch-size 1 --seq-length {length} --context-parallel {ranks}"
        lm.main(["--model", "mamba-2.8b", "--set", "n_layer=8", *sizes.split(), "--dry-run"])
        lines = re.findall(r"  (activations|between segments): ([\d.,]+)", capsys.readouterr().out)
        return {name: float(size.replace(",", "")) for name, size in lines}

    whole, short, long = plan(2**16, 1), plan(2**16, 8), plan(2**20, 8)
    per_segment = (whole["activations"] - short["activations"]) / 7  # the head's workspace is the same in all
    assert long["activations"] == pytest.approx(short["activations"] + 15 * per_segment, rel=0.01) and len(whole) == 1
    assert per_segment > 0.7 * short["activations"]
    by_hand = 2 * 7 * 8 * 5120 * (3 + 2 * 16) * 4 / 2**20  # passes, peers, layers, channels, numbers, bytes
    assert short["between segments"] == long["between segments"] == pytest.approx(by_hand, abs=0.01)
