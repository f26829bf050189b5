"""Keys that longzoo does not know, in a config that transformers wrote: it keeps whatever it is given."""

import difflib
import warnings
from typing import Any

from ..base import LanguageModel
from ..config import UnknownKey
from ..errors import ModelError
from .folder import ModelFolder

# What relatives of our families set to compute something else. Unset, zero and a factor of one are harmless.
_COMPUTING = frozenset(
    {"quantization_config", "compression_config", "num_experts", "num_local_experts", "n_routed_experts"}
    | {"partial_rotary_factor", "rotary_pct", "rope_ratio", "no_rope_layers", "alibi", "use_sliding_window"}
    | {"attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "qk_layernorm", "use_qk_norm", "qk_norm"}
    | {"logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier", "attention_multiplier"}
    | {"scale_emb", "scale_depth", "mixer_rms_eps", "attention_chunk_size", "add_cross_attention"}
)


def import_config(family: type[LanguageModel], folder: ModelFolder) -> Any:
    """Passes over such keys with a warning. Our own configs, and those of programs that are strict, stay strict."""
    given = _text_part(folder.config)
    raw = dict(given)
    lenient = "transformers_version" in raw or ("model_type" in raw and folder.family is None)
    fields = family.config_class.__dataclass_fields__
    while True:
        try:
            config = family.import_config(raw, folder.shapes)
            break
        except UnknownKey as error:
            key = error.key
            if not lenient or key not in raw or difflib.get_close_matches(key, fields, cutoff=0.9):  # a misspelling
                raise
            if key in _COMPUTING and (raw[key] is True or (raw[key] and raw[key] != 1)):
                raise ModelError(f"config key {key!r} changes what the model computes, and is not supported") from None
            del raw[key]
    if ignored := sorted(given.keys() - raw.keys()):
        warnings.warn(f"config keys that longzoo does not know are ignored: {ignored}", stacklevel=1)
    return config


def _text_part(config: dict[str, Any]) -> dict[str, Any]:
    """Of a model that also reads images, the language model's config."""
    if not isinstance(inner := config.get("text_config"), dict):
        return config
    return inner | {
        key: config[key] for key in ("model_type", "tie_word_embeddings", "quantization_config") if key in config
    }
