"""The three layers of hierarchical sparse attention: encode chunks, select some, attend inside each.

The first two add nothing to the stream. What they return becomes the `found` of the context above them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...kernels.hsa import chunk_weights, hsa, select_chunks, visible_chunks
from ...kernels.runtime.isolation import only
from ..layers import MLP, Attention, AttentionConfig, Block, Context, Linear, Mixer, RMSNorm, Stack
from ..layers.mixer import matrix_flops
from .base import ChunkMemory, empty_memory
from .chunks import plan_chunks
from .config import RambaConfig
from .store import ChunkStore, Fetched

EPS = 1e-6


class Found(NamedTuple):
    store: ChunkStore
    positions: Tensor  # (batch, length): of each token in its document
    first: Tensor  # (batch, length): the first chunk of that document
    chunks: Fetched = Fetched()  # the rest is one round of selection
    indices: Any = None  # (batch, length, groups, k)
    weights: Any = None


def _norm_if(wanted: bool, width: int) -> nn.Module:
    return RMSNorm(width, EPS) if wanted else nn.Identity()


def _encoder(c: RambaConfig) -> Stack:
    """A bidirectional transformer. It leaks nothing, because no token may use its own chunk."""
    width, heads = c.hidden_size, (c.num_attention_heads, c.encoder_kv_heads, c.attention_head_dim)
    attention = AttentionConfig(width, *heads, causal=False, qk_norm="rms", bias=True)
    blocks = (
        Block(RMSNorm(width, EPS), Attention(attention), RMSNorm(width, EPS), MLP(width, 64 * max(1, width // 24)))
        for _ in range(c.encoder_layers)
    )
    return Stack(blocks, RMSNorm(width, EPS))


class Chunking(Mixer):
    """Each chunk alone -> its landmark, keys and values. One set serves every HSA layer."""

    def __init__(self, config: RambaConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.cls_emb = nn.Parameter(torch.empty(1, 1, width)) if config.has_cls else None
        self.enc_prenorm = _norm_if(config.enc_prenorm, width)
        self.encoder = _encoder(config) if config.encoder_layers else None
        self.norm = _norm_if(not config.encoder_layers, width)
        self.proj_k = Linear(width, config.num_kv_heads * config.attention_head_dim, bias=False)
        self.proj_v = Linear(width, config.num_kv_heads * config.attention_head_dim, bias=False)
        self.lmk_ln = Linear(width, config.retrieval_dim, bias=False)
        self.k_rmsnorm = _norm_if(config.enable_qk_norm, config.attention_head_dim)

    def forward(self, x: Tensor, state: ChunkMemory, context: Any) -> tuple[Found, ChunkMemory]:
        plan, store = plan_chunks(state.cursor, x.shape[1], self.config.chunk_size, context), state.store
        history, tail = plan.extend(state.tail, x)
        if context.fresh or x.shape[1] > 1 or len(plan.slots.rows):  # most decoding steps finish no chunk
            store = store.extend(self._encode(plan.finished(history)), plan.slots, context.offload)
        return Found(store, plan.positions, plan.first), ChunkMemory(plan.cursor, tail, store)

    def _encode(self, chunks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(chunks, size, width) -> landmarks (chunks, r), keys and values (chunks, size, groups, head size)."""
        count, size, _ = chunks.shape
        if self.cls_emb is not None:
            chunks = torch.cat((chunks, self.cls_emb.to(chunks.dtype).expand(count, -1, -1)), 1)
        chunks = self.enc_prenorm(chunks)
        encoded = self.norm(chunks) if self.encoder is None else self.encoder(chunks, None, Context(fresh=True))[0]
        summary = encoded.mean(1) if self.cls_emb is None else encoded[:, size]
        tokens, heads = encoded if self.cls_emb is None else encoded[:, :size], (self.config.num_kv_heads, -1)
        keys, values = (project(tokens).unflatten(-1, heads) for project in (self.proj_k, self.proj_v))
        return self.lmk_ln(summary), self.k_rmsnorm(keys), values

    def zero_state(self, batch: int, device: torch.device) -> ChunkMemory:
        return empty_memory(self.config, (self.config.hidden_size,), (self.config.retrieval_dim,), batch, device)

    def flops_per_token(self, length: int) -> float:
        return matrix_flops(self) + 12 * self.config.hidden_size * self.config.encoder_layers * self.config.chunk_size


class Selection(Mixer):
    """Each token's best earlier chunks and their weights. Its state is what a decoding step fetched from offload."""

    def __init__(self, config: RambaConfig, index: int, depth: int) -> None:
        super().__init__()
        self.config, self._index, self._depth = config, index, depth
        self.pre_norm = RMSNorm(config.hidden_size, EPS)
        self.ln = Linear(config.hidden_size, config.retrieval_dim, bias=False)
        self.lmk_q_norm = _norm_if(config.enable_lmk_norm, config.retrieval_dim // config.selection_heads)
        self.lmk_k_norm = _norm_if(config.enable_lmk_norm, config.retrieval_dim // config.selection_heads)
        self.pos_decay = nn.Parameter(torch.empty(1)) if config.enable_softmax and config.enable_pos_decay else None

    def forward(self, x: Tensor, state: Fetched, context: Any) -> tuple[Found, Fetched]:
        c, found, heads = self.config, context.found, (self.config.selection_heads, -1)
        x = only(context.mask, x)  # padding chooses chunks too, and would send them its gradients
        tokens, positions, first = (_after(part, context.skipped) for part in (x, found.positions, found.first))
        stop = first + visible_chunks(positions, c.chunk_size, c.sliding_window if c.mask_slide_window else None)
        query = self.lmk_q_norm(self.ln(self.pre_norm(tokens)).unflatten(-1, heads))
        landmarks = self.lmk_k_norm(found.store.landmarks.unflatten(-1, heads)).to(query.dtype)
        noisy = c.enable_gumbel_noise and self.training
        seeds = self._seeds(first * c.chunk_size + positions, context.noise_seeds) if noisy else None
        selection = select_chunks(query, landmarks, c.chunk_topk, stop, first=first, noise_seeds=seeds)
        decay = None if self.pos_decay is None else self.pos_decay[0]
        weights = chunk_weights(selection, softmax=c.enable_softmax, slot_decay=decay)
        chunks, indices = found.store.fetch(selection.indices, context.offload, state)
        kept = chunks if x.shape[1] == 1 and chunks.chunks is not None else Fetched()
        return found._replace(chunks=chunks, indices=indices, weights=weights), kept

    def _seeds(self, place: Tensor, rows: Tensor | None) -> Tensor:
        """One for each row, token, layer and head."""
        rows = (torch.randint(2**31, (len(place),)) if rows is None else rows).to(place.device)
        heads = torch.arange(self.config.selection_heads, device=place.device)
        return (rows[:, None, None] + (place * self._depth + self._index)[..., None] * len(heads) + heads) % 2**31

    def zero_state(self, batch: int, device: torch.device) -> Fetched:
        return Fetched()

    def flops_per_token(self, length: int) -> float:
        return matrix_flops(self) + 3 * self.config.retrieval_dim * length / self.config.chunk_size  # half the chunks


class HSA(Mixer):
    def __init__(self, config: RambaConfig) -> None:
        super().__init__()
        self.config = config
        self.q_proj = Linear(config.hidden_size, config.hidden_size, bias=False)
        self.o_proj = Linear(config.hidden_size, config.hidden_size, bias=False)
        self.q_norm = _norm_if(config.enable_qk_norm, config.attention_head_dim)

    def forward(self, x: Tensor, state: None, context: Any) -> tuple[Tensor, None]:
        c, found, (_, keys, values) = self.config, context.found, context.found.chunks
        q = self.q_norm(
            self.q_proj(_after(only(context.mask, x), context.skipped)).unflatten(-1, (c.num_attention_heads, -1))
        )
        q, keys = q.to(values.dtype), keys.to(values.dtype)
        read = hsa(q, keys, values, found.indices, found.weights, softmax1=c.enable_softmax1)
        y = self.o_proj(read.flatten(2).to(x.dtype))  # a store that is still empty is float32, whatever the weights are
        return only(context.mask, pad(y, (0, 0, context.skipped, 0)) if context.skipped else y), None

    def zero_state(self, batch: int, device: torch.device) -> None:
        return None

    def flops_per_token(self, length: int) -> float:
        c = self.config
        return matrix_flops(self) + 12 * c.hidden_size * min(c.chunk_topk * c.chunk_size, length / 2)


def _after(tokens: Tensor, skipped: int) -> Tensor:
    return tokens[:, skipped:] if skipped else tokens  # even a whole slice would cost a copy in backward
