"""Every kernel compiles for real GPUs at the sizes of real models, within their registers and shared memory."""

import ast
import re

import pytest
from launch import ROOT, compiled_kernels

pytest.importorskip("triton")
pytestmark = pytest.mark.targets

# An A100 has 163 KiB, but gets the same kernels as the smaller cards of its generation.
SHARED_MEMORY = {"sm_75": 64 * 1024, "sm_80": 99 * 1024, "sm_86": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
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
WITH_MATMULS = ("ssd", "delta", "hsa", "select", "attention", "experts", "nsa")
HOPPERS = {"ssd:bfloat16", "hsa:bfloat16"}
WARP_GROUP_MATMULS = {"sweep", "within_chunks", "across_chunks", "_backward_keys"}


def kernels_in(file):
    """The jitted functions that no other one calls."""
    tree = ast.parse((ROOT / "kernels" / file).read_text())
    jitted = [node for node in tree.body if "jit" in "".join(map(ast.unparse, getattr(node, "decorator_list", [])))]
    called = {node.id for function in jitted for node in ast.walk(function) if isinstance(node, ast.Name)}
    return {function.name for function in jitted} - called


@pytest.mark.parametrize(
    ("target", "release"), [("sm_80", "pinned"), ("sm_90", "newest"), ("gfx942", "newest"), ("sm_90", "oldest")]
)
def test_kernels_fit_the_target(target, release):
    # Only a matmul's tiles depend on the card, so the other kernels are compiled in float32 just once.
    in_float32 = {("sm_90", "newest"): WORKLOADS, ("sm_80", "pinned"): WITH_MATMULS}.get((target, release), ())
    names = [f"{name}:bfloat16" for name in WORKLOADS] + [f"{name}:float32" for name in in_float32]
    compiled = compiled_kernels(target, release, *names)
    for file in WORKLOADS.values():
        module = f"longzoo.kernels.{file.removesuffix('.py').replace('/', '.')}"
        assert {kernel["source"] for kernel in compiled} >= {f"{module}.{name}" for name in kernels_in(file)} != set()
    assert [kernel for kernel in compiled if kernel["shared"] > SHARED_MEMORY[target]] == []
    if target == "gfx942":
        return
    assert [kernel for kernel in compiled if kernel["atomics"]] == []
    assert target != "sm_90" or [kernel for kernel in compiled if kernel["transposed_products"]] == []
    if release == "oldest":
        return
    # Without a matmul, a kernel is laid out alike on every card, so it must fit the smallest.
    assert [kernel for kernel in compiled if not kernel["matmul"] and kernel["shared"] > SHARED_MEMORY["sm_75"]] == []
    # The sine of a huge argument uses the stack.
    assert [kernel for kernel in compiled if kernel["spilled"] > 32 * (kernel["kernel"] == "elementwise")] == []
    for kernel in compiled:
        if kernel["workload"].startswith("scan"):  # a tile's steps lie in one lane, or there would be hundreds
            assert kernel["shuffles"] <= 32, kernel
        if target == "sm_90" and kernel["kernel"] in WARP_GROUP_MATMULS and kernel["workload"] in HOPPERS:
            assert kernel["matmul"] == "wgmma", kernel
    for workload in ("conv:bfloat16", "cross_entropy:bfloat16"):  # the first sizes are multiples of 8 but not of 16
        assert all(kernel["vector_loads"] for kernel in [x for x in compiled if x["workload"] == workload][:2])


@pytest.mark.parametrize("target", ["sm_75", "sm_86"])
def test_matmuls_fit_the_shared_memory_of_small_cards(target):
    """The widest heads reach the largest tiles of SSD, the delta rule and HSA, so those need no other sizes."""
    names = [f"{name}:bfloat16" for name in ("widest", "attention", "experts", "nsa", "select")] + ["widest:float32"]
    compiled = compiled_kernels(target, "pinned", "--layout", *names)
    assert {kernel["workload"] for kernel in compiled} == set(names)
    assert [kernel for kernel in compiled if kernel["shared"] > SHARED_MEMORY[target]] == []


def test_the_pinned_triton_is_that_of_the_pinned_torch():
    """Whoever moves torch's pin must look up the Triton that its CUDA build requires."""
    [pin] = re.findall(r"^torch==\S+", (ROOT / "requirements.txt").read_text(), re.M)
    assert f" {pin} " in (ROOT / "tests/pinned.txt").read_text()
