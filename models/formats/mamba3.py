"""Mamba-3 in state-spaces' format, and in ours, which has the mixer's keys at the top level."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor

from ..config import build_config, require_no_dropout
from ..errors import ModelError
from .folder import Shapes
from .mamba import StateSpacesFormat

_MODEL_KEYS = (
    "d_model",
    "n_layer",
    "d_intermediate",
    "vocab_size",
    "pad_vocab_size_multiple",
    "residual_in_fp32",
    "tie_embeddings",
)
_OURS = ("A_activation", "bos_token_id", "eos_token_id", "dropout")
# Choices of kernel, and keys that only count beside one that is refused.
_IGNORED = frozenset(
    {"ssm_cfg", "layer", "chunk_size", "mimo_rank", "fused_add_norm", "rms_norm", "attn_layer_idx", "attn_cfg"}
    | {"fuse_pregate_headwise_norm"}
)


class Mamba3Format(StateSpacesFormat):
    renames: ClassVar = {"mlp_norm": "norm2", r"mlp\.joined_proj": "mlp.fc1", r"mlp\.down_proj": "mlp.fc2"}

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        return isinstance(raw.get("ssm_cfg"), dict) and raw["ssm_cfg"].get("layer") == "Mamba3"

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        if raw.get("attn_layer_idx") or not raw.get("rms_norm", True):
            raise ModelError("Mamba-3 is supported with rms_norm and without attn_layer_idx only")
        return build_config(cls.config_class, {**raw, **raw.get("ssm_cfg", {})}, _IGNORED)

    def train(self, mode: bool = True) -> Self:
        if mode:
            require_no_dropout(self.config, "dropout")
        return super().train(mode)

    def export_config(self) -> dict[str, Any]:
        return {"model_type": "longzoo_mamba3", **dataclasses.asdict(self.config)}

    def folded_weights(self) -> dict[str, Tensor]:
        return {self.stored_name(name): weight for name, weight in super().folded_weights().items()}

    def _state_spaces_config(self) -> dict[str, Any]:
        values = dataclasses.asdict(self.config)
        if values["A_activation"] != "heavy_tail":
            raise ModelError("state-spaces' format cannot say that A_activation is softplus; use --format longzoo")
        mixer = {key: value for key, value in values.items() if key not in (*_MODEL_KEYS, *_OURS)}
        model = {key: values[key] for key in _MODEL_KEYS}
        return model | {"rms_norm": True, "fused_add_norm": True, "ssm_cfg": {"layer": "Mamba3", **mixer}}
