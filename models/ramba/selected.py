"""NSA's selected branch: one softmax over a token's chosen blocks and its own block so far.

Gathering the keys for each token would copy each block hundreds of times. Instead, off a GPU, the tokens that chose a
block are gathered into tiles, and each tile meets its block in one matmul.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.attention import span_attention
from ...kernels.nsa import block_attention
from ...kernels.runtime import compute_dtype
from ...kernels.runtime.autocast import matmul_dtype, without_autocast
from ...kernels.runtime.backend import runs_on_triton
from .store import Fetched

TILE = 32  # tokens
SCORES_AT_ONCE = {"cpu": 1 << 18}  # to stay in the cache. Elsewhere 2^25


class Tiles(NamedTuple):
    queries: Tensor  # (tiles, tokens): indices of (row, token, group). The one past the last fills a tile up
    blocks: Tensor  # (tiles,): indices of (row, block, group)
    hidden: Tensor | None = None  # (tiles, tokens, keys)


def attend_selected(
    q: Tensor, fetched: Fetched, chosen: Tensor, history: Tensor, positions: Tensor, ranks: Tensor, size: int
) -> Tensor:
    """q: (batch, length, groups, heads of a group, d), scaled. chosen: (batch, length, groups, k), or −1.

    `history`, `positions` and `ranks` are those of the call's `ChunkPlan`.
    """
    if runs_on_triton("attention", q) and runs_on_triton("nsa", q):
        return _by_kernels(q, fetched, chosen, history, ranks + size - 1 - positions % size, ranks + size)
    (batch, length, groups), device = q.shape[:3], q.device
    tile, spare = min(TILE, length), batch * length * groups
    # A tile of consecutive tokens finds their own blocks among the size − 1 tokens before it and its own.
    own = pad(torch.arange(spare, device=device).view(batch, length, groups), (0, 0, 0, -length % tile), value=spare)
    ranks, behind = (pad(x, (0, -length % tile)).view(batch, -1, tile) for x in (ranks, positions % size))
    window = ranks[..., :1] + torch.arange(size - 1 + tile, device=device)
    back = (ranks + size - 1)[..., None] - window[:, :, None]
    hidden = ((back < 0) | (back > behind[..., None])).flatten(0, 1).repeat_interleave(groups, 0)
    recent = history[torch.arange(batch, device=device)[:, None, None], window.clamp(max=history.shape[1] - 1)]
    near = Tiles(own.view(-1, tile, groups).mT.flatten(0, 1), torch.arange(len(hidden), device=device), hidden)
    far = _tiles_by_block(chosen, fetched.keys.shape[1], tile)
    return _Attend.apply(q, (near, far), *recent.unbind(3), fetched.keys, fetched.values)  # type: ignore[no-any-return,no-untyped-call]


def _by_kernels(q: Tensor, fetched: Fetched, chosen: Tensor, history: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    """Two softmaxes make one if each is weighed by its sum."""
    queries = q.flatten(2, 3).to(matmul_dtype(q))
    y, near = span_attention(queries, history[:, :, 0], history[:, :, 1], first, stop, scale=1.0)
    if chosen.numel() and fetched.keys.numel():
        distant, far = block_attention(queries, fetched.keys, fetched.values, chosen)
        y = y.lerp(distant, (far - near).sigmoid()[..., None].to(y.dtype))
    return y.view(q.shape)


def _tiles_by_block(chosen: Tensor, count: int, tile: int) -> Tiles:
    batch, length, groups, _ = chosen.shape
    row, token, group, slot = (chosen >= 0).nonzero(as_tuple=True)
    blocks, order = ((row * count + chosen[row, token, group, slot]) * groups + group).sort(stable=True)
    wanted, readers = blocks.unique_consecutive(return_counts=True)
    tiles = (readers + tile - 1) // tile
    gaps = tiles * tile - readers
    places = torch.arange(len(blocks), device=blocks.device) + (gaps.cumsum(0) - gaps).repeat_interleave(readers)
    queries = blocks.new_full((int(tiles.sum()) * tile,), batch * length * groups)
    queries[places] = ((row * length + token) * groups + group)[order]
    return Tiles(queries.view(-1, tile), wanted.repeat_interleave(tiles))


class _Attend(torch.autograd.Function):
    """Keys and values are (batch, blocks, size, groups, d), a pair for each `Tiles`. Backward recomputes the scores."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, tiles: tuple[Tiles, ...], *stores: Tensor) -> Tensor:
        with without_autocast(q.device):
            queries = _flat(q, compute_dtype(q, *stores))
            best = queries.new_full(queries.shape[:2], torch.finfo(queries.dtype).min)
            for _, index, _, _, _, _, scores in _score(queries, tiles, stores):
                tops = scores.amax(-1).view(len(index), -1)
                best.scatter_reduce_(0, index[:, None].expand_as(tops), tops, "amax")
            total, out = torch.zeros_like(best), torch.zeros_like(queries)
            for _, index, _, _, _, values, scores in _score(queries, tiles, stores):
                shares = scores.sub_(best.index_select(0, index).view(len(scores), -1, 1)).exp_()
                total.index_add_(0, index, shares.sum(-1).view(len(index), -1))
                out.index_add_(0, index, (shares @ values).view(len(index), *out.shape[1:]))
        out /= total.clamp_(min=1)[..., None]
        ctx.tiles = tiles
        ctx.save_for_backward(q, out, best + total.log(), *stores)
        return out[:-1].view(q.shape).to(q.dtype, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, out, log_total, *stores = ctx.saved_tensors
        queries, dout = _flat(q, out.dtype), _flat(upstream, out.dtype)
        dq, means = torch.zeros_like(queries), (dout * out).sum(-1)
        dstores = [out.new_zeros(x.transpose(2, 3).shape) for x in stores]
        for kind, index, blocks, own, keys, values, scores in _score(queries, ctx.tiles, stores):
            log, mean = (x.index_select(0, index).view(len(scores), -1, 1) for x in (log_total, means))
            shares, above = scores.sub_(log).exp_(), dout.index_select(0, index).view_as(own)
            dscores = (above @ values.mT).sub_(mean).mul_(shares)
            dq.index_add_(0, index, (dscores @ keys).view(len(index), *dq.shape[1:]))
            dstores[2 * kind].flatten(0, 2).index_add_(0, blocks, dscores.mT @ own)
            dstores[2 * kind + 1].flatten(0, 2).index_add_(0, blocks, shares.mT @ above)
        return dq[:-1].view(q.shape), None, *(x.transpose(2, 3) for x in dstores)


def _flat(x: Tensor, dtype: torch.dtype) -> Tensor:
    return pad(x.flatten(0, 2).to(dtype), (0, 0, 0, 0, 0, 1))


def _score(queries: Tensor, kinds: tuple[Tiles, ...], stores: Any) -> Iterator[tuple[Any, ...]]:
    """For some tiles at a time: their kind, queries' and blocks' indices, queries, keys, values and scores."""
    for kind, (tiles, keys, values) in enumerate(zip(kinds, stores[::2], stores[1::2], strict=True)):
        (count, tokens), (size, groups, width) = tiles.queries.shape, keys.shape[2:]
        step = max(1, SCORES_AT_ONCE.get(queries.device.type, 1 << 25) // (tokens * queries.shape[1] * size))
        for part in (slice(first, first + step) for first in range(0, count, step)):
            index, blocks = tiles.queries[part].flatten(), tiles.blocks[part]
            place = blocks // groups // keys.shape[1], blocks // groups % keys.shape[1], slice(None), blocks % groups
            own, k, v = queries.index_select(0, index).view(len(blocks), -1, width), keys[place], values[place]
            scores = own @ (k := k.to(own.dtype)).mT
            if tiles.hidden is not None:
                scores.view(len(blocks), tokens, -1, size).masked_fill_(tiles.hidden[part, :, None], -torch.inf)
            yield kind, index, blocks, own, k, v.to(own.dtype), scores
