"""Llama in transformers' format, which is ours too."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from ..config import build_config, convert, require_no_dropout, require_silu
from ..errors import ModelError
from ..layers.rope import Rope, RopeScaling
from .folder import Shapes
from .stock import TransformersFormat

BLOCK_NAMES = {
    r"(\d)\.norm\.": r"\1.input_layernorm.",
    r"\.mixer\.": ".self_attn.",
    "mlp_norm": "post_attention_layernorm",
    "norm_f": "norm",
}


class DecoderFormat(TransformersFormat):
    """What transformers' models with attention share."""

    def train(self, mode: bool = True) -> Self:
        if mode:
            require_no_dropout(self.config, "attention_dropout")
        return super().train(mode)

    def import_name(self, key: str) -> str | None:
        return None if key.endswith("rotary_emb.inv_freq") else key.removeprefix("model.")

    def export_name(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"model.{self.stored_name(name)}"


class LlamaFormat(DecoderFormat):
    renames: ClassVar = {r"^backbone\.": "", "^embeddings": "embed_tokens", **BLOCK_NAMES}

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        return raw.get("model_type") == "llama"

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        require_silu(raw)
        if (rope := import_rope(raw)).pop("partial_rotary_factor", 1) != 1:
            raise ModelError("partial_rotary_factor is not supported; a Llama rotates every channel")
        return build_config(cls.config_class, {**raw, **rope}, _IGNORED_KEYS)

    def export_config(self) -> dict[str, Any]:
        config = self.config
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            **dataclasses.asdict(config),
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_width,
            "rope_scaling": config.rope_scaling and config.rope_scaling.to_json(),  # transformers 4 and 5 read this
        }


# Keys of published Llamas that are read above, or that transformers does not read either.
_IGNORED_KEYS = frozenset(
    {"hidden_act", "rope_parameters", "pretraining_tp", "max_sequence_length", "is_llama_config"}
    | {"rope_interleaved", "sliding_window", "unsloth_fixed", "unsloth_version"}
)


def import_rope(raw: Mapping[str, Any]) -> dict[str, Any]:
    """`rope_theta` and `rope_scaling`, from themselves or from the `rope_parameters` of transformers 5."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise ModelError(f"the RoPE settings must be a JSON object, not {given!r}")
    inert = ("finetuned", "mrope_section", "mrope_interleaved")  # the last two are for images
    scaling = {key: value for key, value in given.items() if value is not None and key not in inert}
    rope = {"rope_theta": scaling.pop("rope_theta", raw.get("rope_theta", Rope.theta))}
    rope |= {key: scaling.pop(key) for key in ("partial_rotary_factor",) if key in scaling}
    if scaling.setdefault("rope_type", scaling.pop("type", "default")) == "default":
        return rope | {"rope_scaling": None}
    RopeScaling(str(scaling["rope_type"]), 1.0)  # an unknown type is refused by name, before its keys are
    gains = [convert(key, scaling.pop(key, 0), float) for key in ("mscale", "mscale_all_dim")]
    if not all(0 <= gain < math.inf for gain in gains):
        raise ModelError(f"mscale and mscale_all_dim must be finite and not negative, not {gains}")
    result = build_config(RopeScaling, scaling)
    if all(gains) and result.attention_factor is None:
        above, below = (1 + 0.1 * gain * math.log(result.factor) for gain in gains)
        result = dataclasses.replace(result, attention_factor=above / below)
    return rope | {"rope_scaling": result}
