"""A wheel built from a git URL runs every demo from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

from launch import ROOT

from longzoo import load_model

DEMOS = {
    "mamba-infinite": "--eval-windows 2 --sample-tokens 4",
    "ramba-passkey": "",
    "amber": "",
    "lm": "--sample-tokens 4",
    "d3pm": "--sample-steps 2",
    "megabyte": "",
}
PROGRAM = """
import sys
sys.modules.update(datasets=None, deepspeed=None, wandb=None, tensorboard=None, lm_eval=None)  # no demo needs these
import longzoo.__main__, longzoo.kernels.scan.cpu
assert longzoo.kernels.scan.cpu.__file__.startswith(sys.argv[1])
for command in sys.argv[2:]:
    longzoo.__main__.main(command.split())
"""


def test_an_installed_copy_runs_every_demo(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "*.egg-info"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
        subprocess.run(["git", *identity, *command], cwd=source, check=True, capture_output=True)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, f"git+{source.as_uri()}"], check=True)
    [wheel] = tmp_path.glob("longzoo-*-py3-none-any.whl")
    native = {f"longzoo/{file.relative_to(ROOT)}" for kind in ("cpp", "h") for file in ROOT.glob(f"kernels/*/*.{kind}")}
    assert native | {"longzoo/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    subprocess.run([*pip, "install", *offline, "--no-compile", "--target", site, wheel], check=True)

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "capture_output": True, "text": True}
    assert "train amber" in subprocess.run([site / "bin/longzoo", "--help"], check=True, **options).stdout
    commands = [f"train {name} --max-steps 2 --eval-tokens 256 --device cpu {more}" for name, more in DEMOS.items()]
    result = subprocess.run([sys.executable, "-c", PROGRAM, site, *commands], **options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Backend: cpu (native kernels)") == len(DEMOS)
    families = {load_model(run).family for run in (tmp_path / "runs").iterdir()}
    assert families == {"mamba", "ramba", "llama", "d3pm", "megabyte", "hybrid"}
