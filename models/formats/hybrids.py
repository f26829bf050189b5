"""What the published hybrids' formats share. Each is transformers' own: its config's keys and its weights' names."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from ..base import rename
from ..config import build_config, require_multiple, require_positive, require_silu
from ..errors import ModelError
from ..hybrid import BlockSpec, Hybrid, HybridConfig
from ..layers import ExpertLinear
from ..layers.rope import RopeScaling
from .folder import Shapes
from .llama import DecoderFormat, import_rope
from .pieces import Piece, by_rows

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

    @classmethod
    def sized(cls, key: str, size: int, c: Any) -> dict[str, Any]:
        """A list of the layers' types is repeated or cut short, as a hybrid's `layers` is."""
        if key == "d_model":
            return {"hidden_size": size}
        kinds = getattr(c, "layer_types", None)
        return {"num_hidden_layers": size} | ({"layer_types": repeated(kinds, size)} if kinds else {})

    def as_hybrid(self) -> HybridConfig:
        raise NotImplementedError

    def _require_usual(self, *keys: str) -> None:
        """For keys that other families have, and that transformers would pass over in this one."""
        for key in keys:
            if getattr(self, key) != (usual := getattr(type(self), key)):
                raise ModelError(f"{key} must be {usual} in this family of models, not {getattr(self, key)}")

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
        mixers = {**mixers, "attention": llama | attention}
        if "window" in mixers:
            mixers["window"] = mixers["attention"] | mixers["window"]
        return HybridConfig(
            tuple(layers), len(layers), self.hidden_size, mixers=mixers,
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

    @classmethod
    def sized(cls, key: str, size: int, c: Any) -> dict[str, Any]:
        return super().sized(key, size, c) | ({"mamba_d_head": "auto"} if key == "d_model" else {})

    def _mamba2(self, inner: int | None = None) -> dict[str, Any]:
        """`inner` is the width of all the heads, if that is not mamba_expand × hidden_size."""
        require_positive(self, "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "mamba_expand")
        require_positive(self, "mamba_chunk_size")
        require_multiple(self, "mamba_n_heads", "mamba_n_groups")
        width_key = "mamba_d_ssm" if hasattr(self, "mamba_d_ssm") else "mamba_expand × hidden_size"
        inner = inner or self.mamba_expand * self.hidden_size
        if inner % self.mamba_n_heads or self.mamba_d_head not in ("auto", inner // self.mamba_n_heads):
            raise ModelError(f"mamba_n_heads × mamba_d_head must equal {width_key}, {inner}")
        options = dict(
            d_state=self.mamba_d_state, d_conv=self.mamba_d_conv, heads=self.mamba_n_heads, groups=self.mamba_n_groups,
            head_dim=inner // self.mamba_n_heads, use_bias=self.mamba_proj_bias, use_conv_bias=self.mamba_conv_bias,
            layer_norm_epsilon=self.rms_norm_eps, time_step_limit=self.time_step_limit or (0.0, math.inf),
        )  # fmt: skip
        return {"mamba2": options}


def repeated(pattern: Sequence[Any], length: int) -> tuple[Any, ...]:
    return tuple(itertools.islice(itertools.cycle(pattern), length))


def balanced_by_loss(coefficient: float, active: int, layers: int) -> dict[str, Any]:
    """The options of `experts` for a `router_aux_loss_coef`.

    transformers' loss is a mean over the layers, in which the experts' shares add up to `active`.
    """
    return {"balance": "loss", "balance_rate": coefficient * active / layers} if coefficient else {"balance": "none"}


class PublishedHybrid(DecoderFormat, Hybrid):
    """A `Hybrid` whose config and weights go by another program's names."""

    model_types: ClassVar[tuple[str, ...]]  # the first is written
    architecture: ClassVar[str]
    mixer_names: ClassVar[Mapping[str, str]]  # ours -> the module's name in a layer
    expert_names: ClassVar[Mapping[str, str]] = {}  # renames for the layers with experts, before the others
    expert_pieces: ClassVar[tuple[str, ...]] = ()  # if each expert has its own tensors, those that make up up_proj
    key_names: ClassVar[Mapping[str, str]] = {}  # a field of the config -> its key in config.json, if that differs
    ignored_keys: ClassVar[frozenset[str]] = frozenset()
    unset_keys: ClassVar[tuple[str, ...]] = ()  # what we lack, so that they must be null, zero or false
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
        fields = cls.config_class.__dataclass_fields__
        unset = {*cls.unset_keys, "num_experts", "num_local_experts"} - fields.keys()
        if given := sorted(key for key in unset if raw.get(key)):
            raise ModelError(f"{given[0]} is {raw[given[0]]!r}, which is not supported in a {cls.family} model")
        require_silu(raw)
        ours = {theirs: own for own, theirs in cls.key_names.items()}
        values = {"rope_theta": fields["rope_theta"].default} | {ours.get(key, key): x for key, x in raw.items()}
        ignored = _READ | cls.ignored_keys | unset | {"initializer_range"}
        return build_config(cls.config_class, values | import_rope(values), ignored)

    def export_config(self) -> dict[str, Any]:
        values, scaling = dataclasses.asdict(self.config), self.config.rope_scaling
        rope = {key: values.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
        del values["rope_scaling"]
        if values.get("time_step_limit") in (None, (0, math.inf)):
            values.pop("time_step_limit", None)  # strict JSON has no infinity
        values["head_dim"] = self.layout.mixers["attention"]["head_dim"]
        values["num_key_value_heads"] = self.layout.mixers["attention"]["kv_heads"]
        values["rope_parameters"] = rope | (scaling.to_json() if scaling else {"rope_type": "default"})
        values = {self.key_names.get(key, key): value for key, value in values.items()}
        return {"architectures": [self.architecture], "model_type": self.model_types[0], **values}

    def stored_name(self, name: str) -> str:
        own = {r"^backbone\.": "", "^embeddings": "embed_tokens", r"\.unscaled\.": "."}
        if spec := self._spec_of(name):
            for mixer in spec.mixers:  # side by side, each is a module of its own name
                own[rf"\.mixer\.{mixer}\." if len(spec.mixers) > 1 else r"\.mixer\."] = f".{self.mixer_names[mixer]}."
            own |= self.block_names(spec)
        return rename(name, own | {**self.renames})

    def block_names(self, spec: BlockSpec) -> dict[str, str]:
        """The renames that depend on what a block is made of."""
        return {r"(\d)\.norm\.": r"\1.input_layernorm."} | ({**self.expert_names} if spec.mlp == "experts" else {})

    def pieces(self, name: str) -> Sequence[Piece]:
        if name.endswith("router.shares"):  # only balancing reads it, and transformers has no place for it
            return []
        if not self.expert_pieces or not isinstance(self.get_submodule(name.rpartition(".")[0]), ExpertLinear):
            return super().pieces(name)
        (experts, rows, columns), prefix = self.get_parameter(name).shape, self.export_name(name).rpartition(".")[0]
        parts = self.expert_pieces if ".up_proj." in name else ("down_proj",)
        keys = [{f"{prefix}.{expert}.{part}.weight": rows // len(parts) for part in parts} for expert in range(experts)]
        return [piece for expert, own in enumerate(keys) for piece in by_rows(own, [columns], expert)]

    def _spec_of(self, name: str) -> BlockSpec | None:
        return self.specs[int(name.split(".")[2])] if name.startswith("backbone.layers.") else None
