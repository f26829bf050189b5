"""The gated delta rule against a float64 recurrence, on every backend."""

from functools import partial

import pytest
import torch
from delta_rule import HARD, OPTIONAL, hard, in_pieces, make, recurrence
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS, assert_matches, assert_near

from longzoo.kernels.delta import gated_delta_rule

BACKENDS = ["reference", "cpu"]


def on(backend, **options):
    return partial(gated_delta_rule, backend=backend, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_the_recurrence(backend, layout):
    assert_matches(on(backend, scale=0.7), partial(recurrence, scale=0.7), make(length=150), layout)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", HARD)
def test_traps(backend, kind):
    assert_matches(on(backend), recurrence, hard(kind))


@settings(max_examples=25)
@given(
    st.integers(1, 140), st.integers(1, 40), st.integers(1, 70), st.integers(1, 3), st.sets(st.sampled_from(OPTIONAL))
)
def test_any_size(length, K, V, sharing, present):
    inputs = make(1, length, 2, 2 * sharing, K, V, present)
    assert_matches(on("cpu"), recurrence, inputs)
    with torch.no_grad():  # a few steps then take the decoding path
        short = {name: x if name == "initial_state" else x[:, :3] for name, x in inputs.items()}
        for ours, expected in zip(on("cpu")(**short), on("reference")(**short), strict=True):
            assert_near(ours, expected)


@pytest.mark.parametrize("threads", [1, 5])
def test_wide_heads_on_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches(on("cpu"), recurrence, make(1, 40, 1, 2, 128, 256))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("backend", BACKENDS)
def test_pieces_are_the_whole(backend):
    assert_matches(in_pieces(on(backend), [1, 0, 33, 36]), recurrence, make())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_with_a_state_that_float16_cannot_hold(backend, dtype):
    assert_matches(on(backend), recurrence, make(dtype=dtype))
    inputs = make(dtype=dtype, present=["initial_state"])
    inputs["initial_state"] *= 1e5
    o, state = on(backend, scale=1e-3)(**inputs)
    assert o.isfinite().all()
    assert_near(state, recurrence(**{name: x.double() for name, x in inputs.items()})[1])


def test_transformers_agrees():
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    x = make(heads=2, present=["initial_state"])
    theirs = torch_chunk_gated_delta_rule(
        *list(x.values())[:5], initial_state=x["initial_state"], output_final_state=True
    )
    torch.testing.assert_close(gated_delta_rule(**x), tuple(theirs), rtol=1e-4, atol=1e-4)


def test_opcheck(monkeypatch):
    monkeypatch.setattr(
        "longzoo.kernels.delta.cpu.empty", lambda shape, dtype=None: torch.full(shape, torch.nan, dtype=dtype)
    )
    x = [tensor.requires_grad_() for tensor in make(1, 5, present=["initial_state"]).values()]
    torch.library.opcheck(torch.ops.longzoo.delta, ("cpu", *x, 0.5, True))
    x = [tensor.detach() for tensor in x]
    results = torch.ops.longzoo.delta("cpu", *x, 0.5, True)
    torch.library.opcheck(torch.ops.longzoo.delta_backward, ("cpu", *results[:2], *x, 0.5, *results[2:]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": torch.zeros(2, 70, 3, 9)}, "log_decay"),
        ({"k": torch.zeros(2, 70, 2, 6)}, "k"),
        ({"scale": torch.nan}, "scale"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(ValueError, match=message):
        gated_delta_rule(**make() | change)
