"""NaN and infinity stay in their document, and out of padding's way. The answers come from each document run alone."""

import functools

import pytest
import torch
import torch.nn.functional as F
from op_checks import assert_near
from torch.utils.flop_counter import FlopCounterMode

from longzoo.kernels.attention import span_attention
from longzoo.kernels.conv import causal_conv1d
from longzoo.kernels.delta import gated_delta_rule
from longzoo.kernels.rotary import rotate
from longzoo.kernels.scan import selective_scan
from longzoo.kernels.ssd import ssd
from longzoo.kernels.ssd.op import general_ssd

LENGTH, CUT = 40, 21  # the second document starts inside a chunk, and crosses into the next
POISONS = [torch.nan, torch.inf, -torch.inf]


def attention(q, k, v, reset=None, mask=None, backend=None):
    places = torch.arange(q.shape[1]).expand(len(q), -1)
    first = 0 * places if reset is None else (places * reset).cummax(1).values
    ranks = None if mask is None else places.where(mask, -1)
    return span_attention(q, k, v, first, places + 1, ranks=ranks, reset=reset, mask=mask, backend=backend)[:1]


def rotation(initial_state, **arguments):
    k, q, phase = rotate(**arguments, initial_phase=initial_state)
    return torch.cat((k, q), -1), phase.sin()


def case(op, length=LENGTH):
    """The function, its inputs per token, its weights and its state, for two rows."""
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(2, length, *shape)

    def small(*shape):
        return torch.rand(2, length, *shape) / 10

    if op == "scan":
        tokens = dict(u=normal(5), delta=normal(5) - 3, B=normal(2), C=normal(2), z=normal(5))
        weights = dict(A=-torch.rand(5, 2), D=torch.randn(5), delta_bias=torch.randn(5))
        return functools.partial(selective_scan, delta_softplus=True), tokens, weights, torch.randn(2, 5, 2)
    if op == "ssd":
        tokens = dict(x=normal(2, 3), delta=normal(2) - 3, B=normal(4), C=normal(4), z=normal(2, 3))
        weights = dict(A=-torch.rand(2), D=torch.randn(2), delta_bias=torch.randn(2))
        return functools.partial(ssd, delta_softplus=True), tokens, weights, torch.randn(2, 2, 3, 4)
    if op == "general_ssd":
        tokens = dict(x=normal(2, 3), B=normal(1, 4), C=normal(1, 4))
        tokens |= dict(log_decay=-small(2), step=small(2), own_step=small(2))
        return general_ssd, tokens, dict(D=torch.randn(2)), torch.randn(2, 2, 3, 4)
    if op == "delta":
        tokens = dict(q=normal(1, 4), k=F.normalize(normal(1, 4), dim=-1), v=normal(1, 3))
        return gated_delta_rule, tokens | dict(log_decay=-small(1), beta=small(1)), {}, torch.randn(2, 1, 4, 3)
    if op == "conv":
        weights = dict(weight=torch.randn(5, 4), bias=torch.randn(5))
        return functools.partial(causal_conv1d, activation="silu"), dict(x=normal(5)), weights, torch.randn(2, 5, 3)
    if op == "rotary":
        tokens = dict(B=normal(1, 5), C=normal(1, 5), rate=normal(2), step=small(2))
        return rotation, tokens, dict(B_bias=torch.randn(2, 5), C_bias=torch.randn(2, 5)), torch.randn(2, 2, 2)
    return attention, dict(q=normal(2, 4), k=normal(1, 4), v=normal(1, 4)), {}, None


def results(function, tokens, weights, state, backend, upstream, **flags):
    """The outputs and the gradients by name. `upstream` is a factor for each token's gradient."""
    inputs = tokens | weights | ({} if state is None else {"initial_state": state})
    wide = torch.float64 if backend == "float64" else torch.float32
    leaves = {name: x.to(wide, copy=True).requires_grad_() for name, x in inputs.items()}
    y, *end = function(**leaves, **flags, backend="reference" if backend == "float64" else backend)
    dy = upstream.view(*upstream.shape, *[1] * (y.dim() - 2)) * torch.ones_like(y).cumsum(-1).sin()
    gradients = torch.autograd.grad([y, *end], list(leaves.values()), [dy, *map(torch.ones_like, end)])
    return {"y": y} | ({"end": end[0]} if end else {}) | dict(zip(leaves, gradients, strict=True))


OPS = ["scan", "ssd", "general_ssd", "delta", "conv", "rotary", "attention"]
EVERYWHERE = [
    (op, backend)
    for op in OPS
    for backend in ("reference", "cpu", "triton")
    if (op, backend) not in [("attention", "cpu"), ("rotary", "triton")]
]


@pytest.fixture(autouse=True)
def _interpreter(request):
    if "triton" in request.node.name:
        pytest.importorskip("triton")


@pytest.mark.parametrize("length", [1, 3, LENGTH])
@pytest.mark.parametrize(("op", "backend"), EVERYWHERE)
def test_padding_may_hold_anything(op, backend, length):
    function, tokens, weights, state = case(op, length)
    mask = torch.stack([torch.arange(length) % 3 != 0, torch.ones(length, dtype=torch.bool)])
    junk = torch.tensor([*POISONS, 3e38]).repeat(length)[:length]
    dirty = {name: x.transpose(1, -1).where(mask.view(2, *[1] * (x.dim() - 2), -1), junk) for name, x in tokens.items()}
    dirty = {name: x.transpose(1, -1) for name, x in dirty.items()}
    if length < LENGTH:  # the kernels for decoding
        with torch.no_grad():
            start = {} if state is None else {"initial_state": state}
            found = function(**dirty, **weights, **start, mask=mask, backend=backend)
            clean = function(**tokens, **weights, **start, mask=mask, backend="reference")
        torch.testing.assert_close(found, clean, rtol=1e-4, atol=1e-5)
        return
    found = results(function, dirty, weights, state, backend, torch.where(mask, 1, torch.nan), mask=mask)
    rows = [
        results(
            function, {name: x[row, real][None] for name, x in tokens.items()}, weights,
            None if state is None else state[row][None], "float64", torch.ones(1, int(real.sum())),
        )
        for row, real in enumerate(mask)
    ]  # fmt: skip
    for name, x in found.items():
        if name in weights:
            assert_near(x, rows[0][name] + rows[1][name], name)
        elif name in tokens or name == "y":
            assert_near(x[mask], torch.cat([row[name][0] for row in rows]), name)
            assert not x[~mask].any() or (op, name) == ("attention", "y"), name
        else:
            assert_near(x, torch.cat([row[name] for row in rows]), name)


def assert_later_document_is_alone(op, backend, poisoned, poison, upstream=1.0):
    """`poisoned` names the inputs of row 0's first document that are given `poison`. Returns that call's results."""
    function, tokens, weights, state = case(op)
    reset = torch.zeros(2, LENGTH, dtype=torch.bool).index_fill(1, torch.tensor(CUT), True)
    mask = (torch.arange(LENGTH) != CUT - 1).expand(2, -1)
    dirty = {name: x.clone() for name, x in tokens.items()}
    for name in tokens.keys() & poisoned:
        dirty[name][0, CUT - 3].view(-1)[0] = poison
    start = state if state is None or "state" not in poisoned else state.index_fill(0, torch.tensor(0), poison)
    factors = torch.ones(2, LENGTH)
    factors[0, :CUT] = upstream
    found = results(function, dirty, weights, start, backend, factors, reset=reset, mask=mask)

    later, zero = {name: x[:, CUT:] for name, x in tokens.items()}, None if state is None else 0 * state
    alone = results(function, later, weights, zero, "float64", factors[:, CUT:])
    for name in alone.keys() - {*weights, "initial_state"}:
        assert_near(found[name] if name == "end" else found[name][:, CUT:], alone[name], f"{name}, with {poisoned}")
        assert found[name][1].isfinite().all(), name
    return found


@pytest.mark.parametrize(("op", "backend"), EVERYWHERE)
def test_nothing_crosses_a_reset(op, backend):
    _, tokens, _, state = case(op)
    names = [*tokens, *([] if state is None else ["state"])]
    assert_later_document_is_alone(op, backend, set(names), torch.nan, upstream=torch.nan)
    found = assert_later_document_is_alone(op, backend, set(), 0, upstream=torch.nan)
    assert found["y"].isfinite().all() and found[names[0]][0, :CUT].isnan().any()
    if backend == "triton":  # whose interpreter is slow
        return
    for name in names:
        found = assert_later_document_is_alone(op, backend, {name}, torch.nan)
        assert found["y"][0, :CUT].isnan().any(), name
        assert name == "state" or found["y"][0, : CUT - 3].isfinite().all(), name
        for poison in POISONS[1:]:
            assert_later_document_is_alone(op, backend, {name}, poison)


@pytest.mark.parametrize(("op", "backend"), [pair for pair in EVERYWHERE if pair[0] != "attention"])
def test_a_reset_drops_the_state_when_decoding(op, backend):
    function, tokens, weights, state = case(op, 1)
    reset = torch.ones(2, 1, dtype=torch.bool)
    found = function(**tokens, **weights, initial_state=state * torch.nan, reset=reset, backend=backend)
    torch.testing.assert_close(found, function(**tokens, **weights, initial_state=0 * state, backend="reference"))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("op", "backend"), EVERYWHERE)
def test_a_real_nan_stays_in_its_document_and_its_row(op, backend, packed):
    function, tokens, weights, state = case(op)
    tokens[{"delta": "v", "attention": "v", "rotary": "rate"}.get(op, next(iter(tokens)))][0, -3] = torch.nan
    reset = (torch.arange(LENGTH) == CUT).expand(2, -1) if packed else None
    start = {} if state is None else {"initial_state": state}
    y, *end = function(**tokens, **weights, **start, reset=reset, backend=backend)
    assert y[0, -3:].flatten(1).isnan().any(1).all() and all(x[0].isnan().any() for x in end)
    assert all(x[1].isfinite().all() for x in (y, *end))
    assert not packed or y[0, :-3].isfinite().all()


@pytest.mark.parametrize("op", ["ssd", "delta", "rotary"])
def test_a_reference_that_cannot_look_at_its_values_does_the_same(op):
    with FlopCounterMode(display=False):  # as on a GPU, or under a compiler
        assert_later_document_is_alone(op, "reference", set(case(op)[1]), torch.nan, upstream=torch.nan)


def test_a_packed_op_passes_opcheck():
    _, tokens, _, state = case("delta")
    inputs = [x.requires_grad_() for x in (*tokens.values(), state)]
    reset = (torch.arange(LENGTH) == CUT).repeat(2, 1)
    for flags in ((reset, None), (None, ~reset)):
        torch.library.opcheck(torch.ops.longzoo.delta_packed, ("cpu", *inputs, *flags, 0.5, True, True))
