"""Attention over spans in plain PyTorch, with every score in memory."""

import torch
from torch import Tensor

from ..runtime import compute_dtype

NOTHING = -1e30  # the score of a key that is not seen


def span_attention(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, ranks: Tensor | None, slopes: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    key, wide = torch.arange(k.shape[1], device=q.device), compute_dtype(q)
    seen = (first[..., None] <= key) & (key < stop[..., None])
    k, v = (x.to(wide).repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bihj", q.to(wide), k) * scale
    if ranks is not None:
        seen = seen & (ranks >= 0)[:, None]
        if slopes is not None:
            scores = scores - slopes[:, None] * (ranks[:, -q.shape[1] :, None] - ranks[:, None]).abs()[:, :, None]
    shares, lse = softmax_of_seen(scores, seen[:, :, None])
    return torch.einsum("bihj,bjhd->bihd", shares, v).to(q.dtype), lse


def softmax_of_seen(scores: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """With the log-sum-exp."""
    scores = scores.masked_fill(~seen, NOTHING)
    return scores.softmax(-1).where(seen, 0), scores.logsumexp(-1)
