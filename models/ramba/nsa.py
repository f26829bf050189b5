"""`mamba_nsa`, the RAMba paper's baseline: Mamba-2 with native sparse attention (Yuan et al. 2025) or windows."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...kernels.runtime import widened
from ...kernels.runtime.isolation import isolate
from ..formats.ramba import NSAFormat
from ..layers import Attention, AttentionConfig, Block, Linear, Mixer, RMSNorm
from ..layers.attend import split_heads
from ..layers.mixer import matrix_flops
from ..layers.rope import Rope
from .base import ChunkMemory, PiecewiseModel, empty_memory, mamba_block
from .chunks import plan_chunks
from .config import MambaNSAConfig
from .selected import attend_selected

BLOCK_ELEMENTS = 1 << 22  # compressed scores at once, for a CPU's cache. A GPU takes 32 times as many


class MambaNSA(PiecewiseModel, NSAFormat):
    family = "mamba_nsa"
    config_class = MambaNSAConfig
    config: MambaNSAConfig
    presets: ClassVar[Mapping[str, MambaNSAConfig]] = {
        "mamba-nsa-370m": MambaNSAConfig(nsa_layers=(24, 32, 40), segment_size=4096),
    }

    def __init__(self, config: MambaNSAConfig) -> None:
        c, layers = config, []
        window = AttentionConfig(
            c.hidden_size, c.num_attention_heads, c.num_kv_heads, c.attention_head_dim,
            "rope" if c.enable_rope else "alibi", Rope(c.rotary_emb_base, precise=True), c.sliding_window + 1,
            out_bias=True, projections=("qkv",),
        )  # fmt: skip
        for number in range(1, c.num_hidden_layers + 1):
            if number in c.nsa_layers:
                layers.append(Block(RMSNorm(c.hidden_size), NSA(c)))
            if number in c.sw_layers:
                layers.append(Block(RMSNorm(c.hidden_size), Attention(window)))
            layers.append(mamba_block(c))
        super().__init__(config, layers)


class NSA(Mixer):
    def __init__(self, config: MambaNSAConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.q_proj = Linear(width, width, bias=False)
        self.k_proj = Linear(width, config.num_kv_heads * config.attention_head_dim, bias=False)
        self.v_proj = Linear(width, config.num_kv_heads * config.attention_head_dim, bias=False)
        self.g_proj = Linear(width, 3 * config.num_attention_heads, bias=False)  # the third gate of a head is unused
        self.o_proj = Linear(width, width, bias=False)

    def forward(self, x: Tensor, state: ChunkMemory, context: Any) -> tuple[Tensor, ChunkMemory]:
        """Every later document multiplies the stored blocks by zeros, so no NaN may enter the store.

        A NaN in the open document is remembered in the tail instead.
        """
        after = state

        def run(x: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal after
            y, after = self._attend(x, state._replace(tail=tail), context)
            return y, after.tail

        y, tail = isolate(run, [x], state.tail, context.reset, context.mask)
        return y, after._replace(tail=tail)

    def _attend(self, x: Tensor, state: ChunkMemory, context: Any) -> tuple[Tensor, ChunkMemory]:
        config, groups, head_dim = self.config, self.config.num_kv_heads, self.config.attention_head_dim
        plan = context.once("chunks", lambda: plan_chunks(state.cursor, x.shape[1], config.chunk_size, context))
        turn = Rope(config.rotary_emb_base).at(plan.positions, head_dim)
        q, k = (turn.apply(split_heads(project(x), head_dim)).transpose(1, 2) for project in (self.q_proj, self.k_proj))
        v = self.v_proj(x).unflatten(-1, (groups, head_dim))
        history, tail = plan.extend(state.tail, torch.stack((k, v), 2))
        blocks = plan.finished(history)
        store = state.store.extend((blocks.mean(1), blocks[:, :, 0], blocks[:, :, 1]), plan.slots, context.offload)

        q = q.unflatten(2, (groups, -1)) * head_dim**-0.5  # (batch, length, groups, heads of a group, head size)
        gates = self.g_proj(x).sigmoid().view(*q.shape[:-1], 3)
        budget = BLOCK_ELEMENTS * (32 if x.is_cuda else 1)
        queries = max(1, budget // max(1, len(x) * store.keys.shape[1] * config.num_attention_heads))
        parts = list(zip(*(tensor.split(queries, 1) for tensor in (q, plan.positions, plan.first)), strict=True))
        recompute = len(parts) > 1 and torch.is_grad_enabled()  # so that memory does not grow with length × blocks
        compress = partial(checkpoint, self._compress, use_reentrant=False) if recompute else self._compress
        compressed, chosen = (
            torch.cat(own, 1) for own in zip(*(compress(store.landmarks, *p) for p in parts), strict=True)
        )
        fetched, chosen = store.fetch(chosen, context.offload)
        y = gates[..., 1:2] * attend_selected(
            q, fetched, chosen, history, plan.positions, plan.ranks, config.chunk_size
        )
        y = y if config.slc_only else y + gates[..., :1] * compressed
        return self.o_proj(y.flatten(2)), ChunkMemory(plan.cursor, tail, store)

    def _compress(self, means: Tensor, q: Tensor, positions: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """Attention over block means, and the earlier blocks that it favours: (batch, length, groups, k), or −1."""
        size = self.config.chunk_size
        block = torch.arange(means.shape[1], device=q.device) - first[..., None]  # counted within the document
        hidden = ((block < 0) | (block >= (positions[..., None] + 1) // size))[:, :, None, None]
        scores = widened(torch.einsum("blghd,bcgd->blghc", q, means[:, :, 0]))
        log_shares = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).log_softmax(-1)
        shares = log_shares.exp().masked_fill(hidden, 0).to(q.dtype)
        barred = ((block < 0) | (block >= positions[..., None] // size))[:, :, None]
        favour = log_shares.detach().logsumexp(3).masked_fill(barred, -torch.inf)
        best, chosen = favour.topk(min(self.config.chunk_topk - 1, means.shape[1]))
        return torch.einsum("blghc,bcgd->blghd", shares, means[:, :, 1]), chosen.masked_fill(best == -torch.inf, -1)

    def zero_state(self, batch: int, device: torch.device) -> ChunkMemory:
        """Its tokens are a key and a value, and its landmarks their means over a block."""
        pair = (2, self.config.num_kv_heads, self.config.attention_head_dim)
        return empty_memory(self.config, pair, pair, batch, device)

    def flops_per_token(self, length: int) -> float:
        c, seen = self.config, length / 2
        return matrix_flops(self) + 12 * c.hidden_size * (seen / c.chunk_size + min(c.chunk_topk * c.chunk_size, seen))
