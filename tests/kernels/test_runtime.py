"""Backend choice, the fall-back and the build cache."""

import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from longzoo.kernels.norm import rms_norm
from longzoo.kernels.runtime import BackendError, FallbackWarning, Library, backend, default_backend, native

X, WEIGHT = torch.ones(2, 4), torch.ones(4)

WITHOUT_COMPILER = """
import torch
from longzoo.kernels.norm import rms_norm
from longzoo.models.mamba import Mamba, MambaConfig

model, ids = Mamba(MambaConfig(d_model=8, n_layer=2, vocab_size=16)), torch.arange(16).view(2, 8)
output = model(ids, targets=ids)
output.loss_sum.backward()
with torch.no_grad():
    print(model(ids[:, :1], output.state).logits.shape)
try:
    rms_norm(torch.ones(2), torch.ones(2), backend="cpu")
except ValueError as error:
    print(error)
"""

FILL = """
#include "native.h"
struct Arguments { Tensor out; double value; };
ENTRY(fill, Arguments) {
    parallel_for(args.out.size[0], threads, [&](Index i) { Buffer<> more(i << 55); *args.out.at(i) = args.value; });
}
"""


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.delenv("LONGZOO_BACKEND", raising=False)
    monkeypatch.setattr(backend, "_warned", set())


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGZOO_CACHE", str(tmp_path / "cache with spaces"))
    (tmp_path / "fill.cpp").write_text(FILL)
    return tmp_path / "fill.cpp"


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], native._compile
    monkeypatch.setattr(native, "_compile", lambda *paths: calls.append(build(*paths)))
    return calls


def fill(source, count=1):
    out = torch.zeros(count)
    Library(source).call("fill", out, 2.5)
    return out.item()


def test_device_then_environment_then_argument(monkeypatch):
    assert default_backend("cpu") == "cpu"
    monkeypatch.setenv("LONGZOO_BACKEND", "reference")
    assert default_backend("cpu") == "reference"
    assert backend.choose_backend("norm", "cpu", X) == "cpu"
    monkeypatch.setenv("LONGZOO_BACKEND", "cuda")
    with pytest.raises(BackendError, match="LONGZOO_BACKEND is 'cuda'; choose from cpu, triton, reference"):
        rms_norm(X, WEIGHT)


def test_a_named_backend_runs_or_raises(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(BackendError, match="TRITON_INTERPRET=1"):
        rms_norm(X, WEIGHT, backend="triton")
    with pytest.raises(BackendError, match="float64 needs the reference"):
        rms_norm(X, WEIGHT.double(), backend="cpu")
    with pytest.raises(BackendError, match="takes CPU tensors, not meta"):
        rms_norm(X.to("meta"), WEIGHT.to("meta"), backend="cpu")


def test_falling_back_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [rms_norm(X.double(), WEIGHT) for _ in range(3)]
        rms_norm(X.to("meta"), WEIGHT.to("meta"))
    assert [warning.category for warning in caught] == [FallbackWarning] and "float64" in str(caught[0].message)
    assert results[0].dtype == torch.float64


def test_without_a_compiler_there_is_one_warning_and_a_remedy(tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "absent"), "LONGZOO_CACHE": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_COMPILER], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("FallbackWarning") == 1 and "install g++" in result.stderr
    assert "[2, 1, 16]" in result.stdout and "the cpu backend cannot run norm: no C++ compiler" in result.stdout


def test_cache_builds_once_per_source_and_processor(source, builds, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fill, [source] * 4)) == [2.5] * 4
    assert len(builds) == 1
    source.write_text(FILL.replace("= args.value", "= -args.value"))
    assert fill(source) == -2.5
    monkeypatch.setattr(native, "processor", lambda: "another")
    assert fill(source) == -2.5 and len(builds) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[: len(whole) // 3],
        lambda whole: whole[:4096].ljust(len(whole), b"\0"),
        lambda whole: whole[:-1] + b"\1",
    ],
    ids=["cut short", "zeroed", "still loads"],
)
def test_a_damaged_library_is_rebuilt_once(source, builds, tmp_path, monkeypatch, damage):
    fill(source)
    copy = shutil.copytree(native.cache_folder(), tmp_path / "copy" / "kernels")  # the first is mapped by now
    (library,) = copy.glob("*.so")
    library.write_bytes(damage(library.read_bytes()))
    monkeypatch.setenv("LONGZOO_CACHE", str(copy.parent))
    assert fill(source) == fill(source) == 2.5 and len(builds) == 2


def test_an_unwritable_cache_keeps_the_fast_path(source, monkeypatch):
    monkeypatch.setenv("LONGZOO_CACHE", str(source))  # a file
    assert fill(source) == 2.5


def test_a_failed_build_says_why_and_leaves_no_library(source):
    source.write_text("#error the cause")
    with pytest.raises(native.BuildError, match=r"the cause.*CXX"):
        fill(source)
    assert not list(native.cache_folder().rglob("*.so"))


def test_a_tensor_whose_memory_was_freed_is_refused():
    weight = WEIGHT.clone()
    weight.untyped_storage().resize_(0)  # as FSDP leaves a parameter between uses
    with pytest.raises(ValueError, match="has no memory"):
        rms_norm(X, weight)


def test_running_out_of_memory_raises(source):
    with pytest.raises(MemoryError, match="fill"):
        fill(source, count=4)
