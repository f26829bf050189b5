"""Which chunks each token attends to, and with what weights.

`cpu.py` and `gpu.py` have these two functions:

    select(query, landmarks, first, visible, seeds, top_k, scale) -> indices, scores
    select_backward(dscores, query, landmarks, indices, scale) -> dquery, dlandmarks

    query            (batch, length, groups, r), float32, bfloat16 or float16, any strides
    landmarks        (batch, chunks, groups, r), in the dtype of query, any strides
    first, visible   (batch, length) int32, contiguous, within [0, chunks]: a token may use first ≤ chunk < visible
    seeds            (batch, length, groups) int32, contiguous, or None: chunks are ranked by their score plus
                     `reference.gumbel_noise(seed, chunk)`. A tie goes to the later chunk, and NaN ranks highest
    indices          (batch, length, groups, top_k) int32, descending, then −1 in the unused slots
    scores, dscores  the same shape, float32, contiguous: scale · query · landmark without noise, 0 where unused

No size is 0. Results are new and contiguous; a gradient may be float32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import Kernel, check_floats, check_rank, choose_backend
from ..runtime.backend import implementation
from ..runtime.checks import check_placement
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
        raise ValueError(f"a window of {window} is below the chunk size of {chunk_size}: tokens would see the future")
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
    """Give each token the `top_k` chunks with the highest scale·query·landmark among those that it may use.

    query: (batch, length, groups, r). landmarks: (batch, chunks, groups, r). Each group chooses on its own.
    visible, first: (length) or (batch, length) integers; a token may use chunk c if first <= c < visible.
        See `visible_chunks`. Give padding 0 visible chunks, and packed documents their own first chunk.
    scale: 1/√r by default.
    noise_seeds: (batch, length, groups) integers, of which the low 32 bits count. They seed Gumbel noise, which
        changes the choice and not the scores returned.
    """
    batch, length, groups, r = check_rank("query", query, "batch", "length", "groups", "r")
    chunks = check_rank("landmarks", landmarks, "batch", "chunks", "groups", "r")[1]
    check_floats(query.device, query=(query, query.shape), landmarks=(landmarks, (batch, chunks, groups, r)))
    if not isinstance(top_k, int) or top_k < 1:
        raise ValueError(f"top_k must be an integer of at least 1, not {top_k!r}")

    def bound(name: str, tensor: Tensor) -> Tensor:
        shared = len(check_rank(name, tensor, "...", "length")) == 1
        check_integers(name, tensor, (length,) if shared else (batch, length), query.device)
        return tensor.clamp(0, chunks).int().expand(batch, length).contiguous()

    visible = bound("visible", visible)
    first = torch.zeros_like(visible) if first is None else bound("first", first)
    if noise_seeds is not None:
        check_integers("noise_seeds", noise_seeds, (batch, length, groups), query.device)
        noise_seeds = noise_seeds.int().contiguous()
    scale = max(r, 1) ** -0.5 if scale is None else float(scale)
    backend = choose_backend("hsa", backend, query, landmarks)
    common = torch.promote_types(query.dtype, landmarks.dtype)
    query, landmarks = query.to(common), landmarks.to(common)
    if backend == "reference" or query.numel() == 0 or chunks == 0:
        indices = reference.top_chunks(query, landmarks, first, visible, noise_seeds, top_k, scale)
        return Selection(indices, reference.chosen_scores(query, landmarks, indices, scale))
    scores, indices = KERNEL.results(backend, query, landmarks, first, visible, noise_seeds, top_k, scale)
    return Selection(indices, scores)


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


def check_integers(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    check_placement(name, tensor, shape, device)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")


class _Select(Kernel):
    """The indices count as the tensor saved for backward."""

    def _forward(self, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
        indices, scores = implementation("hsa", backend).select(*arguments[:-1])
        return scores, indices

    def _gradients(self, backend: str, *arguments: Any) -> Any:
        dscores, query, landmarks, *_, scale, indices = arguments
        return implementation("hsa", backend).select_backward(dscores.contiguous(), query, landmarks, indices, scale)


def _fake(backend: str, query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = (*query.shape[:3], rest[-3])
    return query.new_empty(shape, dtype=torch.float32), query.new_empty(shape, dtype=torch.int32)


KERNEL = _Select(
    "select_chunks",
    inputs="Tensor query, Tensor landmarks",
    constants="Tensor first, Tensor visible, Tensor? seeds",
    options="int top_k, float scale",
    outputs=1,
    saved=1,
    fake=_fake,
)
