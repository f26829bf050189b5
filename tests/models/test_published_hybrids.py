"""Qwen3.5, Granite-4-H and Bamba against transformers' classes, with every weight and multiplier random."""

import json

import pytest
import torch
import transformers
from corpora import PROSE
from safetensors.torch import load_file, save_file

import longzoo
from longzoo import load_model
from longzoo.models.loading import plan_model

COMMON = dict(vocab_size=300, hidden_size=32, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2)
MAMBA = dict(mamba_n_heads=8, mamba_n_groups=2, mamba_d_state=5, mamba_d_conv=3, mamba_chunk_size=8)
QWEN = COMMON | dict(
    intermediate_size=40, head_dim=16, layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_key_head_dim=8, linear_value_head_dim=6, linear_num_key_heads=2, linear_num_value_heads=4, rms_norm_eps=1e-3,
)  # fmt: skip
GRANITE = COMMON | MAMBA | dict(
    num_local_experts=0, shared_intermediate_size=40, layer_types=["mamba", "attention", "mamba"],
    tie_word_embeddings=True, embedding_multiplier=1.7, residual_multiplier=0.6, attention_multiplier=0.21,
    logits_scaling=1.3, rms_norm_eps=1e-3,
)  # fmt: skip
BAMBA = COMMON | MAMBA | dict(intermediate_size=40, attn_layer_indices=[1])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 99.0}
CONFIGS = {
    "qwen": lambda: transformers.Qwen3_5TextConfig(**QWEN),
    "qwen, yarn": lambda: transformers.Qwen3_5TextConfig(
        **QWEN, attention_bias=True, rope_parameters=YARN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    ),
    "granite": lambda: transformers.GraniteMoeHybridConfig(**GRANITE, position_embedding_type="nope"),
    "granite, rope": lambda: transformers.GraniteMoeHybridConfig(**GRANITE, position_embedding_type="rope"),
    "bamba": lambda: transformers.BambaConfig(**BAMBA),
    "bamba, biases": lambda: transformers.BambaConfig(
        **BAMBA,
        mlp_bias=True,
        attention_bias=True,
        mamba_proj_bias=True,
        mamba_conv_bias=False,
        time_step_limit=(0.3, 0.9),
    ),
}
IDS = torch.randint(3, 250, (2, 45), generator=torch.Generator().manual_seed(0))


def randomised(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        mean = -3 if name.endswith("A_log") else weight.data.mean() if "norm" in name else 0
        weight.data.normal_(mean, 0.2)
    return model.eval()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("error:config keys")
@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_whole_in_pieces_packed_and_after_export(kind, tmp_path):
    theirs = randomised(transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()))
    theirs.save_pretrained(tmp_path / "in")
    ours, expected = load_model(tmp_path / "in"), theirs(IDS, labels=IDS, use_cache=False)
    assert_same(ours(IDS).logits, expected.logits)
    state, pieces = None, []
    for piece in IDS.split([17, 1, 1, 26], 1):
        logits, state, *_ = ours(piece, state)
        pieces.append(logits)
    assert_same(torch.cat(pieces, 1), expected.logits)
    reset = torch.arange(90)[None] == 45
    assert_same(ours(IDS.view(1, 90), reset=reset).logits.view_as(expected.logits), expected.logits)

    expected.loss.backward()
    ours(IDS, labels=IDS).loss.backward()
    gradients = {ours.export_name(name): weight.grad for name, weight in ours.named_parameters()}
    assert_same(gradients, {name: weight.grad for name, weight in theirs.named_parameters()})

    ours.save_pretrained(tmp_path / "out")
    back, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same(back(IDS, use_cache=False).logits, expected.logits)
    assert_same(load_model(tmp_path / "out")(IDS).logits, expected.logits)


def test_qwens_release_layout(tmp_path):
    vision = dict(
        depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=32, num_position_embeddings=4
    )
    config = transformers.Qwen3_5Config(
        text_config=QWEN | {"tie_word_embeddings": True}, vision_config=vision, tie_word_embeddings=True
    )
    (theirs := randomised(transformers.Qwen3_5ForConditionalGeneration(config))).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    assert {"model.language_model", "model.visual"} == {".".join(key.split(".")[:2]) for key in weights}
    save_file(weights | {"mtp.fc.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    assert_same(load_model(tmp_path)(IDS).logits, theirs(IDS, use_cache=False).logits)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "granitemoehybrid", **GRANITE, "num_local_experts": 4},
        {"model_type": "qwen3_5_moe", "text_config": QWEN | {"num_experts": 8}},
    ],
)
def test_experts_are_refused_before_any_weights_are_fetched(config, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    asked = []
    monkeypatch.setattr("longzoo.models.loading.download", lambda _, __, patterns: asked.extend(patterns) or tmp_path)
    with pytest.raises(ValueError, match="mixtures of experts are not supported"):
        plan_model("someone/some-model")
    assert asked and not any("safetensors" in pattern or ".bin" in pattern for pattern in asked)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("qwen", {"lora_rank": 8, "lora_targets": ["in_proj_qkv", "out_proj", "down_proj", "lm_head"]}),
        ("granite", {}),
        ("bamba", {"from_scratch": True}),
    ],
)
def test_each_trains_and_transformers_loads_the_result(kind, flags, tmp_path):
    randomised(transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]())).save_pretrained(tmp_path / "in")
    (data := tmp_path / "a.txt").write_text(PROSE)
    run = longzoo.fit(
        tmp_path / "in", data, tokenizer="bytes", seq_length=32, global_batch_size=4, max_steps=24, warmup_steps=0,
        learning_rate=0.02, document_resets=True, sample_tokens=2, output_dir=tmp_path / "run", **flags,
    )  # fmt: skip
    first_loss = next(line["loss"] for line in run.metrics if "loss" in line)
    assert run.metrics[-1]["eval_loss"] < 0.9 * first_loss
    stock = transformers.AutoModelForCausalLM.from_pretrained(run.folder)
    assert_same(stock(IDS, use_cache=False).logits, run.model(IDS).logits)
