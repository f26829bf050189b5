"""Compiles the Triton kernels for a GPU that is not there, by running the backends on meta tensors.

    python tests/support/triton_compile.py sm_90 [WORKLOAD:DTYPE ...]

prints one JSON line per kernel. It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import os
import re
import subprocess
import sys
import tempfile

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from gpu_workloads import WORKLOADS
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def resources(kernel):
    found = {"kernel": kernel.name, "warps": kernel.metadata.num_warps, "shared": kernel.metadata.shared}
    if "cubin" not in kernel.asm:
        return found
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = kernel.asm["ptx"]
    return found | {
        "registers": int(registers),
        "spilled": int(stack),
        "transposed_products": len(re.findall(r"tt\.trans .* : tensor<[^>]*#mma\d*> ->", kernel.asm["ttgir"])),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
        "shuffles": ptx.count("shfl.sync"),
        "vector_loads": len(re.findall(r"ld\.global\S*\.v[24]|cp\.async\.c", ptx)),
        "matmul": "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else None,
    }


def main(target, *names):
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[target]))
    run, seen = JITFunction.run, set()

    def compile_only(self, *arguments, grid, warmup, **constants):
        kernel = run(self, *arguments, grid=grid, warmup=True, **constants)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            source = f"{self.fn.__module__}.{self.fn.__name__}"
            facts = {"workload": name, "source": source, "grid": grid, "triton": triton.__version__}
            print(json.dumps(facts | resources(kernel)), flush=True)

    JITFunction.run = compile_only
    for name in names or [f"{workload}:{dtype}" for workload in WORKLOADS for dtype in ("bfloat16", "float32")]:
        workload, dtype = name.split(":")
        WORKLOADS[workload](getattr(torch, dtype))


if __name__ == "__main__":
    main(*sys.argv[1:])
