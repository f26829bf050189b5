"""Every kernel compiles for real GPUs at the sizes of real models, within their registers and shared memory."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]
SHARED_MEMORY = {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
WORKLOADS = {  # the file whose kernels each must compile, all of them
    "scan": "scan/gpu_kernels.py",
    "conv": "conv/gpu.py",
    "norm": "norm/gpu.py",
    "cross_entropy": "cross_entropy/gpu.py",
    "ssd": "ssd/gpu_kernels.py",
    "delta": "delta/gpu_kernels.py",
    "hsa": "hsa/gpu_attend.py",
    "select": "hsa/gpu_select.py",
    "attention": "attention/gpu.py",
    "nsa": "nsa/gpu.py",
    "step": "step/gpu_kernels.py",
}
WARP_GROUP_MATMULS = {"sweep", "within_chunks", "across_chunks", "_backward_keys"}


def kernels_in(file):
    """The jitted functions that no other one calls."""
    tree = ast.parse((ROOT / "kernels" / file).read_text())
    jitted = [node for node in tree.body if "jit" in "".join(map(ast.unparse, getattr(node, "decorator_list", [])))]
    called = {node.id for function in jitted for node in ast.walk(function) if isinstance(node, ast.Name)}
    return {function.name for function in jitted} - called


@pytest.mark.parametrize("target", SHARED_MEMORY)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_kernels_fit_the_target(workload, target):
    dtypes = ["bfloat16"] if target == "gfx942" else ["bfloat16", "float32"]
    command = [sys.executable, ROOT / "tests/support/triton_compile.py", target, *(f"{workload}:{t}" for t in dtypes)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    compiled = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in compiled} >= kernels_in(WORKLOADS[workload]) != set()
    assert [kernel for kernel in compiled if kernel["shared"] > SHARED_MEMORY[target]] == []
    if target == "gfx942":
        return
    assert [kernel for kernel in compiled if kernel["spilled"] or kernel["atomics"]] == []
    for kernel in compiled:
        if workload == "scan":  # a tile's steps lie in one lane's registers, or there would be hundreds
            assert kernel["shuffles"] <= 32, kernel
        if target == "sm_90" and kernel["kernel"] in WARP_GROUP_MATMULS and "bfloat16" in kernel["workload"]:
            assert kernel["matmul"] == "wgmma", kernel
    if workload in ("conv", "cross_entropy"):  # the first sizes are multiples of 8 but not of 16
        assert compiled[0]["vector_loads"] and compiled[1]["vector_loads"]
