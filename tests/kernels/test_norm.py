from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS, TOLERANCE, assert_matches, outputs_and_gradients, threads

from longzoo.kernels.norm import add_rms_norm, rms_norm

BACKENDS = ["cpu", "reference"]
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
LEADING = st.sampled_from([(), (1,), (5,), (2, 3)])


def torch_norm(x, weight, gate=None, groups=1, eps=1e-5):
    v = x if gate is None else x * F.silu(gate)
    return torch.cat([F.rms_norm(part, part.shape[-1:], eps=eps) for part in v.chunk(groups, -1)], -1) * weight


def torch_add_norm(x, residual, weight):
    return torch_norm(x + residual, weight), x + residual


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=50)
@given(
    leading=LEADING,
    size=st.sampled_from([3, 16, 17, 100]),
    groups=st.integers(1, 3),
    gated=st.booleans(),
    eps=st.sampled_from([1e-5, 0.1]),
    dtype=DTYPES,
    layout=st.sampled_from(LAYOUTS),
)
def test_matches_torch(backend, leading, size, groups, gated, eps, dtype, layout):
    torch.manual_seed(0)
    x, gate = torch.randn(2, *leading, size * groups).to(dtype)
    inputs = {"x": x, "weight": torch.randn(size * groups), "gate": gate if gated else None}
    ours = partial(rms_norm, groups=groups, eps=eps, backend=backend)
    assert_matches(ours, partial(torch_norm, groups=groups, eps=eps), inputs, layout)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=40)
@given(LEADING, st.sampled_from([3, 16, 45]), DTYPES, st.booleans(), st.sampled_from(LAYOUTS))
def test_residual_add(backend, leading, width, dtype, wide_stream, layout):
    torch.manual_seed(0)
    x, residual = torch.randn(2, *leading, width)
    inputs = {
        "x": x.to(dtype),
        "residual": residual if wide_stream else residual.to(dtype),
        "weight": torch.randn(width),
    }
    y, total = add_rms_norm(**inputs, backend=backend)
    assert (y.dtype, total.dtype) == (dtype, inputs["residual"].dtype)
    tolerance = None if wide_stream else TOLERANCE[dtype]  # a 16-bit sum is rounded before it is normalised
    assert_matches(partial(add_rms_norm, backend=backend), torch_add_norm, inputs, layout, tolerance)


@pytest.mark.parametrize("count", [1, 3])
def test_many_rows_are_right_and_repeat(count):
    torch.manual_seed(0)
    inputs = {"x": torch.randn(5001, 24), "residual": torch.randn(5001, 24), "weight": torch.randn(24)}
    ours = partial(add_rms_norm, backend="cpu")
    with threads(count):
        assert_matches(ours, torch_add_norm, inputs)
        first, second = (outputs_and_gradients(ours, inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("backend", BACKENDS)
def test_float16_squares_do_not_overflow(backend):
    inputs = {"x": torch.tensor([[3e4, -5e4, 1e4]]).half(), "weight": torch.ones(3)}
    assert_matches(partial(rms_norm, backend=backend), torch_norm, inputs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(5)}, ValueError, r"weight must have shape \(6,\)"),
        ({"gate": torch.ones(6)}, ValueError, "gate must have shape"),
        ({"x": torch.ones(2, 6, dtype=torch.int64)}, TypeError, "x must be float32"),
        ({"groups": 4}, ValueError, "groups must divide"),
        ({"eps": -1.0}, ValueError, "eps must not be negative"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        rms_norm(**{"x": torch.ones(2, 6), "weight": torch.ones(6)} | change)
