"""Llama (Touvron et al. 2023): pre-norm blocks of rotary attention with grouped heads, and SwiGLU.

It is the model of Amber, and the Transformer that the other models are compared with.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from .causal import CausalModel, blank_embeddings
from .config import require_multiple, require_positive
from .errors import ModelError
from .formats.llama import LlamaFormat
from .hybrid import HybridConfig
from .layers import MLP, Attention, AttentionConfig, Block, RMSNorm, Stack
from .layers.rope import Rope, RopeScaling


@dataclass(frozen=True)
class LlamaConfig:
    """The names and defaults are those of transformers."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None  # by default as many as query heads
    head_dim: int | None = None  # by default hidden_size / num_attention_heads
    max_position_embeddings: int = 2048  # the context it was trained for; not a limit
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    pad_token_id: int | None = None  # its embedding starts at zero, and looking it up gives it no gradient
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2
    attention_dropout: float | None = field(default=0.0, compare=False)  # training refuses any but 0

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        require_positive(self, *sizes, "num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps")
        require_positive(self, "attention_dropout", or_zero=True)
        require_multiple(self, "hidden_size", "num_attention_heads")
        require_multiple(self, "num_attention_heads", "num_key_value_heads")
        if not (self.rope_theta > 1 and self.initializer_range >= 0):
            raise ModelError("rope_theta must be above 1, and initializer_range must not be negative")
        if self.pad_token_id is not None and not -self.vocab_size <= self.pad_token_id < self.vocab_size:
            raise ModelError(f"pad_token_id {self.pad_token_id} is outside the vocabulary of {self.vocab_size}")
        if self.rope_scaling is not None and self.rope_scaling.original_max_position_embeddings is None:
            full = dataclasses.replace(self.rope_scaling, original_max_position_embeddings=self.max_position_embeddings)
            object.__setattr__(self, "rope_scaling", full)

    @staticmethod
    def sized(key: str, size: int, c: Any) -> dict[str, Any]:
        return {"num_hidden_layers" if key == "n_layer" else "hidden_size": size}

    def as_hybrid(self) -> HybridConfig:
        """The same model as a hybrid, whose mixers can be replaced."""
        rope = {"theta": self.rope_theta} | ({"scaling": self.rope_scaling.to_json()} if self.rope_scaling else {})
        attention = dict(
            heads=self.num_attention_heads, kv_heads=self.kv_heads, head_dim=self.head_width, rope=rope,
            bias=self.attention_bias, out_bias=self.attention_bias,
        )  # fmt: skip
        return HybridConfig(
            ("attention",), self.num_hidden_layers, self.hidden_size, self.intermediate_size, {"attention": attention},
            self.vocab_size, self.rms_norm_eps, self.tie_word_embeddings, mlp_bias=self.mlp_bias,
        )  # fmt: skip

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def _byte_level(width: int, layers: int) -> LlamaConfig:
    return LlamaConfig(257, width, width * 8 // 3 // 32 * 32, layers, width // 32, bos_token_id=None, eos_token_id=256)


def _smollm2(width: int, inner_width: int, layers: int) -> LlamaConfig:
    shape = LlamaConfig(49152, width, inner_width, layers, width // 64, width // 192, tie_word_embeddings=True)
    return dataclasses.replace(
        shape, max_position_embeddings=8192, rope_theta=100_000.0, rms_norm_eps=1e-5, bos_token_id=0, eos_token_id=0
    )


PRESETS = {
    "llama-tiny": _byte_level(64, 2),
    "llama-1m": _byte_level(128, 5),
    "llama-10m": _byte_level(320, 8),
    "llama-135m": _smollm2(576, 1536, 30),
    "llama-360m": _smollm2(960, 2560, 32),
    "llama-1b": LlamaConfig(32000, 2048, 5632, 22, 32, 4, rms_norm_eps=1e-5),
    "amber-7b": LlamaConfig(pad_token_id=0),
}


class Llama(LlamaFormat, CausalModel):
    family = "llama"
    config_class = LlamaConfig
    config: LlamaConfig
    presets: ClassVar[Mapping[str, LlamaConfig]] = PRESETS

    def __init__(self, config: LlamaConfig) -> None:
        c, width, eps, bias = config, config.hidden_size, config.rms_norm_eps, config.attention_bias
        heads, rope = (c.num_attention_heads, c.kv_heads, c.head_width), Rope(c.rope_theta, c.rope_scaling)
        attention = AttentionConfig(width, *heads, rope=rope, bias=bias, out_bias=bias)
        blocks = [
            Block(
                RMSNorm(width, eps),
                Attention(attention),
                RMSNorm(width, eps),
                MLP(width, c.intermediate_size, c.mlp_bias),
            )
            for _ in range(c.num_hidden_layers)
        ]
        stack = Stack(blocks, RMSNorm(width, eps), blank_embeddings(c.vocab_size, width, c.pad_token_id))
        super().__init__(config, stack, tied=c.tie_word_embeddings)

    def init_weight(self, name: str, weight: Tensor) -> None:
        if weight.dim() == 1:
            weight.fill_(0.0 if name.endswith("bias") else 1.0)
            return
        weight.normal_(0.0, self.config.initializer_range)
        if name == "backbone.embeddings.weight" and self.config.pad_token_id is not None:
            weight[self.config.pad_token_id] = 0.0
