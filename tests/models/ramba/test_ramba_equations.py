import pytest
import ramba_equations as equations
import torch
import torch.nn.functional as F
from hybrids import assert_same, random_ids, tiny
from safetensors.torch import load_file

from longzoo import load_model
from longzoo.models.errors import ModelError
from longzoo.models.ramba import nsa

OPTIONS = [
    ("ramba", {}),
    ("ramba", dict(enable_softmax1=True, enable_qk_norm=True, enable_lmk_norm=True, encoder_layers=0)),
    ("ramba", dict(enable_softmax=True, enc_prenorm=True, encoder_layers=2, num_key_value_heads=2)),
    ("ramba", dict(enable_softmax=True, enable_pos_decay=True, enable_enc_cls=False, n_groups=2, use_bias=True)),
    ("ramba", dict(singlehead_retrieval=True, enable_lmk_norm=True, mask_slide_window=True, tie_word_embeddings=False)),
    ("ramba", dict(num_upper_layers=4, num_upper_groups=1, num_mamba_per_gca=2, time_step_limit=(0.01, 0.05))),
    ("mamba_nsa", {}),
    ("mamba_nsa", dict(slc_only=True, enable_rope=True, rotary_emb_base=100.0, chunk_topk=2)),
    ("mamba_nsa", dict(chunk_topk=1, num_kv_heads=4, sw_layers=())),
]


def in_float64(model):
    return {
        model.stored_name(name): weight.detach().double().requires_grad_() for name, weight in model.named_parameters()
    }


def assert_same_gradients(model, weights):
    for name, weight in model.named_parameters():
        torch.testing.assert_close(
            weight.grad, weights[model.stored_name(name)].grad.float(), atol=2e-5, rtol=1e-3, msg=name
        )


@pytest.mark.parametrize("name", ["ramba", "mamba-nsa"])
@torch.no_grad()
def test_logits_match_the_original(shared, name):
    folder = shared / "reference" / name
    expected = load_file(folder / "expected.safetensors")
    for options in ({}, {"inference_segment": 50, "offloading_to_cpu": True}):
        assert_same(load_model(folder, **options)(expected["input_ids"]).logits, expected["logits"])


@pytest.mark.parametrize(("family", "options"), OPTIONS)
def test_logits_and_gradients_follow_the_equations(family, options, monkeypatch):
    monkeypatch.setattr(nsa, "BLOCK_ELEMENTS", 1500)  # several blocks of queries
    model, (ids, targets) = tiny(family, **options), random_ids(2, 23)
    weights = in_float64(model)
    expected = equations.logits(family, model.config, weights, ids)
    assert_same(model(ids[None]).logits[0], expected)

    F.cross_entropy(expected, targets).backward()
    output = model.train()(ids[None], targets=targets[None])
    (output.loss_sum / output.count).backward()
    assert_same_gradients(model, weights)


@pytest.mark.parametrize(("family", "length"), [("ramba", 18), ("ramba", 20), ("mamba_nsa", 20)])
def test_every_piece_of_every_row_starts_from_its_own_passed_state(family, length):
    model = tiny(family, segment_size=6).train()
    earlier, ids = random_ids(2, 2, length)
    weights = in_float64(model)
    with torch.no_grad():
        first = model(earlier)
    second = model(ids, first.state)
    for row in range(2):
        before = equations.Blocks(model.config, 6)
        assert_same(first.logits[row], equations.logits(family, model.config, weights, earlier[row], before))
        after = equations.Blocks(model.config, 6, [end.detach() for end in before.ends])
        expected = equations.logits(family, model.config, weights, ids[row], after)
        assert_same(second.logits[row], expected)
        assert_same(torch.stack(second.state.ssm)[:, row], torch.stack(after.ends))
        (expected.square().mean() / 2).backward()
    second.logits.square().mean().backward()
    assert_same_gradients(model, weights)


@torch.no_grad()
def test_evaluation_uses_no_pieces():
    ids = random_ids(1, 20)
    assert torch.equal(tiny("ramba", segment_size=6)(ids).logits, tiny("ramba")(ids).logits)


@torch.no_grad()
def test_a_call_can_choose_its_own_pieces():
    ids, model = random_ids(1, 20), tiny("ramba", segment_size=6).train()
    assert torch.equal(model(ids, segment_size=5).logits, tiny("ramba", segment_size=5).train()(ids).logits)


def test_a_piece_state_of_another_shape_is_refused():
    model = tiny("ramba", segment_size=6)
    with pytest.raises(ModelError, match="2 rows of 18 tokens need a PieceState"):
        model(random_ids(2, 18), model.zero_pieces(2, 12))


@torch.no_grad()
def test_gumbel_noise_changes_the_choice_in_training_but_not_the_weights():
    ids, seeds = random_ids(2, 40), torch.tensor([5, 6])
    noisy, plain = tiny("ramba", enable_gumbel_noise=True), tiny("ramba")(ids).logits
    assert torch.equal(noisy(ids).logits, plain)
    shaken = noisy.train()(ids, noise_seeds=seeds).logits
    assert_same(shaken[:, :16], plain[:, :16])  # up to here every visible chunk is selected
    assert (shaken - plain).abs().max() > 0.1
    assert_same(noisy(ids[1:], noise_seeds=seeds[1:]).logits, shaken[1:])
    assert (noisy(ids).logits - noisy(ids).logits).abs().max() > 0.1


@torch.no_grad()
def test_flash_inference_skips_retrieval_on_all_but_the_last_prompt_token(monkeypatch):
    ids = random_ids(1, 23)
    model = tiny("ramba", flash_inference=True, inference_segment=10)
    assert_same(model(ids).logits, tiny("ramba")(ids).logits)
    select = equations.select
    monkeypatch.setattr(equations, "select", lambda c, w, x, t, *rest: select(c, w, x, t, *rest) if t >= 20 else [])
    expected = equations.logits("ramba", model.config, in_float64(model), ids[0])
    prompt = model(ids[:, :21], last_only=True)
    assert_same(torch.cat((prompt.logits, model(ids[:, 21:], prompt.state).logits), 1)[0], expected[20:])
