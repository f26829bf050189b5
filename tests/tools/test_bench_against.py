"""`bench-train --against`, in a repository of the test's own that holds a copy of the package."""

import json
import shutil
import subprocess

import psutil
import pytest
from launch import ROOT

from longzoo.tools import bench_train
from longzoo.tools.benchmarks import commits


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (folder := tmp_path / "any name").mkdir()
    monkeypatch.setattr(commits, "ROOT", folder)
    return folder


def commit(folder):
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "A commit"]):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)


def test_each_side_runs_its_own_tree(checkout, tmp_path):
    for part in ("kernels", "models", "utils", "eval", "train"):
        shutil.copytree(ROOT / part, checkout / part)
    for name in ("files.py", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    for side in ("committed", "edited"):
        mark = f"open({str(tmp_path / side)!r}, 'x').close()\n"
        (checkout / "__init__.py").write_text((ROOT / "__init__.py").read_text() + mark)
        if side == "committed":
            commit(checkout)
    before = set(psutil.Process().children())
    flags = ["--against", "HEAD", "--cases", "train_demo", "--smoke", "--device", "cpu"]
    bench_train.main([*flags, "--output-dir", str(tmp_path / "out")])
    assert (tmp_path / "committed").exists() and (tmp_path / "edited").exists()
    assert set(psutil.Process().children()) <= before
    [result] = json.loads((tmp_path / "out/results.json").read_text())["results"]
    ours, theirs = result["rows"]
    assert result["tokens"] == 16 * 16 and (theirs["name"], theirs["error"]) == ("longzoo at HEAD", 0)
    assert theirs["ratio"] == theirs["seconds"] / ours["seconds"] and ours["limit"] == theirs["limit"] == "matmul"


def test_mistakes_get_one_line(checkout, capsys):
    def refusal(*flags):
        with pytest.raises(SystemExit, match="2"):
            bench_train.main(["--against", *flags])
        [line] = capsys.readouterr().err.splitlines()
        return line

    (checkout / "pyproject.toml").write_text('[project]\ndependencies = ["torch>=2", "long-gone[all]>=1"]')
    commit(checkout.parent)
    assert "from a git checkout" in refusal("HEAD")  # though it lies inside somebody else's
    commit(checkout)
    assert "has no such commit" in refusal("360fc40")
    assert refusal("HEAD").endswith("pip install long-gone")
    assert "leave out --model" in refusal("HEAD", "--model", "mamba-tiny")
