"""OLMo Hybrid: the gated delta rule, and in every fourth layer attention, in a block whose norms come afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..base import rename
from ..causal import BYTES
from ..config import require_positive
from ..hybrid import BlockSpec, HybridConfig
from .folder import Shapes
from .hybrids import PublishedConfig, PublishedHybrid
from .pieces import Piece, by_rows

_MIXERS = {"linear_attention": "gated_delta", "full_attention": "attention"}
_RELEASED_NORMS = {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"}


@dataclass(frozen=True, kw_only=True)
class OlmoHybridConfig(PublishedConfig):
    vocab_size: int = 100352
    hidden_size: int = 3840
    intermediate_size: int = 11008
    num_attention_heads: int = 30
    max_position_embeddings: int = 65536
    use_rope: bool = True  # config.json says that it is false by a rope_theta of null
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    linear_num_key_heads: int | None = None  # by default num_attention_heads, like the next
    linear_num_value_heads: int | None = None
    linear_key_head_dim: int | None = None  # by default the keys fill three quarters of the width
    linear_value_head_dim: int | None = None  # by default twice the keys'
    linear_conv_kernel_dim: int = 4
    linear_allow_neg_eigval: bool = True
    pad_token_id: int | None = 100277
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = 100257

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "intermediate_size", "linear_conv_kernel_dim", "linear_key_head_dim")
        require_positive(self, "linear_value_head_dim", "linear_num_key_heads", "linear_num_value_heads")
        self._require_usual("partial_rotary_factor")
        depth, key_heads = self.num_hidden_layers, self.linear_num_key_heads or self.num_attention_heads
        usual = ["full_attention" if n % 4 == 0 or n == depth < 4 else "linear_attention" for n in range(1, depth + 1)]
        layers = [_MIXERS[kind] for kind in self.layer_types or usual]
        key_dim = self.linear_key_head_dim or int(0.75 * self.hidden_size / key_heads)
        delta = dict(
            key_dim=key_dim, key_heads=key_heads, value_dim=self.linear_value_head_dim or 2 * key_dim,
            value_heads=self.linear_num_value_heads or self.num_attention_heads, d_conv=self.linear_conv_kernel_dim,
            norm_epsilon=1e-5, max_beta=2 if self.linear_allow_neg_eigval else 1,
        )  # fmt: skip
        attention = dict(
            qk_norm="wide_rms", norm_epsilon=self.rms_norm_eps, positions="rope" if self.use_rope else "none"
        )
        norms = tuple("after" if mixer == "attention" else "before" for mixer in layers)
        return self._hybrid(layers, {"gated_delta": delta}, attention, mlp_width=self.intermediate_size, norms=norms)


class OlmoHybrid(PublishedHybrid):
    family = "olmo_hybrid"
    config_class = OlmoHybridConfig
    model_types = ("olmo_hybrid",)
    architecture = "OlmoHybridForCausalLM"
    mixer_names: ClassVar = {"gated_delta": "linear_attn", "attention": "self_attn"}
    renames: ClassVar = {
        "mlp_norm": "post_attention_layernorm",
        "norm_f": "norm",
        "in_proj_z": "g_proj",
        r"in_proj_([ab])\.": r"\1_proj.",
        r"linear_attn\.norm": "linear_attn.o_norm",
        "out_proj": "o_proj",
    }
    presets: ClassVar = {
        "olmo-hybrid-tiny": OlmoHybridConfig(
            **BYTES, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4
        ),
    }
    ignored_keys = frozenset(  # how the decay starts
        {"linear_a_log_min", "linear_a_log_max", "linear_dt_min", "linear_dt_max", "linear_dt_init_floor"}
    )

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        rope = raw.get("rope_parameters")
        if (rope if isinstance(rope, Mapping) and "rope_theta" in rope else raw).get("rope_theta", 1) is None:
            raw = {key: value for key, value in raw.items() if not key.startswith("rope_")} | {"use_rope": False}
        return super().import_config(raw, shapes)

    def export_config(self) -> dict[str, Any]:
        values = super().export_config()
        return values if values.pop("use_rope") else values | {"rope_parameters": {"rope_theta": None}}

    def unsupported_key(self) -> str | None:
        """transformers insists on both kinds of layer."""
        return "layer_types" if len({*self.layout.layers}) < 2 else None

    def block_names(self, spec: BlockSpec) -> dict[str, str]:
        after = {r"(\d)\.norm\.": r"\1.post_attention_layernorm.", r"\.mlp_norm": ".post_feedforward_layernorm"}
        return after if spec.norms == "after" else super().block_names(spec)

    def import_name(self, key: str) -> str | None:
        return super().import_name(rename(key, _RELEASED_NORMS))

    def pieces(self, name: str) -> Sequence[Piece]:
        """Queries, keys and values each have a projection and a convolution of their own."""
        prefix, module, _ = self.export_name(name).rsplit(".", 2) if ".mixer." in name else ("", "", "")
        if (kind := {"in_proj_qkv": "proj", "conv1d": "conv1d"}.get(module)) is None:
            return super().pieces(name)
        c: Any = self.get_submodule(name.rsplit(".", 2)[0]).config
        rows = {"q": c.key_width, "k": c.key_width, "v": c.value_width}
        return by_rows({f"{prefix}.{x}_{kind}.weight": n for x, n in rows.items()}, self.get_parameter(name).shape[1:])

    def other_pieces(self, name: str) -> Sequence[Piece]:
        """transformers saves the convolution in three equal parts, whatever the widths of the keys and the values."""
        if not name.endswith("conv1d.weight"):
            return ()
        thirds = zip(self.pieces(name), (taps := self.get_parameter(name)).chunk(3), strict=False)
        return by_rows({piece.key: len(third) for piece, third in thirds}, taps.shape[1:])
