"""D3PM in the files of cloneofsimo/d3pm."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ..base import LanguageModel, rename
from ..config import build_config
from ..errors import ModelError
from .folder import Shapes

_ORIGINAL_NAMES = {
    r"^(module\.)?(x0_model\.)?": "",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


class D3PMFormat(LanguageModel):
    renames: ClassVar = {r"attention\.([qkvo])_proj": r"attention.w\1"}

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        return "N" in raw or any(key.endswith("t_embedder.mlp.0.weight") for key in shapes)

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        """The original saves no config. Its shapes give all but the heads, of which it always has 16."""
        if raw:
            return build_config(cls.config_class, raw)
        named = {rename(key, _ORIGINAL_NAMES): shape for key, shape in shapes.items()}
        try:
            symbols, dim = named["embedder.weight"]
            ffn_dim = named["layers.0.feed_forward.gate_proj.weight"][0]
            outputs = named["final_layer.linear.weight"][0]
        except KeyError as error:
            raise ModelError(f"the weights lack {error.args[0]}") from error
        layers = len({name.split(".")[1] for name in named if name.startswith("layers.")})
        values: dict[str, Any] = {"N": symbols, "dim": dim, "n_layers": layers, "learn_gating": outputs == 2 * symbols}
        if cls.config_class(dim=dim, n_heads=1).ffn_dim != ffn_dim:
            values |= {"multiple_of": ffn_dim, "ffn_dim_multiplier": min(1.0, ffn_dim / (8 * dim / 3))}
        return cls.config_class(**values)

    def import_name(self, key: str) -> str | None:
        name = rename(key, _ORIGINAL_NAMES)
        return None if name in ("q_mats", "q_one_step_transposed") else name
