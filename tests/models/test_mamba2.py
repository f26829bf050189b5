import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from longzoo.models.errors import ModelError
from longzoo.models.loading import load_model, plan_model
from longzoo.models.mamba2 import Mamba2, Mamba2Config

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "vocab_size": 50, "num_heads": 6, "head_dim": 8, "state_size": 5}
VARIANTS = [
    {"n_groups": 1, "tie_word_embeddings": True, "rescale_prenorm_residual": True},
    {"n_groups": 3, "use_bias": True, "use_conv_bias": False, "conv_kernel": 3, "time_step_limit": (0.01, 0.05)},
]


def shaken(model):
    """No weight keeps a value, such as 0 or 1, that would hide its misuse."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def tiny(**options):
    torch.manual_seed(0)
    return shaken(Mamba2(Mamba2Config(**{**SIZES, "n_groups": 2, "chunk_size": 16, **options})))


def some_ids(length=45):
    return torch.randint(50, (2, length), generator=torch.Generator().manual_seed(1))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-4)


def write(folder, config, weights=None):
    (folder / "config.json").write_text(json.dumps(config))
    if weights is not None:
        torch.save(weights, folder / "pytorch_model.bin")
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_of_transformers_gives_its_logits_and_gradients(tmp_path, variant):
    torch.manual_seed(0)
    theirs = shaken(transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**SIZES, **variant, chunk_size=16)))
    theirs.save_pretrained(tmp_path)
    ours, ids = load_model(tmp_path), some_ids()
    expected = theirs(ids, labels=ids, use_cache=False)
    assert_close(ours(ids).logits, expected.logits)
    output = ours(ids[:, :-1], targets=ids[:, 1:])
    (output.loss_sum / output.count).backward()
    expected.loss.backward()
    for name, weight in ours.named_parameters():
        torch.testing.assert_close(weight.grad, theirs.get_parameter(name).grad, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_transformers_loads_our_folder(tmp_path, variant):
    ours, ids = tiny(**variant, pad_vocab_size_multiple=16), some_ids()
    ours.save_pretrained(tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_close(ours(ids).logits, theirs(ids, use_cache=False).logits)
    assert load_model(tmp_path).config == ours.config
    assert list(ours.reserved_ids) == list(range(50, 64))


@pytest.mark.parametrize("variant", VARIANTS)
def test_round_trip_through_state_spaces_format(tmp_path, variant):
    model = tiny(**variant, pad_vocab_size_multiple=16)
    config, weights = model.to_state_spaces()
    assert (config["d_model"], config["vocab_size"], config["ssm_cfg"]["headdim"]) == (24, 50, 8)
    assert weights["backbone.embedding.weight"].shape == weights["lm_head.weight"].shape == (64, 24)
    assert torch.equal(load_model(write(tmp_path, config, weights))(some_ids()).logits, model(some_ids()).logits)


PUBLISHED = {
    "d_model": 2560,
    "d_intermediate": 0,
    "n_layer": 64,
    "vocab_size": 50277,
    "ssm_cfg": {"layer": "Mamba2"},
    "attn_layer_idx": [],
    "attn_cfg": {},
    "rms_norm": True,
    "residual_in_fp32": True,
    "fused_add_norm": True,
    "pad_vocab_size_multiple": 16,
    "tie_embeddings": True,
}


def test_published_sizes(tmp_path):
    def count(plan):
        return sum(weight.numel() for weight in plan.model.parameters())

    assert count(plan_model("mamba2-370m", pad_vocab_size_multiple=8)) == 368_338_432
    assert count(plan := plan_model(write(tmp_path, PUBLISHED), weights=False)) == 2_702_599_680
    assert plan.model.config == Mamba2.presets["mamba2-2.7b"]


@pytest.mark.parametrize("ratio", [1.0, 0.5])
def test_any_split_gives_the_logits_and_gradients_of_one_pass(ratio):
    model, ids = tiny(delta_ratio=ratio), some_ids()
    whole = model(ids)
    for with_gradients in (False, True):
        state, pieces = model.zero_state(2), []
        with torch.set_grad_enabled(with_gradients):
            for piece in ids.split([1, 2, 3, 38, 1], 1):
                logits, state, *_ = model(piece, state)
                pieces.append(logits)
        assert_close((torch.cat(pieces, 1), state), (whole.logits, whole.state))
    weights = [weight for name, weight in model.named_parameters() if ".0." in name]
    assert_close(*(torch.autograd.grad(logits[:, -1].sum(), weights) for logits in (pieces[-1], whole.logits)))


def test_delta_ratio_scales_the_decay_and_the_write():
    """ρΔ is the same as ρ·A and a state ρ times as large. With D / ρ, only the norm's epsilon can tell them apart."""
    scaled, plain = tiny(delta_ratio=0.25, layer_norm_epsilon=0.0), tiny(layer_norm_epsilon=0.0)
    assert not torch.allclose(scaled(some_ids()).logits, plain(some_ids()).logits, atol=1e-2)
    with torch.no_grad():
        for layer in plain.backbone.layers:
            layer.mixer.A_log += torch.tensor(0.25).log()
            layer.mixer.D /= 0.25
    assert_close(scaled(some_ids()).logits, plain(some_ids()).logits)


def test_packed_documents_and_padding():
    model, ids = tiny(), some_ids()
    places = torch.arange(45).expand(2, -1)
    alone = model(ids[:, 20:40])
    packed = model(ids, reset=places == 20, mask=places < 40)
    padded = model(ids, mask=(places >= 20) & (places < 40))
    for output in (packed, padded):
        assert_close((output.logits[:, 20:40], output.state), (alone.logits, alone.state))


def test_autocast_and_compile():
    model, ids = tiny(), some_ids()
    expected = model(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        logits, state, *_ = model(ids)
    assert (logits - expected).norm() < 0.03 * expected.norm()
    assert all(tensor.dtype == torch.float32 for layer in state for tensor in layer)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(ids).logits, expected)


def test_initial_weights():
    config = dataclasses.replace(Mamba2.presets["mamba2-130m"], num_hidden_layers=4, vocab_size=64)
    backbone = Mamba2(dataclasses.replace(config, hidden_size=64, head_dim=2, num_heads=64)).backbone
    mixer = backbone.layers[0].mixer
    assert_close(mixer.A_log.exp(), torch.arange(1.0, 65))
    assert 0.00099 < F.softplus(mixer.dt_bias).min() < 0.01 < F.softplus(mixer.dt_bias).max() < 0.101
    assert backbone.embeddings.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert mixer.out_proj.weight.abs().max().item() == pytest.approx((128 * 4) ** -0.5, rel=0.01)
    assert (mixer.D == 1).all() and (mixer.norm.weight == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ssm_cfg": {"layer": "Mamba2", "headdim": 100}}, r"num_heads × head_dim \(51 × 100\)"),
        ({"ssm_cfg": {"layer": "Mamba2", "headdim": 0}}, "head_dim must be positive"),
        ({"ssm_cfg": {"layer": "Mamba2", "ngroups": 3}}, r"n_groups \(3\) must divide"),
        ({"ssm_cfg": {"layer": "Mamba2", "norm_before_gate": True}}, "norm_before_gate is True"),
        ({"ssm_cfg": {"layer": "Mamba2", "dt_limit": [1, 0]}}, "time_step_limit"),
        ({"ssm_cfg": {"layer": "Mamba2", "d_stat": 3}}, "unknown config key 'd_stat'"),
        ({"attn_layer_idx": [9]}, r"attn_layer_idx is \[9\]"),
        ({"d_model": "wide"}, "hidden_size' must be int"),
        ({"delta_ratio": 0}, "delta_ratio must be positive"),
    ],
)
def test_a_bad_config_is_named(tmp_path, change, message):
    with pytest.raises(ModelError, match=message):
        plan_model(write(tmp_path, PUBLISHED | change), weights=False)


@pytest.mark.parametrize("option", [{"delta_ratio": 0.5}, {"layer_norm_epsilon": 1e-6}])
def test_an_export_that_would_change_the_model_is_refused(option):
    with pytest.raises(ModelError, match=next(iter(option))):
        tiny(**option).to_state_spaces()
