"""Attention, its cache and rotary positions against the definitions, written out token by token."""

import random

import pytest
import torch
from attention_cases import by_definition, filled, random_case

from longzoo.models.layers import Attention, AttentionConfig, Context
from longzoo.models.layers import attend as attention
from longzoo.models.layers.attend import alibi_slopes, attend
from longzoo.models.layers.cache import append, extend_timeline
from longzoo.models.layers.rope import Rope


@pytest.fixture(params=["kernel", "blocks"])
def small_blocks(monkeypatch, request):
    """Short rows take the routes of long ones: the native kernel, or SDPA on several blocks of queries."""
    monkeypatch.setattr(attention, "FEW_QUERIES", 1 if request.param == "kernel" else 1000)
    monkeypatch.setattr(attention, "MAX_BLOCK", 8)
    monkeypatch.setattr(attention, "MIN_BLOCK", 8)


@pytest.mark.parametrize("causal", [True, False])
def test_values_and_gradients_follow_the_definition(causal, small_blocks):
    for seed in range(60):
        q, k, v, reset, mask, window, slopes = random_case(seed)
        real = filled(mask, True, q)
        timeline = extend_timeline(None, q[:, 0], reset=reset, mask=mask)
        ours = attend(q, k, v, timeline, causal=causal, window=window, slopes=slopes) * real[:, None, :, None]
        expected = by_definition(q, k, v, filled(reset, False, q), real, causal, window, slopes)
        torch.testing.assert_close(ours, expected)
        grad = torch.randn_like(ours)
        torch.testing.assert_close(*(torch.autograd.grad(out, (q, k, v), grad) for out in (ours, expected)))


@torch.no_grad()
def test_the_layer_in_pieces_follows_the_definition(small_blocks):
    for seed in range(60):
        q, k, _, reset, mask, reach, slopes = random_case(seed)
        window, positions = None if reach is None else reach + 1, "none" if slopes is None else "alibi"
        layer = Attention(AttentionConfig(32, 4, k.shape[1], 8, positions, window=window, gate=True))
        x, real = torch.randn(2, q.shape[2], 32), filled(mask, True, q)
        state, pieces = layer.zero_state(2, "cpu"), []
        for index in filter(len, torch.arange(q.shape[2]).tensor_split([3, 4, 20, 21])):
            flags = (None if flag is None else flag[:, index] for flag in (reset, mask))
            y, state = layer(x[:, index], state, Context(*flags, fresh=not pieces and seed % 2 == 0))
            pieces.append(y)
            assert window is None or state.keys.shape[2] == window - 1
        q, k, v = (
            part(x).unflatten(-1, (-1, 8)).transpose(1, 2) for part in (layer.q_proj, layer.k_proj, layer.v_proj)
        )
        heads = by_definition(q, k, v, filled(reset, False, q), real, True, reach, slopes)
        expected = layer.o_proj(heads.transpose(1, 2).flatten(2) * layer.g_proj(x).sigmoid())
        torch.testing.assert_close(torch.cat(pieces, 1) * real[..., None], expected)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("head_dim", "gain"), [(5, 1), (64, 1), (136, 1), (32, 30)])
@pytest.mark.parametrize("seed", range(4))
def test_the_native_kernel_over_many_tiles(seed, head_dim, gain, threads):
    """With a large `gain` the running maximum jumps from one run of keys to the next."""
    torch.manual_seed(seed)
    q, k, v = (torch.randn(2, heads, 300, head_dim) for heads in (4, 2, 2))
    reset, mask = torch.rand(2, 300) < (0.01 if seed else 0), torch.rand(2, 300) < (0.8 if seed == 3 else 1)
    causal, window, slopes = seed != 1, 70 if seed > 1 else None, alibi_slopes(4) if seed == 2 else None
    timeline = extend_timeline(None, q[:, 0], reset=reset, mask=mask) if seed else None
    inputs, grad, usual = [x.requires_grad_() for x in (q * gain, k, v)], torch.randn_like(q), torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        ours = attend(*inputs, timeline, causal=causal, window=window, slopes=slopes) * mask[:, None, :, None]
        found = ours, *torch.autograd.grad(ours, inputs, grad)
    finally:
        torch.set_num_threads(usual)
    expected = by_definition(*(x.double() for x in inputs), reset, mask, causal, window, slopes)
    for actual, wanted in zip(found, (expected, *torch.autograd.grad(expected, inputs, grad.double())), strict=True):
        assert (actual - wanted).abs().max() < 2e-5 * wanted.abs().max()


@pytest.mark.parametrize(("window", "packed"), [(None, True), (64, False)])
def test_a_million_tokens_cost_only_their_documents_or_their_windows(window, packed):
    """All pairs of them would take hours."""
    x, reset = torch.randn(1, 1, 2**20, 4), torch.arange(2**20)[None] % 128 == 0
    y = attend(x, x, x, extend_timeline(None, x[:, 0], reset=reset) if packed else None, window=window)
    last = x[:, :, -128:]
    torch.testing.assert_close(y[:, :, -64:], attend(last, last, last, window=window)[:, :, -64:])


def test_backward_keeps_no_bias():
    q, k, v = (torch.randn(1, 2, 1024, 4, requires_grad=True) for _ in range(3))
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        attend(q, k, v, slopes=alibi_slopes(2)).sum().backward()
    assert sum(saved.values()) <= 5 * q.nbytes  # one block's bias alone would be 64 times q


def test_alibi_stays_exact_far_into_a_bfloat16_sequence():
    """Scores are all bias, and value j is one-hot for the last 16 keys, so the output is their weights."""
    keys, slopes = 4096, alibi_slopes(12)
    v = torch.cat((torch.zeros(keys - 16, 16), torch.eye(16)))[None, None]
    with torch.autocast("cpu", torch.bfloat16):
        weights = attend(torch.zeros(1, 12, 1, 16), torch.zeros_like(v), v, slopes=slopes)
    expected = (-slopes[:, None] * torch.arange(keys).flip(0)).softmax(-1)[:, -16:]
    torch.testing.assert_close(weights[0, :, 0].float(), expected, rtol=2**-7, atol=0)


def test_any_tree_of_appends_equals_concatenation():
    choose = random.Random(0)
    versions = [(torch.zeros(2, 0), torch.zeros(2, 0))]
    for _ in range(300):
        ours, expected = choose.choice(versions[-3:])
        new = torch.randn(2, choose.randrange(4))
        with torch.inference_mode(choose.random() < 0.3):
            versions.append((append(ours, new, 1), torch.cat((expected, new), 1)))
    assert all(torch.equal(ours, expected) for ours, expected in versions)


def test_appending_copies_each_element_a_bounded_number_of_times():
    past, copied = torch.zeros(1), 0
    for _ in range(3000):
        joined = append(past, torch.ones(1), 0)
        copied += len(past) * (joined.data_ptr() != past.data_ptr())
        past = joined
    assert copied < 3 * 3000


def test_appending_does_not_disturb_a_pending_backward():
    past, weight = append(torch.ones(2), torch.ones(1), 0), torch.ones(3, requires_grad=True)
    loss = (past * weight).sum()
    append(past, torch.zeros(1), 0)
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize(("start", "precise"), [(0, False), (50_000_000, True)])
def test_rotation_is_multiplication_by_a_unit_complex_number(adjacent, start, precise):
    x, positions = torch.randn(2, 3, 9, 8), torch.arange(start, start + 9)
    first, second = (slice(0, 8, 2), slice(1, 8, 2)) if adjacent else (slice(0, 4), slice(4, 8))
    angles = positions[:, None] * 500.0 ** -(torch.arange(4).double() / 4)
    expected = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    turned = Rope(500.0, adjacent=adjacent, precise=precise).at(positions, 8).apply(x)
    torch.testing.assert_close(torch.complex(turned[..., first], turned[..., second]), expected.cfloat())
