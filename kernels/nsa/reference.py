"""Attention over chosen blocks in plain PyTorch, with a copy of the keys for each token."""

import torch
from torch import Tensor

from ..attention.reference import softmax_of_seen
from ..hsa.reference import gather
from ..runtime import compute_dtype


def block_attention(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    wide, (size, groups) = compute_dtype(q, k), k.shape[2:4]
    keys, values = (gather(store.to(wide).transpose(2, 3), indices).flatten(3, 4) for store in (k, v))
    scores = q.to(wide).unflatten(2, (groups, -1)) @ keys.mT * scale
    shares, lse = softmax_of_seen(scores, torch.repeat_interleave(indices >= 0, size, -1)[:, :, :, None])
    return (shares @ values).flatten(2, 3).to(q.dtype), lse.flatten(2)
