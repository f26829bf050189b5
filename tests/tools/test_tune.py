import json

import pytest
import torch
from triton_checks import DEVICE, watch  # noqa: F401

from longzoo.kernels.cross_entropy import gpu
from longzoo.kernels.runtime import selfcheck, tuning
from longzoo.tools import doctor, tune

TILE, WARPS = "cross_entropy tile, 16 bits", "cross_entropy warps, 16 bits"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGZOO_TUNING", str(tmp_path / "table.json"))
    tuning.table.cache_clear()
    yield tmp_path / "table.json"
    tuning.table.cache_clear()


def test_the_fastest_setting_that_is_right_is_saved_and_read(file, monkeypatch, capsys):
    """A clock by which larger settings are faster, and a largest tile that gives wrong results."""
    forward, cases = gpu.forward, tune.large_cases

    def wrong_at_the_largest(*arguments):
        loss, lse = forward(*arguments)
        return loss * (2 if tuning.table(DEVICE).get(TILE) == 16384 else 1), lse

    def clock(*_):
        return 1 / tuning.table(DEVICE).get(TILE, 4096) / tuning.table(DEVICE).get(WARPS, 8)

    file.write_text(json.dumps({"format_version": 1, "settings": {"conv warps, 16 bits": 4, TILE: 16}}))
    monkeypatch.setattr(gpu, "forward", wrong_at_the_largest)
    monkeypatch.setattr(tune, "seconds_per_call", clock)
    monkeypatch.setattr(tune, "large_cases", lambda op, _: cases(op, smoke=True))
    tune.main(["--device", "cpu", "--ops", "cross_entropy"])
    assert f"{TILE} = 16384: ArithmeticError" in capsys.readouterr().out
    assert json.loads(file.read_text())["settings"] == {"conv warps, 16 bits": 4, TILE: 8192, WARPS: 16}
    tuning.table.cache_clear()
    options = gpu.Options(-100, 0.0, 0.0, 1.0, 0.0)
    blocks = [gpu._settings(torch.empty(1, 50000, dtype=t), options)["BLOCK"] for t in (torch.half, torch.float)]
    assert blocks == [8192, 4096]


@pytest.mark.parametrize(
    "text", ["{", '{"format_version": 2, "settings": {}}', '{"format_version": 1, "settings": {"a": 0}}']
)
def test_a_damaged_table_is_named_and_left_out(file, text):
    file.write_text(text)
    with pytest.warns(UserWarning, match="table.json"):
        assert tuning.table(DEVICE) == {}


def test_the_large_tier_notices_a_result_that_changes_from_call_to_call(monkeypatch, capsys):
    cpu, calls = pytest.importorskip("longzoo.kernels.conv.cpu"), []
    forward = cpu.forward

    def racing(*arguments):
        calls.append(results := forward(*arguments))
        return results[0] * (1 + 2e-7 * (len(calls) == selfcheck.REPEATS)), results[1]

    monkeypatch.setattr(cpu, "forward", racing)
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(SystemExit):
        doctor.main(["--device", "cpu", "--large", "--smoke", "--ops", "conv", "--dtypes", "float32"])
    assert "which changed from call to call" in (said := capsys.readouterr().out) and "1 of 2 checks FAILED" in said
