"""Kills, full disks, damage and non-finite steps."""

import json
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pytest
import torch
from launch import ROOT, Job, free_port, read_metrics, run_script, updates
from probe_recipe import TINY, as_argument, run
from run_checks import PROBE, assert_identical, refusal

from longzoo import load_model
from longzoo.models.errors import ModelError
from longzoo.models.formats.checkpoint import list_checkpoints


def saved_steps(folder):
    return [int(path.name.removeprefix("step-")) for path in list_checkpoints(folder)]


def wait_until(job, condition):
    while not condition():
        assert job.running(), job.wait().stderr
        time.sleep(0.005)


@pytest.mark.parametrize(("ranks", "options"), [(1, ["--initial-state", "noise"]), (2, ["--reset-schedule", "never"])])
def test_a_run_killed_twice_ends_as_an_unbroken_one(corpus, tmp_path, ranks, options):
    folder, chance = tmp_path / "killed", random.Random(ranks)
    flags = ["--data", corpus, "--max-steps", 60, "--save-every", 4, "--eval-every", 10, *options]
    again = [*flags, "--output-dir", folder, "--log-loss", tmp_path / "losses.txt"]

    job = Job(PROBE, as_argument([*again, "--stall-in-save", 12]), ranks=ranks)
    wait_until(  # training goes on until the next checkpoint is due
        job,
        lambda: len(updates(folder)) == 16 and any(folder.glob("checkpoints/.partial-step-00000012*/manifest.json")),
    )
    job.kill()
    assert saved_steps(folder) == [4, 8]

    job = Job(PROBE, as_argument([*again, "--stall-in-save", 56]), ranks=ranks)
    moment = chance.randrange(14, 40)
    wait_until(job, lambda: len(updates(folder)) >= moment)
    time.sleep(chance.random() / 20)
    job.kill()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4')  # a line that the kill cut short

    runs = [[*again, "--stall-in-save", 0], [*flags, "--output-dir", tmp_path / "unbroken"]]
    if ranks == 1:
        for each in runs:
            run(*each)
    else:
        run_script(PROBE, as_argument(*runs), ranks=ranks)
    assert_identical(folder, tmp_path / "unbroken")
    assert [line["step"] for line in read_metrics(folder) if "eval_loss" in line] == [10, 20, 30, 40, 50, 60]
    assert [(float(line),) for line in (tmp_path / "losses.txt").read_text().split()] == updates(folder, "loss")
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-00000056", "step-00000060"]


@pytest.fixture
def flags(corpus, tmp_path):
    return ["--data", corpus, "--save-every", 2, "--lr-schedule", "constant", "--output-dir", tmp_path / "run"]


def test_sigterm_saves_and_a_second_writer_is_refused(flags, tmp_path, capsys):
    flags = [*flags, "--max-steps", 10**6, "--save-every", 0]
    job = Job(PROBE, as_argument(flags))
    try:
        wait_until(job, lambda: updates(tmp_path / "run"))
        assert "another run is writing" in refusal(capsys, run, *flags)
    finally:
        job.processes[0].send_signal(signal.SIGTERM)
    assert job.wait().returncode == 0
    assert saved_steps(tmp_path / "run") == [len(updates(tmp_path / "run"))]


def test_a_full_disk_loses_nothing_older(flags, tmp_path):
    run(*flags, "--max-steps", 4)
    limit = (20_000, 20_000)  # bytes in a file: the kernel refuses further writes, as it does on a full disk
    longer = as_argument([*flags, "--max-steps", 8])
    result = run_script(PROBE, longer, check=False, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert result.returncode == 2
    assert "could not save step 6" in result.stderr
    assert "step-00000004 is intact" in result.stderr
    assert "Traceback" not in result.stderr
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-00000002", "step-00000004"]
    run(*flags, "--max-steps", 8)
    run(*flags, "--max-steps", 8, "--output-dir", tmp_path / "unbroken")
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", flip_a_bit),
        ("__0_0.distcp", lambda file: os.truncate(file, 100)),
        (".metadata", lambda file: file.unlink()),
        ("manifest.json", lambda file: file.write_text(file.read_text().replace('"step": 4', '"step": 3'))),
        ("manifest.json", lambda file: file.write_text("")),
    ],
)
def test_a_damaged_checkpoint_is_set_aside(flags, tmp_path, capsys, name, damage):
    run(*flags, "--max-steps", 4)
    damage(list_checkpoints(tmp_path / "run")[-1] / name)
    run(*flags, "--max-steps", 6)
    said = capsys.readouterr().out
    assert "is damaged" in said
    assert "step-00000002 is intact" in said
    assert len(list((tmp_path / "run/checkpoints").glob("damaged-step-00000004-*"))) == 1
    run(*flags, "--max-steps", 6, "--output-dir", tmp_path / "unbroken")
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_over(flags, tmp_path, capsys):
    run(*flags, "--max-steps", 2)
    flip_a_bit(list_checkpoints(tmp_path / "run")[0] / "__0_0.distcp")
    assert "every checkpoint is damaged" in refusal(capsys, run, *flags, "--max-steps", 4)
    assert len(updates(tmp_path / "run")) == 2


def test_a_non_finite_step_changes_no_weight(flags, tmp_path, capsys):
    run(*flags, "--max-steps", 5, "--poison", 3, "--save-every", 0, "--output-dir", tmp_path / "longer")
    assert "step 3 has a non-finite gradient and was skipped" in capsys.readouterr().out
    lines = read_metrics(tmp_path / "longer")[:5]
    assert [(line["loss"] is None, "skipped" in line) for line in lines] == [(n == 3, n == 3) for n in range(1, 6)]
    assert "NaN" not in (tmp_path / "longer/metrics.jsonl").read_text()
    run(*flags, "--max-steps", 3, "--poison", 3)
    before, after = map(load_model, list_checkpoints(tmp_path / "run"))
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(after.state_dict(), load_model(tmp_path / "run").state_dict(), rtol=0, atol=0)


def test_non_finite_steps_in_a_row_stop_the_run(flags, tmp_path, capsys):
    message = refusal(capsys, run, *flags, "--max-steps", 20, "--poison", *range(5, 20), "--keep-checkpoints", 1)
    assert "5 non-finite steps in a row" in message
    assert "step-00000004, is intact" in message
    assert saved_steps(tmp_path / "run") == [4]


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


def test_a_checkpoint_cannot_run_code(flags, tmp_path):
    run(*flags, "--max-steps", 2)
    [folder] = list_checkpoints(tmp_path / "run")
    (folder / ".metadata").write_bytes(payload := pickle.dumps(Trap(tmp_path / "ran")))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][".metadata"] = zlib.crc32(payload)
    del manifest["crc32"]
    manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ModelError, match=r"asks for \w+\.mkdir"):
        load_model(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("number", "request_"), [(signal.SIGUSR1, "requeue 7\n"), (signal.SIGTERM, "")])
def test_the_slurm_example_saves_through_torchrun(flags, tmp_path, number, request_):
    """The real script and torchrun, with stand-ins for the two SLURM commands."""
    (tmp_path / "asked").touch()
    commands = {
        "srun": 'shift 2; exec "$@"',
        "scontrol": f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" > "{tmp_path}/asked"',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "here", "RANKS_PER_NODE": "2"}
    env |= {"MASTER_PORT": str(free_port()), "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    training = [ROOT / "train/mamba_infinite.py", *TINY, *flags, "--max-steps", 2000, "--save-every", 0]
    command = ["bash", ROOT / "docs/examples/requeue.sbatch", "--local-addr=127.0.0.1", *map(str, training)]
    with subprocess.Popen(command, env=os.environ | env) as job:
        while not updates(tmp_path / "run"):
            assert job.poll() is None
            time.sleep(0.05)
        job.send_signal(number)
    assert (tmp_path / "asked").read_text() == request_
    assert saved_steps(tmp_path / "run") == [len(updates(tmp_path / "run"))] < [2000]
