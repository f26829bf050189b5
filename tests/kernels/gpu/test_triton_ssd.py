import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS
from triton_checks import DTYPES, assert_agrees, interpreter_only, normal, watch  # noqa: F401

from longzoo.kernels.ssd import gpu, ssd

OPTIONAL = ("D", "initial_state", "reset", "mask")


def inputs(batch, length, heads, p, n, groups=1, dtype=torch.float32, present=OPTIONAL):
    tensors = {"x": normal(batch, length, heads, p, dtype=dtype), "delta": normal(batch, length, heads) - 3}
    tensors |= {name: normal(batch, length, groups, n, dtype=dtype) for name in ("B", "C")}
    tensors |= {"A": -torch.rand(heads) - 0.01, "D": normal(heads, p), "initial_state": normal(batch, heads, p, n)}
    tensors |= {"reset": torch.rand(batch, length) < 0.01, "mask": torch.rand(batch, length) < 0.9}
    return {name: tensor for name, tensor in tensors.items() if name in present or name not in OPTIONAL}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_at_ragged_sizes(dtype):
    assert_agrees(ssd, inputs(2, 70, 3, 5, 19, dtype=dtype), "sliced", dtype, delta_softplus=True)


@interpreter_only
@pytest.mark.parametrize("config", gpu.CONFIGS.values())
def test_every_config_with_several_blocks_each_way(config):
    """In float32 whatever the config is meant for, so that the tolerance is tight."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "CONFIGS", dict.fromkeys(gpu.CONFIGS, config))
        assert_agrees(
            ssd,
            inputs(1, config.chunk + 3, 2, config.sweep.p + 3, max(config.sweep.n, config.across.n) + 5),
            delta_softplus=True,
        )


@pytest.mark.parametrize("length", [1, 2, 3])
def test_shortest_lengths(length):
    assert_agrees(ssd, inputs(2, length, 2, 3, 4, groups=2), "strided", delta_softplus=True)


@settings(max_examples=8)
@given(st.integers(1, 80), st.integers(1, 20), st.integers(1, 20), st.sets(st.sampled_from(OPTIONAL)), st.data())
def test_any_sizes_layout_and_options(length, p, n, present, data):
    torch.manual_seed(length)
    groups, sharing = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    tensors = inputs(1, length, groups * sharing, p, n, groups, present=present)
    assert_agrees(ssd, tensors, data.draw(st.sampled_from(LAYOUTS)), delta_softplus=True)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_segments_run_side_by_side_past_a_checkpoint(watch, dtype):  # noqa: F811
    tensors = inputs(2, 290, 1, 4, 4, dtype=dtype)
    tensors["reset"][0] = False
    assert_agrees(ssd, tensors | {"A": tensors["A"] / 10}, dtype=dtype, delta_softplus=True)
    assert not watch.launches or "_carry" in watch.kernels


@interpreter_only
@pytest.mark.parametrize(("wanted", "length", "heads"), [(1, 270, 2), (8, 40, 10)])
def test_a_full_device_takes_one_pass_and_several_heads_per_program(watch, monkeypatch, wanted, length, heads):  # noqa: F811
    monkeypatch.setattr(gpu, "multiprocessors", lambda device: 1)
    monkeypatch.setattr(gpu, "PROGRAMS_WANTED", wanted)
    assert_agrees(ssd, inputs(1, length, heads, 3, 3, groups=2), delta_softplus=True)
    assert "_carry" not in watch.kernels


def test_small_steps_between_huge_decays():
    tensors = inputs(1, 140, 2, 4, 4)
    tensors["delta"][:, ::5] += 1e5
    tensors["x"][:, ::5] *= 1e-6  # or what these steps write would hide the rest
    assert_agrees(ssd, tensors, delta_softplus=True)


def test_pieces_equal_one_pass():
    def in_pieces(A, D, initial_state, backend, **sequences):
        pieces, state = [], initial_state
        for span in [slice(0, 1), slice(1, 3), slice(3, 6), slice(6, 45)] if backend == "triton" else [slice(45)]:
            part = {name: tensor[:, span] for name, tensor in sequences.items()}
            y, state = ssd(A=A, D=D, initial_state=state, delta_softplus=True, backend=backend, **part)
            pieces.append(y)
        return torch.cat(pieces, 1), state

    assert_agrees(in_pieces, inputs(1, 45, 1, 3, 3))
