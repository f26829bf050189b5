"""`mamba_nsa`, the RAMba paper's baseline: Mamba-2 with NSA or sliding-window layers before some of its blocks."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from ..folder import Shapes
from .config import MambaNSAConfig
from .hybrid import Call, HybridModel, mamba_block
from .model import Ramba
from .sparse import NSALayer, WindowLayer


class MambaNSA(HybridModel):
    family = "mamba_nsa"
    config_class = MambaNSAConfig
    config: MambaNSAConfig
    presets: ClassVar[Mapping[str, MambaNSAConfig]] = {
        "mamba-nsa-370m": MambaNSAConfig(nsa_layers=(24, 32, 40), segment_size=4096),
    }

    def __init__(self, config: MambaNSAConfig) -> None:
        layers: list[nn.Module] = []
        for number in range(1, config.num_hidden_layers + 1):
            if number in config.nsa_layers:
                layers.append(NSALayer(config))
            if number in config.sw_layers:
                layers.append(WindowLayer(config))
            layers.append(mamba_block(config))
        super().__init__(config, layers)

    def run_layers(self, call: Call, states: Sequence[Any]) -> list[Any]:
        after = []
        for layer, kind, state in zip(self.backbone.layers, self.kinds, states, strict=True):
            if kind is NSALayer:
                call.hidden, state = layer(call.settle(), state, call.plan, call.offload)
            elif kind is WindowLayer:
                call.hidden, state = layer(call.settle(), state, call.reset, call.mask)
            else:
                state = self.run_block(layer, call, state)
            after.append(state)
        return after

    def attention_flops(self, length: int) -> float:
        c, seen = self.config, length / 2
        sparse = seen / c.chunk_size + min(c.chunk_topk * c.chunk_size, seen)
        window = min(c.sliding_window, seen)
        return 4 * c.hidden_size * (self.kinds.count(NSALayer) * sparse + self.kinds.count(WindowLayer) * window)

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        if raw.get("model_type", "mamba2") != "mamba2":
            return bool(raw["model_type"] == cls.family)
        own_keys = {"nsa_layers", "sw_layers", "mamba_chunk_size", "segment_size"}
        return bool(raw.keys() & own_keys) and not Ramba.recognises(raw, shapes)

    def import_name(self, key: str) -> str | None:
        return None if key.endswith(".m") else key  # the ALiBi slopes, which follow from the number of heads
