"""The published hybrids against transformers' classes, with every weight and multiplier random."""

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
EXPERTS = dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=12, shared_expert_intermediate_size=20)
QWEN3 = COMMON | dict(intermediate_size=40, head_dim=16, rms_norm_eps=1e-3)
OLMO = QWEN | dict(pad_token_id=None, eos_token_id=2)
LFM2 = COMMON | dict(intermediate_size=50, block_multiple_of=16, block_ffn_dim_multiplier=1.2, norm_eps=1e-3)
FALCON = COMMON | MAMBA | dict(
    intermediate_size=40, mamba_d_ssm=24, embedding_multiplier=1.7, lm_head_multiplier=0.6, key_multiplier=0.4,
    attention_in_multiplier=1.3, attention_out_multiplier=0.7, ssm_in_multiplier=0.8, ssm_out_multiplier=1.4,
    ssm_multipliers=[0.5, 1.2, 0.9, 1.6, 0.3], mlp_multipliers=[1.5, 0.45], rms_norm_eps=1e-3,
)  # fmt: skip
NEMOTRON = dict(
    vocab_size=300, hidden_size=32, num_attention_heads=4, num_key_value_heads=2, head_dim=12, intermediate_size=40,
    hybrid_override_pattern="ME*-E", ssm_state_size=5, mamba_num_heads=6, mamba_head_dim=7, n_groups=2, chunk_size=8,
    n_routed_experts=12, num_experts_per_tok=3, moe_intermediate_size=12, moe_shared_expert_intermediate_size=20,
    routed_scaling_factor=1.6, layer_norm_epsilon=1e-3,
)  # fmt: skip
VISION = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=32, num_position_embeddings=4)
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
    "granite, experts": lambda: transformers.GraniteMoeHybridConfig(
        **GRANITE | dict(num_local_experts=6, num_experts_per_tok=3, intermediate_size=12)
    ),
    "qwen3": lambda: transformers.Qwen3Config(**QWEN3, tie_word_embeddings=True),
    "qwen3, windows": lambda: transformers.Qwen3Config(
        **QWEN3, use_sliding_window=True, sliding_window=7, max_window_layers=1, attention_bias=True,
        rope_parameters=dict(YARN),
    ),
    "olmo": lambda: transformers.OlmoHybridConfig(**OLMO, attention_bias=True, linear_allow_neg_eigval=False),
    "olmo, no positions": lambda: transformers.OlmoHybridConfig(
        **COMMON, intermediate_size=40, pad_token_id=None, eos_token_id=2, rope_parameters={"rope_theta": None}
    ),
    "lfm2": lambda: transformers.Lfm2Config(**LFM2, full_attn_idxs=[1]),
    "lfm2, biases": lambda: transformers.Lfm2Config(
        **LFM2, layer_types=["conv", "conv", "full_attention"], conv_bias=True, conv_L_cache=4,
        block_auto_adjust_ff_dim=False, tie_word_embeddings=False,
    ),
    "falcon": lambda: transformers.FalconH1Config(**FALCON, head_dim=12, mamba_proj_bias=True),
    "falcon, norm first": lambda: transformers.FalconH1Config(
        **FALCON, mamba_rms_norm=True, projectors_bias=True, attention_bias=True, mlp_bias=True
    ),
    "falcon, gate first": lambda: transformers.FalconH1Config(
        **FALCON | dict(mamba_d_ssm=None), mamba_rms_norm=True, mamba_norm_before_gate=False, tie_word_embeddings=True
    ),
    "nemotron": lambda: transformers.NemotronHConfig(**NEMOTRON),
    "nemotron, groups": lambda: transformers.NemotronHConfig(
        **NEMOTRON, n_group=4, topk_group=2, norm_topk_prob=False, mlp_bias=True, use_bias=True,
        time_step_limit=(0.3, 0.9),
    ),
    "qwen, experts": lambda: transformers.Qwen3_5MoeTextConfig(**QWEN | EXPERTS),
    "qwen-next": lambda: transformers.Qwen3NextConfig(**QWEN | EXPERTS),
    "qwen-next, some dense": lambda: transformers.Qwen3NextConfig(
        **QWEN | EXPERTS, mlp_only_layers=[1], norm_topk_prob=False
    ),
}  # fmt: skip
IDS = torch.randint(3, 250, (2, 45), generator=torch.Generator().manual_seed(0))


def randomised(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        mean = -3 if name.endswith("A_log") else weight.data.mean() if "norm" in name else 0
        weight.data.normal_(mean, 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.2)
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
    ours.save_pretrained(tmp_path / "out")
    # transformers' own writer gives its gradients the names and the layout of a folder.
    for model in (ours, theirs):
        for weight in model.parameters():
            weight.data = weight.grad
    theirs.save_pretrained(tmp_path / "gradients")
    assert_same(ours.state_dict(), load_model(tmp_path / "gradients").state_dict())

    back, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same(back(IDS, use_cache=False).logits, expected.logits)
    assert_same(load_model(tmp_path / "out")(IDS).logits, expected.logits)


def test_qwens_release_layout(tmp_path):
    config = transformers.Qwen3_5Config(
        text_config=QWEN | {"tie_word_embeddings": True}, vision_config=VISION, tie_word_embeddings=True
    )
    (theirs := randomised(transformers.Qwen3_5ForConditionalGeneration(config))).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    assert {"model.language_model", "model.visual"} == {".".join(key.split(".")[:2]) for key in weights}
    save_file(weights | {"mtp.fc.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    assert_same(load_model(tmp_path)(IDS).logits, theirs(IDS, use_cache=False).logits)


@pytest.mark.parametrize("kind", ["granite, experts", "olmo", "nemotron", "qwen, experts", "qwen-next"])
def test_a_folder_under_the_names_of_transformers_modules(kind, tmp_path):
    theirs = randomised(transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()))
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert_same(load_model(tmp_path)(IDS).logits, theirs(IDS, use_cache=False).logits)


def test_the_release_layout_of_qwen_with_experts(tmp_path):
    config = transformers.Qwen3_5MoeConfig(text_config=QWEN | EXPERTS, vision_config=VISION)
    (theirs := randomised(transformers.Qwen3_5MoeForConditionalGeneration(config))).save_pretrained(tmp_path)
    assert_same(load_model(tmp_path)(IDS).logits, theirs(IDS, use_cache=False).logits)


def test_a_peft_adapter_on_matrices_that_we_divide_otherwise(tmp_path):
    import peft

    theirs = randomised(transformers.AutoModelForCausalLM.from_config(CONFIGS["qwen-next"]()))
    theirs.save_pretrained(tmp_path)
    adapted = peft.get_peft_model(theirs, peft.LoraConfig(target_modules=["in_proj_qkvz"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    assert_same(load_model(tmp_path)(IDS).logits, adapted(IDS, use_cache=False).logits)


def test_a_missing_expert_is_named(tmp_path):
    transformers.AutoModelForCausalLM.from_config(CONFIGS["nemotron"]()).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["backbone.layers.1.mixer.experts.5.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"missing backbone.layers.1.mixer.experts.5.up_proj.weight$"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("nemotron_h", "moe_latent_size", 16),
        ("nemotron_h", "mlp_hidden_act", "gelu"),
        ("nemotron_h", "attention_bias", True),
        ("qwen3", "partial_rotary_factor", 0.5),
        ("qwen3", "num_experts", 8),
        ("qwen3_next", "hidden_act", "gelu"),
        ("lfm2", "block_use_swiglu", False),
        ("falcon_h1", "attn_layer_indices", [1]),
        ("olmo_hybrid", "clip_qkv", 8.0),
    ],
)
def test_what_we_lack_is_refused_by_name_before_any_weights_are_fetched(model_type, key, value, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, key: value}))
    asked = []
    monkeypatch.setattr("longzoo.models.loading.download", lambda _, __, patterns: asked.extend(patterns) or tmp_path)
    with pytest.raises(ValueError, match=key):
        plan_model("someone/some-model")
    assert asked and not any("safetensors" in pattern or ".bin" in pattern for pattern in asked)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("qwen", {"lora_rank": 8, "lora_targets": ["in_proj_qkv", "out_proj", "down_proj", "lm_head"]}),
        ("granite", {}),
        ("bamba", {"from_scratch": True}),
        ("granite, experts", {"optimizer": "muon"}),
        ("qwen3", {}),
        ("olmo", {}),
        ("lfm2", {}),
        ("falcon", {"lora_rank": 8, "lora_targets": ["in_proj", "k_proj", "down_proj", "lm_head"]}),
        ("nemotron", {}),
        ("qwen, experts", {"lora_rank": 8, "lora_targets": ["up_proj", "down_proj", "lm_head"]}),
        ("qwen-next", {"from_scratch": True}),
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
