"""MEGABYTE in the folders of shjwudp/megabyte."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ..base import LanguageModel, rename
from ..config import build_config
from .folder import Shapes

_ORIGINAL_NAMES = {
    r"^inner_model\.": "",
    r"^(to_embed|g_embedder)\.": "embedding.",
    r"^g_pos_embedder\.": "position_embedding.",
    r"^l_embedder\.": "local_embedding.",
    r"^to_l_embed\.": "embedding_to_local.",
    r"^gl_linear\.1\.": "global_to_local.",
    r"^to_logits\.": "head.",
    r"^g_transformer\.": "global_stack.",
    r"^l_transformer\.": "local_stack.",
    r"(layers\.\d+)\.0\.norm\.": r"\1.attention_norm.",
    r"(layers\.\d+)\.0\.to_": r"\1.to_",
    r"(layers\.\d+)\.1\.0\.": r"\1.mlp_norm.",
    r"(layers\.\d+)\.1\.1\.": r"\1.up.",
    r"(layers\.\d+)\.1\.4\.": r"\1.down.",
}


class MegabyteFormat(LanguageModel):
    renames: ClassVar = {
        r"\.norm\.": ".attention_norm.",
        r"mixer\.o_proj": "to_out",
        r"mixer\.(q|kv)_proj": r"to_\1",
        r"mlp\.(up|down)_proj": r"\1",
    }

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        return raw.get("model_type") == "megabyte" or {"D_G", "D_L"} <= raw.keys()

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        values = dict(raw)
        if "eos_id" in values:
            values["eos_token_id"] = values.pop("eos_id")
        # The original's files do not name their variant, and its loader builds other heads than its config says.
        original = {key.removeprefix("inner_model."): shape for key, shape in shapes.items()}
        if "g_pos_embedder.weight" in original:
            values.setdefault("variant", "paper")
        for stack in "gl":
            q, kv = (original.get(f"{stack}_transformer.layers.0.0.to_{name}.weight") for name in ("q", "kv"))
            if q and kv and kv[0]:
                values[f"{stack}_nheads"] = 2 * q[0] // kv[0]
        return build_config(cls.config_class, values, frozenset({"bos_token_id", "pad_token_id"}))

    def export_config(self) -> dict[str, Any]:
        return {"model_type": "megabyte", **super().export_config()}

    def import_name(self, key: str) -> str:
        return rename(key, _ORIGINAL_NAMES)
