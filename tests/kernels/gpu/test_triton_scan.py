import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS, assert_near, assert_summarises
from torch.utils._pytree import tree_leaves
from triton_checks import DEVICE, DTYPES, assert_agrees, interpreter_only, normal, on_triton, watch  # noqa: F401

from longzoo.kernels.scan import gpu, selective_scan

OPTIONAL = ("D", "z", "delta_bias", "initial_state", "reset", "mask")


def inputs(batch, length, channels, n, groups=1, dtype=torch.float32, present=OPTIONAL):
    tensors = {name: normal(batch, length, channels, dtype=dtype) for name in ("u", "delta", "z")}
    tensors |= {name: normal(batch, length, groups, n, dtype=dtype) for name in ("B", "C")}
    tensors |= {"A": -normal(channels, n).exp(), "D": normal(channels), "delta_bias": normal(channels) - 3}
    tensors |= {"initial_state": normal(batch, channels, n)}
    tensors |= {"reset": torch.rand(batch, length) < 0.03, "mask": torch.rand(batch, length) < 0.9}
    return {name: tensor for name, tensor in tensors.items() if name in present or name not in OPTIONAL}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_at_ragged_sizes(dtype):
    assert_agrees(selective_scan, inputs(2, 19, 35, 3, dtype=dtype), "sliced", delta_softplus=True, delta_ratio=0.5)


@pytest.mark.parametrize("length", [1, 2, 3])
def test_shortest_lengths(length):
    assert_agrees(selective_scan, inputs(2, length, 6, 2, groups=2), "strided", delta_softplus=True)


@settings(max_examples=8)
@given(st.integers(1, 40), st.integers(1, 34), st.integers(1, 3), st.sets(st.sampled_from(OPTIONAL)), st.data())
def test_any_sizes_layout_and_options(length, per_group, n, present, data):
    torch.manual_seed(length)
    groups, layout = data.draw(st.integers(1, 2)), data.draw(st.sampled_from(LAYOUTS))
    tensors = inputs(1, length, per_group * groups, n, groups, present=present)
    assert_agrees(selective_scan, tensors, layout, delta_softplus=True)


def test_plain_steps_and_more_states_than_one_block():
    tensors = inputs(1, 17, 32, 19, present=())
    assert_agrees(selective_scan, tensors | {"delta": tensors["delta"].abs() / 10})


@pytest.mark.parametrize("resets", [(), (63, 70)])
def test_segments_run_side_by_side(watch, resets):  # noqa: F811
    tensors = inputs(2, 147, 2, 2)
    tensors["reset"] = torch.isin(torch.arange(147), torch.tensor(resets)).expand(2, -1).clone()
    assert_agrees(selective_scan, tensors | {"A": tensors["A"] / 4}, delta_softplus=True)
    assert not watch.launches or ("backward", 2 * 3) in watch.launches


@pytest.mark.parametrize("length", [5, 131])
def test_summaries(length):
    assert_summarises({name: x.to(DEVICE) for name, x in inputs(2, length, 4, 2, groups=2).items()}, "triton")


@interpreter_only
def test_a_full_device_takes_the_sequence_in_one_pass(watch, monkeypatch):  # noqa: F811
    monkeypatch.setattr(gpu, "WARPS_WANTED", 0)
    assert_agrees(selective_scan, inputs(1, 99, 5, 2), delta_softplus=True)
    assert "summarise" not in watch.kernels


@pytest.mark.parametrize("shift", [-20, 1e4])
def test_tiny_and_huge_steps(shift):
    tensors = inputs(1, 70, 5, 2, present=("z",))
    tensors["delta"][:, :: 1 if shift < 0 else 7] += shift
    assert_agrees(selective_scan, tensors, delta_softplus=True)


def test_a_reset_cuts_off_a_state_that_does_not_decay():
    tensors = inputs(1, 70, 4, 2)
    tensors["reset"][0, 40] = tensors["mask"][0, 40] = True
    assert_agrees(selective_scan, tensors | {"A": torch.tensor([0.0, 0.01]).repeat(4, 1)}, delta_softplus=True)


@pytest.mark.parametrize(
    ("n", "dtype", "present"), [(16, DTYPES[0], OPTIONAL), (3, DTYPES[1], ()), (300, DTYPES[2], OPTIONAL)]
)
def test_decoding_one_token(watch, n, dtype, present):  # noqa: F811
    tensors = inputs(3, 1, 10, n, groups=2, dtype=dtype, present=present)
    if present:
        tensors |= {"reset": torch.tensor([[True], [False], [False]]), "mask": torch.tensor([[True], [True], [False]])}
    exact = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    expected = selective_scan(**exact, delta_softplus=True, delta_ratio=2, backend="reference")
    actual = on_triton(selective_scan, delta_softplus=True, delta_ratio=2)(**tensors)
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted)
    assert watch.kernels in ([], ["one_step"])


def test_pieces_equal_one_pass():
    def in_pieces(A, initial_state, D, delta_bias, backend, **sequences):
        pieces, state = [], initial_state
        for span in [slice(0, 1), slice(1, 3), slice(3, 6), slice(6, 25)] if backend == "triton" else [slice(25)]:
            part = {name: tensor[:, span] for name, tensor in sequences.items()}
            y, state = selective_scan(
                A=A, D=D, delta_bias=delta_bias, initial_state=state, delta_softplus=True, backend=backend, **part
            )
            pieces.append(y)
        return torch.cat(pieces, 1), state

    assert_agrees(in_pieces, inputs(1, 25, 5, 2))


@pytest.mark.parametrize(("rows", "passes"), [(8, 20.8), (32, 14.4)])
def test_memory_traffic_in_passes_over_one_input(rows, passes, monkeypatch):
    """Each launch counts all its arguments once, and backward's partial sums are read again."""
    moved = []

    def count(kernel, _, __, *arguments, **constants):
        sizes = [x.nbytes for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        moved.extend(sizes + sizes[-2:] * (kernel is gpu.kernels.backward))

    monkeypatch.setattr(gpu, "launch", count)
    monkeypatch.setattr("longzoo.kernels.runtime.gpu.launch", count)
    pytest.importorskip("gpu_workloads").run_scan(torch.bfloat16, rows, 2048, 1536, train=True)
    assert 11 < sum(moved) / (rows * 2048 * 1536 * 2) < passes
