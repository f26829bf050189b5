"""`mamba_nsa`, the RAMba paper's baseline: Mamba-2 with native sparse attention (Yuan et al. 2025) or windows."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..formats.ramba import NSAFormat
from ..layers import Attention, AttentionConfig, Block, Linear, Mixer, RMSNorm
from ..layers.attend import split_heads
from ..layers.mixer import matrix_flops
from ..layers.rope import Rope
from .base import ChunkMemory, PiecewiseModel, empty_memory, mamba_block
from .chunks import plan_chunks
from .config import MambaNSAConfig
from .store import Fetched

BLOCK_ELEMENTS = 1 << 22  # of the largest temporary for one block of queries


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
        config, groups, head_dim = self.config, self.config.num_kv_heads, self.config.attention_head_dim
        plan = context.once("chunks", lambda: plan_chunks(state.cursor, x.shape[1], config.chunk_size, context))
        turn = Rope(config.rotary_emb_base).at(plan.positions, head_dim)
        q, k = (turn.apply(split_heads(project(x), head_dim)).transpose(1, 2) for project in (self.q_proj, self.k_proj))
        v = self.v_proj(x).unflatten(-1, (groups, head_dim))
        history, tail = plan.extend(state.tail, torch.stack((k, v), 2))
        blocks = plan.finished(history)
        store = state.store.extend((blocks.mean(1), blocks[:, :, 0], blocks[:, :, 1]), plan.slots, context.offload)

        def attend_part(q: Tensor, gates: Tensor, positions: Tensor, first: Tensor, ranks: Tensor) -> Tensor:
            compressed, chosen = self._compress(q, store.landmarks, positions, first)
            output = gates[..., 1:2] * self._attend_chosen(
                q, *store.fetch(chosen, context.offload), history, positions, ranks
            )
            return output if config.slc_only else output + gates[..., :1] * compressed

        q = q.unflatten(2, (groups, -1)) * head_dim**-0.5  # (batch, length, groups, heads of a group, head size)
        gates = self.g_proj(x).sigmoid().view(*q.shape[:-1], 3)
        seen = max(config.chunk_topk * config.chunk_size, store.keys.shape[1])
        queries = max(1, BLOCK_ELEMENTS // max(1, len(x) * seen * groups * max(q.shape[3:])))
        inputs = (q, gates, plan.positions, plan.first, plan.ranks)
        parts = list(zip(*(tensor.split(queries, 1) for tensor in inputs), strict=True))
        recompute = len(parts) > 1 and torch.is_grad_enabled()  # so that the gathered keys are not kept
        outputs = [checkpoint(attend_part, *p, use_reentrant=False) if recompute else attend_part(*p) for p in parts]
        return self.o_proj(torch.cat(outputs, 1).flatten(2)), ChunkMemory(plan.cursor, tail, store)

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
        self, q: Tensor, fetched: Fetched, chosen: Tensor, history: Tensor, positions: Tensor, ranks: Tensor
    ) -> Tensor:
        """One softmax over the chosen blocks and the token's own block so far."""
        size, device = self.config.chunk_size, q.device
        rows, offsets = torch.arange(len(q), device=device)[:, None, None], torch.arange(size, device=device)
        keys, values = history[rows, ranks[..., None] + offsets].transpose(2, 4).unbind(3)  # the last `size` tokens
        hidden = (offsets < size - 1 - positions[..., None] % size)[:, :, None].expand(keys.shape[:-1])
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

    def zero_state(self, batch: int, device: torch.device) -> ChunkMemory:
        """Its tokens are a key and a value, and its landmarks their means over a block."""
        pair = (2, self.config.num_kv_heads, self.config.attention_head_dim)
        return empty_memory(self.config, pair, pair, batch, device)

    def flops_per_token(self, length: int) -> float:
        c, seen = self.config, length / 2
        return matrix_flops(self) + 12 * c.hidden_size * (seen / c.chunk_size + min(c.chunk_topk * c.chunk_size, seen))


def _widen(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))
