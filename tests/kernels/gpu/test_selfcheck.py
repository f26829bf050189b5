import pytest
import torch
from triton_checks import DEVICE, watch  # noqa: F401

from longzoo.kernels.norm import gpu as norm_gpu
from longzoo.kernels.runtime import BackendError, FallbackWarning, backend, selfcheck


@pytest.mark.parametrize("op", [op for op in selfcheck.OPS if op not in selfcheck.CPU_ONLY])
def test_our_kernels_pass(op):
    assert selfcheck.mismatch(op, DEVICE) is None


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
