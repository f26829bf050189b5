"""Mamba-2 in transformers' format, which is ours too, and in state-spaces'."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..config import build_config
from ..errors import ModelError
from .folder import Shapes
from .mamba import StateSpacesFormat, pad_vocabulary, unpad_vocabulary

# state-spaces' keys, with our names for them and their defaults.
_MODEL_KEYS: Mapping[str, tuple[str, Any]] = {
    "d_model": ("hidden_size", 2560),
    "n_layer": ("num_hidden_layers", 64),
    "vocab_size": ("vocab_size", 50277),
    "pad_vocab_size_multiple": ("pad_vocab_size_multiple", 8),
    "residual_in_fp32": ("residual_in_fp32", True),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_MIXER_KEYS: Mapping[str, tuple[str, Any]] = {
    "d_state": ("state_size", 128),
    "d_conv": ("conv_kernel", 4),
    "expand": ("expand", 2),
    "headdim": ("head_dim", 64),
    "ngroups": ("n_groups", 1),
    "dt_min": ("time_step_min", 0.001),
    "dt_max": ("time_step_max", 0.1),
    "dt_init_floor": ("time_step_floor", 1e-4),
    "dt_limit": ("time_step_limit", (0.0, math.inf)),
    "bias": ("use_bias", False),
    "conv_bias": ("use_conv_bias", True),
    "chunk_size": ("chunk_size", 256),
}
STATE_SPACES_DEFAULTS = dict(
    [*_MODEL_KEYS.values(), *_MIXER_KEYS.values()],
    **dict(initializer_range=0.02, rescale_prenorm_residual=True, eos_token_id=0, pad_token_id=0),
)
# Variants that transformers' format cannot hold, and the only values that we take.
_FIXED: Mapping[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rms_norm": (True,),
    "rmsnorm": (True,),
    "norm_before_gate": (False,),
    "D_has_hdim": (False,),
    "d_ssm": (None,),
    "d_intermediate": (0,),
    "attn_layer_idx": ([], None),
}
# Derived sizes, choices of kernel or initialisation, and keys that converters and RAMba's code leave behind.
_IGNORED = frozenset(
    {"intermediate_size", "layer_types", "time_step_rank", "time_step_scale", "time_step_init_scheme", "dt_rank"}
    | {"fused_add_norm", "use_mem_eff_path", "attn_cfg", "ssm_cfg", "layer", "conv_init", "A_init_range"}
    | {"lmk_token_id", "block_q", "rotary_emb_dim", "rotary_emb_interleaved", "reg_lamda", "reg_C"}
    | {"max_seq_len", "max_position_embeddings"}
    | _FIXED.keys()
)
# RAMba's models call themselves "mamba2" too.
_HYBRID_KEYS = frozenset({"num_lower_layers", "nsa_layers", "sw_layers", "segment_size", "mamba_chunk_size"})


def _refuse_variants(raw: Mapping[str, Any]) -> None:
    for key, allowed in _FIXED.items():
        if raw.get(key, allowed[0]) not in allowed:
            raise ModelError(f"{key} is {raw[key]!r}, but Mamba-2 is supported only with {allowed[0]!r}")


class Mamba2Format(StateSpacesFormat):
    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        if "model_type" in raw:
            return raw["model_type"] == "mamba2" and _HYBRID_KEYS.isdisjoint(raw)
        return isinstance(raw.get("ssm_cfg"), dict) and raw["ssm_cfg"].get("layer") == "Mamba2"

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        if "model_type" in raw or "d_model" not in raw:
            values = unpad_vocabulary(dict(raw))
            values.pop("norm_before_gate", None)  # early conversions say true, and transformers has never applied it
            if "rescaled_at_init" in values:
                values["rescale_prenorm_residual"] = values.pop("rescaled_at_init")
        else:
            names = {key: name for key, (name, _) in {**_MODEL_KEYS, **_MIXER_KEYS}.items()}
            given = {**raw, **raw.get("ssm_cfg", {})}
            values = STATE_SPACES_DEFAULTS | {names.get(key, key): value for key, value in given.items()}
            expand, width, head_dim = values["expand"], values["hidden_size"], values["head_dim"]
            if all(isinstance(size, int | float) and 0 < size < math.inf for size in (expand, width, head_dim)):
                values["num_heads"] = max(1, int(expand * width // head_dim))  # otherwise the config names the bad size
        _refuse_variants(values)
        return build_config(cls.config_class, values, _IGNORED)

    def export_config(self) -> dict[str, Any]:
        values = dataclasses.asdict(self.config) | pad_vocabulary(self.config)
        if self.config.time_step_limit == (0, math.inf):
            del values["time_step_limit"]  # strict JSON has no infinity
        # Under its own name this key makes transformers rescale the weights that it has just loaded.
        values["rescaled_at_init"] = values.pop("rescale_prenorm_residual")
        return {"model_type": "mamba2", "architectures": ["Mamba2ForCausalLM"], **values}

    def unsupported_key(self) -> str | None:
        return "delta_ratio" if self.config.delta_ratio != 1 else None

    def folded_weights(self) -> dict[str, Tensor]:
        """Parameters for programs that do not know `delta_ratio`. Unlike Mamba's, these cannot absorb one."""
        if self.config.delta_ratio != 1:
            raise ModelError(
                f"Mamba-2's delta_ratio of {self.config.delta_ratio} cannot be folded into its weights, "
                "because B leaves a nonlinearity; only longzoo's own format keeps it"
            )
        return super().folded_weights()

    def _state_spaces_config(self) -> dict[str, Any]:
        values = dataclasses.asdict(self.config)
        if (epsilon := self.config.layer_norm_epsilon) != 1e-5:
            raise ModelError(f"state-spaces' format fixes layer_norm_epsilon at 1e-05, not {epsilon}")
        config = {key: values[name] for key, (name, _) in _MODEL_KEYS.items()}
        mixer = {key: values[name] for key, (name, default) in _MIXER_KEYS.items() if values[name] != default}
        if "dt_limit" in mixer:  # JSON has no infinity, and their reader no other spelling of it
            mixer["dt_limit"] = [min(limit, torch.finfo(torch.float32).max) for limit in mixer["dt_limit"]]
        return config | {"rms_norm": True, "fused_add_norm": True, "ssm_cfg": {"layer": "Mamba2", **mixer}}
