"""What a Mac or Windows would do differently, as far as it can be staged on Linux."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from launch import ROOT, not_linux, updates

from longzoo import load_model
from longzoo.kernels.runtime import native
from longzoo.models import limits
from longzoo.models.errors import ModelError
from longzoo.tools import generate
from longzoo.tools.reproduce import find_experiments
from longzoo.train import mamba_infinite

HIDE_PROC = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]


@pytest.fixture
def without_proc():
    """The words to put before a command, so that it sees an empty /proc."""
    if not shutil.which("unshare") or subprocess.run([*HIDE_PROC, "true"], capture_output=True).returncode:
        pytest.skip("/proc cannot be hidden here")
    return HIDE_PROC


def test_the_demo_needs_none_of_linuxs_own_facilities(without_proc, tmp_path):
    plan = subprocess.check_output(["make", "-sn", "-o", ".venv/.installed", "demo"], cwd=ROOT, text=True)
    program, *words = shlex.split(plan)
    flags = "--max-steps 3 --global-batch-size 2 --micro-batch-size 2 --eval-tokens 256 --eval-windows 1"
    flags += " --sample-tokens 4 --threads 2 --output-dir"
    command = [*without_proc, Path(sys.executable).with_name(Path(program).name), *words, *flags.split()]
    env = os.environ | not_linux()
    result = subprocess.run([*command, tmp_path / "a"], cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert "Backend: cpu (native kernels)" in result.stdout and "Sample:" in result.stdout
    mamba_infinite.main([*flags.replace("--threads 2", "").split(), str(tmp_path / "b")])
    hidden, usual = ([loss for (loss,) in updates(tmp_path / run, "loss")] for run in "ab")
    assert len(hidden) == 3 and hidden == pytest.approx(usual, rel=1e-4)


def test_every_command_for_one_machine_gives_torchrun_an_address():
    texts = [file.read_text() for file in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.*"))]
    texts += [command for experiment in find_experiments().values() for command in experiment.paper_commands]
    commands = re.findall(r"torchrun (?:-|\w+/).*", "\n".join(texts))
    assert len(commands) > 10 and not [line for line in commands if not re.search("--local-addr|--nnodes", line)]


def test_a_busy_mac_has_room_for_what_fits_its_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16e9, available=2e9))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(limits, "_cgroup_limits", lambda: ())
    monkeypatch.setattr(psutil, "MACOS", False)
    with pytest.raises(ModelError, match=r"this machine has 2\.0 GB"):
        limits.require_memory(4e9, "a billion weights", "")
    monkeypatch.setattr(psutil, "MACOS", True)
    limits.require_memory(4e9, "a billion weights", "")
    with pytest.raises(ModelError, match=r"need 16\.0 GB"):
        limits.require_memory(16e9, "four billion weights", "")


def test_mps_is_refused_by_name(capsys):
    with pytest.raises(SystemExit):
        generate.main(["--model", "any", "--prompt", "a", "--device", "mps"])
    assert capsys.readouterr().err == "error: --device mps is not supported; use cpu or cuda\n"
    with pytest.raises(ModelError, match="mps is not supported"):
        load_model("mamba-tiny", device="mps:0")


def test_a_macs_kernels_belong_to_its_processor_and_not_to_its_name(monkeypatch, tmp_path):
    (sysctl := tmp_path / "sysctl").write_text('#!/bin/sh\n[ "$*" = "-n machdep.cpu.brand_string" ] && echo "$CHIP"\n')
    sysctl.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(native, "_CPUINFO", tmp_path / "absent")

    def identity(chip, host):
        monkeypatch.setenv("CHIP", chip)
        monkeypatch.setattr(native.platform, "node", lambda: host)
        return native.processor.__wrapped__()

    assert identity("Apple M2", "home") == identity("Apple M2", "office") != identity("Apple M3", "office")
    assert identity("", "one") != identity("", "another")


@pytest.mark.parametrize("program", ["longzoo", ROOT / "train/lm.py", "-m", "mine.py"])
def test_windows_is_told_to_use_wsl(program, tmp_path):
    code = f"import pathlib, sys; sys.platform, sys.argv = 'win32', [{str(program)!r}]; import longzoo.models"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    *before, last = result.stderr.splitlines()
    assert result.returncode and "WSL" in last
    assert last.startswith("ImportError") if program == "mine.py" else not before
