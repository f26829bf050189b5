import itertools
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS, assert_near, outputs_and_gradients, threads
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longzoo.kernels.hsa import Selection, chunk_weights, cpu, hsa, op, reference, select, select_chunks, visible_chunks

BACKENDS = ["cpu", "reference"]


def dense(q, k, v, indices, weights, softmax1=False, scale=None):
    """Every token attends to every chunk, and those that it did not choose weigh 0."""
    heads, chunks = q.shape[2], k.shape[1]
    k, v = (store.repeat_interleave(heads // store.shape[3], 3) for store in (k, v))
    per_chunk = ((indices[..., None] == torch.arange(chunks)) * weights[..., None]).sum(3)
    powers = (torch.einsum("blhd,bcshd->blhcs", q, k) * (scale or q.shape[3] ** -0.5)).exp()
    inside = torch.einsum("blhcs,bcshd->blhcd", powers / (softmax1 + powers.sum(-1, keepdim=True)), v)
    return (per_chunk.repeat_interleave(heads // indices.shape[2], 2)[..., None] * inside).sum(3)


def make(batch=2, length=21, heads=4, groups=2, d=12, chunks=5, size=6, slots=3, choices=None, dtype=torch.float32):
    """The indices are in no order, and some are unused or repeated."""
    torch.manual_seed(0)
    k, v = torch.randn(2, batch, chunks, size, groups, d).to(dtype)
    indices = torch.randint(-1, chunks, (batch, length, choices or groups, slots))
    q = torch.randn(batch, length, heads, d).to(dtype)
    return {"q": q, "k": k, "v": v, "indices": indices, "weights": torch.rand(indices.shape)}


def results(function, tensors, layout="contiguous", double=False, **options):
    return outputs_and_gradients(partial(function, **options), tensors, layout, double)


def exact(function, tensors, **options):
    return results(function, tensors, double=True, **options)


def assert_agree(actual, expected, tolerance=2e-5):
    for name, tensor in expected.items():
        if tensor.is_floating_point():
            assert_near(actual[name], tensor, name, tolerance)
        else:
            assert torch.equal(actual[name].long(), tensor)


def assert_identical(first, second):
    assert first.keys() == second.keys() and all(map(torch.equal, first.values(), second.values()))


# Attention


@settings(max_examples=40)
@given(
    length=st.sampled_from([1, 9, 40]),
    per_group=st.sampled_from([1, 2, 3, 16, 37]),
    groups=st.integers(1, 2),
    shared=st.booleans(),
    d=st.sampled_from([1, 4, 16, 33, 48]),
    size=st.sampled_from([2, 5, 16, 35]),
    slots=st.integers(1, 4),
    softmax1=st.booleans(),
    scale=st.sampled_from([None, 0.3]),
)
def test_attention_matches_the_dense_equations(length, per_group, groups, shared, d, size, slots, softmax1, scale):
    tensors = make(2, length, groups * per_group, groups, d, 3, size, slots, 1 if shared else groups)
    expected = exact(dense, tensors, softmax1=softmax1, scale=scale)
    for backend in BACKENDS:
        assert_agree(results(hsa, tensors, softmax1=softmax1, scale=scale, backend=backend), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("float32_store", [False, True])
def test_attention_in_half_precision(backend, dtype, tolerance, float32_store):
    tensors = make(dtype=dtype, d=20)
    if float32_store:
        tensors |= {name: tensors[name].float() for name in "kv"}
    actual, expected = results(torch.autocast("cpu", dtype)(hsa), tensors, backend=backend), exact(dense, tensors)
    assert actual["output 0"].dtype == dtype
    assert_agree(actual, expected, tolerance)
    assert_agree(actual, {"dweights": expected["dweights"]})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("softmax1", [False, True])
@pytest.mark.parametrize("shift", [-200, 200])
def test_scores_far_from_zero_do_not_overflow(backend, softmax1, shift):
    tensors = make()
    tensors["q"][..., 0], tensors["k"][..., 0] = shift, 1
    actual = results(hsa, tensors, softmax1=softmax1, scale=1.0, backend=backend)
    assert_agree(actual, exact(dense, tensors, softmax1=softmax1, scale=1.0), 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_unused_slots_and_unchosen_chunks_are_never_read(backend):
    tensors = make()
    tensors["indices"][tensors["indices"] == 0] = -1
    expected = exact(dense, tensors)
    tensors["k"][:, 0] = tensors["v"][:, 0] = tensors["weights"][tensors["indices"] < 0] = math.nan
    assert_agree(results(hsa, tensors, backend=backend), expected)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layout_changes_no_attention(layout):
    tensors = make(d=19)
    assert_identical(results(hsa, tensors, layout, backend="cpu"), results(hsa, tensors, backend="cpu"))


def test_a_store_with_offsets_past_two_to_the_31():
    tensors = make(batch=1, chunks=6, dtype=torch.bfloat16)
    k = tensors["k"]
    far = torch.empty(5 * 2**29 + k[0, 0].numel(), dtype=k.dtype).as_strided(k.shape, (0, 2**29, *k.stride()[2:]))
    assert_identical(results(hsa, tensors | {"k": far.copy_(k)}, backend="cpu"), results(hsa, tensors, backend="cpu"))


@pytest.mark.parametrize("count", [1, 3])
def test_blocks_shared_among_threads_repeat_bit_for_bit(monkeypatch, count):
    monkeypatch.setattr(cpu, "BLOCK_FLOATS", 300)
    tensors = make(length=101)
    with threads(count):
        first, second = (results(hsa, tensors, backend="cpu") for _ in range(2))
    assert_agree(first, exact(dense, tensors))
    assert_identical(first, second)


@pytest.mark.parametrize("empty", ["batch", "length", "chunks", "slots"])
def test_attention_over_nothing_is_zero_and_keeps_its_inputs_in_the_graph(empty):
    tensors = make(**{empty: 0})
    assert all(not tensor.any() for tensor in results(hsa, tensors).values())


# Selection


def by_hand(query, landmarks, visible, top_k, first=None, noise_seeds=None):
    scores = torch.einsum("blgr,bcgr->blgc", query, landmarks) / math.sqrt(query.shape[3])
    ranks = scores.detach()
    if noise_seeds is not None:
        ranks = ranks + reference.gumbel_noise(noise_seeds[..., None], torch.arange(landmarks.shape[1]))
    indices = torch.full((*query.shape[:3], top_k), -1)
    for b, t, g in itertools.product(*map(range, query.shape[:3])):
        rank = ranks[b, t, g].tolist()
        allowed = range(0 if first is None else first[b, t], min(visible[b, t], len(rank)))
        best = sorted(sorted(allowed, key=rank.__getitem__)[-top_k:], reverse=True)
        indices[b, t, g, : len(best)] = torch.tensor(best)
    return Selection(indices, scores.gather(3, indices.clamp(min=0)) * (indices >= 0))


def make_selection(length=40, groups=2, r=20, chunks=11, extras=(), dtype=torch.float32):
    torch.manual_seed(0)
    tensors = {
        "query": torch.randn(2, length, groups, r).to(dtype),
        "landmarks": torch.randn(2, chunks, groups, r).to(dtype),
        "visible": torch.randint(chunks + 3, (2, length)),
    }
    optional = {"first": torch.randint(chunks, (2, length)), "noise_seeds": torch.randint(2**62, (2, length, groups))}
    return tensors | {name: optional[name] for name in extras}


@settings(max_examples=40)
@given(
    length=st.sampled_from([1, 2, 3, 17, 34, 70]),
    groups=st.integers(1, 2),
    r=st.sampled_from([1, 16, 21, 300]),
    chunks=st.sampled_from([1, 7, 16, 67, 150]),
    top_k=st.sampled_from([1, 3, 8, 20]),
    extras=st.sets(st.sampled_from(["first", "noise_seeds"])),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_selection_matches_a_sort(length, groups, r, chunks, top_k, extras, dtype):
    tensors = make_selection(length, groups, r, chunks, extras, dtype)
    expected = exact(by_hand, tensors, top_k=top_k)
    for backend in BACKENDS:
        actual = results(select_chunks, tensors, top_k=top_k, backend=backend)
        assert_agree(actual, expected, 1e-5 if dtype == torch.float32 else 2e-2)
        assert_agree(actual, {"output 1": expected["output 1"]})


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layout_changes_no_selection(layout):
    tensors = make_selection(extras=["first", "noise_seeds"])
    assert_identical(*(results(select_chunks, tensors, how, top_k=3, backend="cpu") for how in (layout, "contiguous")))


@pytest.mark.parametrize("backend", BACKENDS)
def test_ties_go_to_the_recent_and_a_nan_shows_only_where_it_is_visible(backend):
    query, landmarks = torch.ones(1, 3, 1, 4), torch.ones(1, 9, 1, 4)
    landmarks[0, 5] = math.nan
    indices, scores = select_chunks(query, landmarks, 2, torch.tensor([1, 5, 9]), backend=backend)
    assert indices.flatten().tolist() == [0, -1, 4, 3, 8, 5]
    assert scores.flatten().nan_to_num(-1).tolist() == [2, 0, 2, 2, 2, -1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_gumbel_noise_samples_the_softmax_of_the_scores(backend):
    count, logits = 40_000, torch.tensor([0.0, 1, -1, 2, 0.5])
    indices, scores = select_chunks(
        torch.ones(1, count, 1, 1),
        logits.view(1, 5, 1, 1),
        1,
        torch.full((count,), 5),
        noise_seeds=torch.arange(count).view(1, count, 1),
        backend=backend,
    )
    assert (indices.flatten().bincount() / count - logits.softmax(0)).abs().max() < 0.01
    assert torch.equal(scores, logits[indices])


def test_selection_with_no_chunks_stays_in_the_graph():
    tensors = make_selection()
    found = results(select_chunks, tensors | {"landmarks": tensors["landmarks"][:, :0]}, top_k=2)
    assert (found.pop("output 0") == -1).all() and all(not tensor.any() for tensor in found.values())


@pytest.mark.parametrize("window", [None, 4, 5, 11])
def test_visible_chunks_follow_the_causal_rule(window):
    expected = [sum(c * 4 <= t - (window or 4) for c in range(10)) for t in range(30)]
    assert visible_chunks(torch.arange(30), 4, window).tolist() == expected


def test_chunk_weights():
    indices = torch.tensor([[4, 2, 1], [4, 2, -1], [-1, -1, -1], [4, 2, 1]])
    scores = torch.tensor([[1.0, 0, -1], [1, 0, 0], [0, 0, 0], [-1e4, 1e4, 1e4]], requires_grad=True)
    stick = chunk_weights(Selection(indices, scores))
    soft = chunk_weights(Selection(indices, scores), softmax=True, slot_decay=torch.tensor(1.0))
    expected_stick = [[0.7311, 0.1345, 0.0362], [0.7311, 0.1345, 0], [0, 0, 0], [0, 1, 0]]
    expected_soft = [[1 / 3] * 3, [0.5, 0.5, 0], [0, 0, 0], [0, 0.2689, 0.7311]]
    torch.testing.assert_close(stick, torch.tensor(expected_stick), atol=1e-4, rtol=0)
    torch.testing.assert_close(soft, torch.tensor(expected_soft), atol=1e-4, rtol=0)
    assert torch.autograd.grad((stick + soft)[:, 1].sum(), scores)[0].isfinite().all()


# Both


def retrieve(query, landmarks, q, k, v, backend=None):
    selection = select_chunks(
        query, landmarks, 4, visible_chunks(torch.arange(q.shape[1]), k.shape[2]), backend=backend
    )
    return hsa(q, k, v, selection.indices, chunk_weights(selection), backend=backend)


def make_both(length, size):
    attention, selection = make(2, length, 1, 1, 32, length // size, size), make_selection(length, 1, 4, length // size)
    return {name: attention[name] for name in "qkv"} | {name: selection[name] for name in ("query", "landmarks")}


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def test_even_the_reference_holds_neither_all_scores_nor_all_gathered_keys(monkeypatch):
    monkeypatch.setattr(reference, "BLOCK_ELEMENTS", 1 << 14)
    tensors, kept = make_both(512, 4), []
    record = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with LargestTensor() as largest, record:
        actual = results(retrieve, tensors, backend="reference")
    all_scores, all_keys = 2 * 512 * 128, 2 * 512 * 4 * 4 * 32
    assert largest.elements <= min(all_scores, all_keys) / 4
    assert sum(x.numel() for x in kept) < all_keys / 2
    assert_agree(results(retrieve, tensors, backend="cpu"), actual)


def test_opcheck_and_compile():
    tensors = make_both(12, 3)
    query, landmarks, q, k, v = (tensors[name].clone().requires_grad_() for name in ("query", "landmarks", *"qkv"))
    visible = visible_chunks(torch.arange(12), 3).int().repeat(2, 1)
    torch.library.opcheck(select.KERNEL.forward_op, ("cpu", query, landmarks, 0 * visible, visible, None, 2, 0.5, True))
    indices, scores = select_chunks(query, landmarks, 2, visible)
    weights = scores.detach().requires_grad_()
    torch.library.opcheck(op.KERNEL.forward_op, ("cpu", q, k, v, weights, indices, True, 0.5, True))
    compiled = torch.compile(retrieve, backend="aot_eager", fullgraph=True)
    assert_agree(results(compiled, tensors), exact(retrieve, tensors, backend="reference"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": torch.full((2, 21, 2, 3), 5)}, ValueError, "indices holds 5, but k and v have only 5 chunks"),
        ({"indices": torch.full((2, 21, 2, 3), 2**32)}, ValueError, "only 5 chunks"),
        ({"indices": torch.zeros(2, 21, 2, 3)}, TypeError, "indices must be int32 or int64"),
        ({"weights": torch.zeros(2, 21, 2, 4)}, ValueError, "weights must have shape"),
        ({"q": torch.zeros(2, 21, 3, 12)}, ValueError, "2 groups .* the 3 heads"),
        ({"v": torch.zeros(2, 4, 6, 2, 12)}, ValueError, "v must have shape"),
        ({"k": torch.zeros(2, 30, 2, 12)}, ValueError, r"k must have shape \(batch, chunks"),
    ],
)
def test_bad_attention_arguments_are_named(backend, change, error, message):
    with pytest.raises(error, match=message):
        hsa(**make() | change, backend=backend)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"top_k": 0}, ValueError, "top_k"),
        ({"visible": torch.zeros(39, dtype=torch.long)}, ValueError, r"visible must have shape \(40,\)"),
        ({"first": torch.zeros(40)}, TypeError, "first must be int32 or int64"),
        ({"landmarks": torch.zeros(2, 11, 2, 21)}, ValueError, "landmarks must have shape"),
    ],
)
def test_bad_selection_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        select_chunks(**make_selection() | {"top_k": 2} | change)


def test_a_window_that_would_leak_is_refused():
    with pytest.raises(ValueError, match="window of 3 is below the chunk size of 4"):
        visible_chunks(torch.arange(9), 4, window=3)
