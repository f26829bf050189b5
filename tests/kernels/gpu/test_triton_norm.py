import pytest
import torch
from op_checks import LAYOUTS
from triton_checks import DTYPES, assert_agrees, normal, watch  # noqa: F401

from longzoo.kernels.norm import add_rms_norm, gpu, rms_norm


@pytest.mark.parametrize("width", [1, 13, 24, 50, 100, 200, 300, 1000, 2000, 4000, 5120, 16400])
def test_every_tiling(width):
    assert_agrees(rms_norm, {"x": normal(3, width), "gate": normal(3, width), "weight": normal(width)}, eps=0.1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_plain_in_any_layout(layout):
    assert_agrees(rms_norm, {"x": normal(2, 9, 77), "weight": normal(77)}, layout, eps=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [200, 8200])
def test_a_float32_residual(dtype, width):
    tensors = {"x": normal(5, width, dtype=dtype), "residual": normal(5, width), "weight": normal(width)}
    assert_agrees(add_rms_norm, tensors, "sliced")


def test_a_bfloat16_residual():
    tensors = {name: normal(5, 70, dtype=torch.bfloat16) for name in ("x", "residual")}
    assert_agrees(add_rms_norm, tensors | {"weight": normal(70, dtype=torch.bfloat16)})


@pytest.mark.parametrize("dtype", DTYPES)
def test_gated_groups(dtype):
    tensors = {"x": normal(35, 99, dtype=dtype), "gate": 20 * normal(35, 99, dtype=dtype), "weight": normal(99)}
    assert_agrees(rms_norm, tensors, "sliced", groups=3)


def test_a_program_takes_several_tiles(monkeypatch):
    monkeypatch.setattr(gpu, "multiprocessors", lambda device: 1)
    assert_agrees(rms_norm, {"x": normal(37, 600), "weight": normal(600)}, groups=2)
