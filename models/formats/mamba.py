"""Mamba in transformers' format, which is ours too, and in state-spaces'."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..config import build_config, require_silu
from ..errors import ModelError
from .folder import Shapes
from .stock import TransformersFormat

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
    | {"rescale_prenorm_residual", "d_inner", "ssm_cfg", "d_intermediate", "attn_layer_idx", "attn_cfg", "hidden_act"}
    | TRANSFORMERS_NAMES.keys()
)


class StateSpacesFormat(TransformersFormat):
    """What the files of Mamba and Mamba-2 share."""

    def import_name(self, key: str) -> str | None:
        return "backbone.embeddings.weight" if key == "backbone.embedding.weight" else key

    def folded_weights(self) -> dict[str, Tensor]:
        """Parameters that compute the same with `delta_ratio` 1, for programs that do not know that key."""
        self.require_wide("saved or exported")
        return {name: weight.detach().clone() for name, weight in self.named_parameters()}

    def to_state_spaces(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config.json and the state dict of state-spaces' format, with `delta_ratio` folded into the weights."""
        config, weights = self._state_spaces_config(), self.folded_weights()
        weights["backbone.embedding.weight"] = weights.pop("backbone.embeddings.weight")
        weights.setdefault("lm_head.weight", weights["backbone.embedding.weight"])
        return config, weights

    def _state_spaces_config(self) -> dict[str, Any]:
        raise NotImplementedError


class MambaFormat(StateSpacesFormat):
    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        if "model_type" in raw:
            return bool(raw["model_type"] == "mamba")
        mixer = raw.get("ssm_cfg")
        return (
            "d_model" in raw
            and "n_layer" in raw
            and not (isinstance(mixer, dict) and mixer.get("layer") in ("Mamba2", "Mamba3"))
        )

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        values = _from_transformers(raw) if "model_type" in raw else _from_state_spaces(raw)
        if values.get("delta_ratio") is None:
            values.pop("delta_ratio", None)
        return build_config(cls.config_class, values)

    def export_config(self) -> dict[str, Any]:
        config = self.config
        values = {TRANSFORMERS_NAMES.get(name, name): value for name, value in dataclasses.asdict(config).items()}
        return {
            # transformers has no LayerNorm variant, and must refuse one rather than run it with RMSNorm.
            "model_type": "mamba" if config.rms_norm else "mamba_layer_norm",
            "architectures": ["MambaForCausalLM"],
            **values,
            **pad_vocabulary(config),
            "time_step_rank": config.rank,
        }

    def unsupported_key(self) -> str | None:
        if not self.config.rms_norm:
            return "rms_norm"
        return "delta_ratio" if self.config.delta_ratio != 1 else None

    def folded_weights(self) -> dict[str, Tensor]:
        """exp(ρΔ·A)·h + ρΔ·B·x is the step with ρ·A and ρ·B."""
        config, weights = self.config, super().folded_weights()
        for name, weight in weights.items():
            if name.endswith(".A_log"):
                weight += math.log(config.delta_ratio)
            elif name.endswith(".x_proj.weight"):
                weight[config.rank : config.rank + config.d_state] *= config.delta_ratio
        return weights

    def _state_spaces_config(self) -> dict[str, Any]:
        values, defaults = dataclasses.asdict(self.config), dataclasses.asdict(self.config_class())
        if values["norm_epsilon"] != defaults["norm_epsilon"]:
            raise ModelError(f"state-spaces' format fixes norm_epsilon at 1e-05, not {values['norm_epsilon']}")
        mixer = {key: values[key] for key in MIXER_KEYS if values[key] != defaults[key]}
        return {key: values[key] for key in STATE_SPACES_KEYS} | {"ssm_cfg": mixer}


def _from_state_spaces(raw: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(raw)
    for key in ("d_intermediate", "attn_layer_idx", "attn_cfg"):
        if values.pop(key, None):
            raise ModelError(f"{key} is {raw[key]!r}, but Mamba with MLP or attention layers is not supported")
    mixer = values.pop("ssm_cfg", None) or {}
    if not isinstance(mixer, dict) or mixer.get("layer", "Mamba1") != "Mamba1":
        raise ModelError(f"ssm_cfg must hold the settings of a Mamba1 layer, not {mixer!r}")
    return values | {key: value for key, value in mixer.items() if key != "layer"}


def _from_transformers(raw: Mapping[str, Any]) -> dict[str, Any]:
    ours = {theirs: name for name, theirs in TRANSFORMERS_NAMES.items()}
    values: dict[str, Any] = {"d_model": 768, "n_layer": 32, "vocab_size": 50280}  # their defaults
    values |= {ours.get(key, key): value for key, value in raw.items() if key not in _TRANSFORMERS_IGNORED}
    require_silu(raw)
    return unpad_vocabulary(values)


def unpad_vocabulary(values: dict[str, Any]) -> dict[str, Any]:
    """transformers' vocab_size counts the padding. When it resizes a model, it leaves our two keys as they were."""
    rows, real = values.get("vocab_size"), values.pop("unpadded_vocab_size", None)
    multiple = values.get("pad_vocab_size_multiple", 1)
    with contextlib.suppress(TypeError, ZeroDivisionError):
        if rows == real + -real % multiple:
            return values | {"vocab_size": real}
    return values | {"pad_vocab_size_multiple": 1}


def pad_vocabulary(config: Any) -> dict[str, int]:
    return {"vocab_size": config.padded_vocab_size, "unpadded_vocab_size": config.vocab_size}
