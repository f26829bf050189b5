"""NaN in padding or in an earlier document changes nothing else, in whole models and over split rows."""

import copy

import pytest
import torch
from op_checks import assert_near
from zoo import CAUSAL, tiny

from longzoo.models.layers import Context
from longzoo.models.layers.attend import attend
from longzoo.models.layers.cache import extend_timeline
from longzoo.models.layers.split import Split
from longzoo.models.simulated_ranks import on_ranks
from longzoo.models.state import map_tensors, tensors

LENGTH, CUT = 44, 21


def embeddings(model):
    return model.get_input_embeddings()(torch.randint(256, (2, LENGTH), generator=torch.Generator().manual_seed(0)))


def results(model, embeds, counted, state=None, **flags):
    """The logits at `counted`, the state, and the gradients of the input and the weights for a loss on those logits."""
    embeds = embeds.detach().requires_grad_()
    output = model(None, state, inputs_embeds=embeds, **flags)
    logits = output.logits[counted][:, :256]
    gradients = torch.autograd.grad(logits.sin().sum(), [embeds, *model.parameters()], materialize_grads=True)
    return logits, output.state, *gradients


@pytest.mark.parametrize("kind", CAUSAL)
def test_padding_may_hold_nan(kind):
    model, mask = tiny(kind), torch.stack([torch.arange(LENGTH) % 5 != 0, torch.arange(LENGTH) < 30])
    clean = embeddings(model)
    found, expected = (results(model, x, mask, mask=mask) for x in (clean.where(mask[..., None], torch.nan), clean))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", CAUSAL)
def test_nan_stays_in_its_document(kind):
    model, reset = tiny(kind), (torch.arange(LENGTH) == CUT).expand(2, -1)
    clean, later = embeddings(model).detach(), reset.cummax(1).values
    dirty = clean.index_fill(1, torch.tensor(3), torch.nan)
    logits, state, gradient, *_ = results(model, dirty, later, reset=reset)
    alone, alone_state, alone_gradient, *_ = results(model, clean[:, CUT:], later[:, CUT:])
    assert_near(logits, alone)
    assert_near(gradient[:, CUT:], alone_gradient)
    with torch.no_grad():
        assert model(inputs_embeds=dirty, reset=reset).logits[:, 3:5, 0].isnan().all()
        assert_near(*(model(None, s, inputs_embeds=clean[:, :1]).logits[..., :256] for s in (state, alone_state)))
        before = model(inputs_embeds=dirty[:, :5]).state  # now the NaN comes in the state
        rest = model(None, before, inputs_embeds=dirty[:, 5:], reset=reset[:, 5:]).logits[..., :256]
    assert rest[:, 0].isnan().all()
    assert_near(rest[:, CUT - 5 :].flatten(0, 1), alone)


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "mamba3", "qwen3.5", "llama", "mamba-nsa", "ramba", "swa-hsa"])
def test_the_layers_do_not_rely_on_the_model_to_clear_the_padding(kind):
    model, mask = tiny(kind), (torch.arange(LENGTH) % 5 != 0).expand(2, -1)
    clean, found = embeddings(model).detach(), []
    for embeds in (clean.where(mask[..., None], torch.nan), clean):
        y, state = model.read(embeds.requires_grad_(), None, Context(mask=mask, fresh=True), False)
        weights = list(model.backbone.layers.parameters()) if kind == "mamba" else []  # its block is one op
        dx, *dweights = torch.autograd.grad(y[mask].sin().sum(), [embeds, *weights])
        found.append([y[mask], dx[mask], *dweights, *(tensors(state) if model.fixed_state else [])])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("length", "queries", "window", "backend"),
    [(300, 300, None, "cpu"), (300, 9, 40, "cpu")]
    + [(30, queries, window, backend) for queries, window in ((30, 7), (1, None)) for backend in ("cpu", "triton")],
)
def test_attention_on_every_route(length, queries, window, backend, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
        monkeypatch.setenv("LONGZOO_BACKEND", backend)
    torch.manual_seed(0)
    qkv, places, cut = torch.randn(3, 1, 1, length, 4), torch.arange(length), length - 20
    real = places % 7 != 0
    timeline = extend_timeline(None, qkv[0, :, 0], reset=(places == cut + 1)[None], mask=real[None])
    own = real & (places > cut)
    q, k, v = leaves = [x.clone().requires_grad_() for x in qkv.where(own[:, None], torch.nan)]
    y = attend(q[:, :, -queries:], k, v, timeline, window=window)
    found = [y[:, :, own[-queries:]], *(x[:, :, own] for x in torch.autograd.grad(y.sin().sum(), leaves))]

    q, k, v = leaves = [x[:, :, own].double().requires_grad_() for x in qkv]
    back = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    y = (q @ k.mT / 2).where((back >= 0) & (back <= (window or length)), -torch.inf).softmax(-1) @ v
    y = y[:, :, -int(own[-queries:].sum()) :]
    for pair in zip(found, [y, *torch.autograd.grad(y.sin().sum(), leaves)], strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("name", ["mamba", "mamba2", "mamba3", "gated_delta", "attention", "window"])
def test_split_rows(name):
    """Three segments. The rows' second documents start inside the second, and on the first token of the third."""
    model = tiny(
        "hybrid", layers=[name], n_layer=2, mixers={"window": {"size": 20}} if name == "window" else {}
    ).train()
    reset = torch.arange(LENGTH) == torch.tensor([[CUT], [2 * LENGTH // 3]])
    clean, later = embeddings(model).detach(), reset.cummax(1).values
    start = model.zero_state(2)
    spoiled = map_tensors(lambda x: x + torch.nan if x.is_floating_point() else x, start)
    expected = results(model, clean, later, start, reset=reset)

    def work(group, embeds, state, reset):
        own = copy.deepcopy(model)
        split = own.split = Split(group, LENGTH)
        embeds = embeds.clone().requires_grad_()
        logits, state = own(None, state, inputs_embeds=split.own(embeds), reset=map_tensors(split.own, reset))[:2]
        return logits, state, *torch.autograd.grad(logits[split.own(later)][:, :256].sin().sum(), embeds)

    dirty = clean.where(later[..., None], torch.nan)
    logits, states, gradients = zip(*on_ranks(3, lambda group: work(group, dirty, spoiled, reset)), strict=True)
    assert_near(torch.cat(logits, 1)[later][:, :256], expected[0])
    assert_near(sum(gradients)[later], expected[2][later])
    if model.fixed_state:
        torch.testing.assert_close(states[0], expected[1], rtol=1e-4, atol=1e-4)
    if name != "window":  # a real NaN reaches the end of the row, however fast the state decays
        for key, weight in model.named_parameters():
            weight.data += 8 * key.endswith(("A_log", "dt_bias"))
        dirty = clean.index_fill(1, torch.tensor(0), torch.nan)
        assert on_ranks(3, lambda group: work(group, dirty, start, None))[-1][0].isnan().all()
