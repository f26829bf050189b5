"""RAMba and mamba_nsa in the original's folders, whose configs all call themselves mamba2."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ..base import LanguageModel, rename
from ..config import build_config, require_silu
from ..errors import ModelError
from ..layers.mixer import mixer_of
from .folder import Shapes
from .llama import BLOCK_NAMES

# In the original's files, with no effect on what its models compute.
_INERT_KEYS = frozenset(
    {"lmk_token_id", "block_q", "intermediate_size", "time_step_rank", "fused_add_norm", "rotary_emb_dim", "reg_lamda"}
    | {"reg_C", "hidden_act", "rms_norm", "dt_rank", "ssm_cfg", "time_step_scale", "time_step_init_scheme"}
    | {"rotary_emb_interleaved", "max_seq_len", "max_position_embeddings", "pad_vocab_size_multiple"}
)


class CommonFormat(LanguageModel):
    all_keys: ClassVar[frozenset[str]]  # the two models read one kind of file, and each passes over the other's keys

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        values = dict(raw)
        require_silu(raw)
        if (breaks := values.pop("stick_breaking", None)) is not None:
            if not isinstance(breaks, bool):
                raise ModelError(f"config key 'stick_breaking' must be bool, not {breaks!r}")
            if not breaks and values.setdefault("enable_softmax", True) is False:
                raise ModelError("stick_breaking and enable_softmax are both false, so nothing weighs the chunks")
        return build_config(cls.config_class, values, _INERT_KEYS | cls.all_keys)

    def export_config(self) -> dict[str, Any]:
        values = dataclasses.asdict(self.config)
        del values["offload_dir"]
        if self.config.time_step_limit == (0, math.inf):
            del values["time_step_limit"]  # strict JSON has no infinity
        return {"model_type": self.family, **values}

    def stored_name(self, name: str) -> str:
        """Only the Mamba blocks keep their mixer in a module of its own."""
        rest = re.sub(r"^backbone\.layers\.\d+\.", "", name)
        layer = name.removesuffix(rest)
        if rest.startswith("encoder."):
            return layer + rename(rest, BLOCK_NAMES)
        mixer = mixer_of(self.get_submodule(layer[:-1])) if layer else None
        if hasattr(mixer, "qkv_proj"):
            return layer + rename(rest, {r"^mixer\.": "", "qkv_proj": "in_proj"})
        return layer + rename(rest, {r"^mixer\.": "", "^norm": "pre_norm"}) if hasattr(mixer, "q_proj") else name


class RambaFormat(CommonFormat):
    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        if raw.get("model_type", "mamba2") != "mamba2":
            return bool(raw["model_type"] == "ramba")
        if shapes:
            return any(key.endswith(".lmk_ln.weight") for key in shapes)
        return "num_lower_layers" in raw and not raw.keys() & {"nsa_layers", "sw_layers"}

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        config = super().import_config(raw, shapes)
        if missing := {"num_lower_layers", "num_upper_layers"} - raw.keys():  # such as a plain Mamba-2's file
            raise ModelError(f"the config lacks the key {min(missing)!r}, so it does not describe a RAMba")
        return config


class SwaFormat(CommonFormat):
    """The original published no weights of this type, so they keep our modules' names."""

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        return raw.get("model_type") == cls.family

    def stored_name(self, name: str) -> str:
        return name


class NSAFormat(CommonFormat):
    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        if raw.get("model_type", "mamba2") != "mamba2":
            return bool(raw["model_type"] == cls.family)
        own_keys = {"nsa_layers", "sw_layers", "mamba_chunk_size", "segment_size"}
        return bool(raw.keys() & own_keys) and not RambaFormat.recognises(raw, shapes)

    def import_name(self, key: str) -> str | None:
        return None if key.endswith(".m") else key  # the ALiBi slopes, which follow from the number of heads
