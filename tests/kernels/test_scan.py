from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS, assert_matches, assert_near, assert_summarises, outputs_and_gradients, threads

from longzoo.kernels.scan import selective_scan

BACKENDS = ["cpu", "reference"]
SEQUENCES = ("u", "delta", "B", "C", "z", "reset", "mask")
OPTIONAL = ("D", "z", "delta_bias", "initial_state", "reset", "mask")


def recurrence(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, initial_state=None, reset=None, mask=None, **options
):
    """The definition, a step at a time."""
    if B.dim() == 3:
        B, C = B[:, :, None], C[:, :, None]
    B, C = (x.repeat_interleave(u.shape[2] // x.shape[2], dim=2) for x in (B, C))
    h = u.new_zeros(len(u), *A.shape) if initial_state is None else initial_state
    step = delta if delta_bias is None else delta + delta_bias
    step = options.get("delta_ratio", 1) * (step.exp().log1p() if options.get("delta_softplus") else step)
    ys = []
    for t, (step_t, u_t, B_t, C_t) in enumerate(zip(*(x.unbind(1) for x in (step, u, B, C)), strict=True)):
        before = h if reset is None else torch.where(reset[:, t, None, None], 0, h)
        after = (step_t[..., None] * A).exp() * before + (step_t * u_t)[..., None] * B_t
        h = after if mask is None else torch.where(mask[:, t, None, None], after, h)
        ys.append((h * C_t).sum(-1))
    y = torch.stack(ys, 1) + (0 if D is None else D * u)
    y = y if mask is None else y * mask[..., None]
    return y if z is None else y * z * z.sigmoid(), h


def make(batch=2, length=37, channels=20, n=5, groups=None, dtype=torch.float32, without=(), seed=0):
    torch.manual_seed(seed)
    shared = (batch, length, n) if groups is None else (batch, length, groups, n)
    inputs = {
        "u": torch.randn(batch, length, channels).to(dtype),
        "delta": torch.rand(batch, length, channels).to(dtype),
        "A": -torch.randn(channels, n).exp(),
        "B": torch.randn(shared).to(dtype),
        "C": torch.randn(shared).to(dtype),
        "D": torch.randn(channels),
        "z": torch.randn(batch, length, channels).to(dtype),
        "delta_bias": torch.rand(channels),
        "initial_state": torch.randn(batch, channels, n),
        "reset": torch.rand(batch, length) < 0.1,
        "mask": torch.rand(batch, length) < 0.8,
    }
    return {name: tensor for name, tensor in inputs.items() if name not in without}


def check(backend, inputs, layout="contiguous", **options):
    assert_matches(partial(selective_scan, backend=backend, **options), partial(recurrence, **options), inputs, layout)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=60)
@given(
    batch=st.integers(1, 3),
    length=st.sampled_from([1, 2, 3, 15, 31, 32, 33, 70]),
    per_group=st.sampled_from([3, 16, 17, 40]),
    n=st.sampled_from([1, 3, 8, 16, 19]),
    groups=st.sampled_from([None, 1, 2, 3]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    without=st.sets(st.sampled_from(OPTIONAL)),
    softplus=st.booleans(),
    ratio=st.sampled_from([1.0, 0.5, 1.7]),
    layout=st.sampled_from(LAYOUTS),
)
def test_matches_recurrence(backend, batch, length, per_group, n, groups, dtype, without, softplus, ratio, layout):
    inputs = make(batch, length, per_group * (groups or 1), n, groups, dtype, without)
    check(backend, inputs, layout, delta_softplus=softplus, delta_ratio=ratio)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_per_channel(backend):
    check(backend, make(channels=6, groups=6))


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize(("batch", "length", "channels", "groups"), [(1, 40, 600, None), (37, 5, 36, 2)])
def test_any_sharing_among_threads_is_right_and_repeats(count, batch, length, channels, groups):
    inputs = make(batch, length, channels, 16, groups)
    with threads(count):
        check("cpu", inputs, delta_softplus=True)
        first, second = (outputs_and_gradients(partial(selective_scan, backend="cpu"), inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scale", [1e2, 1e5, 1e30])
def test_huge_decays(backend, scale):
    inputs = make()
    inputs["A"][:, 1:] *= scale
    inputs["delta"] *= 100
    inputs["A"][:, 0] /= 100
    check(backend, inputs, delta_softplus=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("level", [-15.0, -17.0, -40.0])
def test_softplus_keeps_tiny_steps(backend, level):
    inputs = make(without=OPTIONAL)
    inputs["delta"] += level
    check(backend, inputs, delta_softplus=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_slow_decay_does_not_drift(backend):
    inputs = make(1, 2000, 16, 2, without=("reset", "mask", "delta_bias", "D"))
    inputs["delta"] *= 1e-3
    check(backend, inputs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_split_equals_whole(backend):
    def in_pieces(initial_state, **inputs):
        ys, state = [], initial_state
        for span in map(slice, (0, 1, 3, 6, 6, 50), (1, 3, 6, 6, 50, 90)):
            piece = {name: x[:, span] if name in SEQUENCES else x for name, x in inputs.items()}
            y, state = selective_scan(**piece, initial_state=state, backend=backend)
            ys.append(y)
        return torch.cat(ys, 1), state

    assert_matches(in_pieces, recurrence, make(length=90))


@pytest.mark.parametrize("backend", BACKENDS)
def test_padding_leaves_the_state_exactly_as_it_is(backend):
    inputs = make() | {"mask": torch.zeros(2, 37, dtype=torch.bool)}
    assert torch.equal(selective_scan(**inputs, delta_softplus=True, backend=backend)[1], inputs["initial_state"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradient_of_the_final_state_alone(backend):
    assert_matches(lambda **x: selective_scan(**x, backend=backend)[1], lambda **x: recurrence(**x)[1], make())


def test_matches_mambapy():
    pscan = pytest.importorskip("mambapy.pscan").pscan
    u, delta, A, B, C = (x.double() for x in make(without=OPTIONAL).values())
    states = pscan((delta[..., None] * A).exp(), (delta * u)[..., None] * B[:, :, None])
    y, state = selective_scan(*(x.float() for x in (u, delta, A, B, C)), backend="cpu")
    assert_near(y, (states * C[:, :, None]).sum(-1))
    assert_near(state, states[:, -1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_states_of_all_steps_are_not_kept(backend):
    inputs = {name: x.requires_grad_() for name, x in make(1, 512, 32, 64, without=("reset", "mask")).items()}
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(id(x), x), lambda x: x):
        selective_scan(**inputs, backend=backend)
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in kept.values()}
    assert 0 < sum(storages.values()) < 512 * 32 * 64 * 4 / 3


@pytest.mark.parametrize("shape", [(0, 5, 4, 3), (2, 0, 4, 3), (2, 5, 0, 3), (2, 5, 4, 0)])
def test_empty_axes(shape):
    y, state = selective_scan(**make(*shape))
    assert y.shape == shape[:3] and state.shape == (shape[0], *shape[2:])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"u": torch.zeros(37, 20)}, ValueError, r"u must have shape \(batch, length, channels\)"),
        ({"delta": torch.zeros(2, 36, 20)}, ValueError, r"delta must have shape \(2, 37, 20\)"),
        ({"A": torch.zeros(19, 5)}, ValueError, "A must have shape"),
        ({"A": torch.zeros(20, 5, dtype=torch.complex64)}, TypeError, "A must be float32"),
        ({"C": torch.zeros(2, 37, 1, 5)}, ValueError, "C must have shape"),
        ({"C": None}, TypeError, "C must be a tensor"),
        ({"B": torch.zeros(2, 37, 3, 5), "C": torch.zeros(2, 37, 3, 5)}, ValueError, "3 groups"),
        ({"D": torch.zeros(20, device="meta")}, ValueError, "D is on meta"),
        ({"z": torch.zeros(2, 37, 20, dtype=torch.int32)}, TypeError, "z must be float32"),
        ({"initial_state": torch.zeros(1, 20, 5)}, ValueError, "initial_state must have shape"),
        ({"reset": torch.zeros(2, 37)}, TypeError, "reset must be torch.bool"),
        ({"mask": torch.zeros(37, dtype=torch.bool)}, ValueError, "mask must have shape"),
        ({"delta_ratio": 0}, ValueError, "delta_ratio must be positive"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        selective_scan(**make() | change)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sizes", [{}, {"length": 1}, {"length": 99, "channels": 300, "groups": 2, "n": 16}])
def test_summaries_are_what_a_scan_does_to_the_state_and_its_gradient(backend, sizes):
    assert_summarises(make(**sizes), backend)
    assert_summarises(make(**sizes), backend, rate=10)  # most of the row is forgotten
