"""The foreign signatures against their equations written out, and against mamba-ssm where it is installed."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from op_checks import assert_matches, assert_near

from longzoo.kernels import compat

SHAPES = {"varying": (2, 3, 9), "grouped": (2, 2, 3, 9), "in three groups": (2, 3, 3, 9), "constant": (6, 3)}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randoms(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def scan_inputs(B, C, complex_=False):
    tensors = randoms(u=(2, 6, 9), delta=(2, 6, 9), z=(2, 6, 9), D=(6,), delta_bias=(6,)) | {"A": -torch.rand(6, 3)}
    for name, shape in {"B": SHAPES[B], "C": SHAPES[C]}.items():
        if complex_:
            tensors[name] = torch.randn(shape, dtype=torch.cfloat) if len(shape) == 2 else torch.randn(*shape[:-1], 18)
        else:
            tensors[name] = torch.randn(shape)
    return tensors | ({"A": torch.complex(tensors["A"], torch.randn(6, 3))} if complex_ else {})


def unrolled_scan(u, delta, A, B, C, D, z, delta_bias):
    """The recurrence as a sum over earlier steps."""

    def per_channel(x):  # (b, d, n, l)
        if x.dim() == 2:
            return x[..., None]
        x = torch.complex(x[..., ::2], x[..., 1::2]) if A.is_complex() else x
        return x[:, None] if x.dim() == 3 else x.repeat_interleave(6 // x.shape[1], 1)

    step = F.softplus(delta + delta_bias[:, None])
    growth = (step.cumsum(-1)[:, :, None] * A[..., None]).exp()
    h = growth * ((step * u)[:, :, None] * per_channel(B) / growth).cumsum(-1)
    y = (h * per_channel(C)).sum(2)
    return ((2 * y.real if A.is_complex() else y) + D[:, None] * u) * F.silu(z), h[..., -1]


def our_scan(**tensors):
    return compat.selective_scan_fn(**tensors, delta_softplus=True, return_last_state=True)


@pytest.mark.parametrize(("B", "C"), [*zip(SHAPES, SHAPES, strict=True), *itertools.pairwise(SHAPES)])
def test_selective_scan_fn(B, C):
    assert_matches(our_scan, unrolled_scan, scan_inputs(B, C))


@pytest.mark.parametrize(("B", "C"), list(itertools.pairwise(SHAPES)))
def test_selective_scan_fn_with_complex_states(B, C):
    tensors = scan_inputs(B, C, complex_=True)
    torch.testing.assert_close(our_scan(**tensors), unrolled_scan(**tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("complex_", [False, True])
@pytest.mark.parametrize(("B", "C"), list(itertools.product(SHAPES, SHAPES)))
def test_selective_scan_fn_against_mamba_ssm(mamba_ssm, B, C, complex_):
    reference = mamba_ssm("ops.selective_scan_interface").selective_scan_ref
    tensors = {name: tensor.requires_grad_() for name, tensor in scan_inputs(B, C, complex_).items()}
    results = []
    for y, state in (our_scan(**tensors), reference(**tensors, delta_softplus=True, return_last_state=True)):
        results.append((y, state, torch.autograd.grad(y.sin().sum() + state.abs().sum(), list(tensors.values()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def step_inputs(channels):
    groups = (2,) if len(channels) == 2 else ()
    tensors = randoms(x=(3, *channels), dt=(3, *channels), z=(3, *channels), B=(3, *groups, 5), C=(3, *groups, 5))
    return tensors | randoms(D=channels, dt_bias=channels) | {"A": -torch.rand(*channels, 5), "dt_softplus": True}


@pytest.mark.parametrize("channels", [(6,), (4, 3)])
@pytest.mark.parametrize("rows", [None, [4, -1, 0]])
def test_selective_state_update(channels, rows):
    given, state = step_inputs(channels), torch.randn(3 if rows is None else 5, *channels, 5)
    expected, outputs = state.clone(), torch.zeros(3, *channels)
    for i, row in enumerate(rows or range(3)):
        if row >= 0:
            x, step = given["x"][i], F.softplus(given["dt"][i] + given["dt_bias"])
            B, C = (given[k][i].repeat_interleave(2, 0)[:, None] if len(channels) == 2 else given[k][i] for k in "BC")
            expected[row] = (step[..., None] * given["A"]).exp() * state[row] + (step * x)[..., None] * B
            outputs[i] = ((expected[row] * C).sum(-1) + given["D"] * x) * F.silu(given["z"][i])
    y = compat.selective_state_update(state, **given, state_batch_indices=rows and torch.tensor(rows).int())
    torch.testing.assert_close((y, state), (outputs, expected))


@pytest.mark.parametrize("channels", [(6,), (4, 3)])
def test_selective_state_update_against_mamba_ssm(mamba_ssm, channels):
    reference = mamba_ssm("ops.triton.selective_state_update").selective_state_update_ref
    given, ours = step_inputs(channels), torch.randn(3, *channels, 5)
    theirs = ours.clone()
    results = compat.selective_state_update(ours, **given), reference(theirs, **given)
    torch.testing.assert_close((results[0], ours), (results[1], theirs))


def chunk_inputs(batch):
    tensors = randoms(x=(batch, 16, 4, 3), z=(batch, 16, 4, 3), dt=(batch, 16, 4), D=(4,), dt_bias=(4,))
    return tensors | randoms(B=(batch, 16, 2, 5), C=(batch, 16, 2, 5)) | {"A": -torch.rand(4)}


def test_mamba_chunk_scan_combined_with_packed_documents():
    seq_idx, bounds = torch.tensor([[0] * 5 + [1] + [2] * 10]), torch.tensor([0, 5, 6, 16])

    def recurrence(x, z, dt, D, dt_bias, B, C, A, initial_states):
        step, state, ys, ends = F.softplus(dt + dt_bias).clamp(0.2, 1.5)[..., None, None], initial_states, [], []
        B, C = (factor.repeat_interleave(2, 2)[:, :, :, None] for factor in (B, C))
        for t in range(16):
            state = (step[:, t] * A[:, None, None]).exp() * state * (t not in (5, 6))
            state = state + step[:, t] * x[:, t, ..., None] * B[:, t]
            ys.append((state * C[:, t]).sum(-1))
            ends += [state] * (t in (4, 5, 15))
        return (torch.stack(ys, 1) + D[:, None] * x) * F.silu(z), state, torch.cat(ends)

    def ours(**tensors):
        return compat.mamba_chunk_scan_combined(
            **tensors, chunk_size=256, seq_idx=seq_idx, cu_seqlens=bounds, dt_softplus=True, dt_limit=(0.2, 1.5),
            return_final_states=True, return_varlen_states=True,
        )  # fmt: skip

    assert_matches(ours, recurrence, chunk_inputs(1) | randoms(initial_states=(1, 4, 3, 5)))


@pytest.mark.filterwarnings("ignore:.*float64 needs the reference")
def test_padding_in_seq_idx_is_as_good_as_absent():
    seq_idx = torch.tensor([[-1] * 2 + [0] * 4 + [-1] + [1] * 5 + [-1] * 4])
    real = seq_idx[0] >= 0

    def run(steps, bounds, x, z, dt, B, C, weight, bias, **rest):
        y, *states = compat.mamba_chunk_scan_combined(
            x[:, steps], dt[:, steps], B=B[:, steps], C=C[:, steps], z=z[:, steps], **rest, chunk_size=8,
            seq_idx=seq_idx[:, steps], cu_seqlens=torch.tensor(bounds), dt_softplus=True, return_final_states=True,
            return_varlen_states=True,
        )  # fmt: skip
        conv, window = compat.causal_conv1d_fn(dt[:, steps].mT, weight, bias, seq_idx[:, steps], None, True)
        return y, conv.mT, window, *states

    def without_padding(**tensors):
        y, conv, *states = run(real, [0, 4, 9, 9], **tensors)
        spread = torch.eye(16, dtype=y.dtype)[real]  # back among zeros
        return *(torch.einsum("bi...,il->bl...", part, spread) for part in (y, conv)), *states

    tensors = chunk_inputs(1) | randoms(weight=(4, 3), bias=(4,))
    assert_matches(lambda **tensors: run(slice(None), [2, 7, 12, 12], **tensors), without_padding, tensors)


def test_mamba_chunk_scan_combined_against_mamba_ssm(mamba_ssm):
    reference = mamba_ssm("ops.triton.ssd_combined").ssd_chunk_scan_combined_ref
    tensors = {name: tensor.requires_grad_() for name, tensor in chunk_inputs(2).items()}
    results = []
    for function in (compat.mamba_chunk_scan_combined, reference):
        y = function(**tensors, chunk_size=8, dt_softplus=True)
        results.append((y, torch.autograd.grad(y.sin().sum(), list(tensors.values()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_against_the_functions_that_transformers_calls_in_place_of_mamba_ssm():
    from transformers.models.mamba import modeling_mamba as one
    from transformers.models.mamba2 import modeling_mamba2 as two

    scan, step, chunk = scan_inputs("varying", "varying"), step_inputs((6,)), chunk_inputs(2)
    arguments = [*(scan[name] for name in ("u", "delta", "A", "B", "C", "D", "z", "delta_bias")), True, True]
    torch.testing.assert_close(compat.selective_scan_fn(*arguments), one.mamba_selective_scan(*arguments))

    arguments, ours = [step.pop(name) for name in ("x", "dt")], torch.randn(3, 6, 5)
    theirs = ours.clone()
    ys = (
        compat.selective_state_update(ours, *arguments, **step),
        one.mamba_selective_state_update(theirs, *arguments, **step),
    )
    torch.testing.assert_close((ys[0], ours), (ys[1], theirs))

    x, _ = chunk.pop("x"), chunk.pop("z")
    chunk |= dict(chunk_size=8, dt_softplus=True, return_final_states=True, initial_states=torch.randn(2, 4, 3, 5))
    results = compat.mamba_chunk_scan_combined(x, **chunk), two.mamba2_chunk_scan(x, **chunk)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def convolved(x, weight, bias):
    return F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=5))


def test_causal_conv1d_fn():
    def expected(x, weight, bias, initial_states):
        first = convolved(torch.cat([initial_states, x[..., :4]], 2), weight, bias)[..., 3:]
        return torch.cat([first, convolved(x[..., 4:], weight, bias)], 2), F.pad(x[..., 4:], (1, 0))

    def ours(**tensors):
        seq_idx = torch.tensor([3, 3, 3, 3, 4, 4]).expand(2, -1)
        return compat.causal_conv1d_fn(**tensors, seq_idx=seq_idx, return_final_states=True, activation="swish")

    tensors = randoms(x=(2, 5, 6), weight=(5, 4), bias=(5,), initial_states=(2, 5, 3))
    assert_matches(ours, expected, tensors)
    out = torch.zeros(2, 5, 3)
    assert ours(**tensors, final_states_out=out)[1] is out and torch.equal(out, expected(**tensors)[1])


def test_causal_conv1d_varlen_states():
    x = torch.arange(1.0, 10)[:, None] * torch.tensor([1, -1])
    states = compat.causal_conv1d_varlen_states(x, torch.tensor([0, 5, 7, 7]).int(), 3)
    assert states[:, 0].tolist() == (-states[:, 1]).tolist() == [[3, 4, 5], [0, 6, 7], [0, 0, 0]]
    for bounds in ([0], [0, 10], [0, 5, 4], [-1, 3]):
        with pytest.raises(ValueError, match="cu_seqlens must be"):
            compat.causal_conv1d_varlen_states(x, torch.tensor(bounds), 3)


@pytest.mark.parametrize("size", [3, 4, 7])
@pytest.mark.parametrize("ring", [False, True])
def test_causal_conv1d_update_equals_one_pass(size, ring):
    x, weight, bias = randoms(x=(3, 5, 14), weight=(5, 4), bias=(5,)).values()
    state, rows, offsets = torch.zeros(4, 5, size), torch.tensor([2, -1, 0]), torch.tensor([0, 1, 5])
    pieces = []
    for start, stop in itertools.pairwise([0, 1, 3, 4, 13, 14]):
        piece = x[..., start] if stop == start + 1 else x[..., start:stop]
        y = compat.causal_conv1d_update(piece, state, weight, bias, "silu", offsets + start if ring else None, rows)
        assert y.shape == piece.shape
        pieces.append(y.view(3, 5, -1))
    torch.testing.assert_close(torch.cat(pieces, 2), convolved(x, weight, bias) * (rows >= 0)[:, None, None])
    assert torch.equal(state[0], x[2, :, -size:].roll(5 + 14 if ring else 0, 1)) and not state[[1, 3]].any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("inplace", [False, True])
def test_cross_entropy_loss(reduction, inplace):
    labels = torch.tensor([3, -1, 0, 10])
    loss = compat.CrossEntropyLoss(-1, reduction, 0.1, 0.5, 0.01, inplace, None, True)

    def expected(logits):
        z_losses = 0.01 * (logits / 2).logsumexp(1).square() * (labels >= 0)
        z_loss = z_losses if reduction == "none" else z_losses.sum() / (3 if reduction == "mean" else 1)
        plain = F.cross_entropy(logits / 2, labels, ignore_index=-1, reduction=reduction, label_smoothing=0.1)
        return plain + z_loss, z_loss.detach()

    logits = torch.randn(4, 11)
    assert_matches(lambda logits: loss(logits * 1, labels), expected, {"logits": logits})
    assert_near(compat.CrossEntropyLoss(-1)(logits, labels), F.cross_entropy(logits, labels, ignore_index=-1))


def test_mistakes_are_named_in_the_callers_terms():
    tensors = scan_inputs("varying", "varying")
    with pytest.raises(ValueError, match=r"B must have shape \(2, 3, 9\), not \(2, 9, 3\)"):
        our_scan(**tensors | {"B": tensors["B"].mT})
    with pytest.raises(ValueError, match="4 groups of C must divide the 6 channels"):
        our_scan(**tensors | {"C": torch.randn(2, 4, 3, 9)})
    with pytest.raises(ValueError, match="needs cu_seqlens"):
        compat.mamba_chunk_scan_combined(**chunk_inputs(1), chunk_size=8, return_varlen_states=True)
    with pytest.raises(ValueError, match="at least 3 columns"):
        compat.causal_conv1d_update(torch.zeros(1, 5), torch.zeros(1, 5, 2), torch.zeros(5, 4))
    with pytest.raises(ValueError, match="target holds 7"):
        compat.cross_entropy_loss(torch.zeros(1, 5), torch.tensor([7]))
