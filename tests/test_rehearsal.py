"""What needs a GPU, rehearsed without one."""

import json
import os
import subprocess
import sys

import pytest
import torch
from launch import ROOT


@pytest.mark.parametrize("part", ["training", "not training"])
def test_the_gpu_tests_pass_on_a_simulated_gpu(part):
    pytest.importorskip("triton")
    if torch.backends.cuda.is_built():
        pytest.skip("the simulation needs a CPU build of torch")
    command = [sys.executable, "-m", "pytest", "tests/on_gpu", "-k", part, "--tb=short"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"LONGZOO_TEST_GPU": "simulated"}, capture_output=True)
    assert result.returncode == 0, result.stdout.decode() + result.stderr.decode()


def gpu_check(folder, *flags):
    command = [sys.executable, "-m", "longzoo", "gpu-check", "--device", "cpu", "--smoke", "--output-dir", folder]
    result = subprocess.run([*command, *flags], capture_output=True, text=True)
    steps = json.loads((folder / "results.json").read_text())["steps"]
    return result, {name: step["outcome"] for name, step in steps.items() if step}


def test_make_gpu_check_rehearses_every_step(tmp_path):
    pytest.importorskip("triton")
    command = ["make", "gpu-check", "DEVICE=cpu", "SMOKE=1", f"OUT_DIR={tmp_path}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert result.returncode == 0, result.stderr + report
    steps = json.loads((tmp_path / "results.json").read_text())["steps"]
    assert {name for name, step in steps.items() if step["outcome"] != "passed"} == {"sanitizer/ssd", "sanitizer/scan"}
    assert {name.split("/")[0] for name in steps} >= {"values", "large", "train", "resume", "time", "memory", "tune"}
    assert "## large/ssd: passed" in report and "Losses: " in report
    assert json.loads((tmp_path / "tuning.json").read_text())["format_version"] == 1


def test_a_step_that_fails_or_overruns_stops_no_other_and_the_report_grows(tmp_path):
    (tmp_path / "time-norm").write_text("in the way")
    result, outcomes = gpu_check(tmp_path, "--steps", "time/norm", "time/hsa")
    assert outcomes == {"time/norm": "FAILED", "time/hsa": "passed"}
    assert result.returncode == 1 and "1 of 2 steps failed: time/norm" in result.stderr
    _, later = gpu_check(tmp_path, "--steps", "resume", "--time-limit", "0.01")
    assert later == outcomes | {"resume/ddp": "timed out", "resume/fsdp": "timed out"}
    assert "can't be created" in (tmp_path / "report.md").read_text()


def test_all_that_is_missing_is_named_at_once():
    program = "import sys; sys.modules.update(pydantic=None, loky=None); import longzoo.__main__ as m; m.main()"
    result = subprocess.run([sys.executable, "-c", program, "gpu-check"], capture_output=True, text=True)
    assert "pip install pydantic loky`" in result.stderr
