"""The attention layers of `mamba_nsa`: native sparse attention (Yuan et al. 2025) and a sliding window."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..attention import alibi_slopes, attend, merge_heads, split_heads
from ..cache import KVCache, Timeline, extend_cache, extend_timeline, keep_recent
from ..layers import Linear, RMSNorm
from ..rotary import rotation
from .chunks import ChunkPlan
from .config import MambaNSAConfig
from .store import ChunkStore, Offload, extend_store

EPS = 1e-5
BLOCK_ELEMENTS = 1 << 22  # of the largest temporary for one block of queries


class NSAState(NamedTuple):
    tail: Tensor  # (batch, size − 1, 2, groups, head size): the latest keys and values
    store: ChunkStore  # whose landmarks are each block's mean key and mean value


class WindowState(NamedTuple):
    cache: KVCache
    timeline: Timeline


class NSALayer(nn.Module):
    def __init__(self, config: MambaNSAConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.pre_norm = RMSNorm(width, EPS)
        self.q_proj = Linear(width, width, bias=False)
        self.k_proj = Linear(width, config.num_kv_heads * config.attention_head_dim, bias=False)
        self.v_proj = Linear(width, config.num_kv_heads * config.attention_head_dim, bias=False)
        self.g_proj = Linear(width, 3 * config.num_attention_heads, bias=False)  # the third gate of a head is unused
        self.o_proj = Linear(width, width, bias=False)

    def forward(
        self, stream: Tensor, state: NSAState | None, plan: ChunkPlan, offload: Offload | None
    ) -> tuple[Tensor, NSAState]:
        """What to add to the stream, and the next state."""
        config, x = self.config, self.pre_norm(stream)
        groups, head_dim = config.num_kv_heads, config.attention_head_dim
        turn = rotation(plan.positions, head_dim, config.rotary_emb_base)
        q, k = (turn.apply(split_heads(project(x), head_dim)).transpose(1, 2) for project in (self.q_proj, self.k_proj))
        v = self.v_proj(x).unflatten(-1, (groups, head_dim))
        history, tail = plan.extend(state.tail if state else None, torch.stack((k, v), 2))
        blocks = plan.finished(history)
        new = (blocks.mean(1), blocks[:, :, 0], blocks[:, :, 1])
        store = extend_store(state.store if state else None, new, plan.slots, len(stream), offload)

        def attend_part(q: Tensor, gates: Tensor, positions: Tensor, first: Tensor, ranks: Tensor) -> Tensor:
            compressed, chosen = self._compress(q, store.landmarks.chunks, positions, first)
            output = gates[..., 1:2] * self._attend_chosen(q, store, chosen, history, positions, ranks)
            return output if config.slc_only else output + gates[..., :1] * compressed

        q = q.unflatten(2, (groups, -1)) * head_dim**-0.5  # (batch, length, groups, heads of a group, head size)
        gates = self.g_proj(x).sigmoid().view(*q.shape[:-1], 3)
        seen = max(config.chunk_topk * config.chunk_size, plan.slots.total)
        queries = max(1, BLOCK_ELEMENTS // max(1, len(stream) * seen * groups * max(q.shape[3:])))
        inputs = (q, gates, plan.positions, plan.first, plan.ranks)
        parts = list(zip(*(tensor.split(queries, 1) for tensor in inputs), strict=True))
        recompute = len(parts) > 1 and torch.is_grad_enabled()  # so that the gathered keys are not kept
        outputs = [checkpoint(attend_part, *p, use_reentrant=False) if recompute else attend_part(*p) for p in parts]
        return self.o_proj(torch.cat(outputs, 1).flatten(2)), NSAState(tail, store)

    def _compress(self, q: Tensor, means: Tensor, positions: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """Attention over block means, and the earlier blocks that it favours: (batch, length, groups, k), or −1."""
        size = self.config.chunk_size
        block = torch.arange(means.shape[1], device=q.device) - first[..., None]  # counted within the document
        hidden = ((block < 0) | (block >= (positions[..., None] + 1) // size))[:, :, None, None]
        scores = _widen(torch.einsum("blghd,bcgd->blghc", q, means[:, :, 0]))
        log_shares = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).log_softmax(-1)
        shares = log_shares.exp().masked_fill(hidden, 0).to(q.dtype)
        barred = ((block < 0) | (block >= positions[..., None] // size))[:, :, None]
        favour = log_shares.detach().logsumexp(3).masked_fill(barred, -torch.inf)
        best, chosen = favour.topk(min(self.config.chunk_topk - 1, means.shape[1]))
        return torch.einsum("blghc,bcgd->blghd", shares, means[:, :, 1]), chosen.masked_fill(best == -torch.inf, -1)

    def _attend_chosen(
        self, q: Tensor, store: ChunkStore, chosen: Tensor, history: Tensor, positions: Tensor, ranks: Tensor
    ) -> Tensor:
        """One softmax over the chosen blocks and the token's own block so far."""
        size, device = self.config.chunk_size, q.device
        rows, offsets = torch.arange(len(q), device=device)[:, None, None], torch.arange(size, device=device)
        keys, values = history[rows, ranks[..., None] + offsets].transpose(2, 4).unbind(3)  # the last `size` tokens
        hidden = (offsets < size - 1 - positions[..., None] % size)[:, :, None].expand(keys.shape[:-1])
        fetched, chosen = store.fetch(chosen)
        if fetched.keys.shape[1]:
            where = (
                rows[..., None],
                chosen.clamp(min=0),
                slice(None),
                torch.arange(q.shape[2], device=device)[:, None],
            )
            keys = torch.cat((keys, fetched.keys[where].flatten(3, 4)), 3)
            values = torch.cat((values, fetched.values[where].flatten(3, 4)), 3)
            hidden = torch.cat((hidden, (chosen < 0).repeat_interleave(size, -1)), 3)
        scores = _widen(q @ keys.mT).masked_fill(hidden[:, :, :, None], -torch.inf)
        return scores.softmax(-1).to(values.dtype) @ values


def _widen(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


class WindowLayer(nn.Module):
    def __init__(self, config: MambaNSAConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.in_proj = Linear(width, width + 2 * config.num_kv_heads * config.attention_head_dim, bias=False)
        self.o_proj = Linear(width, width, bias=True)
        self.norm = RMSNorm(width, EPS)

    def forward(
        self, stream: Tensor, state: WindowState | None, reset: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, WindowState]:
        """What to add to the stream, and the next state."""
        config, slopes = self.config, None
        heads = split_heads(self.in_proj(self.norm(stream)), config.attention_head_dim)
        q, k, v = heads.split([config.num_attention_heads, config.num_kv_heads, config.num_kv_heads], 1)
        timeline = extend_timeline(state.timeline if state else None, stream, reset=reset, mask=mask)
        if config.enable_rope:
            turn = rotation(timeline.latest(stream.shape[1]), config.attention_head_dim, config.rotary_emb_base)
            q, k = turn.apply(q), turn.apply(k)
        else:
            slopes = alibi_slopes(config.num_attention_heads, stream.device)
        cache = extend_cache(state.cache if state else None, k, v)
        mixed = attend(q, cache.keys, cache.values, timeline, window=config.sliding_window, slopes=slopes)
        return self.o_proj(merge_heads(mixed)), WindowState(*keep_recent(cache, timeline, config.sliding_window))
