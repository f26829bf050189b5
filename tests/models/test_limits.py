import subprocess
import sys

import pytest
from zoo import saved, tiny

from longzoo import generate, load_model
from longzoo.models import limits
from longzoo.models.errors import ModelError
from longzoo.models.loading import plan_model


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("mamba-tiny", {"n_layer": 10**7}, "n_layer must be at most 1,024"),
        ("mamba-tiny", {"expand": 1e30}, "expand must be at most 262,144"),
        ("llama-tiny", {"hidden_size": 2**40}, "hidden_size must be at most"),
        ("llama-tiny", {"vocab_size": 10**12}, "vocab_size must be at most"),
        ("hybrid-tiny", {"mixers": {"mamba2": {"d_state": 2**30}}}, "d_state must be at most"),
        ("ramba-tiny", {"num_lower_layers": 10**6}, "layers must be at most"),
        ("megabyte-tiny", {"P": 2**18, "D_G": 2**18, "g_nheads": 2**18}, "more than a tensor can hold"),
        ("d3pm-demo", {"n_layers": 10**6}, "n_layers must be at most"),
    ],
)
def test_sizes_past_the_limits_are_refused(preset, changes, message):
    with pytest.raises(ModelError, match=message):
        plan_model(preset, **changes)


def test_what_has_no_room_can_be_planned_but_not_built(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 10**9)
    assert sum(weight.numel() for weight in plan_model("amber-7b").model.parameters()) == 6_738_415_616
    with pytest.raises(ModelError, match=r"6,738,415,616 weights need 13\.5 GB of memory, but this machine has 1\.0"):
        load_model("amber-7b", dtype="bfloat16")
    with pytest.raises(ModelError, match=r"100 rows of 100,000 tokens need 10\.2 GB"):  # 2 layers × 2 × 64 floats each
        generate(tiny("llama"), [[1]] * 100, 100_000)
    with pytest.raises(ModelError, match="the limits are 65,536 rows"):
        generate(tiny("mamba"), [[1]] * 70_000, 1, eos_id=0)


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_a_parent_cgroups_limit_counts(tmp_path, monkeypatch, line, file):
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    (step := (tmp_path / file).parent / "step").mkdir(parents=True)
    (step / "memory.max").write_text("max\n")
    assert limits.available_memory() > 10**6
    (tmp_path / file).write_text("1000000\n")
    assert limits.available_memory() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_under_a_memory_cap_commands_refuse_in_one_line(tmp_path):
    code = """
import contextlib, resource, sys, psutil
import longzoo.train.lm, longzoo.eval.passkey, longzoo.tools.convert, longzoo.tools.generate
from longzoo.__main__ import main
model, out = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, -1))
for command in (
    ["convert", "-m", "mamba-790m", "--output-dir", out],
    ["generate", "-m", model, "--prompt", "x" * 1000, "--num-samples", "4000", "--device", "cpu"],
    ["eval", "passkey", "-m", model, "--lengths", "5000000", "--output-dir", out, "--device", "cpu"],
    ["train", "lm", "--seq-length", "1000000", "--output-dir", out, "--device", "cpu"],
    ["train", "lm", "--model", "mamba-790m", "--output-dir", out, "--device", "cpu"],
):
    with contextlib.suppress(SystemExit):
        main(command)
"""
    command = [sys.executable, "-c", code, saved("llama", tmp_path / "m"), tmp_path / "out"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stderr.splitlines()
    assert len(lines) == 5 and all(line.startswith("error: ") and "GB of memory" in line for line in lines), lines
