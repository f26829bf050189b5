"""Every way of dividing a batch gives the same run."""

import shutil
import signal

import pytest
from launch import read_metrics, run_script, updates
from probe_recipe import as_argument, run
from run_checks import PROBE, assert_alike, assert_identical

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
