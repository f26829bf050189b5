"""Qwen3.5's text model: the gated delta rule, with gated attention in every fourth layer."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..causal import BYTES
from ..config import require_multiple, require_positive
from ..hybrid import HybridConfig
from .hybrids import PublishedConfig, PublishedHybrid

_MIXERS = {"linear_attention": "gated_delta", "full_attention": "attention"}


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(PublishedConfig):
    vocab_size: int = 248320
    intermediate_size: int = 12288
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 32768
    partial_rotary_factor: float = 0.25
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: int = 4  # without layer_types
    linear_conv_kernel_dim: int = 4
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "full_attention_interval", "intermediate_size")
        require_positive(self, "linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim")
        require_positive(self, "linear_num_key_heads", "linear_num_value_heads")
        require_multiple(self, "linear_num_value_heads", "linear_num_key_heads")
        usual = [
            "linear_attention" if number % self.full_attention_interval else "full_attention"
            for number in range(1, self.num_hidden_layers + 1)
        ]
        delta = dict(
            key_dim=self.linear_key_head_dim, key_heads=self.linear_num_key_heads, d_conv=self.linear_conv_kernel_dim,
            value_dim=self.linear_value_head_dim, value_heads=self.linear_num_value_heads,
            norm_epsilon=self.rms_norm_eps,
        )  # fmt: skip
        attention = dict(qk_norm="zero_centered", norm_epsilon=self.rms_norm_eps, gate="q_proj")
        layers = [_MIXERS[kind] for kind in self.layer_types or usual]
        return self._hybrid(
            layers, {"gated_delta": delta}, attention, mlp_width=self.intermediate_size, zero_centered_norms=True
        )


TINY: dict[str, Any] = dict(
    **BYTES, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4, head_dim=32,
    num_key_value_heads=2, linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=4,
    linear_num_value_heads=4, tie_word_embeddings=True,
)  # fmt: skip


class Qwen35(PublishedHybrid):
    family = "qwen3_5"
    config_class: ClassVar[type[Any]] = Qwen35Config
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5")
    architecture = "Qwen3_5ForCausalLM"
    mixer_names: ClassVar = {"gated_delta": "linear_attn", "attention": "self_attn"}
    renames: ClassVar = {"mlp_norm": "post_attention_layernorm", "norm_f": "norm"}
    presets: ClassVar = {"qwen3.5-tiny": Qwen35Config(**TINY)}
    ignored_keys = frozenset(
        {
            "attn_output_gate",
            "mamba_ssm_dtype",
            "mlp_only_layers",
            "mtp_num_hidden_layers",
            "mtp_use_dedicated_embeddings",
        }
    )

    def export_config(self) -> dict[str, Any]:
        kinds = {mixer: kind for kind, mixer in _MIXERS.items()}
        return super().export_config() | {"layer_types": [kinds[mixer] for mixer in self.layout.layers]}

    def import_name(self, key: str) -> str | None:
        """A release also holds a vision tower, and a layer that predicts further tokens."""
        if key.startswith(("model.visual.", "mtp.")):
            return None
        return super().import_name(key.replace("model.language_model.", "model.", 1))
