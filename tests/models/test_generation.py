import numpy as np
import pytest
import torch
from zoo import CAUSAL, EVERY_CAUSAL, tiny

from longzoo import generate
from longzoo.models.errors import ModelError
from longzoo.models.generation import LogitFilter, draw, prefill, stream
from longzoo.models.loading import families

PROMPTS = [np.random.default_rng(length).integers(256, size=length).tolist() for length in (1, 70, 7, 33)]


def test_every_causal_family_is_tested_here():
    own = {
        name for name, family in families().items() if family.causal and family.__module__.startswith("longzoo.models")
    }
    assert {tiny(kind).family for kind in EVERY_CAUSAL} == own


@pytest.mark.parametrize("kind", EVERY_CAUSAL)
@torch.no_grad()
def test_a_prompt_in_a_padded_batch_gets_its_own_logits(kind):
    model, close = tiny(kind), {"rtol": 1e-4, "atol": 1e-4}
    alone = [model(torch.tensor([[*prompt, 5]])).logits[0] for prompt in PROMPTS]
    for side in ("left", "right"):
        ids, mask = torch.randint(256, (4, 70)), torch.zeros(4, 70, dtype=torch.bool)
        for row, prompt in enumerate(PROMPTS):
            mask[row, slice(-len(prompt), None) if side == "left" else slice(len(prompt))] = True
            ids[row, mask[row]] = torch.tensor(prompt)
        output = model(ids, mask=mask)
        following = model(torch.full((4, 1), 5), output.state).logits
        for row, expected in enumerate(alone):
            torch.testing.assert_close(torch.cat([output.logits[row, mask[row]], following[row]]), expected, **close)
    sliced = prefill(model, PROMPTS, slice_length=9)[0]
    torch.testing.assert_close(sliced, torch.stack([logits[-2] for logits in alone]), **close)


@pytest.mark.parametrize("kind", CAUSAL)
@torch.no_grad()
def test_greedy_generation_equals_recomputing_each_prompt_alone(kind):
    model = tiny(kind)
    for prompt, new in zip(PROMPTS, generate(model, PROMPTS, 10, temperature=0, slice_length=16), strict=True):
        logits = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        logits[:, list(model.reserved_ids)] = -torch.inf
        assert new == logits.argmax(-1).tolist()


def test_a_row_depends_on_the_seed_and_not_on_its_neighbours():
    model = tiny("mamba")
    batch = generate(model, [PROMPTS[2], PROMPTS[1], PROMPTS[2]], 12, seed=1)
    assert batch[:1] == generate(model, [PROMPTS[2]], 12, seed=1) != generate(model, [PROMPTS[2]], 12, seed=2)
    assert batch[0] != batch[2]


def test_rows_stop_at_their_own_end_token_and_streaming_is_lazy():
    model = tiny("mamba")
    free = generate(model, PROMPTS, 12, seed=0)
    ends = {free[0][3], free[1][8]}
    expected = [row[: min((row.index(end) for end in ends if end in row), default=None)] for row in free]
    assert generate(model, PROMPTS, 12, seed=0, eos_id=ends) == expected
    assert next(stream(model, PROMPTS, 10**9, seed=0)) == [row[0] for row in free]
    assert torch.is_grad_enabled()


def test_reserved_and_banned_ids_are_never_drawn():
    model = tiny("megabyte")
    drawn = {
        token for row in generate(model, [[]] * 32, 20, temperature=100, seed=0, banned_ids=range(250)) for token in row
    }
    assert drawn == {*range(250, 256), model.config.eos_token_id}


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, None, None), (1, 5, None), (1, None, 0.6), (2, 40, 0.8)]
)
def test_filters_match_transformers(temperature, top_k, top_p):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    model = tiny("llama")
    logits = expected = 3 * torch.randn(8, 257)
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 257),
        TopPLogitsWarper(top_p or 1),
    ):
        expected = warper(None, expected)
    torch.testing.assert_close(LogitFilter(model, temperature, top_k, top_p)(logits), expected.softmax(-1))


def test_draws_follow_the_probabilities_up_to_both_ends_of_the_interval():
    probabilities = torch.tensor([0.0, 0.25, 0.0, 0.7, 0.05, 0.0])
    points = (torch.arange(1000).double() + 0.5) / 1000
    assert draw(probabilities, points).bincount().tolist() == [0, 250, 0, 700, 50]
    assert draw(probabilities, torch.tensor([0.0, np.nextafter(1, 0)], dtype=torch.float64)).tolist() == [1, 4]


@pytest.mark.parametrize(
    ("kind", "prompts", "options", "message"),
    [
        ("mamba", [1, 2], {}, "batch of token ids"),
        ("mamba", [[0.5]], {}, "row of token ids"),
        ("mamba", [[1], []], {}, "prompt 1 is empty"),
        ("mamba", [[999]], {}, "outside the model's vocabulary"),
        ("mamba", [[1]], {"temperature": float("nan")}, "temperature"),
        ("mamba", [[1]], {"top_p": 0}, "top_p"),
        ("mamba", [[1]], {"top_k": 0}, "top_k"),
        ("mamba", [[1]], {"steps": 3}, "for diffusion models"),
        ("megabyte-paper", [[1]], {"max_new_tokens": 128}, "at most 127"),
    ],
)
def test_mistakes_are_named(kind, prompts, options, message):
    with pytest.raises(ModelError, match=message):
        generate(tiny(kind), prompts, **options)


def test_a_diverged_model_is_reported():
    model = tiny("llama")
    model.backbone.norm_f.weight.data.fill_(torch.nan)
    with pytest.raises(ModelError, match="not finite"):
        generate(model, [[1]])


@pytest.mark.parametrize("kind", ["hybrid", "megabyte", "ramba"])
def test_a_stream_may_enter_and_leave_inference_mode(kind):
    expected = list(stream(tiny(kind), [[1, 2]], 8, seed=0))
    with torch.inference_mode():
        made_inside = tiny(kind)
    for model in (tiny(kind), made_inside):
        tokens, found = stream(model, [[1, 2]], 8, seed=0), []
        for inside in (True, True, True, False, False, True, False, False):
            with torch.inference_mode(inside):
                found.append(next(tokens))
        assert found == expected
