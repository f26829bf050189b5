"""The three layers of hierarchical sparse attention: encode chunks, select some, attend inside each."""

import torch
from torch import Tensor, nn

from ...kernels.hsa import chunk_weights, hsa, select_chunks
from ..attention import attend, merge_heads, split_heads
from ..layers import Linear, RMSNorm
from ..rotary import Rotation, rotation
from ..swiglu import SwiGLU
from .config import RambaConfig

EPS = 1e-6


def _norm_if(wanted: bool, width: int) -> nn.Module:
    return RMSNorm(width, EPS) if wanted else nn.Identity()


class ChunkingLayer(nn.Module):
    """Each chunk alone -> its landmark, keys and values. One set serves every HSA layer."""

    def __init__(self, config: RambaConfig) -> None:
        super().__init__()
        width, self.groups = config.hidden_size, config.num_kv_heads
        self.cls_emb = nn.Parameter(torch.empty(1, 1, width)) if config.has_cls else None
        self.enc_prenorm = _norm_if(config.enc_prenorm, width)
        self.encoder = Encoder(config) if config.encoder_layers else nn.Identity()
        self.norm = _norm_if(not config.encoder_layers, width)
        self.proj_k = Linear(width, self.groups * config.attention_head_dim, bias=False)
        self.proj_v = Linear(width, self.groups * config.attention_head_dim, bias=False)
        self.lmk_ln = Linear(width, config.retrieval_dim, bias=False)
        self.k_rmsnorm = _norm_if(config.enable_qk_norm, config.attention_head_dim)

    def forward(self, chunks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(chunks, size, width) -> landmarks (chunks, r), keys and values (chunks, size, groups, head size)."""
        count, size, _ = chunks.shape
        if self.cls_emb is not None:
            chunks = torch.cat((chunks, self.cls_emb.to(chunks.dtype).expand(count, -1, -1)), 1)
        encoded = self.norm(self.encoder(self.enc_prenorm(chunks)))
        summary = encoded.mean(1) if self.cls_emb is None else encoded[:, size]
        tokens = encoded if self.cls_emb is None else encoded[:, :size]
        keys, values = (project(tokens).unflatten(-1, (self.groups, -1)) for project in (self.proj_k, self.proj_v))
        return self.lmk_ln(summary), self.k_rmsnorm(keys), values


class SelectionLayer(nn.Module):
    def __init__(self, config: RambaConfig) -> None:
        super().__init__()
        self.top_k, self.softmax, self.groups = config.chunk_topk, config.enable_softmax, config.selection_heads
        self.pre_norm = RMSNorm(config.hidden_size, EPS)
        self.ln = Linear(config.hidden_size, config.retrieval_dim, bias=False)
        self.lmk_q_norm = _norm_if(config.enable_lmk_norm, config.retrieval_dim // self.groups)
        self.lmk_k_norm = _norm_if(config.enable_lmk_norm, config.retrieval_dim // self.groups)
        self.pos_decay = nn.Parameter(torch.empty(1)) if config.enable_softmax and config.enable_pos_decay else None

    def forward(
        self, stream: Tensor, landmarks: Tensor, first: Tensor, stop: Tensor, noise_seeds: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each token's best chunks from `first` up to `stop`, and their weights: both (batch, length, groups, k)."""
        query = self.lmk_q_norm(self.ln(self.pre_norm(stream)).unflatten(-1, (self.groups, -1)))
        landmarks = self.lmk_k_norm(landmarks.unflatten(-1, (self.groups, -1))).to(query.dtype)
        selection = select_chunks(query, landmarks, self.top_k, stop, first=first, noise_seeds=noise_seeds)
        decay = None if self.pos_decay is None else self.pos_decay[0]
        return selection.indices, chunk_weights(selection, softmax=self.softmax, slot_decay=decay)


class HSALayer(nn.Module):
    def __init__(self, config: RambaConfig) -> None:
        super().__init__()
        self.heads, self.softmax1 = config.num_attention_heads, config.enable_softmax1
        self.pre_norm = RMSNorm(config.hidden_size, EPS)
        self.q_proj = Linear(config.hidden_size, config.hidden_size, bias=False)
        self.o_proj = Linear(config.hidden_size, config.hidden_size, bias=False)
        self.q_norm = _norm_if(config.enable_qk_norm, config.attention_head_dim)

    def forward(self, stream: Tensor, keys: Tensor, values: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """What to add to the stream."""
        q = self.q_norm(self.q_proj(self.pre_norm(stream)).unflatten(-1, (self.heads, -1)))
        mixed = hsa(q.to(values.dtype), keys.to(values.dtype), values, indices, weights, softmax1=self.softmax1)
        update: Tensor = self.o_proj(mixed.flatten(2))
        return update


class Encoder(nn.Module):
    """A bidirectional transformer. It leaks nothing, because no token may use its own chunk."""

    def __init__(self, config: RambaConfig) -> None:
        super().__init__()
        self.head_dim = config.attention_head_dim
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.norm = RMSNorm(config.hidden_size, EPS)

    def forward(self, x: Tensor) -> Tensor:
        turn = rotation(torch.arange(x.shape[1], device=x.device), self.head_dim)
        for layer in self.layers:
            x = layer(x, turn)
        encoded: Tensor = self.norm(x)
        return encoded


class EncoderLayer(nn.Module):
    def __init__(self, config: RambaConfig) -> None:
        super().__init__()
        self.self_attn = EncoderAttention(config)
        self.mlp = SwiGLU(config.hidden_size, 64 * max(1, config.hidden_size // 24))
        self.input_layernorm = RMSNorm(config.hidden_size, EPS)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, EPS)

    def forward(self, x: Tensor, turn: Rotation) -> Tensor:
        attended = x + self.self_attn(self.input_layernorm(x), turn)
        output: Tensor = attended + self.mlp(self.post_attention_layernorm(attended))
        return output


class EncoderAttention(nn.Module):
    def __init__(self, config: RambaConfig) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.attention_head_dim
        self.q_proj = Linear(width, width, bias=True)
        self.k_proj = Linear(width, config.encoder_kv_heads * self.head_dim, bias=True)
        self.v_proj = Linear(width, config.encoder_kv_heads * self.head_dim, bias=True)
        self.o_proj = Linear(width, width, bias=False)
        self.q_norm = RMSNorm(self.head_dim, EPS)
        self.k_norm = RMSNorm(self.head_dim, EPS)

    def forward(self, x: Tensor, turn: Rotation) -> Tensor:
        q, k, v = (split_heads(project(x), self.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = turn.apply(self.q_norm(q)).to(v.dtype), turn.apply(self.k_norm(k)).to(v.dtype)
        output: Tensor = self.o_proj(merge_heads(attend(q, k, v, causal=False)))
        return output
