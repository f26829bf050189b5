"""What works on every model's state and input."""

import collections

import pytest
import torch
from safetensors.torch import save_file
from zoo import CAUSAL, tiny

from longzoo import generate, load_model
from longzoo.models.errors import ModelError
from longzoo.models.layers import CausalConv1d
from longzoo.models.state import detach, memories, select, tensors, to

IDS = torch.randint(256, (3, 37), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=CAUSAL)
def model(request):
    return tiny(request.param)


def test_detach_cuts_the_graph_and_keeps_the_values(model):
    state = model(IDS).state
    assert any(x.requires_grad for x in tensors(state)) and not any(x.requires_grad for x in tensors(detach(state)))
    torch.testing.assert_close(model(IDS, detach(state)).logits, model(IDS, state).logits)


@torch.no_grad()
def test_one_short_row_of_a_padded_batch_goes_on_alone(model):
    state = model(IDS, mask=torch.arange(37) >= torch.tensor([0, 26, 9])[:, None]).state
    expected = model(torch.cat((IDS[1:2, 26:], IDS[:1]), 1)).logits[:, 11:]
    for rows in ([1], slice(1, 2), torch.tensor([False, True, False])):
        torch.testing.assert_close(model(IDS[:1], select(state, rows)).logits, expected, **CLOSE)


@torch.no_grad()
def test_a_dtype_applies_to_floats_and_a_device_to_all(model):
    state = model(IDS).state
    for old, new in zip(tensors(state), tensors(to(state, "meta", torch.float64)), strict=True):
        assert new.is_meta and new.dtype == (torch.float64 if old.is_floating_point() else old.dtype)


@torch.no_grad()
def test_prompts_continue_one_saved_row(model, tmp_path):
    model.save_state(model(IDS[:1]).state, tmp_path / "state")
    prompts = [[1, 2, 3], [4], [5, 6]]
    whole = generate(model, [IDS[0].tolist() + prompt for prompt in prompts], 5, temperature=0)
    assert generate(model, prompts, 5, temperature=0, state=model.load_state(tmp_path / "state")) == whole


def test_inputs_embeds_stand_for_ids_and_get_a_gradient(model):
    embeds, mask = model.get_input_embeddings()(IDS).detach().requires_grad_(), torch.rand(3, 37) < 0.8
    first = model(inputs_embeds=embeds[:, :20], mask=mask[:, :20])
    logits = model(None, first.state, inputs_embeds=embeds[:, 20:]).logits
    mask = mask | (torch.arange(37) >= 20)
    torch.testing.assert_close(logits, model(IDS, mask=mask).logits[:, 20:], **CLOSE)
    assert torch.autograd.grad(logits.sum(), embeds)[0][:, :20].any()
    for wrong in ({}, {"input_ids": IDS, "inputs_embeds": embeds}, {"inputs_embeds": embeds[..., 1:]}):
        with pytest.raises(ModelError, match="inputs_embeds"):
            model(**wrong)


@torch.no_grad()
def test_with_targets_last_only_changes_nothing(model):
    output = model(IDS, targets=IDS, last_only=True)
    assert (output.logits, output.loss_sum, output.count) == (None, model(IDS, targets=IDS).loss_sum, IDS.numel())


def test_generation_in_training_mode_leaves_each_module_its_mode():
    model = tiny("llama").train()
    model.caches_in_training = False
    model.lm_head.eval()
    assert generate(model, IDS, 8, temperature=0) == generate(tiny("llama"), IDS, 8, temperature=0)
    assert model.training and model.backbone.training and not model.lm_head.training


@torch.no_grad()
def test_another_models_state_is_refused(tmp_path):
    model, file = tiny("ramba"), tmp_path / "state.safetensors"
    model.save_state(model(IDS).state, file)
    retrained = tiny("ramba")
    retrained.backbone.norm_f.weight *= 1.1
    for other, reason in (
        (tiny("mamba"), "family"),
        (tiny("ramba", chunk_topk=3), "chunk_topk"),
        (retrained, "weights"),
    ):
        with pytest.raises(ModelError, match=f"another model's state: .*{reason}"):
            other.load_state(file)
    for same in (tiny("ramba", offloading_to_cpu=True), tiny("ramba").bfloat16()):
        assert same(IDS, same.load_state(file)).logits.isfinite().all()
    with pytest.raises(ModelError, match="an earlier output's state"):
        model.save_state(tiny("mamba")(IDS).state, file)


def test_a_file_that_is_no_state_is_neither_read_nor_replaced(tmp_path):
    model = load_model("mamba-tiny")
    save_file({"weight": torch.ones(1)}, file := tmp_path / "model.safetensors")
    before = file.read_bytes()
    with pytest.raises(ModelError, match="is not a saved state"):
        model.save_state(model.zero_state(1), file)
    for path in (file, tmp_path / "absent"):
        with pytest.raises(ModelError, match="missing, damaged or not a state"):
            model.load_state(path)
    assert file.read_bytes() == before


@torch.no_grad()
def test_a_window_is_as_exact_far_into_a_stream_as_at_its_start():
    model, state = tiny("hybrid-window", layers=["window"], n_layer=1), None
    for _ in range(3):
        state = model(torch.randint(256, (1, 20_000)), state, last_only=True).state
    torch.testing.assert_close(model(IDS[:1], state).logits[:, 7:], model(IDS[:1]).logits[:, 7:], rtol=1e-5, atol=1e-5)
    assert [x.shape for x in tensors(state)] == [x.shape for x in tensors(model.zero_state(1))]


def test_a_states_type_says_which_parts_are_memory():
    model = tiny("mamba", d_state=3, n_layer=1)  # both fields have one shape
    assert list(memories(model.zero_state(2), model)) == ["state.0.ssm"]
    assert list(memories(tiny("mamba3").zero_state(2)[0])) == ["state.ssm"]


def test_a_convolutions_state_is_not_memory_whatever_its_name():
    mixer = torch.nn.ModuleList([CausalConv1d(8, 4)])
    State = collections.namedtuple("State", ["recent", "conv", "count"])
    state = State(torch.zeros(2, 8, 3), torch.zeros(2, 8, 5), torch.zeros(2, dtype=torch.int64))
    assert list(memories(state, mixer)) == ["state.conv"]
    assert list(memories(tuple(state), mixer)) == ["state.1"]
