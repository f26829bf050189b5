"""Attention, its cache and rotary positions against the definitions, written out token by token."""

import random

import pytest
import torch

from longzoo.models import attention
from longzoo.models.attention import alibi_slopes, attend
from longzoo.models.cache import append, extend_cache, extend_timeline, keep_recent
from longzoo.models.rotary import rotation


def by_definition(q, k, v, reset, mask, causal, window, slopes):
    """Drop the padding, cut each row into documents and attend inside each one."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    out = torch.zeros_like(q)
    for row in range(len(q)):
        real = mask[row].nonzero()[:, 0]
        for index in real.tensor_split(reset[row, real].nonzero()[:, 0]):
            distance = torch.arange(len(index))[:, None] - torch.arange(len(index))
            scores = q[row, :, index] @ k[row, :, index].mT / q.shape[-1] ** 0.5
            if slopes is not None:
                scores = scores - slopes[:, None, None] * distance.abs()
            if causal:
                scores = scores.masked_fill(distance < 0, -torch.inf)
            if window is not None:
                scores = scores.masked_fill(distance.abs() > window, -torch.inf)
            out[row, :, index] = scores.softmax(-1) @ v[row, :, index]
    return out


def random_case(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    length, kv_heads = pick([1, 7, 37]), pick([1, 2, 4])
    q, k, v = (torch.randn(2, heads, length, 8, requires_grad=True) for heads in (4, kv_heads, kv_heads))
    reset = pick([None, torch.rand(2, length) < 0.1])
    mask = pick([None, (torch.rand(2, length) < 0.7) | (torch.arange(length) == length // 2)])
    return q, k, v, reset, mask, pick([None, 0, 5]), pick([None, alibi_slopes(4)])


def filled(flags, value, q):
    return torch.full((len(q), q.shape[2]), value) if flags is None else flags


@pytest.fixture
def small_blocks(monkeypatch):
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
def test_pieces_through_a_trimmed_cache_equal_one_pass(small_blocks):
    for seed in range(60):
        q, k, v, reset, mask, window, slopes = random_case(seed)
        cache, timeline, pieces = None, None, []
        for index in torch.arange(q.shape[2]).tensor_split([3, 3, 4, 20, 21]):
            flags = {name: x[:, index] for name, x in (("reset", reset), ("mask", mask)) if x is not None}
            timeline = extend_timeline(timeline, q[:, 0, index], **flags)
            cache = extend_cache(cache, k[:, :, index], v[:, :, index])
            pieces.append(attend(q[:, :, index], *cache, timeline, window=window, slopes=slopes))
            if window is not None:
                cache, timeline = keep_recent(cache, timeline, window)
                assert cache.keys.shape[2] <= window
        real = filled(mask, True, q)
        expected = by_definition(q, k, v, filled(reset, False, q), real, True, window, slopes)
        torch.testing.assert_close(torch.cat(pieces, 2) * real[:, None, :, None], expected)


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
    turned = rotation(positions, 8, 500.0, adjacent=adjacent, precise=precise).apply(x)
    torch.testing.assert_close(torch.complex(turned[..., first], turned[..., second]), expected.cfloat())
