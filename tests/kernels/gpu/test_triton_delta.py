import pytest
import torch
from delta_rule import HARD, hard, make, recurrence
from op_checks import assert_matches
from triton_checks import DTYPES, assert_agrees, on_triton, watch  # noqa: F401

from longzoo.kernels.delta import gated_delta_rule


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_at_ragged_sizes(dtype):
    assert_agrees(gated_delta_rule, make(1, 37, 1, 2, 19, 35, dtype=dtype), "sliced", dtype)


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("present", [(), ("initial_state", "mask")])
def test_shortest_lengths(length, present):
    assert_agrees(gated_delta_rule, make(2, length, 2, 2, present=present), "strided")


@pytest.mark.parametrize("kind", HARD)
def test_traps(kind):
    assert_matches(on_triton(gated_delta_rule), recurrence, hard(kind, 50))


def test_a_state_that_float16_cannot_hold():
    inputs = make(1, 20, 1, 1, dtype=torch.float16, present=["initial_state"])
    inputs["initial_state"] *= 1e5
    assert all(x.isfinite().all() for x in on_triton(gated_delta_rule, scale=1e-3)(**inputs))
