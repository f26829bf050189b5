"""A user's layer decodes natively from its `forward` alone, or else runs in Python. Either way it equals one pass."""

import ctypes
import re

import pytest
import torch
import torch.nn.functional as F
from steps import BINARY, ELEMENTWISE, MIXING
from torch import nn

from longzoo import load_model
from longzoo.models.decoding import Decoder
from longzoo.models.layers import Attention, CausalConv1d, Mixer, derive, linear_attention, recurrence
from longzoo.models.layers.steps import FIRST_CAPACITY
from longzoo.models.registry import MIXERS

WIDTH = 32
SCALE = 1.0


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(FIRST_CAPACITY, "cpu", 2)
    with torch.no_grad():
        yield


def hybrid_of(make, count=3):
    model = load_model("hybrid-tiny", layers=["short_conv"], n_layer=count, d_model=WIDTH, mlp_width=16)
    for block in model.blocks():
        block.mixer = make()
    return model.eval()


def decoded(model, rows=2):
    """The reasons of the layers that ran in Python, once the logits have been found to be those of one pass."""
    ids = torch.randint(256, (rows, 14))
    decoder = Decoder(model, model(ids[:, :5]).state, 9)
    logits = torch.stack([decoder(column).clone() for column in ids[:, 5:].T], 1)
    torch.testing.assert_close(logits, model(ids).logits[:, 5:], rtol=1e-4, atol=1e-4)
    return list(decoder._steps.in_python.values())


class Loop(Mixer):
    """Calls `update(self, state, token, context) -> (y, state)` on each (batch, width) token, in plain PyTorch."""

    def __init__(self, update, shapes=((WIDTH,),)):
        super().__init__()
        self.update, self.shapes = update, shapes
        self.linear, self.weight = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(WIDTH, WIDTH) / 6)
        self.norm, self.dropout = nn.GroupNorm(4, WIDTH), nn.Dropout(0.5)
        self.register_buffer("gain", torch.rand(()) + 0.5)

    def zero_state(self, batch, device):
        return tuple(torch.zeros(batch, *shape, device=device) for shape in self.shapes)

    def forward(self, x, state, context):
        ys = []
        for token in x.unbind(1):
            y, state = self.update(self, state, token, context)
            ys.append(y)
        return torch.stack(ys, 1), state


def fast_weights(self, state, x, _):
    q, k = self.dropout(self.linear(x)).view(-1, 4, 8), F.normalize(x @ self.weight.T.tanh(), dim=-1).view(-1, 4, 8)
    S = state[0] * self.gain.sigmoid() + torch.einsum("bhk,bhv->bhkv", k, x.view(-1, 4, 8))
    return self.norm((q[:, :, None] @ S).flatten(1)), (S,)


def reads_the_old_state_last(self, state, x, _):
    after = torch.addcmul(state[0], x, x.tanh())
    return (after + state[0]).tanh(), (after,)


def accumulates_in_place(self, state, x, _):
    total = torch.zeros_like(x)
    for part in x, state[0]:
        total += part
    total[:, :4] *= 0.5
    return total.tanh_(), (total,)


def convolves(self, state, x, _):
    window = torch.cat((state[0], x[..., None]), -1)
    return F.conv1d(window, self.weight[:, :6].view(WIDTH, 2, 3), self.weight[0], groups=16)[..., 0], (window[..., 1:],)


def edits_a_constant(self, state, x, _):
    factors = self.weight[0].exp()
    before = x * factors
    order = torch.arange(WIDTH)
    order[0], factors[1] = 5, 0.25
    return before + x[:, order] * factors, state


def two_steps_a_token(self, state, x, _):
    k = F.normalize(x.view(-1, 2, 2, 8), dim=-1)
    o, S = linear_attention(k, k, k, -k.abs(), state[0], erase=k / 2)
    return o.flatten(1), (S,)


DERIVED = {
    "a convolution": lambda: Loop(convolves, [(WIDTH, 2)]),
    "an edited constant": lambda: Loop(edits_a_constant),
    "two steps a token": lambda: Loop(two_steps_a_token, [(2, 8, 8)]),
    "a tensor of weights": lambda: Loop(lambda self, state, x, _: (x * x.new_tensor([self.weight[0, 0]]), state)),
    "a start in a tensor": lambda: Loop(
        lambda self, state, x, _: (x * x.narrow(1, self.weight[0].argmax(), 1).tanh(), state)
    ),
    "fast weights": lambda: Loop(fast_weights, [(4, 8, 8)]),
    "swapped states": lambda: Loop(lambda _, state, x, __: (state[1], (x, state[0])), [(WIDTH,), (WIDTH,)]),
    "a shifted window": lambda: Loop(
        lambda _, s, x, __: (s[0].mean(1), (torch.cat((s[0][:, 1:], x[:, None]), 1),)), [(3, WIDTH)]
    ),
    "an old state": lambda: Loop(reads_the_old_state_last),
    "in place": lambda: Loop(accumulates_in_place),
    "five axes": lambda: Loop(lambda _, s, x, __: ((x.view(-1, 2, 2, 2, 4).permute(0, 3, 2, 1, 4) + 1).flatten(1), s)),
    "an index of each layer's own": lambda: Loop(lambda self, state, x, _: (x[:, self.weight[0].argsort()], state)),
    "a weight's item": lambda: Loop(lambda self, state, x, _: (x * self.gain.item(), state)),
    "a weight's list": lambda: Loop(lambda self, state, x, _: (x * self.weight.tolist()[0][0], state)),
    "a costly constant": lambda: Loop(lambda self, state, x, _: (x @ torch.matrix_exp(self.weight), state)),
}


@pytest.mark.parametrize("name", DERIVED)
@pytest.mark.parametrize("rows", [1, 3])
def test_plain_pytorch_is_derived(name, rows):
    assert decoded(hybrid_of(DERIVED[name]), rows) == []


@pytest.mark.parametrize("functions", [ELEMENTWISE, MIXING, BINARY], ids=["elementwise", "mixing", "binary"])
def test_every_function_is_derived(functions):
    def update(self, state, x, _):
        operands = (x.view(4, 8), x.view(4, 8).flip(0) + 0.1)[: 1 + (functions is BINARY)]
        smooth = [function(*operands).flatten() for name, function in functions.items() if name != "custom"]
        return self.linear(torch.stack(smooth).tanh().mean(0))[None], state

    assert decoded(hybrid_of(lambda: Loop(update), count=1), rows=1) == []


@recurrence
def gated(state, x, *, rate):
    h, n = state
    h, n = rate.sigmoid() * h + x, rate.sigmoid() * n + 1
    return h / n, (h, n)


@recurrence
def leaky(h, x, rising):
    h = torch.where(rising, 0.9, 0.5) * h + x
    return h, h


class Everything(Mixer):
    def __init__(self):
        super().__init__()
        self.conv, self.rate = CausalConv1d(WIDTH, 3, activation=None), nn.Parameter(torch.randn(2))
        self.attention = MIXERS.all()["window"](WIDTH, size=3, head_dim=8)
        assert isinstance(self.attention, Attention)

    def zero_state(self, batch, device):
        h, n, S, leak = (torch.zeros(batch, *shape, device=device) for shape in ((2, 16), (2,), (2, 16, 16), (WIDTH,)))
        return self.conv.zero_state(batch, device), (h, n), [S, self.attention.zero_state(batch, device)], leak

    def forward(self, x, state, context):
        x, conv = self.conv(x, state[0], context)
        heads = x.unflatten(-1, (16, 2)).mT
        k, pair = gated(state[1], heads, rate=self.rate, context=context)
        o, S = linear_attention(heads, k, heads, -heads.abs().mean(-1), state[2][0], context=context)
        y, cache = self.attention(o.flatten(2) / 4, state[2][1], context)
        y, leak = leaky(state[3], y, x > 0, context=context)
        return y, (conv, pair, [S, cache], leak)


def test_recurrences_convolutions_and_attention_inside_a_users_mixer():
    assert decoded(hybrid_of(Everything)) == []


@pytest.mark.parametrize("name", sorted(MIXERS.all().keys() - {"hashed_ngrams"}))
def test_every_mixer_of_ours_is_derived_once(name, monkeypatch):
    if not MIXERS.all()[name].__module__.startswith("longzoo."):
        pytest.skip("another test registered it")
    recordings, record = [], derive.record
    monkeypatch.setattr(derive, "record", lambda *given, **options: recordings.append(1) or record(*given, **options))
    model = load_model("hybrid-tiny", layers=[name], n_layer=3, d_model=64).eval()
    for _ in range(2):  # the second time, the recordings of the first meet other weights
        for weight in model.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
        assert decoded(model) == []
    assert len(recordings) == 2  # a layer and the head


def test_layers_that_differ_in_an_attribute_or_a_global_are_told_apart(monkeypatch):
    model = hybrid_of(lambda: Loop(lambda self, state, x, _: (x * self.factor * SCALE, state)))
    for factor, block in enumerate(model.blocks()):
        block.mixer.factor, block.mixer.update = factor + 0.5, model.blocks()[0].mixer.update
    assert decoded(model) == []
    monkeypatch.setitem(globals(), "SCALE", -2.0)
    model.blocks()[1].norm.eps = 0.5
    assert decoded(model) == []


def counts(self, state, x, _):
    self.seen.append(x)
    return x, state


def shares(self, state, x, context):
    return x * context.once("gain", lambda: self.gain), state


def calls_native_code(self, state, x, _):
    x, y = x.contiguous(), torch.empty(x.shape)
    ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
    return y, state


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (lambda _, state, x, __: (x.half().float(), state), "converts a tensor to torch.float16"),
        (lambda _, state, x, __: (x + x.argmax(1, keepdim=True) * 2654435761 % 7, state), "multiplies integers"),
        (calls_native_code, "reads a tensor's value"),
        (lambda _, state, x, __: ((x.view(torch.int32) >> 1 << 1).view(torch.float32), state), "memory as torch.int32"),
        (lambda _, state, x, __: (torch.fft.fft(x).real / 6, state), "not supported|complex"),
        (lambda _, state, x, __: (x if x[0, 0] > 0 else -x, state), "reads a tensor's value"),
        (lambda _, state, x, __: (x.sort().values, state), "sort is not supported"),
        (lambda _, state, x, __: ((x.double() + 1e9 - 1e9).float(), state), "float64"),
        (lambda self, state, x, _: (x + 0 * torch.rand(WIDTH), state), "random"),
        (lambda self, state, x, _: (x + 0 * self.gain.add_(1), state), "outlives the call"),
        (shares, "leaves something in the context"),
    ],
)
def test_what_cannot_be_derived_runs_in_python(update, reason):
    reasons = decoded(hybrid_of(lambda: Loop(update)))
    assert len(reasons) == 3 and all(re.search(reason, text) for text in reasons)


def test_a_mixer_that_reads_the_ids_runs_in_python():
    class Parity(Mixer):
        def zero_state(self, batch, device):
            return ()

        def forward(self, x, state, context):
            return x * (context.ids % 2)[..., None], state

    assert all("ids" in reason for reason in decoded(hybrid_of(Parity))) and decoded(hybrid_of(Parity))


def test_a_mixer_that_keeps_its_activations_gets_each_of_them_once():
    model = hybrid_of(lambda: Loop(counts), count=1)
    seen = model.blocks()[0].mixer.seen = []
    assert decoded(model) == ["its forward changes its own attributes"]
    torch.testing.assert_close(seen[:14], seen[14:], rtol=1e-5, atol=1e-5)
