import copy
import itertools
from pathlib import Path

import pytest
import torch
from hybrids import assert_same, random_ids, tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from longzoo.models.errors import ModelError
from longzoo.models.generation import generate

FAMILIES = ["ramba", "mamba_nsa"]
MAPS = Path("/proc/self/maps")


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(params=["device", "host", "file"])
def place(request, tmp_path):
    return {"device": {}, "host": {"offloading_to_cpu": True}, "file": {"offload_dir": str(tmp_path)}}[request.param]


def in_calls(model, ids, cuts, state=None, **flags):
    logits = []
    for start, stop in itertools.pairwise([0, *cuts, ids.shape[1]]):
        output = model(ids[:, start:stop], state, **{name: flag[:, start:stop] for name, flag in flags.items()})
        state = output.state
        logits.append(output.logits)
    return torch.cat(logits, 1), state


@pytest.mark.parametrize("family", FAMILIES)
def test_one_pass_slices_decoding_and_offload_agree(family, place):
    ids = random_ids(2, 110)  # long enough for the store to outgrow its first room
    expected, model = tiny(family)(ids).logits, tiny(family, **place)
    for cuts in ([], [0, 1, 3, 4, 4, 9, 16, 17, 100], range(1, 14), range(96, 110)):
        assert_same(in_calls(model, ids, cuts)[0], expected)
    sliced = tiny(family, inference_segment=13, **place)
    assert_same(sliced(ids).logits, expected)
    assert_same(sliced(ids, last_only=True).logits, expected[:, -1:])
    loss = torch.nn.functional.cross_entropy(expected.transpose(1, 2), ids, reduction="sum")
    torch.testing.assert_close(sliced(ids, targets=ids).loss_sum, loss)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=20)
@given(seed=st.integers(0, 1000), cuts=st.lists(st.integers(0, 48), max_size=4), offload=st.booleans())
def test_a_document_in_a_padded_packed_batch_gets_the_logits_it_gets_alone(family, seed, cuts, offload):
    model, ids = tiny(family, offloading_to_cpu=offload), random_ids(3, 48, seed=seed)
    torch.manual_seed(seed)
    mask, reset = torch.rand(3, 48) < 0.8, torch.rand(3, 48) < 0.04
    mask[0], mask[1] = torch.arange(48) >= seed % 30, torch.arange(48) < 48 - seed % 19
    reset &= mask
    logits = in_calls(model, ids, sorted(cuts), mask=mask, reset=reset)[0]
    for row in range(3):
        documents = reset[row].cumsum(0)
        for document in documents[mask[row]].unique():
            own = mask[row] & (documents == document)
            assert_same(logits[row, own], model(ids[row, own][None]).logits[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_generation_equals_generation_alone(family):
    model, prompts = tiny(family), [random_ids(length, seed=length).tolist() for length in (3, 22, 13)]
    alone = [generate(model, [prompt], 7, temperature=0)[0] for prompt in prompts]
    assert generate(model, prompts, 7, temperature=0, slice_length=8) == alone


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("training", [False, True])
def test_changing_a_token_alters_no_earlier_logit(family, training):
    model, ids = tiny(family, segment_size=8).train(training), random_ids(1, 24)
    before = model(ids).logits
    for t in (3, 4, 5, 7, 8, 9, 15, 16, 23):
        changed = ids.clone()
        changed[0, t] = (ids[0, t] + 1) % model.vocab_size
        after = model(changed).logits
        assert torch.equal(after[:, :t], before[:, :t])
        assert not torch.equal(after[:, t], before[:, t])


@pytest.mark.parametrize("family", FAMILIES)
def test_one_state_can_be_continued_in_several_ways(family, place):
    model, (prefix, one, other, rest) = tiny(family, **place), random_ids(4, 2, 14)
    with torch.inference_mode():
        state = in_calls(model, prefix, [5])[1]
    states = [model(one, state).state, model(other, state).state, model(one, copy.deepcopy(state)).state]
    for middle, state in zip((one, other, one), states, strict=True):
        assert_same(model(rest, state).logits, model(torch.cat((prefix, middle, rest), 1)).logits[:, 28:])


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_cross_a_split(family):
    model, ids = tiny(family), random_ids(2, 21)
    with torch.enable_grad():
        whole, split = (
            torch.autograd.grad(in_calls(model, ids, cuts)[0][:, -4:].square().mean(), list(model.parameters()))
            for cuts in ([], [2, 9, 10])
        )
    torch.testing.assert_close(split, whole, atol=1e-5, rtol=1e-3)


def test_appending_seldom_moves_the_store_and_decoding_fetches_little(place):
    model, ids = tiny("ramba", **place), random_ids(1, 2000)
    state, homes = model(ids[:, :1600]).state, set()
    for start in range(1600, 1800, 4):
        state = model(ids[:, start : start + 4], state).state
        homes.add(state[1].store.keys.data_ptr())
    assert len(homes) == 1
    if place:
        state = model(ids[:, :1], state).state
        assert state[2].keys.shape[1] == model.config.chunk_topk


def test_the_same_chunks_are_not_fetched_twice():
    model, ids = tiny("ramba", offloading_to_cpu=True), random_ids(1, 12)
    one = in_calls(model, ids[:, :10], [9])[1]  # two chunks are visible, so both are always selected
    assert model(ids[:, 10:11], one).state[2].keys is one[2].keys


@pytest.mark.skipif(not MAPS.exists(), reason="needs /proc")
def test_the_offload_file_holds_the_keys_and_leaves_nothing_behind(tmp_path):
    state = tiny("ramba", offload_dir=str(tmp_path / "spill"))(random_ids(1, 40)).state
    spans = [line.split()[0].split("-") for line in MAPS.read_text().splitlines() if str(tmp_path / "spill") in line]
    address = state[1].store.keys.data_ptr()
    assert any(int(low, 16) <= address < int(high, 16) for low, high in spans)
    assert not list((tmp_path / "spill").iterdir())


def test_an_unusable_offload_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match=r"offload_dir .*file"):
        tiny("ramba", offload_dir=str(tmp_path / "file"))(random_ids(1, 8))


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_runs_through_prefill_and_decoding(family):
    ids = random_ids(2, 11)  # so short that all chunks are selected, whatever the rounding
    expected = tiny(family)(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        mixed = in_calls(tiny(family), ids, [6, 7, 8])[0]
    for logits in (mixed, in_calls(tiny(family).bfloat16(), ids, [6, 7, 8])[0]):
        assert (logits - expected).norm() < 0.05 * expected.norm()


def test_a_foreign_state_is_refused():
    model, ids = tiny("ramba"), random_ids(2, 8)
    with pytest.raises(ModelError, match="holds 2 rows, but the input has 1"):
        model(ids[:1], model(ids).state)
    with pytest.raises(ModelError, match="an earlier output's state"):
        model(ids, tiny("mamba_nsa")(ids).state)
