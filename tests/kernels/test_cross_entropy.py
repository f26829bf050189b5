from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS, assert_matches, assert_near, outputs_and_gradients, threads
from torch.profiler import profile

from longzoo.kernels.cross_entropy import cross_entropy, head, linear_cross_entropy, reference

BACKENDS = ["cpu", "reference"]
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "reduction": st.sampled_from(["sum", "none"]),
        "ignore_index": st.just(1),
        "label_smoothing": st.just(0.1),
        "z_loss": st.just(0.01),
        "logit_scale": st.sampled_from([0.5, -2.0]),
        "softcap": st.sampled_from([2.0, 30.0]),
    },
)


def torch_loss(logits, target, token_weights=1, reduction="mean", z_loss=0, logit_scale=1, softcap=None, **options):
    v = logit_scale * logits if softcap is None else softcap * torch.tanh(logit_scale * logits / softcap)
    kept = target != options.get("ignore_index", -100)
    losses = F.cross_entropy(v.flatten(0, -2), target.flatten(), reduction="none", **options).view(target.shape)
    losses = (losses + z_loss * v.logsumexp(-1) ** 2 * kept) * token_weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum()}[reduction]


def torch_head_loss(hidden, weight, target, bias=None, **options):
    return torch_loss(F.linear(hidden, weight, bias), target, **options)


def labels(shape, classes, ignore_index=-100):
    target = torch.randint(classes, shape)
    target.view(-1)[1::3] = ignore_index
    target.view(-1)[0] = 0
    return target


def make_head(rows=(2, 35), width=12, classes=67, ignore_index=-100):
    torch.manual_seed(0)
    return {
        "hidden": torch.randn(*rows, width),
        "weight": torch.randn(classes, width) / width**0.5,
        "bias": torch.randn(classes),
        "token_weights": torch.rand(rows),
        "target": labels(rows, classes, ignore_index),
    }


@pytest.fixture(scope="module", autouse=True)
def _small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "BLOCK", 1000)
        patch.setattr(head, "block_rows", lambda *sizes: 16)
        yield


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=80)
@given(
    rows=st.sampled_from([(1,), (7,), (2, 3)]),
    classes=st.sampled_from([2, 15, 16, 64, 65, 1003]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    inplace=st.booleans(),
    layout=st.sampled_from(LAYOUTS),
    options=OPTIONS,
)
def test_matches_torch(backend, rows, classes, dtype, inplace, layout, options):
    torch.manual_seed(0)
    target = labels(rows, classes, options.get("ignore_index", -100))
    inputs = {"logits": torch.randn(*rows, classes).to(dtype), "target": target}
    ours = partial(cross_entropy, inplace_backward=inplace, backend=backend, **options)
    assert_matches(ours, partial(torch_loss, **options), inputs, layout)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=50)
@given(
    rows=st.sampled_from([(1,), (16,), (2, 35)]),
    width=st.sampled_from([1, 12, 33]),
    classes=st.sampled_from([3, 67, 200]),
    without=st.sets(st.sampled_from(["bias", "token_weights"])),
    layout=st.sampled_from(LAYOUTS),
    options=OPTIONS,
)
def test_linear_matches_torch(backend, rows, width, classes, without, layout, options):
    inputs = make_head(rows, width, classes, options.get("ignore_index", -100)) | dict.fromkeys(without)
    ours = partial(linear_cross_entropy, backend=backend, **options)
    assert_matches(ours, partial(torch_head_loss, **options), inputs, layout)


@pytest.mark.parametrize("count", [1, 3])
def test_threads_are_right_and_repeat(count):
    ours, inputs = partial(linear_cross_entropy, backend="cpu"), make_head((50,), 70, 5000)
    with threads(count):
        assert_matches(ours, torch_head_loss, inputs)
        first, second = (outputs_and_gradients(ours, inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", ["hidden", "weight", "bias", "token_weights", None])
def test_linear_with_frozen_inputs(backend, reduction, trained):
    inputs = make_head()
    if trained:
        inputs[trained].requires_grad_()
    loss = linear_cross_entropy(**inputs, reduction=reduction, backend=backend)
    expected = torch_head_loss(**inputs, reduction=reduction)
    assert_near(loss, expected)
    for scale in (3, -2) if trained else ():  # a second backward through the same graph gives the same
        gradients = [
            torch.autograd.grad(scale * x.sum(), inputs[trained], retain_graph=True)[0] for x in (loss, expected)
        ]
        assert_near(*gradients)


@pytest.mark.parametrize("backend", BACKENDS)
def test_linear_under_autocast(backend):
    def ours(**inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return linear_cross_entropy(**inputs, backend=backend)

    assert ours(**make_head()).dtype == torch.float32
    assert_matches(ours, torch_head_loss, make_head(), tolerance=2e-2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weight_gradient_is_summed_in_float32(backend):
    """Equal blocks add equal amounts, which a bfloat16 sum stops noticing after 256 of them."""
    hidden, weight = torch.ones(16 * 600, 1).bfloat16(), torch.zeros(62, 1).bfloat16().requires_grad_()
    linear_cross_entropy(hidden, weight, torch.zeros(len(hidden), dtype=torch.long), backend=backend).backward()
    assert_near(weight.grad, 1 / 62 - torch.eye(62)[:, :1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_never_holds_all_logits(backend, reduction):
    inputs = make_head((256,), 4, 100)
    with profile(profile_memory=True) as recorded:
        outputs_and_gradients(partial(linear_cross_entropy, reduction=reduction, backend=backend), inputs)
    held = peak = 0
    for event in sorted(recorded.events(), key=lambda event: event.time_range.start):
        held += event.self_cpu_memory_usage
        peak = max(peak, held)
    assert 0 < peak < 256 * 100 * 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_leading_logits_of_minus_infinity(backend):
    torch.manual_seed(0)
    logits = torch.randn(3, 700)
    logits[:, :650] = -torch.inf
    inputs = {"logits": logits, "target": torch.tensor([650, 699, 660])}
    assert_matches(
        partial(cross_entropy, backend=backend), lambda logits, target: F.cross_entropy(logits, target), inputs
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_shows_unless_its_row_is_ignored(backend):
    logits = torch.zeros(3, 100)
    logits[:, 3] = torch.tensor([torch.nan, torch.inf, torch.nan])
    losses = cross_entropy(logits.requires_grad_(), torch.tensor([0, 0, -100]), reduction="none", backend=backend)
    losses[2].backward()
    assert losses.isfinite().tolist() == [False, False, True] and losses[2] == 0 and not logits.grad[2].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [0, 4])
def test_no_label_kept_is_as_in_torch(backend, rows):
    hidden, weight = torch.ones(rows, 5, requires_grad=True), torch.ones(7, 5, requires_grad=True)
    target = torch.full((rows,), -100)
    loss = cross_entropy(hidden, target, backend=backend)
    head_loss = linear_cross_entropy(hidden, weight, target, backend=backend)
    (loss + head_loss).backward()
    assert loss.isnan() and head_loss.isnan() and not hidden.grad.any() and not weight.grad.any()


def test_logits_are_overwritten_only_on_request():
    leaf, target = torch.randn(4, 9, requires_grad=True), torch.arange(4)
    logits = leaf * 1
    cross_entropy(logits, target, backend="cpu").backward(retain_graph=True)
    assert torch.equal(logits, leaf)
    cross_entropy(logits, target, inplace_backward=True, backend="cpu").backward()
    assert_near(2 * logits.detach(), leaf.grad)


def test_autograd_notices_overwritten_logits():
    logits = torch.randn(4, 9, requires_grad=True).tanh()  # whose backward reads its result
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(logits, torch.arange(4), inplace_backward=True, backend="cpu").backward()


def test_rows_that_share_memory_are_not_overwritten():
    inputs = {"logits": torch.randn(1, 9), "target": torch.arange(4)}
    ours = partial(cross_entropy, inplace_backward=True, backend="cpu")
    assert_matches(*(lambda logits, target, f=f: f(logits.expand(4, 9), target) for f in (ours, torch_loss)), inputs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("label", [-1, 9, 2**40])
def test_label_out_of_range(backend, label):
    target = torch.tensor([0, label])
    with pytest.raises(ValueError, match=rf"target holds {label}, which is neither in \[0, 9\)"):
        cross_entropy(torch.zeros(2, 9), target, backend=backend)
    with pytest.raises(ValueError, match=f"target holds {label}"):
        linear_cross_entropy(torch.zeros(2, 3), torch.zeros(9, 3), target, backend=backend)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.zeros(2, 35)}, TypeError, "integer labels"),
        ({"target": torch.zeros(70, dtype=torch.long)}, ValueError, r"target must have shape \(2, 35\)"),
        ({"weight": torch.zeros(12, 67)}, ValueError, "weight must have shape"),
        ({"weight": torch.zeros(67, 12).bfloat16()}, TypeError, "must have one type"),
        ({"bias": torch.zeros(67, device="meta")}, ValueError, "bias is on meta"),
        ({"reduction": "average"}, ValueError, "reduction must be"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        linear_cross_entropy(**make_head() | change)
