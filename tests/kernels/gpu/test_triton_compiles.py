"""Every kernel compiles for real GPUs at the sizes of real models, within their registers and shared memory."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from launch import oldest_releases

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
    "experts": "experts/gpu.py",
    "nsa": "nsa/gpu.py",
    "step": "step/gpu_kernels.py",
}
HOPPERS = {"ssd:bfloat16", "hsa:bfloat16"}
WARP_GROUP_MATMULS = {"sweep", "within_chunks", "across_chunks", "_backward_keys"}


def kernels_in(file):
    """The jitted functions that no other one calls."""
    tree = ast.parse((ROOT / "kernels" / file).read_text())
    jitted = [node for node in tree.body if "jit" in "".join(map(ast.unparse, getattr(node, "decorator_list", [])))]
    called = {node.id for function in jitted for node in ast.walk(function) if isinstance(node, ast.Name)}
    return {function.name for function in jitted} - called


@pytest.mark.parametrize(("target", "release"), [*((target, "newest") for target in SHARED_MEMORY), ("sm_90", "3.6")])
def test_kernels_fit_the_target(target, release):
    dtypes = ["bfloat16", "float32"] if release == "newest" and target != "gfx942" else ["bfloat16"]
    command = [sys.executable, ROOT / "tests/support/triton_compile.py", target]
    command += [f"{workload}:{dtype}" for workload in WORKLOADS for dtype in dtypes]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | ({} if release == "newest" else oldest_releases())
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    compiled = [json.loads(line) for line in result.stdout.splitlines()]
    assert release == "newest" or compiled[0]["triton"].startswith(release)
    for file in WORKLOADS.values():
        module = f"longzoo.kernels.{file.removesuffix('.py').replace('/', '.')}"
        assert {kernel["source"] for kernel in compiled} >= {f"{module}.{name}" for name in kernels_in(file)} != set()
    assert [kernel for kernel in compiled if kernel["shared"] > SHARED_MEMORY[target]] == []
    if target == "gfx942":
        return
    assert [kernel for kernel in compiled if kernel["atomics"]] == []
    assert target != "sm_90" or [kernel for kernel in compiled if kernel["transposed_products"]] == []
    if release != "newest":
        return
    # The sine of a huge argument uses the stack.
    assert [kernel for kernel in compiled if kernel["spilled"] > 32 * (kernel["kernel"] == "elementwise")] == []
    for kernel in compiled:
        if kernel["workload"].startswith("scan"):  # a tile's steps lie in one lane, or there would be hundreds
            assert kernel["shuffles"] <= 32, kernel
        if target == "sm_90" and kernel["kernel"] in WARP_GROUP_MATMULS and kernel["workload"] in HOPPERS:
            assert kernel["matmul"] == "wgmma", kernel
    for workload in ("conv:bfloat16", "cross_entropy:bfloat16"):  # the first sizes are multiples of 8 but not of 16
        assert all(kernel["vector_loads"] for kernel in [x for x in compiled if x["workload"] == workload][:2])
