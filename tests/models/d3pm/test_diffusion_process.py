"""The closed forms against dense float64 matrices, and against cases small enough to enumerate."""

import itertools
import math

import numpy as np
import pytest
import torch

from longzoo.models.d3pm import Diffusion
from longzoo.models.d3pm.sampling import estimate_bound, reverse_chain
from longzoo.models.errors import ModelError
from longzoo.models.generation import row_generators

PROCESSES = [
    (chain, schedule, form)
    for chain, form in [("uniform", "mixture"), ("uniform", "joint"), ("absorbing", "mixture")]
    for schedule in ("cosine", "linear")
]
DATA = torch.tensor([0.7, 0.2, 0.1], dtype=torch.float64)


class Dense:
    """The paper's matrices, with rows as the "from" state."""

    def __init__(self, process):
        self.process, n, steps = process, process.symbols, process.timesteps
        target = torch.eye(n + 1)[n] if process.absorbing else torch.ones(n)
        target = (target.double() / target.sum()).expand(process.states, -1)
        self.eye = torch.eye(process.states, dtype=torch.float64)

        def curve(t):
            return math.cos(math.pi / 2 * (t / steps + 0.008) / 1.008)

        def beta(t):
            return 1 / (steps - t + 1) if process.schedule == "linear" else min(1 - curve(t) / curve(t - 1), 0.999)

        self.one_step = [(1 - beta(t)) * self.eye + beta(t) * target for t in range(1, steps + 1)]
        self.cumulative = list(itertools.accumulate(self.one_step, torch.matmul, initial=self.eye))

    def between(self, s, t):
        return list(itertools.accumulate(self.one_step[s:t], torch.matmul))[-1]

    def posterior(self, clean, noisy, s, t):
        joint = self.cumulative[s][clean] * self.between(s, t)[:, noisy]
        return joint / joint.sum()

    def reverse(self, predicted, noisy, s, t):
        n = self.process.symbols
        if self.process.absorbing and noisy < n:
            return self.eye[noisy]
        if self.process.reverse_form == "joint" and s > 0:
            joint = (predicted @ self.cumulative[s][:n]) * self.between(s, t)[:, noisy]
            return joint / joint.sum()
        return sum(predicted[clean] * self.posterior(clean, noisy, s, t) for clean in range(n))


def kl(p, q):
    return (torch.xlogy(p, p) - torch.xlogy(p, q)).sum()


def one(value):
    return torch.tensor([value])


def test_cosine_schedule_has_the_originals_values():
    process = Diffusion()
    expected = [0.9999793577, 0.9859476341, 0.7027400589, 0.1552150899, 1.558450162e-3, 1.558450162e-6]
    assert process.alpha_bar[[1, 100, 500, 900, 999, 1000]].tolist() == pytest.approx(expected, rel=1e-9)
    assert process.prior_term() / math.log(2) == pytest.approx(4.467e-10, rel=1e-3)


@pytest.mark.parametrize("kind", PROCESSES)
def test_closed_forms_match_dense_matrices(kind):
    torch.manual_seed(0)
    process = Diffusion(6, 1000, *kind)
    dense = Dense(process)
    assert process.prior_term() == pytest.approx(float(kl(dense.cumulative[-1][2], process.prior())), abs=1e-12)
    for s, t in [(0, 1), (1, 2), (499, 500), (999, 1000), (0, 50), (300, 350), (950, 1000)]:
        for clean, noisy in [(2, 2), (2, process.states - 1)]:
            if dense.cumulative[t][clean, noisy] == 0:
                continue
            logits = 3 * torch.randn(1, 1, 6, dtype=torch.float64)
            where = one([noisy]), one(s), one(t)
            posterior = dense.posterior(clean, noisy, s, t)
            reverse = dense.reverse(logits.softmax(-1)[0, 0], noisy, s, t)
            close = {"rtol": 0, "atol": 1e-12}
            torch.testing.assert_close(process.reverse(torch.eye(6)[None, [clean]], *where)[0, 0], posterior, **close)
            torch.testing.assert_close(process.reverse(logits.softmax(-1), *where)[0, 0], reverse, **close)
            term = process.step_term(logits, one([clean]), *where)
            torch.testing.assert_close(term[0, 0], kl(posterior, reverse), **close)


@pytest.mark.parametrize("kind", PROCESSES)
def test_corruption_has_the_dense_marginals(kind):
    process, points = Diffusion(6, 1000, *kind), 200_000
    dense = Dense(process)
    uniform = (torch.arange(points, dtype=torch.float64)[None] + 0.5) / points
    for t in (0, 1, 400, 1000):
        noisy = process.corrupt(torch.full((1, points), 2), one(t), uniform)
        shares = noisy[0].bincount(minlength=process.states).double() / points
        torch.testing.assert_close(shares, dense.cumulative[t][2], rtol=0, atol=2 / points)


def exact_denoiser(process):
    """The posterior of x_0 for one position of DATA."""

    def posterior(noisy, t):
        alpha = process.alpha_bar[t][:, None, None]
        same = noisy[..., None] == torch.arange(3)
        redrawn = (noisy[..., None] == 3) if process.absorbing else 1 / 3
        joint = DATA * (alpha * same + (1 - alpha) * redrawn) + 1e-300
        return joint / joint.sum(-1, keepdim=True)

    return posterior


def exact_samples_and_bound(process, steps):
    """The sampler's distribution and the bound's mean over DATA in bits, summing over every state."""
    times, states = process.grid(steps), torch.arange(process.states)
    s, t, noisy = times[:-1], times[1:], states.expand(steps, -1)
    predicted = exact_denoiser(process)(noisy, t)
    samples = process.prior()
    for matrix in process.reverse(predicted, noisy, s, t).flip(0):
        samples = samples @ matrix
    marginals = torch.stack(Dense(process).cumulative)[t]
    terms = [
        (marginals[:, clean] * process.step_term(predicted.log(), torch.full_like(noisy, clean), noisy, s, t)).sum()
        for clean in range(3)
    ]
    return samples[:3].tolist(), float(process.prior_term() + DATA @ torch.stack(terms)) / math.log(2)


@pytest.mark.parametrize("steps", [1000, 10])
@pytest.mark.parametrize(("chain", "schedule"), [("uniform", "cosine"), ("absorbing", "linear")])
def test_exact_denoiser_reproduces_the_data_and_its_entropy(chain, schedule, steps):
    samples, bits = exact_samples_and_bound(Diffusion(3, 1000, chain, schedule), steps)
    assert samples == pytest.approx([0.7, 0.2, 0.1], abs=1e-5)
    assert bits == pytest.approx(1.15678, abs=5e-6)


def test_joint_form_is_biased_even_with_an_exact_denoiser():
    samples, bits = exact_samples_and_bound(Diffusion(3, reverse_form="joint"), 1000)
    assert samples == pytest.approx([0.5229, 0.2766, 0.2005], abs=1e-4)
    assert bits == pytest.approx(1.81272, abs=1e-5)


@pytest.mark.parametrize(
    ("chain", "schedule"), [("uniform", "cosine"), ("absorbing", "cosine"), ("absorbing", "linear")]
)
def test_drawn_samples_and_estimated_bound_agree_with_the_exact_ones(chain, schedule):
    torch.manual_seed(0)
    process, shape = Diffusion(3, 1000, chain, schedule), (400, 100)
    posterior, blank = exact_denoiser(process), torch.zeros(shape, dtype=torch.int64)
    chain = list(reverse_chain(process, posterior, blank, blank.bool(), lambda: torch.rand(shape).double(), 10))
    assert [t for t, _ in chain] == list(range(1000, -1, -100))
    assert (chain[-1][1].flatten().bincount() / blank.numel()).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.008)

    clean = torch.tensor([0] * 70 + [1] * 20 + [2] * 10 + [2] * 28).expand(400, -1)  # the last 28 are padding
    nats = estimate_bound(process, lambda x, t: posterior(x, t).log(), clean, [100] * 400, row_generators(0, 400), 10)
    bits = nats / 100 / math.log(2)
    error = float(bits.std()) / 20
    assert error < 0.02 and float(bits.mean()) == pytest.approx(1.15678, abs=3.5 * error)


@pytest.mark.parametrize("kind", PROCESSES)
@pytest.mark.parametrize("steps", [1, 3, 8])
def test_bound_is_never_below_the_enumerated_likelihood(kind, steps):
    process = Diffusion(3, 8, *kind)
    dense, times = Dense(process), process.grid(steps).tolist()
    pairs = torch.cartesian_prod(*[torch.arange(process.states)] * 2)  # every sequence of two symbols
    for seed in range(3):
        torch.manual_seed(seed)
        network = (seed + 0.1) * torch.randn(9, len(pairs), 2, 3, dtype=torch.float64)
        likelihood = process.prior()[pairs].prod(1)
        bounds = torch.full((3, 3), 2 * process.prior_term(), dtype=torch.float64)
        for s, t in reversed(list(itertools.pairwise(times))):
            where = pairs, one(s).expand(len(pairs)), one(t).expand(len(pairs))
            first, second = process.reverse(network[t].softmax(-1), *where).unbind(1)
            likelihood = likelihood @ (first[:, :, None] * second[:, None, :]).flatten(1)
            for clean in itertools.product(range(3), repeat=2):
                chance = dense.cumulative[t][torch.tensor(clean), pairs].prod(1)
                bounds[clean] += chance @ process.step_term(network[t], one(clean).expand_as(pairs), *where).sum(1)
        likelihood = likelihood.view(process.states, -1)[:3, :3]
        assert float(likelihood.sum()) == pytest.approx(1.0)
        assert (bounds >= -likelihood.log() - 1e-12).all()


@pytest.mark.parametrize("kind", PROCESSES)
def test_losses_in_float32_match_float64_even_for_extreme_logits(kind):
    torch.manual_seed(0)
    process, t = Diffusion(256, 1000, *kind), torch.tensor([1, 2, 30, 500, 999, 1000])
    clean = torch.randint(256, (6, 64))
    noisy = process.corrupt(clean, t, torch.rand(6, 64).double())
    logits = torch.randn(6, 64, 256) * torch.tensor([1.0, 100.0]).repeat(32)[:, None]
    results = []
    for leaf in (logits.clone().requires_grad_(), logits.double().requires_grad_()):
        bound = process.losses(leaf, clean, noisy, t, "vb").objective
        results.append((bound.double(), torch.autograd.grad(bound.sum(), leaf)[0].double()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_objectives_weight_the_terms_as_the_paper_and_the_original_do():
    torch.manual_seed(0)
    process, t = Diffusion(6), torch.tensor([1, 700])
    clean, noisy, logits = torch.randint(6, (2, 5)), torch.randint(6, (2, 5)), torch.randn(2, 5, 6).double()
    ce = torch.nn.functional.cross_entropy(logits.transpose(1, 2), clean, reduction="none")
    step = process.step_term(logits, clean, noisy, t - 1, t)
    bound = process.prior_term() + 1000 * step
    for name, expected in {"ce": ce, "vb": bound, "hybrid": bound + 0.3 * ce, "original": ce + 0.3 * step}.items():
        torch.testing.assert_close(tuple(process.losses(logits, clean, noisy, t, name, 0.3)), (expected, ce, bound))


def test_every_grid_is_strictly_increasing_and_others_are_refused():
    process = Diffusion()
    assert all(np.diff(process.grid(steps)).min() >= 1 for steps in range(1, 1001))
    for steps in (0, 1001):
        with pytest.raises(ModelError, match="steps must be from 1 to the model's 1000"):
            process.grid(steps)
