"""What could go wrong only in native code: other instruction sets, far offsets, memory edges and threading."""

import ctypes
import mmap
import platform
from functools import partial

import pytest
import torch
from op_checks import assert_matches, threads

from longzoo.kernels.conv import causal_conv1d
from longzoo.kernels.cross_entropy import cross_entropy, linear_cross_entropy
from longzoo.kernels.norm import rms_norm
from longzoo.kernels.runtime import Library, native
from longzoo.kernels.runtime.backend import implementation
from longzoo.kernels.scan import selective_scan

OPS = ("scan", "conv", "norm", "cross_entropy", "linear")


def cases(dtype=torch.float32, length=35, channels=37):
    torch.manual_seed(0)
    x, gate, delta = torch.randn(3, 2, length, channels).to(dtype)
    B, C = torch.randn(2, 2, length, 7).to(dtype)
    flags = {"reset": torch.rand(2, length) < 0.1, "mask": torch.rand(2, length) < 0.9}
    target, state = torch.randint(37, (2, length)), torch.randn(2, channels, 7)
    scan = {"u": x, "delta": delta, "A": -torch.rand(channels, 7), "B": B, "C": C, "z": gate, "initial_state": state}
    yield partial(selective_scan, delta_softplus=True), scan | flags
    yield partial(causal_conv1d, activation="silu"), {"x": x, "weight": torch.randn(channels, 4)} | flags
    yield rms_norm, {"x": x, "weight": torch.randn(channels), "gate": gate}
    yield partial(cross_entropy, softcap=3.0, reduction="sum"), {"logits": x, "target": target}
    if dtype == torch.float32:
        yield linear_cross_entropy, {"hidden": x, "weight": torch.randn(75, channels) / 6, "target": target}


def check_all(place=lambda tensor: tensor, **sizes):
    for op, inputs in cases(**sizes):
        placed = {name: place(tensor) for name, tensor in inputs.items()}
        assert_matches(partial(op, backend="cpu"), partial(op, backend="reference"), placed)


def reload_libraries(monkeypatch):
    for op in OPS:
        module = implementation(op, "cpu")
        monkeypatch.setattr(module, "LIBRARY", Library(module.LIBRARY.source))


@pytest.fixture(autouse=True)
def _native_matmul(monkeypatch):
    monkeypatch.setenv("LONGZOO_MATMUL", "native")


@pytest.mark.skipif(platform.machine() != "x86_64" or " avx2 " not in native.processor(), reason="needs AVX2")
@pytest.mark.parametrize(("target", "lanes"), [("haswell", 8), ("x86-64", 4)])
def test_narrower_vectors(monkeypatch, target, lanes):
    """Plain x86-64 takes the portable code throughout, as ARM does."""
    monkeypatch.setenv("LONGZOO_CXXFLAGS", f"-march={target}")
    reload_libraries(monkeypatch)
    assert implementation("scan", "cpu").LIBRARY.lanes == lanes
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        check_all(dtype=dtype)
    for dtype in (torch.bfloat16, torch.float16):  # every 16-bit value, scaled so that it must be rounded
        x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, -1, 16)
        x = x.masked_fill(x.float().abs() < 1e-30, 0)
        y, _ = causal_conv1d(x, torch.full((16, 1), 1.3), backend="cpu")
        torch.testing.assert_close(y, (x.float() * 1.3).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_offsets_beyond_32_bits():
    """Rows 2^31 elements apart, in memory that is mapped but never touched in between."""

    def far_apart(tensor):
        if tensor.dtype != torch.bfloat16:
            return tensor
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
        memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 2**20, flags), dtype=tensor.dtype)
        return memory.as_strided(tensor.shape, (2**31 + 5, tensor.shape[2], 1)).copy_(tensor)

    check_all(far_apart, dtype=torch.bfloat16, length=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [3, 35])
def test_nothing_is_read_past_the_end(dtype, length):
    """Each input ends where a page that may not be read begins."""

    def at_the_edge(tensor):
        size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = mmap.mmap(-1, size + mmap.PAGESIZE)
        placed = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
        edge = ctypes.c_void_p(placed.data_ptr() + tensor.nbytes)
        assert ctypes.CDLL(None).mprotect(edge, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return placed.view(tensor.shape).copy_(tensor)

    check_all(at_the_edge, dtype=dtype, length=length)


def test_threads_of_its_own_where_torch_has_no_openmp():
    libraries = [implementation(op, "cpu").LIBRARY.load() for op in OPS]
    try:
        for library in libraries:
            library.share_pool(None)
        with threads(3):
            check_all(length=70, channels=300)
    finally:
        for library in libraries:
            library.share_pool(native.torch_pool())


def test_default_type_and_device_are_ignored():
    x = torch.full((2, 4), 3.0)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            y = rms_norm(x, x[0], eps=0, backend="cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(y, x)


def test_denormal_results_are_zero_inside_the_kernels():
    x = torch.full((1, 3, 16), 1e-30)
    assert (x * 1e-10).all() and not causal_conv1d(x, torch.full((16, 1), 1e-10), backend="cpu")[0].any()


def test_denormals_survive_outside_the_kernels():
    check_all(length=1)
    assert torch.tensor(1e-38) / 100 > 0
