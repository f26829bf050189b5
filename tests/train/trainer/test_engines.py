"""Every way of dividing a batch gives the same run."""

import shutil
import signal

import pytest
import torch
from launch import read_metrics, run_script, updates
from probe_recipe import as_argument, run
from run_checks import PROBE, assert_alike, assert_identical
from zoo import saved

from longzoo import fit
from longzoo.train.lm import LanguageModelling

ENGINES = {
    "ddp": [[], ["--activation-checkpointing"]],
    "fsdp": [[], ["--activation-checkpointing", "--offload"]],
    "deepspeed": [["--zero-stage", stage] for stage in range(4)]
    + [["--zero-stage", 2, "--offload"], ["--zero-stage", 3, "--offload", "--activation-checkpointing"]],
}


def hard_run(corpus, steps=6):
    """Tied weights, ragged targets, a rank without any, clipping, resets, two windows and a non-finite step."""
    flags = ["--data", corpus, "--max-steps", steps, "--ragged", "--grad-clip", 1.0, "--poison", 4, "--save-every", 3]
    return [*flags, "--document-resets", "--bptt-windows", 2, "--reset-schedule", "never", "--lr-schedule", "constant"]


def test_accumulation_changes_nothing(corpus, tmp_path):
    run(*hard_run(corpus), "--output-dir", tmp_path / "whole")
    run(*hard_run(corpus), "--output-dir", tmp_path / "pieces", "--micro-batch-size", 1)
    assert max(norm or 0 for (norm,) in updates(tmp_path / "whole", "grad_norm")) > 1.0  # so clipping took part
    assert_alike(tmp_path / "pieces", tmp_path / "whole")


@pytest.mark.parametrize("strategy", ENGINES)
def test_two_ranks_match_one_and_resume(corpus, tmp_path, strategy):
    if strategy == "deepspeed":
        pytest.importorskip("deepspeed")
    run(*hard_run(corpus), "--output-dir", tmp_path / "one")
    run(*hard_run(corpus, 3), "--output-dir", tmp_path / "start")

    runs, names = [], []
    for index, options in enumerate(ENGINES[strategy]):
        engine = ["--strategy", strategy, *options, "--micro-batch-size", 1, "--output-dir"]
        unbroken, resumed, taken = (tmp_path / f"{name}{index}" for name in ("unbroken", "resumed", "taken"))
        shutil.copytree(tmp_path / "start", taken)
        for folder, steps in ((unbroken, 6), (resumed, 3), (resumed, 6), (taken, 6)):
            runs.append([*hard_run(corpus, steps), *engine, folder])
        names.append((unbroken, resumed, taken))
    runs.append([*hard_run(corpus), *engine, tmp_path / "bf16", "--precision", "bf16-mixed"])
    run_script(PROBE, as_argument(*runs), ranks=2)

    for unbroken, resumed, taken in names:
        assert_alike(unbroken, tmp_path / "one")
        assert_identical(resumed, unbroken)
        assert_alike(taken, tmp_path / "one")  # saved on one rank, resumed on two
        shutil.rmtree(unbroken / "checkpoints/step-00000006")
        run(*hard_run(corpus), "--output-dir", unbroken, "--strategy", "ddp")  # and the reverse, from step 3
        assert_alike(unbroken, tmp_path / "one")
    rounded, exact = (read_metrics(tmp_path / name)[-1]["eval_loss"] for name in ("bf16", "one"))
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=2e-2)


def test_hsdp_on_two_machines_matches_one_rank_and_resumes(corpus, tmp_path):
    def place(rank):
        return {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_RANK": rank % 2, "LOCAL_WORLD_SIZE": 2}

    def flags(name, steps=6):
        return [*hard_run(corpus, steps), "--optimizer", "muon", "--output-dir", tmp_path / name]

    runs = [[*flags(*own), "--strategy", "fsdp", "--hsdp"] for own in (["unbroken"], ["resumed", 3], ["resumed"])]
    assert "fsdp in groups of 2" in run_script(PROBE, as_argument(*runs), ranks=4, rank_env=place).stdout
    run(*flags("one"))
    assert_alike(tmp_path / "unbroken", tmp_path / "one")
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.parametrize("kind", ["hybrid", "mamba3", "qwen3.5", "ramba", "megabyte"])
def test_fsdp_holds_one_block_in_bfloat16_and_rounds_nothing_that_ddp_does_not(kind, corpus, tmp_path):
    model, held = saved(kind, tmp_path / "model"), []

    class Watched(LanguageModelling):
        def loss(self, model, *rest):
            def look(*_):
                whole = {name: x for name, x in model.named_parameters() if type(x) is torch.nn.Parameter}
                held.append({name for name, x in whole.items() if x.dtype == torch.bfloat16})

            with model.blocks()[-1].register_forward_hook(look, prepend=True):
                return super().loss(model, *rest)

    options = dict(script=Watched, seq_length=16, global_batch_size=2, max_steps=2, warmup_steps=0, sample_tokens=0)
    options |= dict(precision="bf16-mixed", eval_tokens=32, learning_rate=3e-3)
    ddp, fsdp = (fit(model, corpus, strategy=way, output_dir=tmp_path / way, **options) for way in ("ddp", "fsdp"))
    assert_alike(fsdp.folder, ddp.folder)
    last = {x.weight for x in fsdp.model.blocks()[-1].modules() if isinstance(x, torch.nn.Linear)}
    assert held[-1] == {name for name, x in fsdp.model.named_parameters() if x in last} != held[0]


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
def test_a_sharding_engine_needs_no_launcher(corpus, tmp_path, strategy):
    if strategy == "deepspeed":
        pytest.importorskip("deepspeed")
    run(*hard_run(corpus), "--output-dir", tmp_path / "plain")
    for steps in (3, 6):  # each forms a process group of its own
        run(*hard_run(corpus, steps), "--output-dir", tmp_path / "run", "--strategy", strategy)
    assert_alike(tmp_path / "run", tmp_path / "plain")


def test_ranks_from_srun_all_save_when_one_is_signalled(corpus, tmp_path):
    def srun(rank):
        step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": 0}
        return {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, **step}

    flags = [*hard_run(corpus), "--output-dir", tmp_path / "run"]
    result = run_script(PROBE, as_argument([*flags, "--signal-at", 2, 1, signal.SIGUSR1.value]), ranks=2, rank_env=srun)
    assert "ranks: 2" in result.stdout
    assert "Stopped by a signal after step 2" in result.stdout
    assert not (tmp_path / "run" / "model.safetensors").exists()
    run(*flags)
    run(*hard_run(corpus), "--output-dir", tmp_path / "unbroken")
    assert_alike(tmp_path / "run", tmp_path / "unbroken")


def test_a_mistake_that_only_rank_0_sees_ends_every_rank(corpus, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    result = run_script(PROBE, as_argument([*hard_run(corpus), "--output-dir", tmp_path]), ranks=2, check=False)
    assert result.returncodes == [2, 2]
    assert "holds config.json" in result.stderr
    assert "Traceback" not in result.stderr
