from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS, assert_matches, assert_near, outputs_and_gradients, threads

from longzoo.kernels.conv import causal_conv1d

BACKENDS = ["cpu", "reference"]
OPTIONAL = ("bias", "initial_state", "reset", "mask")


def sliding_window(x, weight, bias=None, initial_state=None, reset=None, mask=None, activation=None):
    """The definition, a token at a time."""
    state = x.new_zeros(len(x), len(weight), weight.shape[1] - 1) if initial_state is None else initial_state
    ys = []
    for t, token in enumerate(x.unbind(1)):
        real = torch.ones(len(x), dtype=torch.bool) if mask is None else mask[:, t]
        past = state if reset is None else state * ~reset[:, t, None, None]
        window = torch.cat([past, token[..., None]], dim=2)
        y = (window * weight).sum(2) + (0 if bias is None else bias)
        ys.append((y * y.sigmoid() if activation else y) * real[:, None])
        state = torch.where(real[:, None, None], window[..., 1:], state)
    return torch.stack(ys, 1), state


def make(batch=2, length=21, channels=20, width=4, dtype=torch.float32, without=()):
    torch.manual_seed(0)
    inputs = {
        "x": torch.randn(batch, length, channels).to(dtype),
        "weight": torch.randn(channels, width),
        "bias": torch.randn(channels),
        "initial_state": torch.randn(batch, channels, max(width - 1, 0)),
        "reset": torch.rand(batch, length) < 0.2,
        "mask": torch.rand(batch, length) < 0.7,
    }
    return {name: tensor for name, tensor in inputs.items() if name not in without}


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=80)
@given(
    batch=st.integers(1, 3),
    length=st.sampled_from([1, 2, 3, 8, 9, 30]),
    channels=st.sampled_from([1, 7, 16, 35]),
    width=st.sampled_from([4, 4, 1, 2, 3, 7, 20]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    without=st.sets(st.sampled_from(OPTIONAL)),
    activation=st.sampled_from([None, "silu", "swish"]),
    layout=st.sampled_from(LAYOUTS),
)
def test_matches_sliding_window(backend, batch, length, channels, width, dtype, without, activation, layout):
    ours = partial(causal_conv1d, activation=activation, backend=backend)
    inputs = make(batch, length, channels, width, dtype, without)
    assert_matches(ours, partial(sliding_window, activation=activation), inputs, layout)


@pytest.mark.parametrize("backend", BACKENDS)
def test_matches_torch(backend):
    x, weight, bias = make(without=OPTIONAL[1:]).values()
    expected = F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], bias, groups=20).mT
    assert_near(causal_conv1d(x, weight, bias, backend=backend)[0], expected)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("shape", [(1, 50, 2100), (301, 9, 33)])
def test_any_sharing_among_threads_is_right_and_repeats(count, shape):
    ours, inputs = partial(causal_conv1d, backend="cpu"), make(*shape)
    with threads(count):
        assert_matches(ours, sliding_window, inputs)
        first, second = (outputs_and_gradients(ours, inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("without", [(), ("reset", "mask")])
def test_split_equals_whole(backend, without):
    def in_pieces(weight, bias, initial_state, **sequences):
        ys, state = [], initial_state
        for span in map(slice, (0, 1, 3, 6, 6), (1, 3, 6, 6, 40)):
            piece = {name: x[:, span] for name, x in sequences.items()}
            y, state = causal_conv1d(weight=weight, bias=bias, initial_state=state, backend=backend, **piece)
            ys.append(y)
        return torch.cat(ys, 1), state

    assert_matches(in_pieces, sliding_window, make(length=40, without=without))


@pytest.mark.parametrize("backend", BACKENDS)
def test_padding_is_never_read(backend):
    inputs = make() | {"x": torch.full((2, 21, 20), torch.nan), "mask": torch.zeros(2, 21, dtype=torch.bool)}
    y, state = causal_conv1d(**inputs, backend=backend)
    assert not y.any() and torch.equal(state, inputs["initial_state"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(21, 20)}, ValueError, "x must have shape"),
        ({"weight": torch.zeros(20, 1, 4)}, ValueError, r"weight must have shape \(channels, width\)"),
        ({"weight": torch.zeros(20, 0)}, ValueError, "width of at least 1"),
        ({"bias": torch.zeros(20, dtype=torch.int64)}, TypeError, "bias must be float32"),
        ({"initial_state": torch.zeros(2, 20, 4)}, ValueError, r"initial_state must have shape \(2, 20, 3\)"),
        ({"reset": torch.zeros(2, 21, dtype=torch.bool, device="meta")}, ValueError, "reset is on meta"),
        ({"activation": "relu"}, ValueError, "activation must be"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d(**make() | change)
