"""peft's adapters: folders that were made with transformers, and wrappers around our models."""

import json

import peft
import pytest
import torch
import transformers
from scripted import save_tokenizer
from zoo import tiny

import longzoo
from longzoo.models.errors import ModelError
from longzoo.tools import convert

IDS = torch.randint(3, 11, (2, 12), generator=torch.Generator().manual_seed(0))


def base_model(folder, kind="llama"):
    sizes = dict(vocab_size=11, hidden_size=16, num_hidden_layers=2)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, intermediate_size=24)
    delta = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
    config = {
        "llama": lambda: transformers.LlamaConfig(**sizes, **heads, attention_bias=True),
        "tied": lambda: transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True),
        "mamba": lambda: transformers.MambaConfig(**sizes),
        "qwen": lambda: transformers.Qwen3_5TextConfig(
            **sizes, **heads, **delta, head_dim=16, layer_types=["linear_attention", "full_attention"]
        ),
    }[kind]()
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def trained(model, config):
    model = peft.get_peft_model(model, config).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {r"1\.self_attn\.v_proj": 32}}),
        ("llama", {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]}),
        ("llama", {"bias": "all", "modules_to_save": ["norm", "lm_head"]}),
        ("llama", {"lora_bias": True}),
        ("tied", {"target_modules": ["lm_head"]}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("mamba", {"target_modules": ["in_proj", "x_proj"]}),
        ("qwen", {"target_modules": "all-linear"}),
    ],
    ids=str,
)
@torch.no_grad()
def test_an_adapter_folder_gives_pefts_logits(tmp_path, kind, options):
    theirs = trained(base_model(tmp_path / "base", kind), lora(**options))
    theirs.save_pretrained(tmp_path / "adapter")
    wanted = theirs(IDS).logits
    assert (longzoo.load_model(tmp_path / "base")(IDS).logits - wanted).abs().max() > 1e-3
    torch.testing.assert_close(longzoo.load_model(tmp_path / "adapter")(IDS).logits, wanted, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_an_adapter_beside_its_base_is_converted_and_trained_on(tmp_path):
    theirs = trained(base_model(tmp_path / "both"), lora())
    theirs.save_pretrained(save_tokenizer(tmp_path / "both"))
    convert.main(["-m", tmp_path / "both", "--format", "transformers", "--output-dir", tmp_path / "merged"])
    (tmp_path / "a.txt").write_text("pqr " * 100)
    flags = dict(max_steps=1, learning_rate=0, seq_length=8, global_batch_size=1, sample_tokens=0, lora_rank=2)
    with torch.enable_grad():
        run = longzoo.fit(tmp_path / "both", tmp_path / "a.txt", output_dir=tmp_path / "run", **flags)
    for model in transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), run.model:
        torch.testing.assert_close(model(IDS).logits, theirs(IDS).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "of type IA3, and not LoRA; merge it"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa', which is not supported"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/moved/away"}, "base model does not load .*/moved/away"),
        ({"base_model_name_or_path": "llama-tiny"}, "not a plain trained model"),
        ({"base_model_name_or_path": "mamba"}, "q_proj.weight of the adapter .* is not among the base model's"),
    ],
    ids=str,
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    trained(base_model(tmp_path / "base"), lora()).save_pretrained(tmp_path / "adapter")
    base_model(tmp_path / "mamba", "mamba")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        longzoo.load_model(tmp_path / "adapter")


@pytest.mark.parametrize(("name", "targets"), [("llama", ["q_proj", "v_proj"]), ("mamba", ["in_proj"])])
@torch.no_grad()
def test_a_model_that_peft_wrapped_generates_and_is_scored(name, targets):
    model, ids = trained(tiny(name), lora(target_modules=targets)), IDS
    for _ in range(4):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    assert longzoo.generate(model, IDS, 4, temperature=0, slice_length=5) == ids[:, -4:].tolist()
    text, scored = longzoo.generate(model, "ab", 4, temperature=0), longzoo.perplexity(model, "Some text.").loss
    merged = model.merge_and_unload()
    assert text == longzoo.generate(merged, "ab", 4, temperature=0)
    assert scored == pytest.approx(longzoo.perplexity(merged, "Some text.").loss, rel=1e-4)
