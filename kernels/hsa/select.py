"""Which chunks each token attends to, and with what weights.

A backend module (`cpu`, `gpu`) supplies:

    select(query, landmarks, first, visible, seeds, top_k, scale) -> indices, scores
    select_backward(dscores, query, landmarks, indices, scale) -> dquery, dlandmarks

    query            (batch, length, groups, r), float32, bfloat16 or float16, any strides
    landmarks        (batch, chunks, groups, r), in the dtype of query, any strides
    first, visible   (batch, length) int32, contiguous, within [0, chunks]: a token may use first ≤ chunk < visible
    seeds            (batch, length, groups) int32, contiguous, or None: chunks are ranked by their score plus
                     `reference.gumbel_noise(seed, chunk)`. A tie goes to the later chunk, and NaN ranks highest
    indices          (batch, length, groups, top_k) int32, descending, then −1 in the unused slots
    scores, dscores  the same shape, float32, contiguous: scale · query · landmark without noise, 0 where unused

No size is 0. Results are new and contiguous; a gradient has its input's shape and dtype.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference


class Selection(NamedTuple):
    """Both are (batch, length, groups, top_k), with the most recent chunk first."""

    indices: Tensor  # int32; −1 in unused slots, which come last
    scores: Tensor  # float32, differentiable; 0 in unused slots


def visible_chunks(positions: Tensor, chunk_size: int, window: int | None = None) -> Tensor:
    """How many chunks the tokens at `positions` (from 0) may use: those that start at least `window` tokens back.

    The default window, one chunk, allows exactly the chunks that ended before the token.
    """
    window = chunk_size if window is None else window
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    if window < chunk_size:
        raise ValueError(f"a window of {window} is below the chunk size of {chunk_size}, so tokens would see the future")
    return ((positions + (chunk_size - window)) // chunk_size).clamp(min=0)


def select_chunks(
    query: Tensor,
    landmarks: Tensor,
    top_k: int,
    visible: Tensor,
    *,
    first: Tensor | None = None,
    scale: float | None = None,
    noise_seeds: Tensor | None = None,
    backend: str | None = None,
) -> Selection:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    first = torch.zeros_like(visible) if first is None else first
    first, visible = (bound.expand(query.shape[:2]) for bound in (first, visible))
    with torch.autocast(query.device.type, enabled=False):
        indices = reference.top_chunks(query, landmarks, first, visible, noise_seeds, top_k, scale)
        return Selection(indices, reference.chosen_scores(query, landmarks, indices, scale))


def chunk_weights(selection: Selection, *, softmax: bool = False, slot_decay: Tensor | None = None) -> Tensor:
    """The weights of the selected chunks, 0 in unused slots.

    By default they break a stick: each chunk, most recent first, takes the share sigmoid(score) of what is left.
    With `softmax` they are the softmax of the scores, after adding the scalar `slot_decay` times the slot's number.
    """
    indices, scores = selection
    unused = indices < 0
    if not softmax:
        if slot_decay is not None:
            raise ValueError("slot_decay applies only with softmax=True")
        # The same as exp(score − cumsum(softplus(score))), without its cancellation at large scores.
        left = F.pad(F.logsigmoid(-scores[..., :-1]).cumsum(-1), (1, 0))
        return (F.logsigmoid(scores) + left).exp().masked_fill(unused, 0)
    if slot_decay is not None:
        scores = scores + slot_decay * torch.arange(scores.shape[-1], device=scores.device)
    return scores.masked_fill(unused, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(unused, 0)
