"""LFM2: gated short convolutions, with a few layers of attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..causal import BYTES
from ..config import require_positive
from ..errors import ModelError
from ..hybrid import HybridConfig
from .folder import Shapes
from .hybrids import PublishedConfig, PublishedHybrid, repeated

_OLDER_KEYS = {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}


@dataclass(frozen=True, kw_only=True)
class Lfm2Config(PublishedConfig):
    vocab_size: int = 65536
    hidden_size: int = 2560
    intermediate_size: int = 12288
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 128000
    rope_theta: float = 1_000_000.0
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    conv_bias: bool = False
    conv_L_cache: int = 3  # the convolution's taps
    block_auto_adjust_ff_dim: bool = True  # take two thirds of intermediate_size, then multiply it and round it up
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: int = 256
    full_attn_idxs: tuple[int, ...] | None = None  # without layer_types; by default every layer
    layer_types: tuple[Literal["conv", "full_attention"], ...] | None = None
    pad_token_id: int | None = 0

    @classmethod
    def sized(cls, key: str, size: int, c: Any) -> dict[str, Any]:
        return super().sized(key, size, c) | ({"layer_types": repeated(_kinds(c), size)} if key == "n_layer" else {})

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "intermediate_size", "conv_L_cache", "block_ffn_dim_multiplier", "block_multiple_of")
        self._require_usual("partial_rotary_factor", "attention_bias")
        width = 2 * self.intermediate_size // 3 if self.block_auto_adjust_ff_dim else self.intermediate_size
        if self.block_auto_adjust_ff_dim and self.block_ffn_dim_multiplier is not None:
            width = int(self.block_ffn_dim_multiplier * width)
            width += -width % self.block_multiple_of
        return self._hybrid(
            ["lfm2_conv" if kind == "conv" else "attention" for kind in _kinds(self)],
            {"lfm2_conv": dict(d_conv=self.conv_L_cache, bias=self.conv_bias)},
            dict(qk_norm="rms", norm_epsilon=self.rms_norm_eps), mlp_width=width,
        )  # fmt: skip


def _kinds(c: Any) -> list[str]:
    attending = range(c.num_hidden_layers) if c.full_attn_idxs is None else c.full_attn_idxs
    return list(c.layer_types or ("full_attention" if i in attending else "conv" for i in range(c.num_hidden_layers)))


class Lfm2(PublishedHybrid):
    family = "lfm2"
    config_class = Lfm2Config
    model_types = ("lfm2",)
    architecture = "Lfm2ForCausalLM"
    mixer_names: ClassVar = {"lfm2_conv": "conv", "attention": "self_attn"}
    key_names: ClassVar = {"rms_norm_eps": "norm_eps"}
    renames: ClassVar = {
        "input_layernorm": "operator_norm",
        "mlp_norm": "ffn_norm",
        "norm_f": "embedding_norm",
        r"\.([qk])_norm": r".\1_layernorm",
        r"\.o_proj": ".out_proj",
        r"mlp\.gate_proj": "feed_forward.w1",
        r"mlp\.down_proj": "feed_forward.w2",
        r"mlp\.up_proj": "feed_forward.w3",
    }
    presets: ClassVar = {
        "lfm2-tiny": Lfm2Config(
            **BYTES, hidden_size=128, intermediate_size=384, num_hidden_layers=4, num_attention_heads=4,
            num_key_value_heads=2, layer_types=("conv", "conv", "full_attention", "conv"),
        ),
    }  # fmt: skip
    ignored_keys = frozenset(  # the releases' copies of other keys, and their initialisation
        {"block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads", "theta", "block_use_swiglu"}
        | {"block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init"}
        | {"use_pos_enc"}
    )

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        for key in ("block_use_swiglu", "use_pos_enc"):
            if not raw.get(key, True):
                raise ModelError(f"{key} is false, which is not supported in an lfm2 model")
        newer = {key: value for key, value in raw.items() if key not in _OLDER_KEYS}
        return super().import_config(newer | {new: raw[old] for old, new in _OLDER_KEYS.items() if old in raw}, shapes)
