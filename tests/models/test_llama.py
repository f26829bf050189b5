"""Llama against transformers' implementation, and against itself run in pieces."""

import json

import pytest
import torch

from longzoo import load_model
from longzoo.models.errors import ModelError
from longzoo.models.generation import generate
from longzoo.models.loading import plan_model

SHAPE = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "initializer_range": 0.2, "max_position_embeddings": 64}
SHORT = {"factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "amber": {"pad_token_id": 0},
    "grouped-tied": {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_theta": 1e5},
    "biased": {"num_key_value_heads": 1, "head_dim": 12, "attention_bias": True, "mlp_bias": True},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn": {"rope_scaling": {"rope_type": "yarn", **SHORT}, "rope_theta": 50.0},
    "yarn-options": {
        "rope_scaling": {"type": "yarn", **SHORT, "beta_fast": 2, "truncate": False, "mscale": 2, "mscale_all_dim": 1},
        "rope_theta": 50.0,
    },
    "llama3": {
        "rope_scaling": {"rope_type": "llama3", **SHORT, "low_freq_factor": 0.5, "high_freq_factor": 2.0},
        "rope_theta": 50.0,
        "eos_token_id": [2, 3],
    },
}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return load_model("llama-tiny", **SHAPE, num_key_value_heads=2)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def write_config(folder, **values):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **SHAPE, **values}))


@pytest.mark.parametrize("variant", VARIANTS)
def test_folders_logits_and_gradients_match_transformers(variant, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    write_config(tmp_path, **VARIANTS[variant])  # as transformers 4 wrote it
    old_style = plan_model(tmp_path, weights=False).model.config
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    ours = load_model(tmp_path)
    assert (ours.config.rope_theta, ours.config.rope_scaling) == (old_style.rope_theta, old_style.rope_scaling)

    ids = torch.randint(50, (2, 41))
    ids[0, 3] = 0
    expected = theirs(ids, labels=ids)
    close(ours(ids).logits, expected.logits)
    output = ours(ids[:, :-1], targets=ids[:, 1:])
    close(output.loss_sum / output.count, expected.loss)
    (output.loss_sum / output.count + expected.loss).backward()
    for name, weight in ours.named_parameters():
        torch.testing.assert_close(weight.grad, theirs.get_parameter(ours.export_name(name)).grad)

    ours.save_pretrained(tmp_path / "ours")
    reloaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    close(reloaded(ids).logits, expected.logits)
    assert torch.equal(load_model(tmp_path / "ours")(ids).logits, ours(ids).logits)


def test_an_amber_checkpoint_loads(model, tmp_path):
    weights = {model.export_name(name): weight for name, weight in model.state_dict().items()}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    torch.save(weights, tmp_path / "pytorch_model.bin")
    write_config(tmp_path, num_key_value_heads=2, max_sequence_length=2048, hidden_act="silu", pad_token_id=0)
    ids = torch.randint(50, (1, 9))
    assert torch.equal(load_model(tmp_path)(ids).logits, model(ids).logits)


@torch.no_grad()
def test_smollm2_gives_the_logits_and_greedy_text_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    ours = load_model(name)
    ids = tokenizer("It is a truth universally acknowledged, that a single man in", return_tensors="pt").input_ids
    text = theirs.generate(ids, max_new_tokens=16, do_sample=False)
    assert generate(ours, ids, 16, temperature=0) == text[:, ids.shape[1] :].tolist()
    expected = theirs(text).logits
    assert (ours(text).logits - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize(("preset", "count"), [("amber-7b", 6_738_415_616), ("llama-135m", 134_515_008)])
def test_parameter_counts(preset, count):
    weights = list(plan_model(preset).model.parameters())
    assert all(weight.is_meta for weight in weights)
    assert sum(weight.numel() for weight in weights) == count


def test_initial_weights():
    model = load_model("llama-tiny", pad_token_id=3)
    assert not model.get_input_embeddings().weight[3].any()
    for weight in model.parameters():
        assert (weight == 1).all() if weight.dim() == 1 else weight.std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("grad", [False, True])
def test_any_split_equals_one_pass_and_states_can_be_reused(model, grad):
    ids = torch.randint(50, (2, 30))
    whole, states = model(ids).logits, {0: None}
    with torch.set_grad_enabled(grad):
        for start, stop in [(0, 7), (7, 7), (7, 8), (8, 9), (9, 20), (8, 30), (20, 21), (9, 10), (21, 30)]:
            output = model(ids[:, start:stop], states[start])
            close(output.logits, whole[:, start:stop])
            model(ids[:, :2], states[start])  # a branch that must disturb nothing
            states[stop] = output.state
    close(model(ids, last_only=True).logits, whole[:, -1:])


@torch.no_grad()
def test_padding_and_packing_give_each_document_its_own_logits(model):
    ids, mask, reset = torch.randint(50, (4, 30)), torch.rand(4, 30) < 0.7, torch.rand(4, 30) < 0.1
    mask[0, :12] = mask[1, 5:14] = False
    first = model(ids[:, :10], mask=mask[:, :10], reset=reset[:, :10])
    rest = model(ids[:, 10:], first.state, mask=mask[:, 10:], reset=reset[:, 10:])
    logits = torch.cat((first.logits, rest.logits), 1)
    for row in range(4):
        real = mask[row].nonzero()[:, 0]
        for document in real.tensor_split(reset[row, real].nonzero()[:, 0]):
            close(logits[row, document], model(ids[None, row, document]).logits[0])


def test_padding_adds_nothing_to_the_loss(model):
    ids, targets = torch.randint(50, (2, 1, 9))
    padded = model(ids, targets=targets, mask=torch.arange(9)[None] >= 3)
    close(padded[2:], model(ids[:, 3:], targets=targets[:, 3:])[2:])


def test_the_cache_can_be_dropped_in_training(model):
    ids = torch.randint(50, (1, 5))
    model.caches_in_training = False
    assert model.train()(ids, targets=ids).state is None
    assert model.eval()(ids).state is not None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_attention_heads": 5}, "must divide hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be positive"),
        ({"head_dim": 7}, "even width"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "'longrope' is not supported"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_sise": 8}, "hidden_sise"),
    ],
)
def test_a_bad_config_is_named(values, message, tmp_path):
    write_config(tmp_path, **values)
    with pytest.raises(ModelError, match=message):
        plan_model(tmp_path, weights=False)


def test_a_state_of_another_batch_is_refused(model):
    ids = torch.randint(50, (2, 3))
    with pytest.raises(ModelError, match="2 rows"):
        model(ids[:1], model(ids).state)
