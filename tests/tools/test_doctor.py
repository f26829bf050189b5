import re

import pytest

from longzoo.kernels.norm import cpu as norm_cpu
from longzoo.kernels.runtime import selfcheck
from longzoo.tools import doctor


@pytest.fixture(autouse=True)
def _no_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def run(capsys, *flags):
    try:
        doctor.main(["--device", "cpu", *flags])
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, "".join(capsys.readouterr())


def test_every_op_is_checked_in_every_type(capsys):
    status, report = run(capsys, "--strict")
    cases = sum(len(selfcheck.cases(op)) for op in selfcheck.OPS if op not in selfcheck.GPU_ONLY)
    assert status == 0 and f"All {3 * cases} checks passed" in report
    assert re.search(r"^cpu +on: native", report, re.M)
    assert re.search(r"^triton +off: it takes GPU tensors", report, re.M)


def test_a_wrong_gradient_is_named(capsys, monkeypatch):
    backward = norm_cpu.backward

    def slightly_off(*arguments):
        dx, dweight, *rest = backward(*arguments)
        return dx, dweight * 1.001, *rest

    monkeypatch.setattr(norm_cpu, "backward", slightly_off)
    status, report = run(capsys, "--ops", "norm", "conv", "--dtypes", "float32")
    assert status == 1 and "FAILED in the gradient of weight" in report and "2 of 3 checks FAILED" in report


def test_a_kernel_that_raises_fails_its_check(capsys, monkeypatch):
    monkeypatch.setattr(norm_cpu, "forward", lambda *_: 1 / 0)
    status, report = run(capsys, "--ops", "norm")
    assert status == 1 and "FAILED with ZeroDivisionError" in report


@pytest.mark.parametrize("strict", [False, True])
def test_without_a_compiler_the_reference_is_checked(capsys, monkeypatch, strict):
    monkeypatch.setattr(doctor, "unavailable", lambda op, backend, _: None if backend == "reference" else "no compiler")
    status, report = run(capsys, *["--strict"] * strict)
    assert status == strict and "off: no compiler" in report and "checks passed" in report
    assert re.search(r"^selective scan +reference +float32", report, re.M)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--ops", "scam"], "choose from scan"), (["--device", "cuda:99"], "GPUs"), (["--device", "tpu"], "cpu, cuda or")],
)
def test_mistakes_get_one_line(capsys, flags, message):
    status, report = run(capsys, *flags)
    assert status == 2 and message in report and report.count("\n") == 1
