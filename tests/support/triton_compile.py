"""Compiles the Triton kernels for a GPU that is not there, by running the backends on meta tensors.

    python tests/support/triton_compile.py sm_90 [--layout] [WORKLOAD:DTYPE ...]

prints one JSON line per kernel. With --layout, compiling for NVIDIA stops once shared memory has been laid out, which
is several times as quick. It needs a process of its own, without TRITON_INTERPRET.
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
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptx_version_from_options
from triton.runtime.jit import JITFunction

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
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


class LaidOut(Exception):
    """Carries what is known of a kernel out of the compiler."""


def stop_after_layout(backend, module, metadata, options, capability):
    """In place of the lowering to LLVM: only the passes that decide how much shared memory a kernel asks for."""
    manager, version = ir.pass_manager(module.context), get_ptx_version_from_options(options, capability)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
    manager.run(module, "layout")
    raise LaidOut(metadata["hash"], {"shared": module.get_int_attr("ttg.shared")})


def resources(kernel):
    found = {"warps": kernel.metadata.num_warps, "shared": kernel.metadata.shared}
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
    if names[:1] == ("--layout",):
        CUDABackend.make_llir, names = stop_after_layout, names[1:]

    def compile_only(self, *arguments, grid, warmup, **constants):
        try:
            kernel = run(self, *arguments, grid=grid, warmup=True, **constants)
            identity, found = kernel.hash, None
        except LaidOut as stop:
            identity, found = stop.args
        if identity not in seen:
            seen.add(identity)
            facts = {"workload": name, "source": f"{self.fn.__module__}.{self.fn.__name__}", "kernel": self.fn.__name__}
            facts |= {"grid": grid, "triton": triton.__version__}
            print(json.dumps(facts | (found or resources(kernel))), flush=True)

    JITFunction.run = compile_only
    for name in names or [f"{workload}:{dtype}" for workload in WORKLOADS for dtype in ("bfloat16", "float32")]:
        workload, dtype = name.split(":")
        WORKLOADS[workload](getattr(torch, dtype))


if __name__ == "__main__":
    main(*sys.argv[1:])
