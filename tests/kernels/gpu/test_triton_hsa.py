import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS
from triton_checks import DTYPES, assert_agrees, normal, on_triton, watch  # noqa: F401

from longzoo.kernels.hsa import gpu_readers, hsa, select_chunks


def inputs(batch, length, sharing, groups, d, chunks, size, slots, dtype=torch.float32):
    tensors = {name: normal(batch, chunks, size, groups, d, dtype=dtype) for name in ("k", "v")}
    tensors |= {"q": normal(batch, length, sharing * groups, d, dtype=dtype)}
    chosen = batch, length, groups, slots
    return tensors | {"indices": torch.randint(-1, chunks, chosen), "weights": torch.rand(chosen)}


def candidates(batch, length, groups, width, chunks, dtype=torch.float32):
    """Small integers: the scores are exact, and often tie."""
    query, landmarks = (torch.randint(-2, 3, (batch, count, groups, width)).to(dtype) for count in (length, chunks))
    first, visible = torch.randint(chunks + 1, (2, batch, length))
    return {"query": query, "landmarks": landmarks, "first": first // 3, "visible": visible}


def assert_selects(tensors, top_k, layout="contiguous"):
    def selection(backend, **tensors):
        indices, scores = select_chunks(**tensors, top_k=top_k, scale=0.25, backend=backend)
        return indices.float(), scores  # float32's tolerance is less than one chunk

    assert_agrees(selection, tensors, layout)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("softmax1", [False, True])
def test_attention_in_every_type_at_ragged_sizes(dtype, softmax1):
    assert_agrees(hsa, inputs(2, 2, 3, 2, 10, 2, 7, 2, dtype), "sliced", dtype, softmax1=softmax1)


@pytest.mark.parametrize(("sharing", "d", "size"), [(19, 32, 70), (1, 64, 33), (2, 130, 20)])
def test_every_tiling_with_several_tiles_of_heads_and_keys(sharing, d, size):
    assert_agrees(hsa, inputs(1, 3, sharing, 1, d, 2, size, 2), softmax1=d == 64)


@settings(max_examples=6)
@given(*(st.integers(1, most) for most in (3, 5, 2, 20, 3, 20, 3)), st.sampled_from(LAYOUTS))
def test_attention_at_any_sizes(length, sharing, groups, d, chunks, size, slots, layout):
    torch.manual_seed(d)
    assert_agrees(hsa, inputs(1, length, sharing, groups, d, chunks, size, slots), layout, softmax1=True)


def test_a_popular_chunk_is_cut_into_pieces(monkeypatch):
    monkeypatch.setattr(gpu_readers, "PIECE", 4)
    tensors = inputs(2, 9, 2, 1, 4, 3, 4, 1)
    tensors["indices"][0] = 1
    assert_agrees(hsa, tensors)
    assert_selects(candidates(2, 30, 1, 4, 3), 2)


def test_large_scores_and_a_cache_of_another_type():
    tensors = inputs(1, 3, 2, 1, 8, 2, 8, 2)
    assert_agrees(hsa, tensors | {"q": 12 * tensors["q"], "k": tensors["k"].half(), "v": tensors["v"].half()})


def test_an_unused_slot_adds_nothing_and_an_index_past_the_end_gives_nan():
    tensors = inputs(1, 2, 1, 1, 4, 2, 4, 1) | {"indices": torch.tensor([-1, 2]).view(1, 2, 1, 1)}
    tensors["weights"][0, 0] = torch.nan
    (out,) = on_triton(hsa)(**tensors)
    assert (out[0, 0] == 0).all() and out[0, 1].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_selection_in_every_type_at_ragged_sizes(dtype):
    assert_selects(candidates(1, 19, 1, 70, 67, dtype), 3, "sliced")


@settings(max_examples=6)
@given(*(st.integers(1, most) for most in (2, 18, 2, 9, 6, 9)), st.sampled_from(LAYOUTS))
def test_selection_at_any_sizes(batch, length, groups, width, chunks, top_k, layout):
    torch.manual_seed(length)
    assert_selects(candidates(batch, length, groups, width, chunks), top_k, layout)


def test_selection_of_wide_landmarks_and_many_chunks_each():
    assert_selects(candidates(1, 2, 1, 1030, 2), 1)
    assert_selects(candidates(1, 3, 1, 4, 24), 20)


@pytest.mark.parametrize("noisy", [False, True])
def test_decoding_shares_the_chunks_among_programs(watch, noisy):  # noqa: F811
    tensors = candidates(2, 1, 1, 6, 700) | {"visible": torch.tensor([[700], [2]]), "first": torch.tensor([[9], [0]])}
    if noisy:
        tensors["noise_seeds"] = torch.tensor([2**32 - 5, 7]).view(2, 1, 1)
    expected = select_chunks(**tensors, top_k=5, backend="reference")
    indices, scores = on_triton(select_chunks, top_k=5)(**tensors)
    assert torch.equal(indices, expected.indices)
    torch.testing.assert_close(scores, expected.scores)
    assert watch.launches in ([], [("_select", 2 * 3)])


def test_nan_ranks_highest_and_minus_infinity_can_still_be_chosen():
    landmarks = torch.tensor([-torch.inf, torch.nan, 1, torch.inf, 2]).view(1, 5, 1, 1)
    tensors = {"query": torch.ones(1, 2, 1, 1), "landmarks": landmarks, "visible": torch.tensor([5, 1])}
    indices, _ = on_triton(select_chunks, top_k=2)(**tensors)
    assert indices.flatten().tolist() == [3, 1, 0, -1]
