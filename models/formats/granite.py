"""Granite-4-H: Mamba-2 with a few layers of attention, multipliers along the stream, and in most sizes experts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from ..base import rename
from ..causal import BYTES
from ..config import require_positive
from ..hybrid import HybridConfig
from .folder import Shapes
from .hybrids import PublishedHybrid, WithMamba2, balanced_by_loss

_FROM_MODULE_NAMES = {
    r"experts\.gate_up_proj$": "input_linear.weight",
    r"experts\.down_proj$": "output_linear.weight",
    r"router\.weight$": "router.layer.weight",
}


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(WithMamba2):
    vocab_size: int = 32000
    shared_intermediate_size: int = 1024
    layer_types: tuple[Literal["mamba", "attention", "linear_attention", "full_attention"], ...] | None = None
    position_embedding_type: Literal["rope", "nope"] | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float = 1.0  # in place of 1/√head_dim
    logits_scaling: float = 1.0  # divides
    num_local_experts: int = 0  # config.json's default is 8
    num_experts_per_tok: int = 2
    intermediate_size: int = 11008  # of each expert
    router_aux_loss_coef: float = 0.001

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "shared_intermediate_size", "logits_scaling", "attention_multiplier")
        kinds = self.layer_types or ["mamba"] * self.num_hidden_layers
        layers = ["attention" if kind in ("attention", "full_attention") else "mamba2" for kind in kinds]
        positions = "rope" if self.position_embedding_type == "rope" else "none"
        return self._hybrid(
            layers, self._mamba2(), dict(positions=positions, scale=self.attention_multiplier),
            mlp_width=self.shared_intermediate_size, joined_mlp=True, embedding_multiplier=self.embedding_multiplier,
            residual_multiplier=self.residual_multiplier, logit_multiplier=1 / self.logits_scaling, **self._experts(),
        )  # fmt: skip

    def _experts(self) -> dict[str, Any]:
        require_positive(self, "num_local_experts", "router_aux_loss_coef", or_zero=True)
        if not self.num_local_experts:
            return {}
        require_positive(self, "num_experts_per_tok", "intermediate_size")
        options = dict(
            experts=self.num_local_experts, active=self.num_experts_per_tok, expert_width=self.intermediate_size,
            normalize=True, shared_width=self.shared_intermediate_size,
        )  # fmt: skip
        balance = balanced_by_loss(self.router_aux_loss_coef, self.num_experts_per_tok, self.num_hidden_layers)
        return {"mlp": ("experts",), "mlp_options": options | balance}


_TINY = GraniteConfig(
    **BYTES, hidden_size=128, shared_intermediate_size=256, num_hidden_layers=3, num_attention_heads=4,
    layer_types=("mamba", "attention", "mamba"), mamba_n_heads=8, mamba_d_state=16, embedding_multiplier=12,
    residual_multiplier=0.25, attention_multiplier=1 / 32, logits_scaling=3, tie_word_embeddings=True,
)  # fmt: skip


class Granite(PublishedHybrid):
    family = "granite_hybrid"
    config_class = GraniteConfig
    model_types = ("granitemoehybrid",)
    architecture = "GraniteMoeHybridForCausalLM"
    mixer_names: ClassVar = {"mamba2": "mamba", "attention": "self_attn"}
    renames: ClassVar = {
        "mlp_norm": "post_attention_layernorm",
        "norm_f": "norm",
        r"mlp\.(shared\.)?joined_proj": "shared_mlp.input_linear",
        r"mlp\.(shared\.)?down_proj": "shared_mlp.output_linear",
    }
    expert_names: ClassVar = {
        r"mlp\.up_proj": "block_sparse_moe.input_linear",
        r"mlp\.down_proj": "block_sparse_moe.output_linear",
        r"mlp\.router": "block_sparse_moe.router.layer",
    }
    presets: ClassVar = {
        "granite-tiny": _TINY,
        "granite-moe-tiny": replace(
            _TINY, num_local_experts=8, intermediate_size=64, shared_intermediate_size=128, router_aux_loss_coef=0.02
        ),
    }
    ignored_keys = frozenset(
        {"output_router_logits", "init_method", "normalization_function", "time_step_min", "time_step_max"}
    )

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        return super().import_config({"num_local_experts": 8, **raw}, shapes)  # transformers' default

    def unsupported_key(self) -> str | None:
        """transformers' Granite rotates every channel of a head."""
        is_partial = self.config.position_embedding_type == "rope" and self.config.partial_rotary_factor != 1
        return "partial_rotary_factor" if is_partial else None

    def export_config(self) -> dict[str, Any]:
        return super().export_config() | ({} if self.config.num_local_experts else {"num_experts_per_tok": 0})

    def import_name(self, key: str) -> str | None:
        """transformers can also save the experts under the names that its modules have."""
        return super().import_name(rename(key, _FROM_MODULE_NAMES))
