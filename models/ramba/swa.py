"""`swa_hsa`, the original's later model: RAMba with sliding-window attention in place of its Mamba blocks."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from ..causal import BYTES
from ..formats.ramba import SwaFormat
from ..layers import MLP, Attention, AttentionConfig, Block, Context, RMSNorm
from ..layers.rope import Rope
from .config import SwaHsaConfig
from .model import RetrievalModel
from .retrieval import EPS, HSA, Chunking, Selection


class SwaHsa(RetrievalModel, SwaFormat):
    family = "swa_hsa"
    config_class = SwaHsaConfig
    config: SwaHsaConfig
    presets: ClassVar[Mapping[str, SwaHsaConfig]] = {
        "swa-hsa-tiny": SwaHsaConfig(
            **BYTES, hidden_size=64, intermediate_size=128, initializer_range=0.05, num_lower_layers=1,
            num_upper_layers=1, num_attention_heads=2, sliding_window=32, retrieval_dim=16, chunk_size=16, chunk_topk=4,
            encoder_layers=0, enable_softmax1=True,
        ),
    }  # fmt: skip

    def __init__(self, config: SwaHsaConfig) -> None:
        c, width = config, config.hidden_size
        window = AttentionConfig(
            width, c.num_attention_heads, c.encoder_kv_heads, c.attention_head_dim, window=c.sliding_window + 1,
            rope=Rope(c.rotary_emb_base, precise=True), qk_norm="rms",
        )  # fmt: skip

        def block(mixer: Any, kind: type[Block] = Block) -> Block:
            return kind(RMSNorm(width, EPS), mixer, RMSNorm(width, EPS), MLP(width, c.intermediate_size))

        layers: list[nn.Module] = [*(block(Attention(window)) for _ in range(c.num_lower_layers)), Chunking(c)]
        depth = len(layers) + 2 * c.num_upper_groups + c.num_upper_layers
        for _ in range(c.num_upper_groups):
            layers += [Selection(c, len(layers), depth), block(HSA(c), Block if c.reset_hsa_residual else _ThroughMLP)]
            layers += [block(Attention(window)) for _ in range(c.num_upper_layers // c.num_upper_groups)]
        super().__init__(config, layers)


class _ThroughMLP(Block):
    """x += mlp(mlp_norm(x + mixer(norm(x)))): what is retrieved reaches the stream through the MLP alone."""

    def run(self, hidden: Tensor, residual: Tensor, state: Any, context: Context) -> tuple[Tensor, Tensor, Any]:
        assert self.mlp is not None
        hidden, residual = self.norm(hidden, residual)
        retrieved, state = self.mixer(hidden, state, context)
        return self.mlp(self.mlp_norm(retrieved, residual)[0], context), residual, state
