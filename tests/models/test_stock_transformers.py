"""A saved folder gives our logits in stock transformers, or does not load there. No key is silently passed over."""

import dataclasses
import json

import pytest
import torch
import transformers
from zoo import KINDS, saved, tiny

from longzoo import load_model
from longzoo.models.errors import ModelError

IDS = torch.arange(48).view(2, 24) * 5
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
# For each family that transformers has: changes that the sweep over bools and floats cannot think of.
# test_published_hybrids.py compares the other published families, Nemotron-H among them.
CHANGES = {
    "mamba": [{"pad_vocab_size_multiple": 16, "dt_rank": 5, "d_conv": 2}],
    "mamba2": [{"time_step_limit": (0.02, 0.03), "n_groups": 2, "pad_vocab_size_multiple": 8}],
    "llama": [{"rope_scaling": YARN, "head_dim": 8}],
    "qwen3.5": [{"rope_scaling": YARN}],
    "bamba": [{"rope_scaling": YARN, "head_dim": 16}, {"time_step_limit": (0.02, 0.03), "mamba_n_groups": 2}],
    "granite": [{"rope_scaling": YARN, "head_dim": 16}, {"time_step_limit": (0.02, 0.03), "mamba_n_groups": 2}],
}
REFUSED = {"mamba": {"delta_ratio", "rms_norm"}, "mamba2": {"delta_ratio"}, "granite": {"partial_rotary_factor"}}


def changes_of(config):
    for key, value in dataclasses.asdict(config).items():
        if isinstance(value, bool):
            yield {key: not value}
        elif isinstance(value, float) and not key.startswith(("dt_", "time_step_", "initializer")):
            yield {key: 0.1 if "eps" in key or not value else value / 2}


@pytest.mark.parametrize("kind", CHANGES)
@torch.no_grad()
def test_each_key_is_honoured_or_keeps_the_folder_from_loading(tmp_path, kind):
    base = {"position_embedding_type": "rope", "attention_multiplier": 1.0} if kind == "granite" else {}
    refused = set()
    for number, change in enumerate([*changes_of(tiny(kind, **base).config), *CHANGES[kind]]):
        model, folder = tiny(kind, **base | change), tmp_path / str(number)
        model.save_pretrained(folder)
        expected = model(IDS).logits
        assert torch.equal(load_model(folder)(IDS).logits, expected), change
        try:
            theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
        except ValueError:
            refused |= change.keys()
            with pytest.raises(Exception, match=f"would ignore this model's {min(change)}"):
                getattr(transformers, model.export_config()["architectures"][0]).from_pretrained(folder)
            assert transformers.AutoTokenizer.from_pretrained(folder).encode("hi") == [104, 105]
        else:
            logits = theirs(IDS, use_cache=False).logits
            torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4, msg=str(change))
    assert refused == REFUSED.get(kind, set())


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in (*CHANGES, "nemotron")])
def test_a_family_that_transformers_lacks_is_not_taken_for_another(tmp_path, kind):
    with pytest.raises(ValueError, match=r"model.type"):
        transformers.AutoModelForCausalLM.from_pretrained(saved(kind, tmp_path / "llama-mamba2"))


def test_a_folder_with_a_delta_ratio_under_transformers_type_still_opens(tmp_path):
    config = json.loads((tmp_path / saved("mamba", tmp_path, delta_ratio=0.5) / "config.json").read_text())
    del config["use_cache"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "mamba"}))
    assert torch.equal(load_model(tmp_path)(IDS).logits, tiny("mamba", delta_ratio=0.5)(IDS).logits)


@pytest.mark.parametrize("kind", ["llama", "qwen3.5", "granite", "bamba", "mamba3"])
def test_dropout_is_kept_for_inference_and_refused_in_training(tmp_path, kind):
    key = "dropout" if kind == "mamba3" else "attention_dropout"
    model = load_model(saved(kind, tmp_path, **{key: 0.1}))
    assert torch.equal(model(IDS).logits, tiny(kind)(IDS).logits)
    with pytest.raises(ModelError, match=f"{key} is 0.1.*--set {key}=0"):
        model.train()
    assert load_model(tmp_path, **{key: 0}).train().training
