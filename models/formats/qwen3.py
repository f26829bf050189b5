"""Qwen3: a Llama whose queries and keys are normalised, head by head."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ..causal import BYTES
from ..config import require_positive
from ..errors import ModelError
from ..hybrid import HybridConfig
from .hybrids import PublishedConfig, PublishedHybrid


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(PublishedConfig):
    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int | None = 32
    head_dim: int | None = 128
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # without layer_types: the first layer that has a window
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "intermediate_size", "sliding_window")
        self._require_usual("partial_rotary_factor")
        size = self.sliding_window if self.use_sliding_window else None
        slides = [kind == "sliding_attention" for kind in self.layer_types or ()] or [
            bool(size) and index >= self.max_window_layers for index in range(self.num_hidden_layers)
        ]
        if any(slides) and not size:
            raise ModelError("layer_types has sliding_attention, which needs use_sliding_window and a sliding_window")
        return self._hybrid(
            ["window" if flag else "attention" for flag in slides], {"window": {"size": size}} if any(slides) else {},
            dict(qk_norm="rms", norm_epsilon=self.rms_norm_eps), mlp_width=self.intermediate_size,
        )  # fmt: skip


class Qwen3(PublishedHybrid):
    family = "qwen3"
    config_class = Qwen3Config
    model_types = ("qwen3",)
    architecture = "Qwen3ForCausalLM"
    mixer_names: ClassVar = {"attention": "self_attn", "window": "self_attn"}
    renames: ClassVar = {"mlp_norm": "post_attention_layernorm", "norm_f": "norm"}
    presets: ClassVar = {
        "qwen3-tiny": Qwen3Config(
            **BYTES, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4,
            num_key_value_heads=2, head_dim=32, tie_word_embeddings=True,
        ),
    }  # fmt: skip
