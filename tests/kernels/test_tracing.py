"""The ops under torch.library's checks, torch.compile and activation checkpointing."""

import pytest
import torch
from op_checks import assert_near
from torch.utils.checkpoint import checkpoint

from longzoo.kernels.cross_entropy import cross_entropy, linear_cross_entropy
from longzoo.models.mamba import Mamba, MambaConfig

OPS = torch.ops.longzoo
LOSS = (-100, 0.1, 0.01, 0.5, 5.0)
LABELS = torch.tensor([0, -100, 6, 2, 2])
FLAGS = torch.tensor([[True, False, True], [False, False, True]])


def floats(*shapes, dtype=torch.float32):
    return [torch.rand(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def scan_arguments(full):
    required = floats((2, 3, 4), (2, 3, 4), (4, 5), (2, 3, 2, 5), (2, 3, 2, 5))
    optional = [*floats(4, (2, 3, 4), 4, (2, 4, 5)), FLAGS, FLAGS] if full else [None] * 6
    return *required, *optional, full, 0.5


KERNELS = {
    "scan": lambda: scan_arguments(True),
    "scan bare": lambda: scan_arguments(False),
    "conv": lambda: (*floats((2, 3, 4), (4, 3), 4, (2, 4, 2)), FLAGS, FLAGS, True),
    "conv bare": lambda: (*floats((2, 3, 4), (4, 1), dtype=torch.bfloat16), None, None, None, None, False),
    "norm residual": lambda: (*floats((3, 4), dtype=torch.bfloat16), *floats(4, (3, 4)), None, 1e-5, 1),
    "norm gate": lambda: (*floats((3, 4), 4), None, *floats((3, 4)), 1e-5, 2),
}


@pytest.fixture(autouse=True)
def _native(monkeypatch):
    monkeypatch.setenv("LONGZOO_BACKEND", "cpu")
    monkeypatch.setenv("LONGZOO_MATMUL", "native")
    torch.manual_seed(0)


@pytest.mark.parametrize("case", KERNELS)
def test_kernels_pass_opcheck(case):
    name, arguments = case.split()[0], KERNELS[case]()
    torch.library.opcheck(getattr(OPS, name), ("cpu", *arguments, True))
    if case != "norm residual":  # whose backward is never given a residual
        plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        results = getattr(OPS, name)("cpu", *plain, True)
        torch.library.opcheck(getattr(OPS, f"{name}_backward"), ("cpu", *results[:2], *plain, *results[2:]))


def test_losses_and_linear_pass_opcheck():
    logits, hidden, weight, bias = floats((5, 7), (5, 3), (7, 3), 7)
    torch.library.opcheck(OPS.linear, (hidden, weight, bias))
    torch.library.opcheck(OPS.cross_entropy, ("cpu", logits, LABELS, *LOSS, False))
    logits, hidden, weight, bias, rows = (x.detach() for x in (logits, hidden, weight, bias, torch.rand(5)))
    torch.library.opcheck(OPS.cross_entropy_backward, ("cpu", rows, logits, LABELS, rows + 2, *LOSS))
    for teacher in ((None, None), (hidden.flip(0), weight.flip(0))):
        head = ("cpu", hidden, weight, bias, LABELS, *teacher, rows, torch.float32, [True, True, False], *LOSS)
        torch.library.opcheck(OPS.linear_cross_entropy, head)


def test_losses_compile_whole():
    def loss(hidden, weight, labels):
        per_token = linear_cross_entropy(hidden, weight, labels, reduction="none")
        return per_token.square().sum() + cross_entropy(hidden @ weight.T, labels, inplace_backward=True)

    inputs, compiled = floats((5, 3), (7, 3)), torch.compile(loss, fullgraph=True, backend="aot_eager")
    for pair in zip(*(torch.autograd.grad(f(*inputs, LABELS), inputs) for f in (compiled, loss)), strict=True):
        assert_near(*pair)
    with pytest.raises(RuntimeError, match="neither a class nor ignore_index"):
        compiled(*inputs, LABELS + 1)


def loss_and_gradients(model, run, length):
    ids = torch.arange(2 * length).view(2, length) % 16
    output = run(ids, model.zero_state(2), targets=ids.flip(1), reset=ids == 5, mask=ids != 7)
    return output.loss_sum, *output.state[-1], *torch.autograd.grad(output.loss_sum, list(model.parameters()))


@pytest.mark.parametrize(("backend", "dynamic", "autocast"), [("inductor", False, False), ("aot_eager", True, True)])
def test_mamba_compiles_whole(backend, dynamic, autocast):
    model = Mamba(MambaConfig(d_model=8, n_layer=1, vocab_size=16))
    quick = {"cpp.vec_isa_ok": False, "compile_threads": 1} if backend == "inductor" else None  # no probing builds
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=dynamic, options=quick)
    for length in (9, 70) if dynamic else (9,):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            results = [loss_and_gradients(model, run, length) for run in (compiled, model)]
        for pair in zip(*results, strict=True):
            assert_near(*pair)


@torch.no_grad()
def test_decoding_compiles_whole():
    model, ids = Mamba(MambaConfig(d_model=8, n_layer=1, vocab_size=16)), torch.tensor([[3]])
    state = model(ids).state
    assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(ids, state).logits, model(ids, state).logits)


def test_activation_checkpointing_changes_no_bit():
    model = Mamba(MambaConfig(d_model=8, n_layer=2, vocab_size=16))
    recomputed = loss_and_gradients(model, lambda *a, **k: checkpoint(model, *a, use_reentrant=False, **k), 40)
    assert all(map(torch.equal, recomputed, loss_and_gradients(model, model, 40)))


def test_second_derivatives_are_refused_not_wrong():
    (logits,) = floats((5, 7))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(cross_entropy(logits, LABELS), logits, create_graph=True)
    assert torch.autograd.gradgradcheck(lambda x: cross_entropy(x, LABELS, backend="reference"), logits.double())
