"""Selection and attention in plain PyTorch. Tokens go in blocks, so that memory stays bounded at any length."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..runtime import compute_dtype
from ..runtime.autocast import without_autocast
from ..runtime.registration import needs_grad

BLOCK_ELEMENTS = 1 << 22  # of a block's largest temporary
WORD = 0xFFFFFFFF


def gumbel_noise(seeds: Tensor, chunks: Tensor) -> Tensor:
    """A standard Gumbel variate for each pair of int64 seed and chunk number, by a 32-bit hash that backends repeat."""
    bits = (seeds + chunks * 0x3C6EF35F) & WORD
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x045D9F3B) & WORD
    uniform = (((bits ^ (bits >> 16)) >> 9).float() + 0.5) / (1 << 23)
    return -(-uniform.log()).log()


@torch.no_grad()
def top_chunks(
    query: Tensor, landmarks: Tensor, first: Tensor, visible: Tensor, seeds: Tensor | None, top_k: int, scale: float
) -> Tensor:
    """The indices of a backend's `select`."""
    batch, length, groups, _ = query.shape
    count = landmarks.shape[1]
    indices = torch.full((batch, length, groups, top_k), -1, dtype=torch.int32, device=query.device)
    wide = compute_dtype(query)
    # Most recent first, so that a stable sort gives a tie to the later chunk.
    chunks, landmarks = torch.arange(count - 1, -1, -1, device=query.device), landmarks.flip(1).to(wide)
    block = max(1, BLOCK_ELEMENTS // max(1, batch * groups * count))
    for start in range(0, length, block):
        rows = slice(start, start + block)
        with without_autocast(query.device):
            scores = torch.einsum("blgr,bcgr->blgc", query[:, rows].to(wide), landmarks) * scale
        if seeds is not None:
            scores += gumbel_noise(seeds[:, rows, :, None].long(), chunks)
        allowed = (first[:, rows, None, None] <= chunks) & (chunks < visible[:, rows, None, None])
        scores = scores.nan_to_num(nan=torch.inf).masked_fill(~allowed, -torch.inf)
        best, places = (part[..., :top_k] for part in scores.sort(descending=True, stable=True))
        chosen = chunks[places].masked_fill(best == -torch.inf, -1)
        indices[:, rows, :, :count] = chosen.sort(descending=True).values
    return indices


def chosen_scores(query: Tensor, landmarks: Tensor, indices: Tensor, scale: float) -> Tensor:
    """The scores of a backend's `select`, differentiable."""
    wide = compute_dtype(query)
    landmarks = _widen_for_gradient(landmarks, wide)

    def score(query: Tensor, indices: Tensor) -> Tensor:
        return torch.einsum("blgr,blgkr->blgk", query.to(wide), gather(landmarks, indices).to(wide)) * scale

    return _in_blocks(score, indices.shape[-1] * query.shape[2] * query.shape[3], query, indices)


def attend(q: Tensor, k: Tensor, v: Tensor, weights: Tensor, indices: Tensor, softmax1: bool, scale: float) -> Tensor:
    """A backend's `forward`, differentiable. Computes in the dtype of `weights`."""
    _, chunks, size, groups, head_size = k.shape
    if indices.device.type == "cpu" and not torch.compiler.is_compiling():
        check_indices(indices, chunks)
    k, v = (_widen_for_gradient(store, weights.dtype) for store in (k, v))

    def block(q: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        keys, values = (gather(store.transpose(2, 3), indices).to(weights.dtype) for store in (k, v))
        by_group = q.unflatten(2, (groups, q.shape[2] // groups)).to(weights.dtype)
        scores = torch.einsum("blghd,blgksd->blghks", by_group, keys) * scale
        shares = F.pad(scores, (0, 1)).softmax(-1)[..., :-1] if softmax1 else scores.softmax(-1)
        shares = shares * weights.masked_fill(indices < 0, 0)[:, :, :, None, :, None]
        return torch.einsum("blghks,blgksd->blghd", shares, values).flatten(2, 3).to(q.dtype)

    return _in_blocks(block, indices.shape[-1] * size * max(groups * head_size, q.shape[2]), q, indices, weights)


def check_indices(indices: Tensor, chunks: int) -> None:
    if indices.numel() and (highest := int(indices.max())) >= chunks:
        raise ValueError(f"indices holds {highest}, but k and v have only {chunks} chunks")


def _widen_for_gradient(store: Tensor, dtype: torch.dtype) -> Tensor:
    """Many tokens add to a chunk's gradient, and must not do so in 16 bits. A cache is left as it is."""
    return store.to(dtype) if needs_grad(store) else store


def gather(store: Tensor, indices: Tensor) -> Tensor:
    """(batch, chunks, groups, ...) at (batch, length, groups, k) -> (batch, length, groups, k, ...), 0 where unused."""
    batch, count, groups, *rest = store.shape
    if count == 0:  # one chunk of zeros, which keeps the store in the graph
        store = store.sum(1, keepdim=True)
    rows, heads = torch.arange(batch, device=store.device), torch.arange(groups, device=store.device)
    picked = store[rows[:, None, None, None], indices.clamp(min=0), heads[:, None]]
    return picked.masked_fill((indices < 0).reshape(*indices.shape, *[1] * len(rest)), 0)


def _in_blocks(function: Callable[..., Tensor], elements_per_token: int, *tensors: Tensor) -> Tensor:
    """Apply `function` to blocks of tokens. Backward recomputes each block, so what it gathered is not kept."""
    batch, length = tensors[0].shape[:2]
    block = max(1, BLOCK_ELEMENTS // max(1, batch * elements_per_token))
    with without_autocast(tensors[0].device):
        if length <= block:
            return function(*tensors)
        blocks = zip(*(tensor.split(block, 1) for tensor in tensors), strict=True)
        return torch.cat([checkpoint(function, *parts, use_reentrant=False) for parts in blocks], 1)
