import sys
import sysconfig
import types

import pytest
import torch
from triton.runtime.build import compile_module_from_src
from triton_checks import DEVICE, watch  # noqa: F401

from longzoo.kernels.norm import gpu as norm_gpu
from longzoo.kernels.runtime import BackendError, FallbackWarning, backend, peers, selfcheck, tuning


@pytest.mark.parametrize("op", [op for op in selfcheck.OPS if op not in selfcheck.CPU_ONLY])
def test_our_kernels_pass(op):
    assert selfcheck.mismatch(op, DEVICE) is None


@pytest.mark.parametrize(
    ("op", "widths", "dtype"),
    [
        ("ssd", (1, 16, 1, 32), torch.bfloat16),
        ("delta", (1, 1, 16, 16), torch.bfloat16),
        ("attention", (1, 1, 256), torch.float32),
    ],
)
def test_the_tiles_of_a_card_without_tensor_cores_give_the_same_values(op, widths, dtype, monkeypatch):
    for module in ("runtime", "attention"):
        monkeypatch.setattr(f"longzoo.kernels.{module}.gpu.has_tensor_cores", lambda _: False)
    case = peers.describe(op).case(peers.Form(widths, masked=True), 1, 40)
    assert selfcheck.check(case, "triton", DEVICE, dtype).passed


def test_first_use_may_come_in_any_mode_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE.type), torch.device("meta"):
        assert selfcheck.mismatch("norm", DEVICE) is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_gradient_is_reported(monkeypatch, factor):
    backward = norm_gpu.backward
    monkeypatch.setattr(norm_gpu, "backward", lambda *given: (backward(*given)[0] * factor, *backward(*given)[1:]))
    assert "disagree with the reference" in selfcheck.mismatch("norm", DEVICE)


def test_running_out_of_memory_is_no_verdict(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(norm_gpu, "forward", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        selfcheck.mismatch("norm", DEVICE)


@pytest.mark.parametrize(("lack", "advice"), [("headers", "Python's headers"), ("compiler", "no C compiler")])
def test_what_triton_lacks_to_build_its_driver_is_named(lack, advice, monkeypatch, tmp_path):
    def build_a_driver(*_):
        compile_module_from_src("#include <Python.h>", "driver")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(selfcheck, "check", build_a_driver)
    monkeypatch.setattr(selfcheck, "usual_dtype", lambda _: torch.float32)
    if lack == "headers":
        monkeypatch.setattr(sysconfig, "get_paths", lambda **_: {"include": str(tmp_path)})
    else:
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    reason = selfcheck.mismatch("norm", torch.device("cuda", 0))
    assert advice in reason and selfcheck.REMEDY not in reason


def test_a_triton_under_another_name_finds_its_tuning_table(monkeypatch):
    """As ROCm's: the module is there, but no distribution is called triton."""
    monkeypatch.delenv("LONGZOO_TUNING", raising=False)
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__="3.7.0+rocm"))
    monkeypatch.setattr(sys, "path", [])
    assert tuning.table_file(DEVICE).name.endswith("-triton-3.7.0+rocm.json")


def test_a_failed_check_runs_once_and_turns_the_backend_off(monkeypatch):
    calls, mismatch, gpu = [], selfcheck.mismatch, torch.device("cuda", 0)
    monkeypatch.setattr(norm_gpu, "forward", lambda *_: 1 / 0)
    monkeypatch.setattr(selfcheck, "mismatch", lambda op, device: calls.append(op) or mismatch(op, DEVICE))
    monkeypatch.setattr(backend, "_verdicts", {})
    monkeypatch.setattr(backend, "_warned", set())
    with pytest.warns(FallbackWarning, match=r"do not run on .*ZeroDivisionError"):
        assert backend._choose("norm", None, gpu, False) == "reference"
    with pytest.raises(BackendError, match="longzoo doctor"):
        backend._choose("norm", "triton", gpu, False)
    assert calls == ["norm"]
