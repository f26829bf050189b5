"""Generated native kernels against a loop in float64, and the promises that every op makes."""

import copy
import types
import warnings

import pytest
import torch
from op_checks import threads
from steps import BINARY, ELEMENTWISE, MIXING, applying, assert_equals_loop, loop, random_step
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from longzoo.kernels.recurrence import cpu
from longzoo.kernels.recurrence.cases import delta_arguments, delta_step
from longzoo.kernels.runtime import BackendError, FallbackWarning, backend, native
from longzoo.kernels.runtime.selfcheck import Draw
from longzoo.models.layers import Context, recurrence

kda = recurrence(delta_step.step)
RATE = 0.5


@pytest.fixture(autouse=True)
def no_silent_fallback(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(backend, "_warned", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


@pytest.fixture
def builds(monkeypatch):
    cpu.LIBRARY.load()
    names, load = [], cpu.load_generated
    monkeypatch.setattr(cpu, "load_generated", lambda *given: names.append(given[0]) or load(*given))
    return names


def kda_inputs(batch=2, length=40, heads=3, size=32, dtype=torch.float32):
    arguments = delta_arguments(Draw(dtype), batch, length, heads, size)
    context = Context(reset=arguments.pop("reset"), mask=arguments.pop("mask"))
    return [x.requires_grad_() for x in arguments.values()], context


def results(function, inputs, **options):
    y, state = function(*inputs, **options)
    return y, state, *torch.autograd.grad(y.float().sin().sum() + state.cos().sum(), inputs)


@pytest.mark.parametrize("seed", range(24))
def test_random_steps(seed):
    step, shapes = random_step(seed)
    with threads(1 + seed % 4 * 2):
        assert_equals_loop(recurrence(step), shapes, "cpu", batch=1 + seed % 3 // 2, heads=1 + seed % 5 // 3)


@pytest.mark.parametrize("functions", [ELEMENTWISE, MIXING, BINARY], ids=["elementwise", "mixing", "binary"])
def test_every_function(functions):
    step, shapes = applying(functions)
    assert_equals_loop(recurrence(step), shapes, "cpu", length=3, flagged=False)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_reference_equals_the_loop(seed):
    step, shapes = random_step(seed)
    assert_equals_loop(recurrence(step), shapes, "reference", length=9)


@pytest.mark.skipif("avx2" not in native.processor(), reason="it builds for older x86 processors")
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64"])
def test_narrower_vectors(target, monkeypatch):
    from longzoo.kernels.recurrence import traced

    monkeypatch.setenv("LONGZOO_CXXFLAGS", f"-march={target}")
    monkeypatch.setattr(traced, "_KERNELS", {})
    monkeypatch.setattr(cpu, "LIBRARY", native.Library(cpu.LIBRARY.source))
    for step, shapes in (random_step(2), random_step(3), applying({k: ELEMENTWISE[k] for k in ("sin", "log", "sqrt")})):
        assert_equals_loop(recurrence(step), shapes, "cpu", batch=1, length=5)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_blocks_share_a_normaliser(count):
    def step(state, k, v, gate, *, w):
        C, n = state
        C, n = gate.sigmoid() * C + torch.outer(k * w, v[0] - v[1]), gate.sigmoid() * n + k * w
        return (k @ C / (n @ k).abs().clamp(min=1), n), (C, n)

    with threads(count):
        shapes = [(70, 64), (70,)], [(70,), (2, 64), ()], {"w": (70,)}
        assert_equals_loop(recurrence(step), shapes, "cpu", batch=1, length=67, heads=1)


def test_a_lone_head_is_shared_among_threads(monkeypatch):
    tasks, launch = [], cpu.Kernel.launch
    monkeypatch.setattr(cpu.Kernel, "launch", lambda *x: tasks.append(x[2].count // x[3]) or launch(*x))
    with threads(4):
        results(kda, kda_inputs(batch=1, heads=1, size=64)[0])
    assert tasks == [4, 4]


def test_heads_of_scalars_and_swapped_states():
    step = recurrence(lambda state, x, *, a: ((state[0],), (a.sigmoid() * state[1] + x, state[0])))
    assert_equals_loop(step, ([(), ()], [()], {"a": ()}), "cpu", heads=37, length=5)


def test_a_state_that_is_transposed_is_not_overwritten_while_it_is_read():
    step = recurrence(lambda S, x: ((x @ S[0],), (0.7 * S[0].T + x,)))
    assert_equals_loop(step, ([(20, 20)], [(20,)], {}), "cpu", length=5)


def test_lstm_and_gru_equal_torchs():
    @recurrence
    def lstm(state, x, *, R):
        h, c = state
        i, f, g, o = (x + R @ h).chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)

    @recurrence
    def gru(h, x, *, R, b):
        x, recurrent = x.view(3, -1), (R @ h + b).view(3, -1)
        r, z = (x[:2] + recurrent[:2]).sigmoid()
        h = (1 - z) * (x[2] + r * recurrent[2]).tanh() + z * h
        return h, h

    x, h, c = (torch.randn(shape, requires_grad=True) for shape in ((3, 70, 7), (1, 3, 20), (1, 3, 20)))
    for theirs in nn.LSTM(7, 20, batch_first=True), nn.GRU(7, 20, batch_first=True):
        W, R, bias, recurrent_bias = theirs.parameters()
        projected = (x @ W.T + bias)[:, :, None]
        if isinstance(theirs, nn.LSTM):
            y, state = lstm((h.transpose(0, 1), c.transpose(0, 1)), projected + recurrent_bias, R=R[None])
            ours, expected = (y[:, :, 0], state[1].transpose(0, 1)), ((both := theirs(x, (h, c)))[0], both[1][1])
        else:
            y, state = gru(h.transpose(0, 1), projected, R=R[None], b=recurrent_bias[None])
            ours, expected = (y[:, :, 0], state.transpose(0, 1)), theirs(x, h)
        leaves = x, h, *theirs.parameters()
        gradients = [torch.autograd.grad(a.sin().sum() + b.cos().sum(), leaves) for a, b in (ours, expected)]
        torch.testing.assert_close((*ours, *gradients[0]), (*expected, *gradients[1]), rtol=1e-4, atol=1e-4)


def test_a_step_may_take_a_gradient_of_its_own():
    def step(state, k, v, *, W):
        gradient = torch.func.grad(lambda S: ((k @ (W + S)).tanh() - v).square().sum())(state[0])
        return (k @ state[0],), (state[0] - 0.01 * gradient,)

    assert_equals_loop(recurrence(step), ([(8, 16)], [(8,), (16,)], {"W": (8, 16)}), "cpu", length=5)


@pytest.mark.parametrize(
    "backward", [lambda g: g.clamp(-1, 1), lambda g: g / g.norm().clamp(min=1), lambda g: g - g.mean(), torch.ones_like]
)
@pytest.mark.parametrize("argument", [0, 1])
def test_a_backward_that_is_not_linear_sees_the_whole_head(backward, argument):
    methods = {"forward": lambda ctx, x: x.clone(), "backward": lambda ctx, g: backward(g)}
    altered = type("Altered", (torch.autograd.Function,), {name: staticmethod(f) for name, f in methods.items()})

    def step(state, *token):
        k, v = (altered.apply(x) if place == argument else x for place, x in enumerate(token))
        S = 0.5 * state[0] + torch.outer(k, v)
        return (k @ S,), (S,)

    with threads(4):
        assert_equals_loop(recurrence(step), ([(4, 64)], [(4,), (64,)], {}), "cpu", 1, 3, 1, flagged=False)


def test_an_output_or_a_state_that_the_loss_ignores_sends_nothing_back(builds):
    @recurrence
    def step(state, x):
        h = 0.5 * state[0] + x
        return (h, h.relu().sqrt()), (h, state[1] + x.abs().log())

    h, x = torch.zeros(1, 1, 5), torch.zeros(1, 3, 1, 5, requires_grad=True)
    step((h, h), x)[0][0].sum().backward()
    assert torch.equal(x.grad[0, :, 0, 0], torch.tensor([1.75, 1.5, 1]))
    inputs, _ = kda_inputs(size=17)
    for result in kda(*inputs):
        result.sum().backward(retain_graph=True)
    assert len(builds) == 3  # the delta rule has no steep function, so its one kernel serves


def test_constants_may_be_edited_in_place_and_heads_may_have_one_element():
    def step(state, x):
        order, factors = torch.arange(4), torch.ones(4)
        order[0], order[3], factors[1] = 3, 0, 0.25
        h = state[0] * factors.tolist()[1] + x[order]
        h[h < -1] = 0.5
        return (h,), (h,)

    assert_equals_loop(recurrence(step), ([(4,)], [(4,)], {}), "cpu", length=4)
    step = recurrence(lambda h, x, *, a: ((h := a.sigmoid() * h[0] + x,), (h,)))
    assert_equals_loop(step, ([(1,)], [()], {"a": (1,)}), "cpu", heads=19, length=4)


def test_ties_and_kinks_have_torchs_gradients():
    def step(h, x, y):
        kinks = torch.maximum(x, y), torch.minimum(x, y), x.clamp(0, 1), x.relu(), x.abs(), torch.where(x >= y, x, y)
        steps = (
            x.floor(),
            x.ceil(),
            (x / 2).round(),
            x.sign(),
            x % 2,
            (x / 2).trunc(),
            x.fmod(2),
            x.argmax(),
            x.signbit(),
        )
        return (*kinks, x.amax(), x.max(0).values, x.min(), x.norm(), x * sum(steps)), h

    x, y = (torch.randint(-3, 4, (2, 6, 2, 19)).float().requires_grad_() for _ in "xy")
    x.data[0, 0] = 0
    h = (torch.zeros(2, 2, 1),)

    def with_gradients(outputs):
        return [
            (z.float(), *torch.autograd.grad(z.sum(), (x, y), retain_graph=True, materialize_grads=True))
            for z in outputs
        ]

    expected = with_gradients(loop(step, h, (x, y), {})[0])
    for name in ("cpu", "reference"):
        torch.testing.assert_close(with_gradients(recurrence(step).run(h, (x, y), {}, backend=name)[0]), expected)


def test_functions_keep_their_digits_and_their_limits():
    names = "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos", "atan", "floor"
    sizes = torch.cat((torch.logspace(-30, 1.8, 300), torch.tensor([0, 1, 1e5, torch.inf, torch.nan])))
    x = torch.cat((sizes, -sizes)).view(1, 1, 1, -1)
    outputs, _ = recurrence(lambda h, x: ([getattr(x, name)() for name in names], h))(torch.zeros(1, 1, 1), x)
    for name, y in zip(names, outputs, strict=True):
        torch.testing.assert_close(
            y, getattr(x.double(), name)().float(), rtol=1e-5, atol=1e-36, equal_nan=True, msg=name
        )


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_nan_in_padding_or_before_a_reset_goes_no_further(name, monkeypatch):
    monkeypatch.setenv("LONGZOO_BACKEND", name)
    inputs, _ = kda_inputs(batch=1)
    mask, reset = torch.rand(1, 40) > 0.3, torch.arange(40)[None] == 7
    mask[0, 7] = True
    clean = results(kda, inputs, context=Context(reset, mask))
    padded = [inputs[0], *(x.where(mask.view(1, 40, *[1] * (x.dim() - 2)), torch.nan) for x in inputs[1:])]
    torch.testing.assert_close(results(kda, padded, context=Context(reset, mask)), clean, rtol=0, atol=0)
    y, state = kda(inputs[0] * torch.nan, *inputs[1:], context=Context(reset, mask))
    assert torch.equal(y[:, 7:], clean[0][:, 7:]) and torch.equal(state, clean[1]) and y[:, :7].isnan().any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_have_float32_arithmetic(dtype):
    inputs, context = kda_inputs(dtype=dtype)
    narrow, wide = (results(kda, xs, context=context) for xs in (inputs, [x.float() for x in inputs]))
    assert [x.dtype for x in narrow] == [dtype, torch.float32, *(x.dtype for x in inputs)]
    assert torch.equal(narrow[0], wide[0].to(dtype)) and torch.equal(narrow[1], wide[1])
    for ours, exact in zip(narrow[2:], wide[2:], strict=True):
        assert (ours - exact).norm() < 1e-2 * exact.norm()


def test_any_strides_and_the_same_bits_every_time():
    inputs, context = kda_inputs()
    inputs[4] = inputs[4][:, :1].detach().expand_as(inputs[4]).contiguous().requires_grad_()
    strided = [x.detach().permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1]) for x in inputs]
    strided[2], strided[4] = (
        torch.cat((inputs[2], inputs[2]), -1).detach()[..., 32:],
        inputs[4].detach()[:, :1].expand(-1, 40, -1, -1),
    )
    with threads(4):
        expected = results(kda, inputs, context=context)
        for _ in range(3):
            found = results(kda, [x.requires_grad_() for x in strided], context=context)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 5, 3)])
def test_empty_calls(shape):
    inputs, _ = kda_inputs(*shape)
    y, state = kda(*inputs)
    assert y.shape == (*shape, 32) and torch.equal(state, inputs[0])


def test_autocast_checkpointing_and_inference_mode_change_nothing():
    inputs, context = kda_inputs(size=16)
    fresh = [recurrence(kda.step) for _ in range(3)]  # each is first traced in its mode
    with torch.inference_mode():
        inferred = fresh[0](*inputs, context=context)
    with torch.autocast("cpu"):
        cast = results(fresh[1], inputs, context=context)
    again = results(lambda *xs: checkpoint(fresh[2], *xs, context=context, use_reentrant=False), inputs)
    expected = results(fresh[0], inputs, context=context)
    torch.testing.assert_close((inferred, cast, again), (expected[:2], expected, expected), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole_and_follows_its_closure(dynamic):
    settings = types.SimpleNamespace(rate=0.5)

    @recurrence
    def leaky(h, x, flag, *, w, scale):
        h = settings.rate * h + torch.where(flag, scale * w * x, 0)
        return h, h

    def call(h, x, w):
        return leaky(h, 2 * x, x > 0, w=w, scale=0.3, context=Context(mask=x[:, :, 0, 0] > -1))

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for settings.rate, length in ((0.5, 40), (0.25, 40), (1.0, 70)):
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 5), (2, length, 3, 5), (3, 5))]
        torch.testing.assert_close(results(compiled, inputs), results(call, inputs), rtol=0, atol=0)


def test_a_dry_run_builds_nothing_and_keeps_a_state_per_segment(builds):
    with backend.assuming("cpu"), FakeTensorMode():
        shapes = (1, 2, 48, 48), *[(1, 3200, 2, 48)] * 4, (1, 3200, 2)
        inputs, saved = [torch.empty(shape, requires_grad=True) for shape in shapes], []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            y, _ = kda(*inputs)
        y.sum().backward()
    assert inputs[4].grad.shape == shapes[4] and not builds
    assert sum(saved) - sum(x.numel() for x in inputs) == 100 * 2 * 48 * 48 + 1


def test_a_second_derivative_needs_the_reference():
    inputs, _ = kda_inputs(length=3)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(kda(*inputs)[0].sum(), inputs, create_graph=True)
    small = [x.double() for x in kda_inputs(1, 2, 1, 2)[0]]
    assert torch.autograd.gradgradcheck(lambda S, *xs: kda.run(S, xs, {}, backend="reference"), small)


def test_one_build_serves_every_length_batch_and_number(builds, monkeypatch):
    settings, factors = types.SimpleNamespace(rate=0.5), [0.5]

    def helper(h):
        return RATE * h

    steps = {
        "an attribute": lambda h, x: (h := settings.rate * h + x.cos(), h),
        "a list": lambda h, x: (h := factors[0] * h + x.cos(), h),
        "a helper's global": lambda h, x: (h := helper(h) + x.cos(), h),
        "a keyword": lambda h, x, rate: (h := rate * h + x.cos(), h),
    }
    for name, step in steps.items():
        step = recurrence(step)
        for rate, batch, length in (0.5, 1, 3), (0.75, 2, 50), (0.3, 3, 1):
            monkeypatch.setitem(globals(), "RATE", factors.__setitem__(0, rate) or rate)
            settings.rate, h, x = rate, torch.randn(batch, 2, 23, requires_grad=True), torch.randn(batch, length, 2, 23)
            y, _ = step(h, x, **{"rate": rate} if name == "a keyword" else {})
            settings.rate = factors[0] = 9.0  # backward belongs to the call, and not to what came after it
            torch.testing.assert_close(y[:, 0], rate * h + x[:, 0].cos(), msg=name)
            torch.testing.assert_close(torch.autograd.grad(y[:, 0].sum(), h)[0], torch.full_like(h, rate), msg=name)
    assert len(builds) == 1


def test_a_plain_step_is_traced_once_for_each_option(monkeypatch):
    from longzoo.kernels.recurrence import op

    traces, trace = [], op.trace_step
    monkeypatch.setattr(op, "trace_step", lambda *given: traces.append(1) or trace(*given))
    step = recurrence(lambda h, x, rate: (h, rate * h + x))
    for length, rate in (3, 0.5), (3, 0.25), (9, 0.5), (9, 0.25):
        step(torch.zeros(1, 1, 4), torch.zeros(1, length, 1, 4), rate=rate)
    assert len(traces) == 2


def test_a_copied_module_runs_its_own_method():
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate, self.run = 0.5, recurrence(self.step)

        def step(self, h, x):
            return self.rate * h, x

    first, h, x = Leaky(), torch.ones(1, 1, 4), torch.ones(1, 1, 1, 4)
    first.run(h, x)
    (second := copy.deepcopy(first)).rate = 0.25
    assert (first.run(h, x)[0] == 0.5).all() and (second.run(h, x)[0] == 0.25).all()


OUTSIDE = torch.arange(4.0)


def branches(h, x):
    if x.sum() > 0:
        h = h + x
    return h, h


def reads_outside(h, x):
    return h, h + x * OUTSIDE


def sorts(h, x):
    return h, h + x.sort().values


def turns(h, x):
    return h, h + torch.polar(x.abs(), x).imag


def rounds(h, x):
    return h, (h + x).bfloat16().float()


def lists(h, x):
    return h, h + x * max(x.tolist())


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (branches, r"reads a tensor's value.*line \d+: if x.sum\(\) > 0:"),
        (reads_outside, r"not an argument.*line \d+: return h, h \+ x \* OUTSIDE"),
        (sorts, r"sort is not supported.*test_recurrence.py, line \d+"),
        (turns, r"complex"),
        (rounds, r"converts a tensor to torch.bfloat16"),
        (lists, r"reads a tensor's value.*x.tolist"),
    ],
)
def test_an_untraceable_step_is_reported_and_falls_back(step, reason):
    h, x = torch.randn(2, 3, 4), torch.randn(2, 5, 3, 4)
    with pytest.raises(BackendError, match=reason):
        recurrence(step).run(h, [x], {}, backend="cpu")
    with pytest.warns(FallbackWarning, match=reason) as caught:
        for _ in range(2):
            _, state = recurrence(step)(h, x)
    expected = h[1, 2]
    for token in x[1, :, 2]:
        expected = step(expected, token)[1]
    assert len(caught) == 1 and torch.allclose(state[1, 2], expected)


def test_random_numbers_are_not_baked_in():
    with pytest.warns(FallbackWarning, match="may draw random numbers"):
        y, _ = recurrence(lambda h, x: (x + torch.rand(4), h))(torch.zeros(1, 2, 1), torch.zeros(1, 3, 2, 4))
    assert len(y.unique()) == y.numel()


def test_without_a_compiler_the_reference_runs(monkeypatch):
    cpu.LIBRARY.load()
    monkeypatch.setenv("CXX", "/no/such/compiler")
    with pytest.warns(FallbackWarning, match=r"no C\+\+ compiler"):
        y, _ = recurrence(lambda h, x: (x.atan().cos(), h))(torch.zeros(1, 1, 1), x := torch.randn(1, 2, 1, 11))
    torch.testing.assert_close(y, x.atan().cos())


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_mistakes_are_named(name, monkeypatch):
    monkeypatch.setenv("LONGZOO_BACKEND", name)
    h, x = torch.zeros(2, 3, 4), torch.zeros(2, 5, 3, 4)
    for step, arguments, keywords, error, message in [
        (kda.step, (h, x, x[:, :4]), {}, ValueError, r"argument 2 must have shape \(2, 5, 3, 4\)"),
        (kda.step, (h[:1], x), {}, ValueError, r"the state, \(batch, heads, ...\), must have shape \(2, 3, 4\)"),
        (kda.step, (h, x, 0.5), {}, TypeError, "pass options by keyword"),
        (kda.step, (h, x), {"w": torch.zeros(4)}, ValueError, r"the weight w, \(heads, ...\), must have shape \(3,\)"),
        (kda.step, (h, x), {"context": Context(mask=torch.ones(2, 5))}, TypeError, "mask must be torch.bool"),
        (lambda h, x: h + x, (h, x), {}, TypeError, "must return its output and the next state"),
        (lambda h, x: (x, h.sum()), (h, x), {}, ValueError, r"of shapes \[\(4,\)\] into one of shapes \[\(\)\]"),
        (lambda h, x: (x[:3] + h, h), (h, x), {}, RuntimeError, "broadcast|must match"),
    ]:
        with pytest.raises(error, match=message):
            recurrence(step)(*arguments, **keywords)


def test_the_source_can_be_printed():
    inputs, _ = kda_inputs()
    assert 'extern "C" void backward_32(' in kda.source(*inputs)
    pytest.importorskip("triton")
    assert "def backward(" in kda.source(*inputs, backend="triton")
