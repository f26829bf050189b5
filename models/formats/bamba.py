"""Bamba: Mamba-2 with a few layers of attention, whose heads rotate half their channels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ..causal import BYTES
from ..config import require_positive
from ..errors import ModelError
from ..hybrid import HybridConfig
from .folder import Shapes
from .hybrids import PublishedHybrid, WithMamba2, repeated


@dataclass(frozen=True, kw_only=True)
class BambaConfig(WithMamba2):
    vocab_size: int = 128000
    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 262144
    partial_rotary_factor: float = 0.5
    rms_norm_eps: float = 1e-5
    attn_layer_indices: tuple[int, ...] | None = None
    mlp_bias: bool = False
    pad_token_id: int | None = 0

    @classmethod
    def sized(cls, key: str, size: int, c: Any) -> dict[str, Any]:
        attends = repeated([index in (c.attn_layer_indices or ()) for index in range(c.num_hidden_layers)], size)
        indices = {"attn_layer_indices": [index for index, flag in enumerate(attends) if flag]}
        return super().sized(key, size, c) | (indices if key == "n_layer" else {})

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "intermediate_size")
        attending, depth = self.attn_layer_indices or (), range(self.num_hidden_layers)
        if not {*attending} <= {*depth}:
            raise ModelError(f"attn_layer_indices must be below num_hidden_layers, not {list(attending)}")
        layers = ["attention" if index in attending else "mamba2" for index in depth]
        return self._hybrid(layers, self._mamba2(), {}, mlp_width=self.intermediate_size, mlp_bias=self.mlp_bias)


class Bamba(PublishedHybrid):
    family = "bamba"
    config_class = BambaConfig
    model_types = ("bamba",)
    architecture = "BambaForCausalLM"
    mixer_names: ClassVar = {"mamba2": "mamba", "attention": "self_attn"}
    renames: ClassVar = {"mlp_norm": "pre_ff_layernorm", "norm_f": "final_layernorm", r"\.mlp\.": ".feed_forward."}
    presets: ClassVar = {
        "bamba-tiny": BambaConfig(
            **BYTES, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4,
            num_key_value_heads=2, attn_layer_indices=(2,), mamba_n_heads=8, mamba_d_state=16,
        ),
    }  # fmt: skip
    ignored_keys = frozenset(
        {
            "num_logits_to_keep",
            "z_loss_coefficient",
            "attn_rotary_emb",
            "use_mamba_kernels",
            "time_step_min",
            "time_step_max",
        }
    )

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        """transformers reads the share of rotated channels from `rope_parameters` alone."""
        return super().import_config({k: value for k, value in raw.items() if k != "partial_rotary_factor"}, shapes)
