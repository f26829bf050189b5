"""Nemotron-H: each block is one of Mamba-2, attention without positions, an MLP of squared ReLUs, or experts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..causal import BYTES
from ..config import convert, require_multiple, require_positive
from ..errors import ModelError
from ..hybrid import NONE, BlockSpec, HybridConfig
from .folder import Shapes
from .hybrids import PublishedConfig, PublishedHybrid

# The type of a block -> its letter in hybrid_override_pattern, its mixer and its MLP
_BLOCKS = {
    "linear_attention": ("M", "mamba2", NONE),
    "full_attention": ("*", "attention", NONE),
    "mlp": ("-", NONE, "relu2"),
    "moe": ("E", NONE, "experts"),
}
_OLDER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias", "mamba_chunk_size": "chunk_size",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class NemotronHConfig(PublishedConfig):
    vocab_size: int = 131072
    num_hidden_layers: int = 4
    layer_types: tuple[Literal["linear_attention", "full_attention", "mlp", "moe"], ...] = (
        "linear_attention", "moe", "full_attention", "mlp",
    )  # fmt: skip
    num_key_value_heads: int | None = 8
    head_dim: int | None = 128
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    pad_token_id: int | None = 0
    intermediate_size: int = 21504
    mlp_bias: bool = False
    ssm_state_size: int = 128
    mamba_num_heads: int = 128
    mamba_head_dim: int = 64
    n_groups: int = 8
    conv_kernel: int = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: tuple[float, float] = (0.0, math.inf)
    chunk_size: int = 128  # transformers' SSD block, which changes no result
    n_routed_experts: int = 8
    num_experts_per_tok: int = 2
    moe_intermediate_size: int = 7688
    moe_shared_expert_intermediate_size: int = 7688
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool = True
    n_group: int = 1  # of experts, among which a token is kept to the best `topk_group`
    topk_group: int = 1

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "intermediate_size", "ssm_state_size", "mamba_num_heads", "mamba_head_dim", "n_groups")
        require_positive(self, "conv_kernel", "chunk_size")
        require_positive(self, "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "n_group")
        require_positive(self, "moe_shared_expert_intermediate_size", "routed_scaling_factor", "topk_group")
        require_multiple(self, "mamba_num_heads", "n_groups")
        self._require_usual("attention_bias")
        mamba = dict(
            d_state=self.ssm_state_size, d_conv=self.conv_kernel, heads=self.mamba_num_heads, groups=self.n_groups,
            head_dim=self.mamba_head_dim, use_bias=self.use_bias, use_conv_bias=self.use_conv_bias,
            layer_norm_epsilon=self.rms_norm_eps, time_step_limit=self.time_step_limit,
        )  # fmt: skip
        experts = dict(
            experts=self.n_routed_experts, active=self.num_experts_per_tok, expert_width=self.moe_intermediate_size,
            activation="relu2", router="sigmoid", normalize=self.norm_topk_prob, scale=self.routed_scaling_factor,
            groups=self.n_group, active_groups=self.topk_group, shared_width=self.moe_shared_expert_intermediate_size,
        )  # fmt: skip
        mlps = tuple(_BLOCKS[kind][2] for kind in self.layer_types)
        return self._hybrid(
            [_BLOCKS[kind][1] for kind in self.layer_types], {"mamba2": mamba}, {"positions": "none"}, mlp=mlps,
            mlp_width=self.intermediate_size, mlp_options=experts if "experts" in mlps else {},
            mlp_bias=self.mlp_bias and {*mlps} != {NONE},
        )  # fmt: skip


class NemotronH(PublishedHybrid):
    family = "nemotron_h"
    config_class = NemotronHConfig
    model_types = ("nemotron_h",)
    architecture = "NemotronHForCausalLM"
    mixer_names: ClassVar = {"mamba2": "mixer", "attention": "mixer"}
    key_names: ClassVar = {"rms_norm_eps": "layer_norm_epsilon", "layer_types": "layers_block_type"}
    renames: ClassVar = {"embed_tokens": "embeddings", "mlp_norm": "norm", r"\.mlp\.": ".mixer."}
    expert_names: ClassVar = {
        r"mlp\.(up|down)_proj\.weight": r"mlp.experts.\1_proj",
        r"router\.bias": "gate.e_score_correction_bias",
        r"router\.": "gate.",
        r"shared\.": "shared_experts.",
    }
    expert_pieces = ("up_proj",)
    presets: ClassVar = {
        "nemotron-h-tiny": NemotronHConfig(
            **BYTES, hidden_size=128, intermediate_size=384, num_attention_heads=4, num_key_value_heads=2, head_dim=32,
            ssm_state_size=16, mamba_num_heads=8, mamba_head_dim=32, n_groups=2, moe_intermediate_size=96,
            moe_shared_expert_intermediate_size=192,
        ),
    }  # fmt: skip
    unset_keys = ("moe_latent_size", "sliding_window", "hidden_dropout")
    ignored_keys = frozenset(
        {"mlp_hidden_act", "mamba_hidden_act", "expand", "mamba_expand", "mamba_proj_bias", "n_shared_experts"}
        | {"time_step_min", "time_step_max", "time_step_floor", "time_step_rank", "rescale_prenorm_residual"}
        | {"mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor", "norm_eps", "attention_head_dim"}
        | {"use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32", "moe_shared_expert_overlap"}
        | {"num_logits_to_keep", "output_router_logits", "hybrid_override_pattern"}
        | {"num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"}
    )

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        for key, usual in (("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")):
            if raw.get(key, usual) != usual:
                raise ModelError(f'{key} must be "{usual}", not {raw[key]!r}')
        listed = convert("layers_block_type", raw.get("layers_block_type") or (), tuple[str, ...])
        letters = convert("hybrid_override_pattern", raw.get("hybrid_override_pattern") or "", str)
        by_letter = {letter: kind for kind, (letter, _, _) in _BLOCKS.items()}
        kinds = [_OLDER_TYPES.get(x, x) for x in listed] or [by_letter.get(x, x) for x in letters]
        kinds = kinds or list(NemotronHConfig.layer_types)
        values = {key: value for key, value in raw.items() if key not in _OLDER_KEYS}
        values |= {new: raw[old] for old, new in _OLDER_KEYS.items() if old in raw}
        return super().import_config(values | {"layers_block_type": kinds, "num_hidden_layers": len(kinds)}, shapes)

    def export_config(self) -> dict[str, Any]:
        values = super().export_config()
        del values["rope_parameters"]
        return values

    def block_names(self, spec: BlockSpec) -> dict[str, str]:
        return {**self.expert_names} if spec.mlp == "experts" else {}

    def import_name(self, key: str) -> str | None:
        """A release may also hold layers that predict further tokens."""
        return None if key.startswith("mtp.") else super().import_name(key.removeprefix("backbone."))

    def export_name(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"backbone.{self.stored_name(name)}"
