"""The decoder against the model's own forward pass."""

import copy

import pytest
import torch
from op_checks import threads
from torch import nn
from zoo import CAUSAL, tiny

from longzoo import generate, load_model
from longzoo.kernels.step import cpu as step
from longzoo.models.decoding import Decoder
from longzoo.models.layers import MLP, steps
from longzoo.models.mamba import Mamba
from longzoo.models.state import tensors

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
OPTIONS = [
    ("mamba", {"d_state": 19, "d_conv": 1, "delta_ratio": 0.7}),
    ("mamba2", {"groups": 2, "head_dim": 6, "d_state": 21, "time_step_limit": (0.02, 0.05), "use_bias": True}),
    ("mamba3", {"groups": 2, "head_dim": 6, "d_state": 10, "is_outproj_norm": True, "A_activation": "softplus"}),
    ("mamba3", {"head_dim": 12, "rope_fraction": 0}),
    ("gated_delta", {"max_beta": 2}),
    ("attention", {"heads": 6, "kv_heads": 2, "head_dim": 70, "positions": "alibi", "gate": True, "bias": True}),
    ("attention", {"head_dim": 12, "qk_norm": "layer", "gate": "q_proj", "projections": ("qkv",), "scale": 0.5}),
    ("attention", {"head_dim": 12, "qk_norm": "rms", "rope": {"adjacent": True, "fraction": 0.5, "scaling": YARN}}),
    ("attention", {"heads": 11, "kv_heads": 1, "head_dim": 80, "positions": "alibi"}),
    ("window", {"head_dim": 12, "size": 1}),
    ("window", {"head_dim": 12, "size": 5, "positions": "alibi"}),
    ("window", {"head_dim": 12, "size": 280, "kv_heads": 1}),
]


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setitem(steps.FIRST_CAPACITY, "cpu", 7)
    with torch.no_grad():
        yield


@pytest.fixture
def native_calls(monkeypatch):
    calls, call = [], step.LIBRARY.call
    monkeypatch.setattr(step.LIBRARY, "call", lambda *arguments: calls.append(call(*arguments)))
    return calls


def shaken(model):
    """So that every bias and norm matters too."""
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def decode(model, rows=3, before=20, after=17, padded=False):
    """The decoder's logits, and those of one pass."""
    ids = torch.randint(256, (rows, before + after), generator=torch.Generator().manual_seed(0))
    mask, reset = torch.ones_like(ids, dtype=torch.bool), torch.zeros_like(ids, dtype=torch.bool)
    mask[0, : before - 2], mask[-1, before - 1], reset[1 % rows, before - 3] = False, False, True
    flags = {"mask": mask, "reset": reset} if padded else {}
    state = model(ids[:, :before], **{name: x[:, :before] for name, x in flags.items()}).state
    kept, decoder = [x.clone() for x in tensors(state)], Decoder(model, state, after)
    logits = torch.stack([decoder(column).clone() for column in ids[:, before:].T], 1)
    torch.testing.assert_close(list(tensors(state)), kept, rtol=0, atol=0)
    return logits, lambda model=model: model(ids, **flags).logits[:, before:]


def assert_decodes(model, **sizes):
    logits, one_pass = decode(model, **sizes)
    torch.testing.assert_close(logits, one_pass(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", CAUSAL)
@pytest.mark.parametrize("padded", [False, True])
def test_decoding_equals_one_pass(kind, padded, native_calls):
    assert_decodes(shaken(tiny(kind)), padded=padded)
    if kind not in ("ramba", "mamba-nsa", "swa-hsa", "megabyte", "megabyte-paper"):
        assert len(native_calls) == 17


@pytest.mark.parametrize(("mixer", "options"), OPTIONS)
@pytest.mark.parametrize(("rows", "padded"), [(1, False), (7, True)])
def test_each_mixers_options(mixer, options, rows, padded, native_calls):
    torch.manual_seed(0)
    width = 64 if mixer == "gated_delta" else 36
    model = load_model("hybrid-tiny", layers=[mixer], n_layer=2, d_model=width, mlp_width=21, mixers={mixer: options})
    assert_decodes(shaken(model), rows=rows, before=505 if "head_dim" in options else 20, padded=padded)
    assert len(native_calls) == 17


@pytest.mark.parametrize("kind", ["megabyte", "megabyte-paper"])
@pytest.mark.parametrize("before", [0, 2, 3, 4])
def test_megabyte_decodes_natively_from_any_place_in_a_patch(kind, before, native_calls):
    model, ids = shaken(tiny(kind)), torch.randint(256, (2, before + 36))
    decoder = Decoder(model, model(ids[:, :before]).state, 36)
    logits = torch.stack([decoder(column).clone() for column in ids[:, before:].T], 1)
    torch.testing.assert_close(logits, model(ids).logits[:, before:], rtol=1e-4, atol=1e-4)
    assert len(native_calls) == 36 + 9


@pytest.mark.parametrize("kind", ["hybrid", "mamba3", "qwen3.5", "ramba", "megabyte"])
def test_reordered_rows_go_on_from_their_parents(kind):
    model, ids = shaken(tiny(kind)), torch.randint(256, (1, 9)).expand(3, -1)
    decoder = Decoder(model, model(ids).state, 16)
    for parents, tokens in zip(torch.randint(3, (16, 3)), torch.randint(256, (16, 3)), strict=True):
        decoder.reorder(parents)
        ids, logits = torch.cat((ids[parents], tokens[:, None]), 1), decoder(tokens)
    torch.testing.assert_close(logits, model(ids).logits[:, -1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "hybrid", "qwen3.5"])
def test_nan_that_an_earlier_document_left_in_the_cache_is_not_decoded(kind):
    model, ids, reset = tiny(kind).eval(), torch.randint(256, (1, 13)), torch.arange(12)[None] == 9
    embeds = model.get_input_embeddings()(ids[:, :12]).index_fill(1, torch.tensor([7]), torch.nan)
    decoder = Decoder(model, model(inputs_embeds=embeds, reset=reset).state, 1)
    torch.testing.assert_close(decoder(ids[:, 12]), model(ids[:, 9:]).logits[:, -1], rtol=1e-4, atol=1e-4)


def test_layer_norms_multipliers_and_gelu(native_calls):
    multipliers = {"embedding_multiplier": 3, "residual_multiplier": 0.3, "logit_multiplier": 0.5}
    hybrid = tiny("hybrid", **multipliers)
    hybrid.blocks()[0].mlp = MLP(32, 50, bias=True, activation="gelu")
    for model in hybrid, tiny("mamba", rms_norm=False, bias=True, conv_bias=False, tie_embeddings=False):
        assert_decodes(shaken(model))
    assert len(native_calls) == 2 * 17


def test_the_result_does_not_depend_on_the_threads(monkeypatch):
    monkeypatch.setattr(step, "GRAIN", 16)
    layers = ["mamba", "mamba2", "mamba3", "gated_delta", "attention", "window"]
    model = shaken(load_model("hybrid-tiny", layers=layers, n_layer=6, d_model=64))
    ids = torch.randint(256, (5, 12))
    state, results = model(ids).state, []
    for count in 1, 2, 5:
        with threads(count):
            decoder = Decoder(model, state, 12)
            results.append(torch.stack([decoder(column).clone() for column in ids.T], 1))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    torch.testing.assert_close(results[0], model(ids, state).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["mamba", "mamba2", "mamba3"])
def test_16_bit_weights_are_summed_in_float32(kind, dtype):
    narrow, ids = shaken(tiny(kind)).to(dtype), torch.randint(256, (2, 9))
    decoder = Decoder(narrow, narrow.zero_state(2), 9)
    logits = torch.stack([decoder(column).clone() for column in ids.T], 1)
    torch.testing.assert_close(logits, copy.deepcopy(narrow).float()(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "hybrid", "ramba"])
def test_a_bfloat16_cache_is_no_further_from_float32_than_the_layers_are(kind):
    narrow = tiny(kind).eval().bfloat16()
    logits, one_pass = decode(narrow)
    exact = one_pass(copy.deepcopy(narrow).float())
    assert (logits - exact).norm() < 1.1 * (one_pass() - exact).norm()


def hook(module):
    module.register_forward_hook(lambda module, inputs, output: -output)


def replace_by_torchs(mixer):
    mixer.out_proj = nn.Linear(64, 32)


@pytest.mark.parametrize(
    "change",
    [
        lambda mixer: hook(mixer.out_proj),
        lambda mixer: nn.utils.parametrizations.weight_norm(mixer.in_proj),
        lambda mixer: setattr(mixer.x_proj.weight, "data", mixer.x_proj.weight.T.contiguous().T),
        replace_by_torchs,
    ],
)
def test_a_changed_layer_alone_runs_in_python(change, native_calls):
    model = tiny("mamba", n_layer=3).eval()
    change(model.blocks()[1].mixer)
    assert_decodes(model)
    assert len(native_calls) == 2 * 17


def test_hooks_on_the_embeddings_the_head_and_the_model_are_heard(native_calls):
    model = tiny("llama").eval()
    hook(model.get_input_embeddings()), hook(model.lm_head)
    assert_decodes(model)
    assert len(native_calls) == 17
    model.register_forward_hook(lambda module, inputs, output: output._replace(logits=-output.logits))
    assert_decodes(model)
    assert len(native_calls) == 17


def test_a_model_with_its_own_read_is_called(native_calls):
    class Negated(Mamba):
        def read(self, hidden, *rest):
            return super().read(-hidden, *rest)

    assert_decodes(Negated(tiny("mamba").config).eval())
    assert not native_calls


def test_generate_takes_the_fast_path_unless_the_reference_is_asked_for(native_calls, monkeypatch):
    model, prompts = tiny("hybrid"), [[1, 2, 3], [4]]
    fast = generate(model, prompts, 20, temperature=0)
    monkeypatch.setenv("LONGZOO_BACKEND", "reference")
    assert generate(model, prompts, 20, temperature=0) == fast and len(native_calls) == 19


def test_converting_the_model_between_tokens_frees_nothing_that_the_program_reads():
    model, ids = tiny("mamba2").eval(), torch.randint(256, (1, 2))
    expected, decoder = model(ids).logits[:, 1], Decoder(model, model.zero_state(1), 2)
    decoder(ids[:, 0])
    model.double().float()
    litter = [torch.full_like(weight, torch.nan) for weight in model.parameters() for _ in range(8)]
    torch.testing.assert_close(decoder(ids[:, 1]), expected, rtol=1e-4, atol=1e-4)
    del litter
