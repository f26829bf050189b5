"""How the keys of state-spaces' and transformers' config.json map to `MambaConfig`."""

from collections.abc import Mapping
from typing import Any

from .errors import ModelError

STATE_SPACES_KEYS = (
    *("d_model", "n_layer", "vocab_size", "pad_vocab_size_multiple"),
    *("rms_norm", "residual_in_fp32", "fused_add_norm", "tie_embeddings"),
)
MIXER_KEYS = (
    *("d_state", "d_conv", "expand", "conv_bias", "bias", "use_fast_path"),
    *("dt_rank", "dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor"),
)
TRANSFORMERS_NAMES = {
    "d_model": "hidden_size",
    "n_layer": "num_hidden_layers",
    "norm_epsilon": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
    "d_state": "state_size",
    "d_conv": "conv_kernel",
    "dt_rank": "time_step_rank",
    "dt_min": "time_step_min",
    "dt_max": "time_step_max",
    "dt_init": "time_step_init_scheme",
    "dt_scale": "time_step_scale",
    "dt_init_floor": "time_step_floor",
    "conv_bias": "use_conv_bias",
    "bias": "use_bias",
}
# Derived sizes, choices of kernel or initialisation, and state-spaces' keys that published conversions still carry.
_TRANSFORMERS_IGNORED = frozenset(
    {"intermediate_size", "layer_types", "use_mambapy", "use_associative_scan", "initializer_range"}
    | {"rescale_prenorm_residual", "d_inner", "ssm_cfg", "d_intermediate", "attn_layer_idx", "attn_cfg"}
    | TRANSFORMERS_NAMES.keys()
)


def from_state_spaces(raw: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(raw)
    for key in ("d_intermediate", "attn_layer_idx", "attn_cfg"):
        if values.pop(key, None):
            raise ModelError(f"{key} is {raw[key]!r}, but Mamba with MLP or attention layers is not supported")
    mixer = values.pop("ssm_cfg", None) or {}
    if not isinstance(mixer, dict) or mixer.get("layer", "Mamba1") != "Mamba1":
        raise ModelError(f"ssm_cfg must hold the settings of a Mamba1 layer, not {mixer!r}")
    return values | {key: value for key, value in mixer.items() if key != "layer"}


def from_transformers(raw: Mapping[str, Any]) -> dict[str, Any]:
    ours = {theirs: name for name, theirs in TRANSFORMERS_NAMES.items()}
    values: dict[str, Any] = {"d_model": 768, "n_layer": 32, "vocab_size": 50280}  # their defaults
    values |= {ours.get(key, key): value for key, value in raw.items() if key not in _TRANSFORMERS_IGNORED}
    if (activation := values.pop("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f'hidden_act must be "silu", not {activation!r}')
    if "unpadded_vocab_size" in values:
        values["vocab_size"] = values.pop("unpadded_vocab_size")
    else:
        values["pad_vocab_size_multiple"] = 1  # their vocab_size counts the padding
    return values
