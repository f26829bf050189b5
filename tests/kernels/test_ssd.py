import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS, assert_near, laid_out, outputs_and_gradients, threads

from longzoo.kernels.ssd import op, ssd

BACKENDS = ["cpu", "reference"]
PER_STEP = ("x", "delta", "B", "C", "z", "reset", "mask")


def recurrence(
    x, delta, A, B, C, D=None, z=None, delta_bias=None, initial_state=None, reset=None, mask=None,
    delta_softplus=True, delta_limit=(0, math.inf), delta_ratio=1.0,
):  # fmt: skip
    """The definition, a step at a time."""
    batch, length, heads, p = x.shape
    B, C = (tensor.repeat_interleave(heads // tensor.shape[2], 2) for tensor in (B, C))
    step = delta if delta_bias is None else delta + delta_bias
    step = (F.softplus(step) if delta_softplus else step).clamp(*delta_limit) * delta_ratio
    h = x.new_zeros(batch, heads, p, B.shape[3]) if initial_state is None else initial_state
    ys = []
    for t in range(length):
        size = step[:, t, :, None, None]
        kept = h if reset is None else h * ~reset[:, t, None, None, None]
        new = (size * A[:, None, None]).exp() * kept + size * x[:, t, :, :, None] * B[:, t, :, None]
        h = new if mask is None else torch.where(mask[:, t, None, None, None], new, h)
        ys.append((h * C[:, t, :, None]).sum(-1))
    y = torch.stack(ys, 1)
    if D is not None:
        y = y + D.reshape(heads, -1) * x
    y = y if mask is None else y * mask[..., None, None]
    return y if z is None else y * F.silu(z), h


def make(batch=2, length=70, heads=4, p=8, groups=2, n=5, without=(), dtype=torch.float32):
    torch.manual_seed(0)
    tensors = {
        "x": torch.randn(batch, length, heads, p).to(dtype),
        "delta": torch.randn(batch, length, heads).to(dtype),
        "A": -torch.rand(heads) - 0.02,
        "B": torch.randn(batch, length, groups, n).to(dtype),
        "C": torch.randn(batch, length, groups, n).to(dtype),
        "D": torch.randn(heads),
        "z": torch.randn(batch, length, heads, p).to(dtype),
        "delta_bias": torch.randn(heads) - 3,
        "initial_state": torch.randn(batch, heads, p, n),
        "reset": torch.rand(batch, length) < 0.02,
        "mask": torch.rand(batch, length) < 0.9,
    }
    return {name: tensor for name, tensor in tensors.items() if name not in without}


def results(function, tensors, layout="contiguous", double=False, **options):
    return outputs_and_gradients(partial(function, **{"delta_softplus": True, **options}), tensors, layout, double)


def exact(tensors, **options):
    return results(recurrence, tensors, double=True, **options)


def assert_agree(actual, expected, tolerance=2e-5):
    for name, tensor in actual.items():
        assert_near(tensor, expected[name], name, tolerance)


def assert_identical(first, second):
    assert first.keys() == second.keys() and all(map(torch.equal, first.values(), second.values()))


@settings(max_examples=25)
@given(
    length=st.sampled_from([1, 2, 5, 31, 32, 33, 65, 128, 129, 170]),
    per_group=st.sampled_from([1, 3]),
    groups=st.integers(1, 2),
    p=st.sampled_from([1, 7, 16, 33, 48]),
    n=st.sampled_from([1, 5, 16, 35]),
    without=st.sets(st.sampled_from(["D", "z", "delta_bias", "initial_state", "reset", "mask"])),
)
def test_values_and_gradients_match_the_recurrence(length, per_group, groups, p, n, without):
    tensors = make(2, length, groups * per_group, p, groups, n, without)
    expected = exact(tensors)
    for backend in BACKENDS:
        assert_agree(results(ssd, tensors, backend=backend), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{"delta_ratio": 0.3}, {"delta_limit": (0.03, 0.1)}, {"delta_softplus": False}])
def test_step_size_options_and_a_skip_per_channel(backend, options):
    tensors = make() | {"D": torch.randn(4, 8), "delta_bias": torch.tensor([-2.0, -1, 0, -3])}
    assert_agree(results(ssd, tensors, backend=backend, **options), exact(tensors, **options))


def test_the_reference_is_exact_in_float64():
    tensors = {name: t.double() if t.is_floating_point() else t for name, t in make().items()}
    assert_agree(results(ssd, tensors, backend="reference"), exact(tensors), 1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_half_precision_keeps_a_float32_state_under_autocast(backend, dtype, tolerance):
    tensors = make(dtype=dtype, p=24, without=["z"])
    actual = results(torch.autocast("cpu", dtype)(ssd), tensors, backend=backend)
    expected = exact(tensors)
    assert (actual["output 0"].dtype, actual["dB"].dtype, actual["output 1"].dtype) == (dtype, dtype, torch.float32)
    assert_agree(actual, expected, tolerance)
    assert_agree({name: actual[name] for name in ("output 1", "dA", "dinitial_state")}, expected)


def in_pieces(sizes):
    def run(initial_state, **arguments):
        ys, start = [], 0
        for size in sizes:
            piece = {k: v[:, start : start + size] if k in PER_STEP else v for k, v in arguments.items()}
            y, initial_state = ssd(**piece, initial_state=initial_state)
            ys.append(y)
            start += size
        return torch.cat(ys, 1), initial_state

    return run


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_split_equals_the_whole(backend):
    tensors, run = make(length=150, n=20), in_pieces([1, 2, 0, 3, 4, 5, 134, 1])
    tensors["reset"][0, [1, 4]] = True
    expected = exact(tensors)
    assert_agree(results(run, tensors, backend=backend), expected)
    y, state = run(**tensors, delta_softplus=True, backend=backend)  # with no gradient, short pieces differ
    assert_agree({"output 0": y, "output 1": state}, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nothing_crosses_a_reset_and_padding_leaves_the_state(backend):
    tensors = make(without=["reset", "mask"])
    reset = (torch.arange(70) == 41).expand(2, 70)
    other = tensors | {"x": tensors["x"].index_fill(1, torch.arange(41), 1e6), "initial_state": None}
    ours, theirs = (ssd(**t, delta_softplus=True, reset=reset, backend=backend) for t in (tensors, other))
    assert torch.equal(ours[0][:, 41:], theirs[0][:, 41:]) and torch.equal(ours[1], theirs[1])
    _, state = ssd(**tensors, reset=reset, mask=torch.zeros_like(reset), backend=backend)
    assert torch.equal(state, tensors["initial_state"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_small_steps_survive_beside_huge_ones(backend):
    tensors = make(without=["z"]) | {"A": torch.tensor([-1.0, -16, -100, -3])}
    tensors["delta"][:, 3::19] = 1e5
    tensors["x"][:, 3::19] *= 1e-5
    assert_agree(results(ssd, tensors, backend=backend), exact(tensors))


def test_a_slow_decay_does_not_drift():
    length, ones = 100_000, torch.ones(1, 1, 1, 1)
    x, step = ones.expand(1, length, 1, 1), torch.full((1, length, 1), 2.0**-14)
    _, state = ssd(x, step, -torch.ones(1), x, x, backend="cpu")
    expected = 2.0**-14 * math.expm1(-length * 2.0**-14) / math.expm1(-(2.0**-14))
    assert state.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("length", [2, 37])
def test_layout_changes_nothing(layout, length):
    tensors = make(length=length, heads=3, groups=1, p=19, without=["z", "delta_bias"])
    moved = {name: laid_out(tensor, layout) for name, tensor in tensors.items()}
    assert_agree(results(ssd, tensors, layout, backend="cpu"), exact(tensors))
    assert all(map(torch.equal, ssd(**moved, backend="cpu"), ssd(**tensors, backend="cpu")))


def test_offsets_past_two_to_the_31():
    tensors = make(batch=1, length=6, dtype=torch.bfloat16)
    far = torch.empty(5 * 2**29 + 32, dtype=torch.bfloat16).as_strided((1, 6, 4, 8), (0, 2**29, 8, 1))  # never touched
    moved = tensors | {"x": far.copy_(tensors["x"])}
    assert_identical(results(ssd, moved, backend="cpu"), results(ssd, tensors, backend="cpu"))


@pytest.mark.parametrize(("batch", "count"), [(1, 2), (1, 5), (7, 1)])
def test_any_sharing_among_threads_repeats_bit_for_bit(batch, count):
    tensors = make(batch, length=140 // batch, heads=19, groups=1)
    with threads(count):
        first, second = (results(ssd, tensors, backend="cpu") for _ in range(2))
    assert_agree(first, exact(tensors))
    assert_identical(first, second)


def test_a_group_too_large_for_one_task():
    tensors = make(batch=3, length=35, heads=5, p=64, groups=1, n=256)
    assert_agree(results(ssd, tensors, backend="cpu"), exact(tensors))


def test_b_and_c_may_omit_the_group_axis():
    tensors = make(groups=1)
    flat = tensors | {name: tensors[name].squeeze(2) for name in "BC"}
    assert all(map(torch.equal, ssd(**flat), ssd(**tensors)))


def test_opcheck_and_compile():
    tensors = make(length=9)
    names = ("x", "delta", "A", "B", "C", "initial_state")
    x, step, A, B, C, initial = (tensors[name].clone().requires_grad_() for name in names)
    torch.library.opcheck(
        op.KERNEL.forward_op, ("cpu", x, step, A, B, C, None, initial, None, None, tensors["reset"], True)
    )
    compiled = torch.compile(ssd, backend="aot_eager", fullgraph=True)
    assert_agree(results(compiled, tensors), exact(tensors))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"delta": torch.zeros(2, 70, 5)}, ValueError, r"delta must have shape \(2, 70, 4\)"),
        ({"A": torch.zeros(4, 5)}, ValueError, r"A must have shape \(heads\)"),
        ({"B": torch.zeros(2, 70, 3, 5), "C": torch.zeros(2, 70, 3, 5)}, ValueError, "3 groups .* the 4 heads"),
        ({"D": torch.zeros(4, 7)}, ValueError, "D must have shape"),
        ({"initial_state": torch.zeros(2, 4, 5, 8)}, ValueError, "initial_state must have shape"),
        ({"reset": torch.zeros(2, 70)}, TypeError, "reset must be torch.bool"),
        ({"x": torch.zeros(2, 70, 4, 8, dtype=torch.long)}, TypeError, "x must be float32"),
        ({"delta_ratio": 0}, ValueError, "delta_ratio"),
        ({"delta_limit": (1.0, 0.5)}, ValueError, "delta_limit"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        ssd(**make() | change)
