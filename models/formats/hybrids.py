"""What the published hybrids' formats share. Each is transformers' own: its config's keys and its weights' names."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from ..base import rename
from ..config import build_config, require_multiple, require_positive, require_silu
from ..errors import ModelError
from ..hybrid import Hybrid, HybridConfig
from ..layers.rope import RopeScaling
from .folder import Shapes
from .llama import DecoderFormat, import_rope

_READ = frozenset({"hidden_act", "rope_parameters"})


@dataclass(frozen=True, kw_only=True)
class PublishedConfig:
    vocab_size: int
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    attention_bias: bool = False
    max_position_embeddings: int = 2048  # the context it was trained for; not a limit
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    partial_rotary_factor: float = 1.0
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2
    attention_dropout: float | None = field(default=0.0, compare=False)  # training refuses any but 0

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        require_positive(self, *sizes, "head_dim", "rope_theta", "max_position_embeddings")
        require_positive(self, "rms_norm_eps", "attention_dropout", or_zero=True)
        require_multiple(self, "num_attention_heads", "num_key_value_heads")
        if not 0 < self.partial_rotary_factor <= 1:
            raise ModelError(f"partial_rotary_factor must be above 0 and at most 1, not {self.partial_rotary_factor}")

    def as_hybrid(self) -> HybridConfig:
        raise NotImplementedError

    def _hybrid(self, layers: list[str], mixers: Mapping[str, Any], attention: Any, **others: Any) -> HybridConfig:
        """`attention` holds what this model's has beyond a Llama's."""
        if len(layers) != self.num_hidden_layers:
            raise ModelError(
                f"layer_types has {len(layers)} entries, but num_hidden_layers is {self.num_hidden_layers}"
            )
        rope: dict[str, Any] = {"theta": self.rope_theta, "fraction": self.partial_rotary_factor}
        if scaling := self.rope_scaling:
            rope["scaling"] = {"original_max_position_embeddings": self.max_position_embeddings} | scaling.to_json()
        llama = dict(
            heads=self.num_attention_heads, kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads, bias=self.attention_bias,
            out_bias=self.attention_bias, rope=rope,
        )  # fmt: skip
        return HybridConfig(
            tuple(layers), len(layers), self.hidden_size, mixers={**mixers, "attention": llama | attention},
            vocab_size=self.vocab_size, norm_epsilon=self.rms_norm_eps, tie_embeddings=self.tie_word_embeddings,
            **others,
        )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class WithMamba2(PublishedConfig):
    mamba_n_heads: int = 128
    mamba_d_head: int | Literal["auto"] = "auto"
    mamba_n_groups: int = 1
    mamba_d_state: int = 256
    mamba_d_conv: int = 4
    mamba_expand: int = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    mamba_chunk_size: int = 256  # transformers' SSD block, which changes no result
    time_step_limit: tuple[float, float] | None = (0.0, math.inf)

    def _mamba2(self) -> dict[str, Any]:
        require_positive(self, "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "mamba_expand")
        require_positive(self, "mamba_chunk_size")
        require_multiple(self, "mamba_n_heads", "mamba_n_groups")
        inner = self.mamba_expand * self.hidden_size
        if inner % self.mamba_n_heads or self.mamba_d_head not in ("auto", inner // self.mamba_n_heads):
            raise ModelError(f"mamba_n_heads × mamba_d_head must equal mamba_expand × hidden_size, {inner}")
        options = dict(
            d_state=self.mamba_d_state, d_conv=self.mamba_d_conv, expand=self.mamba_expand, groups=self.mamba_n_groups,
            head_dim=inner // self.mamba_n_heads, use_bias=self.mamba_proj_bias, use_conv_bias=self.mamba_conv_bias,
            layer_norm_epsilon=self.rms_norm_eps, time_step_limit=self.time_step_limit or (0.0, math.inf),
        )  # fmt: skip
        return {"mamba2": options}


class PublishedHybrid(DecoderFormat, Hybrid):
    """A `Hybrid` whose config and weights go by another program's names."""

    model_types: ClassVar[tuple[str, ...]]  # the first is written
    architecture: ClassVar[str]
    mixer_names: ClassVar[Mapping[str, str]]  # ours -> the module's name in a layer
    ignored_keys: ClassVar[frozenset[str]] = frozenset()
    presets: ClassVar[Mapping[str, Any]] = {}
    config: Any

    @classmethod
    def lay_out(cls, config: Any) -> HybridConfig:
        return config.as_hybrid()  # type: ignore[no-any-return]

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        return raw.get("model_type") in cls.model_types

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        for key in ("num_experts", "num_local_experts"):
            if raw.get(key):
                raise ModelError(f"mixtures of experts are not supported, and {key} is {raw[key]}; use a dense model")
        require_silu(raw)
        ignored = _READ | cls.ignored_keys | {"initializer_range", "num_experts", "num_local_experts"}
        return build_config(cls.config_class, {**raw, **import_rope(raw)}, ignored)

    def export_config(self) -> dict[str, Any]:
        values, scaling = dataclasses.asdict(self.config), self.config.rope_scaling
        rope = {key: values.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
        del values["rope_scaling"]
        if values.get("time_step_limit") in (None, (0, math.inf)):
            values.pop("time_step_limit", None)  # strict JSON has no infinity
        values["head_dim"] = self.layout.mixers["attention"]["head_dim"]
        values["num_key_value_heads"] = self.layout.mixers["attention"]["kv_heads"]
        values["rope_parameters"] = rope | (scaling.to_json() if scaling else {"rope_type": "default"})
        return {"architectures": [self.architecture], "model_type": self.model_types[0], **values}

    def stored_name(self, name: str) -> str:
        own = {r"^backbone\.": "", "^embeddings": "embed_tokens", r"(\d)\.norm\.": r"\1.input_layernorm."}
        if name.startswith("backbone.layers."):
            own[r"\.mixer\."] = f".{self.mixer_names[self.layout.layers[int(name.split('.')[2])]]}."
        return rename(name, {**own, **self.renames})
