"""Sampling, infilling and the likelihood bound: the two uses of a trained denoiser."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..base import LanguageModel, device_of
from ..errors import ModelError
from ..generation import LogitFilter, Prompts, Tokens, as_ids, draw
from .process import Diffusion

MAX_LENGTH = 65_536  # every step attends over the whole sample

Predictor = Callable[[Tensor, Tensor], Tensor]  # (noisy symbols, t) -> a distribution of the clean symbols


class Template(NamedTuple):
    """A sample to make: `gap` unknown symbols between two known runs."""

    prefix: Tokens
    gap: int
    suffix: Tokens = ()

    @property
    def length(self) -> int:
        return len(self.prefix) + self.gap + len(self.suffix)


def reverse_chain(
    process: Diffusion,
    probabilities: Predictor,
    clean: Tensor,
    known: Tensor,
    uniform: Callable[[], Tensor],
    steps: int | None = None,
) -> Iterator[tuple[int, Tensor]]:
    """Yield (t, x_t) from T down to 0, holding to `clean` where `known`. `uniform()` is (batch, length) float64."""
    times = process.grid(steps).to(clean.device)[:, None].expand(-1, len(clean))

    def with_known(noisy: Tensor, t: Tensor) -> Tensor:
        # The uniform chain never saw clean symbols at a late time, so it gets them as noisy as the rest.
        return torch.where(known, clean if process.absorbing else process.corrupt(clean, t, uniform()), noisy)

    noisy = with_known(draw(process.prior().to(clean.device), uniform()), times[-1])
    yield process.timesteps, noisy
    for k in range(len(times) - 1, 0, -1):
        s, t = times[k - 1], times[k]
        noisy = with_known(draw(process.reverse(probabilities(noisy, t), noisy, s, t), uniform()), s)
        yield int(s[0]), noisy


@torch.no_grad()
def denoise(
    model: LanguageModel,
    templates: Sequence[Template],
    generators: Sequence[np.random.Generator],
    steps: int | None = None,
    ids_filter: LogitFilter | None = None,
) -> Iterator[tuple[int, list[list[int]]]]:
    """Yield (t, every row's symbols) from pure noise to the finished samples, one network call apart."""
    device = device_of(model)
    lengths = [template.length for template in templates]
    if max(lengths) > MAX_LENGTH:
        raise ModelError(f"a sample of {max(lengths):,} symbols is past the diffusion sampler's {MAX_LENGTH:,}")
    clean = torch.zeros(len(templates), max(lengths), dtype=torch.int64)
    known = torch.ones_like(clean, dtype=torch.bool)
    for row, (prefix, gap, suffix) in enumerate(templates):
        clean[row, : lengths[row]] = torch.cat([as_ids(prefix), clean.new_zeros(gap), as_ids(suffix)])
        known[row, len(prefix) : len(prefix) + gap] = False
    if clean.min() < 0 or clean.max() >= model.vocab_size:
        raise ModelError(f"a prompt has an id outside the model's {model.vocab_size} symbols")
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device) if len(set(lengths)) > 1 else None
    to_probabilities = ids_filter or LogitFilter(model)

    def probabilities(noisy: Tensor, t: Tensor) -> Tensor:
        return to_probabilities(model(noisy, t=t, mask=mask).logits)

    def uniform() -> Tensor:
        return row_uniforms(generators, lengths, max(lengths)).to(device)

    process = cast(Diffusion, model.process)
    for t, noisy in reverse_chain(process, probabilities, clean.to(device), known.to(device), uniform, steps):
        yield t, [row[:length] for row, length in zip(noisy.tolist(), lengths, strict=True)]


def continue_prompts(
    model: LanguageModel,
    prompts: Prompts,
    count: int,
    ids_filter: LogitFilter,
    generators: Sequence[np.random.Generator],
    steps: int | None,
) -> Iterator[list[int]]:
    """The `count` symbols after each prompt, a position at a time."""
    templates = [Template(prompt, count) for prompt in prompts]
    _, rows = deque(denoise(model, templates, generators, steps, ids_filter), maxlen=1)[0]
    return ([row[position] for row in rows] for position in range(-count, 0))


@torch.no_grad()
def estimate_bound(
    process: Diffusion,
    logits: Predictor,
    clean: Tensor,
    lengths: Sequence[int],
    generators: Sequence[np.random.Generator],
    steps: int | None = None,
    draws: int = 4,
) -> Tensor:
    """An unbiased estimate (batch,) of the bound on −ln p(row), for the sampler of `steps` steps.

    Each row averages `draws` terms, one from each equal part of the grid, and is independent of the other rows.
    """
    times = process.grid(steps).to(clean.device)
    terms = len(times) - 1
    real = torch.arange(clean.shape[1], device=clean.device) < clean.new_tensor(lengths)[:, None]
    total = torch.zeros(len(clean), dtype=torch.float64, device=clean.device)
    for stratum in range(draws):
        k = [min(int((stratum + generator.random()) / draws * terms), terms - 1) for generator in generators]
        s, t = times[k], times[1:][k]
        noisy = process.corrupt(clean, t, row_uniforms(generators, lengths, clean.shape[1]).to(clean.device))
        total += process.step_term(logits(noisy, t), clean, noisy, s, t).masked_fill(~real, 0.0).sum(1)
    return process.prior_term() * real.sum(1).double() + terms * total / draws


def row_uniforms(generators: Sequence[np.random.Generator], lengths: Sequence[int], width: int) -> Tensor:
    """(rows, width) float64. Padding takes nothing from a row's generator, so batching cannot change its noise."""
    uniform = np.zeros((len(generators), width))
    for row, generator, length in zip(uniform, generators, lengths, strict=True):
        generator.random(out=row[:length])
    return torch.from_numpy(uniform)
