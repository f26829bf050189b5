"""The diffusion process of D3PM (Austin et al. 2021) in closed form. It knows nothing of the network.

One step keeps a symbol with probability 1 − β_t and otherwise draws from π, which is uniform or all on a mask symbol.
Hence q(x_t = j | x_0 = i) = ᾱ_t·[i = j] + (1 − ᾱ_t)·π_j, and no transition matrix is ever built.

Symbols are (batch, length), times `s` < `t` are (batch,), and logits of the clean symbol are (batch, length, symbols).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ...kernels.runtime import widened
from ..errors import ModelError

Chain = Literal["uniform", "absorbing"]
Schedule = Literal["cosine", "linear"]
ReverseForm = Literal["mixture", "joint"]
Objective = Literal["ce", "vb", "hybrid", "original"]


class Losses(NamedTuple):
    """Nats per position (batch, length), for one time per row."""

    objective: Tensor
    cross_entropy: Tensor
    bound: Tensor  # an unbiased estimate of the whole bound, not one step's term


@dataclass(frozen=True)
class Diffusion:
    symbols: int = 256
    timesteps: int = 1000
    chain: Chain = "uniform"
    schedule: Schedule = "cosine"
    reverse_form: ReverseForm = "mixture"

    def __post_init__(self) -> None:
        for name, choices in [("chain", Chain), ("schedule", Schedule), ("reverse_form", ReverseForm)]:
            if getattr(self, name) not in get_args(choices):
                raise ModelError(f"{name} must be {' or '.join(get_args(choices))}, not {getattr(self, name)!r}")
        if self.symbols < 2:
            raise ModelError(f"diffusion needs at least 2 symbols, not {self.symbols}")
        if not 1 <= self.timesteps <= 1_000_000:
            raise ModelError(f"timesteps must be from 1 to 1,000,000, not {self.timesteps}")

    @property
    def absorbing(self) -> bool:
        return self.chain == "absorbing"

    @property
    def mask_id(self) -> int:
        return self.symbols

    @property
    def states(self) -> int:
        """The number of values that a noisy symbol can take."""
        return self.symbols + self.absorbing

    @cached_property
    def alpha_bar(self) -> Tensor:
        """ᾱ_0 ... ᾱ_T in float64: the probability that no step so far has redrawn a symbol."""
        progress = torch.arange(self.timesteps + 1, dtype=torch.float64, device="cpu") / self.timesteps
        if self.schedule == "linear":
            return 1 - progress
        curve = torch.cos(math.pi / 2 * (progress + 0.008) / 1.008)
        kept = (curve[1:] / curve[:-1]).clamp(min=0.001)
        return torch.cat([kept.new_ones(1), kept.cumprod(0)])

    def grid(self, steps: int | None = None) -> Tensor:
        """Evenly spaced times 0 = τ_0 < ... < τ_steps = T."""
        steps = self.timesteps if steps is None else steps
        if not 1 <= steps <= self.timesteps:
            raise ModelError(f"steps must be from 1 to the model's {self.timesteps} timesteps, not {steps}")
        return (torch.arange(steps + 1, dtype=torch.float64) * self.timesteps / steps).round().long()

    def corrupt(self, clean: Tensor, t: Tensor, uniform: Tensor) -> Tensor:
        """Draw from q(x_t | x_0), spending one float64 of `uniform` in [0, 1) per position."""
        alpha = self._alpha(t)
        if self.absorbing:
            return clean.masked_fill(uniform >= alpha, self.mask_id)
        # Given that it exceeds ᾱ, the number is uniform again and picks the new symbol.
        redrawn = ((uniform - alpha) / (1 - alpha).clamp(min=1e-300)).clamp(min=0) * self.symbols
        return torch.where(uniform < alpha, clean, redrawn.long().clamp(max=self.symbols - 1))

    def prior(self) -> Tensor:
        """p(x_T), (states,). An all-mask prior would make the bound infinite unless ᾱ_T = 0."""
        unmasked = float(self.alpha_bar[-1]) if self.absorbing else 1.0
        prior = torch.full((self.states,), unmasked / self.symbols, dtype=torch.float64)
        prior[self.symbols :] = 1 - unmasked
        return prior

    def prior_term(self) -> float:
        """KL(q(x_T | x_0) ‖ p(x_T)) per position, which is the same for every x_0."""
        alpha, others = float(self.alpha_bar[-1]), self.symbols - 1
        if self.absorbing:
            return alpha * math.log(self.symbols)
        spread = (1 - alpha) / self.symbols
        return (alpha + spread) * math.log1p(others * alpha) + others * spread * math.log1p(-alpha)

    def reverse(self, predicted: Tensor, noisy: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """p(x_s | x_t), (batch, length, states), from the predicted probabilities of x_0.

        A one-hot prediction gives the true posterior q(x_s | x_t, x_0).
        """
        alpha_s, alpha_t = self._alpha(s)[..., None], self._alpha(t)[..., None]
        predicted = predicted.double()
        same = torch.arange(self.states, device=noisy.device) == noisy[..., None]
        if self.absorbing:
            stays = ((1 - alpha_s) / (1 - alpha_t)).expand(*noisy.shape, 1)
            unmasking = torch.cat([(1 - stays) * predicted, stays], -1)
            return torch.where(noisy[..., None] == self.mask_id, unmasking, same.double())
        weights = predicted
        if self.reverse_form == "mixture":  # the prediction has already seen x_t: take that evidence out again
            weights = predicted / (alpha_t * same + (1 - alpha_t) / self.symbols)
            weights = weights / weights.sum(-1, keepdim=True)
        kept = alpha_t / alpha_s
        joint = (kept * same + (1 - kept) / self.symbols) * (alpha_s * weights + (1 - alpha_s) / self.symbols)
        return torch.where(s[:, None, None] == 0, predicted, joint / joint.sum(-1, keepdim=True))

    def step_term(self, logits: Tensor, clean: Tensor, noisy: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """KL(q(x_s | x_t, x_0) ‖ p(x_s | x_t)) per position, in float64. At s = 0 it is the reconstruction term."""
        logits = widened(logits)
        return self._step_term(logits, _cross_entropy(logits, clean), clean, noisy, s, t)

    def losses(
        self, logits: Tensor, clean: Tensor, noisy: Tensor, t: Tensor, objective: Objective = "ce", weight: float = 0.0
    ) -> Losses:
        """The training losses, for t uniform on 1 ... T.

        `hybrid` is the paper's bound + weight·CE. `original` is CE + weight·(one step's KL).
        """
        if objective not in get_args(Objective):
            raise ModelError(f"the loss must be one of {', '.join(get_args(Objective))}, not {objective!r}")
        logits = widened(logits)
        cross_entropy = _cross_entropy(logits, clean)
        with torch.set_grad_enabled(torch.is_grad_enabled() and objective != "ce"):
            step = self._step_term(logits, cross_entropy, clean, noisy, t - 1, t).to(logits.dtype)
            bound = self.prior_term() + self.timesteps * step
        if objective == "hybrid":
            return Losses(bound + weight * cross_entropy, cross_entropy, bound)
        if objective == "original":
            return Losses(cross_entropy + weight * step, cross_entropy, bound)
        return Losses(bound if objective == "vb" else cross_entropy, cross_entropy, bound)

    def _alpha(self, t: Tensor) -> Tensor:
        return self.alpha_bar.to(t.device, non_blocking=True)[t][:, None]

    def _step_term(
        self, logits: Tensor, cross_entropy: Tensor, clean: Tensor, noisy: Tensor, s: Tensor, t: Tensor
    ) -> Tensor:
        if self.absorbing:
            alpha_s, alpha_t = self._alpha(s), self._alpha(t)
            return torch.where(noisy == self.mask_id, (alpha_s - alpha_t) / (1 - alpha_t) * cross_entropy, 0.0)
        # The closed form has no logarithm of zero for s ≥ 1, so the discarded rows cannot poison the gradient.
        divergence = self._uniform_divergence(logits, clean, noisy, s.clamp(min=1), t)
        return torch.where(s[:, None] == 0, cross_entropy, divergence)

    def _uniform_divergence(self, logits: Tensor, clean: Tensor, noisy: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Both sides are R(k) = (r·[k = x_t] + (1 − r)/N)·(ᾱ_s·w_k + floor_s) / (ᾱ_t·w[x_t] + floor_t).

        In the true one w is one-hot, so it takes one value away from x_0 and x_t and a single sum over the symbols
        is enough. The rest, where terms of order 1 cancel to order 1/T, is per position and in float64.
        """
        alpha_s, alpha_t = self._alpha(s), self._alpha(t)
        floor_s, floor_t = (1 - alpha_s) / self.symbols, (1 - alpha_t) / self.symbols
        if self.reverse_form == "mixture":
            evidence = torch.log1p(alpha_t / floor_t).to(logits.dtype).expand_as(noisy)
            logits = logits.scatter_add(-1, noisy[..., None], -evidence[..., None])
        weights = logits.softmax(-1)
        at_clean, at_noisy = weights.gather(-1, torch.stack([clean, noisy], -1)).double().unbind(-1)
        unchanged = (clean == noisy).double()

        # ln of (true factor / model's factor), the factor being ᾱ_s·w_k + floor_s: summed over k, at x_0 and at x_t
        odds = alpha_s / floor_s
        summed = torch.log1p(odds) - torch.log1p(odds[..., None].to(weights.dtype) * weights).sum(-1)
        of_clean = torch.log1p(odds) - torch.log1p(odds * at_clean)
        of_noisy = torch.log1p(odds * unchanged) - torch.log1p(odds * at_noisy)

        kept = alpha_t / alpha_s
        true_normaliser = alpha_t * unchanged + floor_t
        redrawn_part = (1 - kept) / self.symbols * (floor_s * summed + alpha_s * of_clean)
        kept_part = kept * (alpha_s * unchanged + floor_s) * of_noisy
        return (redrawn_part + kept_part) / true_normaliser + ((alpha_t * at_noisy + floor_t) / true_normaliser).log()


def _cross_entropy(logits: Tensor, clean: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(-1, clean[..., None])[..., 0]
