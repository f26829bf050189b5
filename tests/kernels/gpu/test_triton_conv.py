import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS
from triton_checks import DTYPES, assert_agrees, normal, watch  # noqa: F401

from longzoo.kernels.conv import causal_conv1d, gpu

OPTIONAL = ("bias", "initial_state", "reset", "mask")


def inputs(batch, length, channels, width, dtype=torch.float32, present=OPTIONAL, real=0.7):
    tensors = {"x": normal(batch, length, channels, dtype=dtype), "weight": normal(channels, width)}
    tensors |= {"bias": normal(channels), "initial_state": normal(batch, channels, width - 1)}
    tensors |= {"reset": torch.rand(batch, length) < 0.1, "mask": torch.rand(batch, length) < real}
    return {name: tensor for name, tensor in tensors.items() if name in present or name not in OPTIONAL}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_at_ragged_sizes(dtype):
    assert_agrees(causal_conv1d, inputs(1, 19, 259, 4, dtype), "sliced", activation="silu")


@pytest.mark.parametrize("length", [1, 2, 3])
def test_fewer_tokens_than_the_window(length):
    assert_agrees(causal_conv1d, inputs(3, length, 5, 5), "strided", activation="silu")


@pytest.mark.parametrize(("width", "channels"), [(1, 3), (2, 3), (7, 130), (19, 65)])
def test_every_block_size_and_a_window_wider_than_a_span(width, channels):
    assert_agrees(causal_conv1d, inputs(1, 35 if width > 8 else 18, channels, width, present=OPTIONAL[:2]))


@settings(max_examples=14)
@given(st.integers(1, 14), st.integers(1, 5), st.sets(st.sampled_from(OPTIONAL)), st.sampled_from(LAYOUTS), st.data())
def test_edges_of_documents_padding_and_spans_meet_anywhere(length, width, present, layout, data):
    torch.manual_seed(length)
    tensors = inputs(2, length, 3, width, present=present, real=data.draw(st.sampled_from([0.3, 0.8])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "SHORTEST_SPAN", 4)
        assert_agrees(causal_conv1d, tensors, layout, activation=data.draw(st.sampled_from([None, "silu"])))


def test_padding_on_either_side_and_a_row_of_nothing_else():
    t = torch.arange(36)
    assert_agrees(causal_conv1d, inputs(3, 36, 3, 4) | {"mask": torch.stack([t >= 20, t < 16, t < 0])})
