"""Blocks that compose: mixers side by side, norms before or after, missing parts, sinks, and the size keys."""

import pytest
import torch

import longzoo
from longzoo import load_model
from longzoo.models.contract import check_model
from longzoo.models.decoding import Decoder
from longzoo.models.errors import ModelError
from longzoo.models.layers import Context
from longzoo.models.layers.rope import Rope
from longzoo.models.loading import families, plan_model
from longzoo.models.state import state_bytes

IDS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))
WINDOW = {"window": {"size": 6, "sinks": 3, "head_dim": 8, "kv_heads": 2}}


def hybrid(**keys):
    torch.manual_seed(0)
    model = load_model("hybrid-tiny", **{"d_model": 32, "n_layer": 2, "mlp_width": 48} | keys)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def mixed(mixer, x):
    return mixer(x, mixer.zero_state(len(x), x.device), Context())[0]


@torch.no_grad()
def test_the_stream_follows_the_equations():
    model = hybrid(
        layers="window+gated_delta,mamba2,none,attention", mlp="gelu,none,relu2,swiglu", n_layer=4,
        norms="before,before,after,after", residual_multiplier=0.7,
    )  # fmt: skip
    first, second, third, fourth = model.blocks()
    x = model.get_input_embeddings()(IDS)
    x = x + 0.7 * (mixed(first.mixer.window, first.norm(x)) + mixed(first.mixer.gated_delta, first.norm(x)))
    x = x + 0.7 * first.mlp.down_proj(torch.nn.functional.gelu(first.mlp.up_proj(first.mlp_norm(x))))
    x = x + 0.7 * mixed(second.mixer, second.norm(x))
    x = x + 0.7 * third.mlp_norm(third.mlp.down_proj(third.mlp.up_proj(x).relu() ** 2))
    x = x + 0.7 * fourth.norm(mixed(fourth.mixer, x))
    x = x + 0.7 * fourth.mlp_norm(fourth.mlp(x))
    torch.testing.assert_close(model(IDS).logits, model.lm_head(model.backbone.norm_f(x)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"layers": "window+gated_delta,none", "mixers": WINDOW, "norms": "after,before", "mlp": "none,relu2"},
        {"layers": "attention+mamba2,window", "mixers": {"window": WINDOW["window"] | {"positions": "none"}}},
    ],
)
def test_the_contract(keys):
    assert check_model(hybrid(**keys)) == {}


@pytest.mark.parametrize(("size", "sinks"), [(6, 3), (1, 2), (70, 4)])
@torch.no_grad()
def test_sinks_are_attention_over_a_cache_whose_positions_count_from_zero(size, sinks):
    mixer = hybrid(layers="window", mixers={"window": {"size": size, "sinks": sinks, "head_dim": 8}}).blocks()[0].mixer
    x, expected = torch.randn(1, 150, 32), []
    for last in range(150):
        cache = x[0, [at for at in range(last + 1) if at < sinks or at > last - size]]
        q, k, v = (p(cache).view(-1, 4, 8).transpose(0, 1) for p in (mixer.q_proj, mixer.k_proj, mixer.v_proj))
        turn = Rope().at(torch.arange(len(cache)), 8).apply
        shares = (turn(q)[:, -1:] @ turn(k).mT / 8**0.5).softmax(-1)
        expected.append(mixer.o_proj((shares @ v).flatten()))
    torch.testing.assert_close(mixed(mixer, x)[0], torch.stack(expected), rtol=0, atol=1e-4)


@torch.no_grad()
def test_sinks_outlast_several_decoding_programs_in_a_state_of_fixed_size():
    model, ids = hybrid(layers="window+gated_delta", mixers=WINDOW), torch.randint(256, (2, 300))
    mask = torch.tensor([[False, True], [True, True]])  # the prompts are shorter than the sinks
    decoder = Decoder(model, model(ids[:, :2], mask=mask).state, 298)
    decoded = torch.stack([decoder(token).clone() for token in ids[:, 2:].T], 1)
    whole = model(ids, mask=torch.nn.functional.pad(mask, (0, 298), value=True))
    torch.testing.assert_close(decoded, whole.logits[:, 2:], rtol=0, atol=1e-4)
    assert not decoder._steps.in_python
    assert model.fixed_state and state_bytes(whole.state) == state_bytes(model.zero_state(2))


def test_a_trace_follows_the_recurrence_beside_a_window():
    [layer] = longzoo.trace(hybrid(layers="window+gated_delta", n_layer=1), IDS).layers
    assert layer.name == "0 GatedDeltaMixer" and layer.log_decay.shape == (2, 40, 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layers": "none", "mlp": "none"}, "neither a mixer nor an MLP"),
        ({"layers": "window+window"}, "one mixer twice"),
        ({"layers": "window+nothing"}, "no mixer 'nothing'"),
        ({"mlp": "nothing"}, "no MLP 'nothing' among"),
        ({"mlp_options": {"experts": 4}}, "not an option of the MLP swiglu; add mlp=experts"),
        ({"mlp": "experts", "mlp_options": {"expert": 4}}, "mlp_options.expert is not an option"),
        ({"norms": "between"}, "'norms' must be"),
        ({"layers": "attention", "mixers": {"attention": {"sinks": 4}}}, "sinks are for a causal window"),
        ({"mixers": {"window": {"sinks": -1}}}, "sinks must be from 0 to 256"),
        ({"mlp_options": {"multipliers": {"w1": {"input": 2}}}}, "multipliers.w1 must be .* gate_proj, up_proj"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(ModelError, match=message):
        hybrid(**keys)


@pytest.mark.parametrize("preset", [preset for family in families().values() for preset in list(family.presets)[:1]])
def test_every_family_takes_n_layer_and_d_model(preset):
    def sizes(**keys):
        model = plan_model(preset, **keys).model
        return len(model.blocks()), {size for weight in model.parameters() for size in weight.shape}

    (few, _), (more, widths) = sizes(n_layer=8), sizes(n_layer=16, d_model=384)
    assert more - few >= 8 and 384 in widths
    model = plan_model(preset, n_layer=8, d_model=192).model
    if hasattr(model, "backbone"):
        assert model.width == 192 and (len(model.blocks()) == 8 or model.family in ("ramba", "swa_hsa", "mamba_nsa"))


def test_a_size_given_under_both_names_must_agree():
    assert load_model("llama-tiny", n_layer=3, num_hidden_layers=3).config.num_hidden_layers == 3
    with pytest.raises(ModelError, match="n_layer sets num_hidden_layers to 3, but that is also given as 4"):
        load_model("llama-tiny", n_layer=3, num_hidden_layers=4)
    with pytest.raises(ModelError, match="d_model must be positive"):
        load_model("mamba2-tiny", d_model=0)
