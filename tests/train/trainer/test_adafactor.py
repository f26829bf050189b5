"""Adafactor against a published vector and against transformers' implementation. Shards are tested in training."""

import pytest
import torch

from longzoo.train.trainer.adafactor import Adafactor, relative_rate


def test_two_updates_of_a_known_matrix():
    weight = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    optimizer = Adafactor([weight])
    for gradient, expected in [
        ([0.1, -0.2, 0.3, 0.4], [0.97876626, 2.02995892, 2.97147788, 3.97308503]),
        ([-0.5, 0.1, 0.2, 0.2], [1.01973343, 2.01880776, 2.95406872, 3.94949111]),
    ]:
        weight.grad = torch.tensor(gradient).view(2, 2)
        optimizer.step()
        assert weight.flatten().tolist() == pytest.approx(expected, abs=1e-6)  # the decay alone is 2e-5 or more


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta1": 0.9, "clip_threshold": 0.5},
        {"warmup_init": True, "scale_parameter": False},
        {"lr": 0.1, "relative_step": False, "weight_decay": 0.3, "decay_rate": -0.5},
        {"lr": 0.01, "relative_step": False, "scale_parameter": False},
    ],
)
def test_options_match_transformers(options):
    from transformers.optimization import Adafactor as Theirs

    torch.manual_seed(0)
    first = [torch.randn(shape) * 0.01 for shape in [(5, 7), (6,), (2, 3, 4), ()]] + [torch.zeros(3)]
    ours, theirs = ([weight.clone().requires_grad_() for weight in first] for _ in range(2))
    optimizers = Adafactor(ours, dynamic_weight_decay=False, **options), Theirs(theirs, **options)
    for step in range(8):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one) * (1 + step % 3)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for start, one, other in zip(first, ours, theirs, strict=True):
        torch.testing.assert_close(one - start, other - start, rtol=1e-4, atol=1e-8)


def test_rows_without_gradient_stay_put():
    weight = torch.full((3, 2), 0.02, requires_grad=True)
    optimizer = Adafactor([weight])
    for gradient in (torch.zeros(3, 2), torch.tensor([[1e9, 0.0], [0.0, 0.0], [0.0, 0.0]])):
        weight.grad = gradient
        optimizer.step()
    assert weight[0, 0] < 0.02
    assert torch.equal(weight.flatten()[1:], torch.full((5,), 0.02))


def test_the_rate_is_flat_and_then_falls():
    assert [relative_rate(step) for step in (1, 10_000, 40_000)] == [0.01, 0.01, 0.005]


@pytest.mark.parametrize(
    ("options", "dtype", "message"),
    [
        ({"lr": 0.1}, torch.float32, "relative_step"),
        ({"relative_step": False}, torch.float32, "give lr"),
        ({"lr": 0.1, "relative_step": False, "warmup_init": True}, torch.float32, "warmup_init"),
        ({"beta1": 1.0}, torch.float32, "beta1"),
        ({}, torch.bfloat16, "float32 weights"),
    ],
)
def test_contradictory_options_are_refused(options, dtype, message):
    with pytest.raises(ValueError, match=message):
        Adafactor([torch.zeros(2, dtype=dtype, requires_grad=True)], **options)
