"""Ranks that fail early, cannot meet, or do not share a disk."""

import os
import pty
import socket

import pytest
import torch
from launch import ROOT, Job
from probe_recipe import as_argument
from run_checks import PROBE

from longzoo.utils.errors import UserError
from longzoo.utils.ranks import Ranks

STEP = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": 0}


def srun(rank):
    return {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, **STEP}


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_without_its_data_ends_the_other(corpus, tmp_path, failing):
    def env(rank):
        return srun(rank) | {"HOME": tmp_path if rank == failing else corpus.parent}

    flags = ["--data", f"~/{corpus.name}", "--cache-dir", tmp_path / "cache", "--output-dir", tmp_path / "run"]
    result = Job(PROBE, as_argument(flags), ranks=2, rank_env=env).wait(timeout=200)
    assert result.returncodes == [2, 2]
    assert f"rank {failing} could not start" in result.stderr
    assert "Traceback" not in result.stderr


def test_ranks_that_do_not_share_the_run_folder_stop_before_training(corpus, tmp_path):
    (script := tmp_path / "impatient.py").write_text(
        "import runpy, longzoo.utils.ranks\nlongzoo.utils.ranks.SHARING_DELAY = 1\n"
        f"runpy.run_path({str(ROOT / PROBE)!r}, run_name='__main__')"
    )
    flags = ["--data", corpus, "--cache-dir", tmp_path / "cache", "--output-dir", "~/run"]
    job = Job(script, as_argument(flags), ranks=2, rank_env=lambda rank: srun(rank) | {"HOME": tmp_path / str(rank)})
    result = job.wait(timeout=200)
    assert result.returncodes == [2, 2]
    assert result.stderr.count("does not see rank 0's files") == 2
    assert not (tmp_path / "0/run/metrics.jsonl").exists()


@pytest.mark.parametrize(("terminal", "world_size"), [(True, 1), (False, 2)])
def test_a_script_typed_into_sruns_shell_runs_alone(monkeypatch, terminal, world_size):
    for name, value in {**srun(0), "SLURM_PTY_PORT": 1234}.items():
        monkeypatch.setenv(name, str(value))
    ends, stdin = pty.openpty() if terminal else os.pipe(), os.dup(0)
    os.dup2(ends[1], 0)
    try:
        assert Ranks.detect().world_size == world_size
    finally:
        os.dup2(stdin, 0)
        for descriptor in (*ends, stdin):
            os.close(descriptor)


def test_a_failure_to_connect_names_the_variables(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(taken.getsockname()[1]))
        with pytest.raises(UserError, match=r"(?s)MASTER_PORT.*GLOO_SOCKET_IFNAME"):  # noqa: SIM117
            with Ranks(world_size=2, launched=True).connect(torch.device("cpu")):
                pass
