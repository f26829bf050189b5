"""Falcon-H1: Mamba-2 and attention side by side in every block, with the constant multipliers of μP."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..causal import BYTES
from ..config import require_positive
from ..hybrid import HybridConfig
from .hybrids import PublishedHybrid, WithMamba2


@dataclass(frozen=True, kw_only=True)
class FalconH1Config(WithMamba2):
    vocab_size: int = 128000
    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    pad_token_id: int | None = 0
    mlp_bias: bool = False
    mamba_d_ssm: int | None = 1024  # the width of all the heads, in place of mamba_expand × hidden_size
    mamba_rms_norm: bool = False
    mamba_norm_before_gate: bool = True
    projectors_bias: bool = False  # of Mamba's out_proj
    embedding_multiplier: float = 1.0
    lm_head_multiplier: float = 1.0
    attention_in_multiplier: float = 1.0
    attention_out_multiplier: float = 1.0
    key_multiplier: float = 1.0
    ssm_in_multiplier: float = 1.0
    ssm_out_multiplier: float = 1.0
    ssm_multipliers: tuple[float, float, float, float, float] | None = None  # of z, x, B, C and the step size
    mlp_multipliers: tuple[float, float] | None = None  # of the gate and of the output

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "intermediate_size", "mamba_d_ssm", "lm_head_multiplier")
        self._require_usual("partial_rotary_factor")
        entering = {"input": self.attention_in_multiplier}
        attention = {
            "q_proj": entering,
            "k_proj": entering | {"output": self.key_multiplier},
            "v_proj": entering,
            "o_proj": {"output": self.attention_out_multiplier},
        }
        gate, down = self.mlp_multipliers or (1.0, 1.0)
        return self._hybrid(
            ["mamba2+attention"] * self.num_hidden_layers, {"mamba2": self._mamba_options()},
            {"multipliers": attention}, mlp_width=self.intermediate_size, mlp_bias=self.mlp_bias,
            mlp_options={"multipliers": {"gate_proj": {"output": gate}, "down_proj": {"output": down}}},
            embedding_multiplier=self.embedding_multiplier, logit_multiplier=self.lm_head_multiplier,
        )  # fmt: skip

    def _mamba_options(self) -> dict[str, Any]:
        options = self._mamba2(self.mamba_d_ssm)["mamba2"]
        inner, shared = options["heads"] * options["head_dim"], self.mamba_n_groups * self.mamba_d_state
        sizes, factors = (inner, inner, shared, shared, self.mamba_n_heads), self.ssm_multipliers
        sections = list(zip(sizes, factors, strict=True)) if factors else 1.0
        multipliers = {
            "in_proj": {"input": self.ssm_in_multiplier, "output": sections},
            "out_proj": {"output": self.ssm_out_multiplier},
        }
        gate = "alone" if not self.mamba_rms_norm else "after_norm" if self.mamba_norm_before_gate else "before_norm"
        return {**options, "gate": gate, "out_bias": self.projectors_bias, "multipliers": multipliers}


class FalconH1(PublishedHybrid):
    family = "falcon_h1"
    config_class = FalconH1Config
    model_types = ("falcon_h1",)
    architecture = "FalconH1ForCausalLM"
    mixer_names: ClassVar = {"mamba2": "mamba", "attention": "self_attn"}
    renames: ClassVar = {"mlp_norm": "pre_ff_layernorm", "norm_f": "final_layernorm", r"\.mlp\.": ".feed_forward."}
    presets: ClassVar = {
        "falcon-h1-tiny": FalconH1Config(
            **BYTES, hidden_size=128, intermediate_size=256, num_hidden_layers=3, num_attention_heads=4,
            num_key_value_heads=2, mamba_d_ssm=192, mamba_n_heads=6, mamba_d_state=16,
        ),
    }  # fmt: skip
    unset_keys = ("attn_layer_indices", "sliding_window")
    ignored_keys = frozenset(
        {"num_logits_to_keep", "mamba_use_mlp", "mlp_expansion_factor", "time_step_min", "time_step_max"}
    )
