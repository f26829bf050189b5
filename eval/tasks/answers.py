"""Whether a model gives the answers of examples, under teacher forcing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...models.base import LanguageModel
from ...models.errors import ModelError
from ...models.generation import prefill
from .haystack import Example


class Marks(NamedTuple):
    """Sums over examples."""

    exact: float  # every scored token is the likeliest, so greedy decoding would give the whole answer
    last: float  # the last one is, given the others
    loss: float  # nats per scored token


class Graded(NamedTuple):
    """For each answer token."""

    right: Tensor
    nats: Tensor


def grade_logits(model: LanguageModel, logits: Tensor, answers: Tensor) -> Graded:
    """On the host, for (tokens, vocabulary) and (tokens,). An answer is right if greedy decoding would give it."""
    logits, reserved = logits.float().cpu(), torch.tensor(list(model.reserved_ids), dtype=torch.int64)
    likeliest = logits.index_fill(1, reserved, -torch.inf).argmax(1)
    return Graded((likeliest == answers) & logits.isfinite().all(1), cross_entropy(logits, answers, reduction="none"))


@torch.no_grad()
def mark_answers(model: LanguageModel, examples: Sequence[Example], slice_length: int, tail: int = 0) -> list[Marks]:
    """Examples are equally long. Logits are computed for their answers only, or for the last `tail` tokens if more."""
    ids = torch.from_numpy(np.stack([example.ids for example in examples]))
    split = max(1, min(ids.shape[1] - tail, *(example.scored.start for example in examples)))
    first, state = prefill(model, ids[:, :split], slice_length)
    logits = first[:, None]
    if split < ids.shape[1] - 1:
        logits = torch.cat((logits, model(ids[:, split:-1].to(first.device), state).logits), 1)
    marks = []
    for row, example in enumerate(examples):
        predicted = logits[row, example.scored.start - split : example.scored.stop - split]
        right, nats = grade_logits(model, predicted, ids[row, example.scored])
        marks.append(Marks(float(right.all()), float(right[-1]), float(nats.mean())))
    return marks


def check_reads(model: LanguageModel, length: int) -> None:
    """Refuse a model that cannot answer at the end of `length` tokens."""
    if not model.causal:
        raise ModelError(f"retrieval is measured on causal models, and {model.family} is not one")
    if model.max_length is not None and length - 1 > model.max_length:
        raise ModelError(f"this model reads at most {model.max_length:,} tokens, but {length:,} were asked for")
