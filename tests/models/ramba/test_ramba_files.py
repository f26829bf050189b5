import json

import pytest
import torch
from hybrids import NSA, RAMBA, random_ids, tiny

from longzoo import load_model
from longzoo.models.errors import ModelError
from longzoo.models.layers.mixer import mixer_of
from longzoo.models.loading import plan_model
from longzoo.models.mamba2 import Mamba2Mixer


def plan_config(folder, values):
    (folder / "config.json").write_text(json.dumps({"model_type": "mamba2", **values}))
    return plan_model(folder, weights=False)


@pytest.mark.parametrize(
    ("preset", "mamba", "retrieval"),
    [("ramba-370m", 368_338_432, 20_982_912), ("ramba-3b", 2_702_599_680, 196_810_368)],
)
def test_presets_have_the_published_sizes(preset, mamba, retrieval):
    model = plan_model(preset).model
    added = [layer for layer in model.backbone.layers if not isinstance(mixer_of(layer), Mamba2Mixer)]
    assert sum(weight.numel() for layer in added for weight in layer.parameters()) == retrieval
    assert sum(weight.numel() for weight in model.parameters()) == mamba + retrieval


def test_the_370m_layers_are_in_the_published_order():
    kinds = [type(mixer).__name__ for mixer in plan_model("ramba-370m").model.backbone.mixers()]
    others = {index: kind for index, kind in enumerate(kinds) if kind != "PiecewiseMamba2"}
    assert others == {24: "Chunking", 25: "Selection", 26: "HSA", 35: "HSA", 44: "HSA"}
    assert len(kinds) == 53


def test_first_weights_and_weight_decay():
    model = load_model("ramba-tiny", encoder_layers=1, initializer_range=0.5, num_lower_layers=1, enable_qk_norm=True)
    weights = {
        model.stored_name(name).removeprefix("backbone.layers."): weight.detach()
        for name, weight in model.named_parameters()
    }
    for name in ("1.lmk_ln", "1.proj_k", "1.proj_v", "2.ln", "3.q_proj", "3.o_proj", "backbone.embeddings"):
        assert weights[f"{name}.weight"].std() == pytest.approx(0.5, rel=0.1)
    assert 0.12 < weights["1.encoder.layers.0.self_attn.q_proj.weight"].abs().max() <= 1 / 8
    assert not weights["1.encoder.layers.0.self_attn.q_proj.bias"].any()
    assert all(model.decays(name) == (weight.dim() > 1) for name, weight in model.named_parameters())


@pytest.mark.parametrize("family", ["ramba", "mamba_nsa"])
def test_a_saved_model_loads_unchanged_but_for_its_offload_folder(family, tmp_path):
    tiny(family, offload_dir=str(tmp_path), segment_size=8).save_pretrained(tmp_path / "model")
    loaded, model, ids = load_model(tmp_path / "model"), tiny(family, segment_size=8), random_ids(1, 20)
    assert loaded.config == model.config
    assert torch.equal(loaded(ids).logits, model(ids).logits)


def test_the_originals_configs_are_told_apart_by_their_keys(tmp_path):
    assert plan_config(tmp_path, RAMBA | {"num_hidden_layers": 64, "reg_C": 1}).model.family == "ramba"
    assert plan_config(tmp_path, NSA | {"retrieval_dim": 8}).model.family == "mamba_nsa"
    baseline = {key: value for key, value in NSA.items() if key not in ("nsa_layers", "sw_layers")}
    assert plan_config(tmp_path, baseline | {"segment_size": 8}).model.family == "mamba_nsa"
    assert plan_config(tmp_path, RAMBA | {"stick_breaking": False}).model.config.enable_softmax
    assert not plan_config(tmp_path, RAMBA | {"stick_breaking": True}).model.config.enable_softmax


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (RAMBA | {"chunk_top_k": 2}, "unknown config key 'chunk_top_k'; did you mean 'chunk_topk'"),
        (RAMBA | {"chunk_size": 0}, "chunk_size must be positive"),
        (RAMBA | {"chunk_size": "4"}, "'chunk_size' must be int"),
        (RAMBA | {"num_kv_heads": 3}, r"num_kv_heads \(3\) must divide num_attention_heads \(4\)"),
        (RAMBA | {"retrieval_dim": 9}, r"retrieval_dim \(9\)"),
        (RAMBA | {"num_upper_layers": 3}, "num_upper_groups × num_mamba_per_gca"),
        (RAMBA | {"num_heads": 5}, "num_heads × head_dim"),
        (RAMBA | {"num_attention_heads": 8}, "rotary positions need an even width"),
        (RAMBA | {"mask_slide_window": True, "sliding_window": 3}, "would see the future"),
        (RAMBA | {"stick_breaking": False, "enable_softmax": False}, "both false"),
        (RAMBA | {"hidden_act": "gelu"}, "hidden_act"),
        (NSA | {"nsa_layers": [0]}, "nsa_layers must hold block numbers from 1"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, values, message):
    with pytest.raises(ModelError, match=message):
        plan_config(tmp_path, values)
