"""RAMba: lower Mamba blocks, a chunk encoder, then rounds of selection, HSA layers and upper Mamba blocks."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from ..causal import BYTES
from ..formats.ramba import RambaFormat
from ..layers import Block, RMSNorm, Stack
from ..layers.mixer import mixer_of
from .base import PiecewiseModel, mamba_block
from .config import RambaConfig
from .retrieval import EPS, HSA, Chunking, Selection

TINY = RambaConfig(
    **BYTES,
    hidden_size=64,
    initializer_range=0.05,
    use_bias=True,
    rescale_prenorm_residual=True,
    num_heads=4,
    head_dim=32,
    state_size=16,
    segment_size=128,
    num_lower_layers=1,
    num_upper_layers=1,
    num_mamba_per_gca=1,
    num_attention_heads=1,
    retrieval_dim=16,
    chunk_size=16,
    chunk_topk=4,
    encoder_layers=0,
    enable_softmax1=True,
)


class RetrievalStack(Stack):
    def run_layer(self, layer: nn.Module, hidden: Tensor, residual: Tensor, state: Any, context: Any) -> Any:
        if not isinstance(mixer_of(layer), Chunking | Selection):
            return super().run_layer(layer, hidden, residual, state, context)
        found, state = layer((hidden + residual).to(context.dtype), state, context)
        return hidden, residual, state, None, dataclasses.replace(context, found=found)


class RetrievalModel(PiecewiseModel):
    def __init__(self, config: RambaConfig, layers: list[nn.Module]) -> None:
        super().__init__(config, layers, RetrievalStack)

    def init_weight(self, name: str, weight: Tensor) -> None:
        owner = mixer_of(self.backbone.layers[int(name.split(".")[2])]) if ".layers." in name else None
        if name.endswith(".pos_decay"):
            weight.zero_()
        elif (
            isinstance(owner, Chunking | Selection | HSA)
            and not re.search(r"\.(encoder|mlp)\.", name)
            and weight.dim() > 1
        ):
            weight.normal_(std=self.config.initializer_range)
        else:
            super().init_weight(name, weight)


class Ramba(RetrievalModel, RambaFormat):
    family = "ramba"
    config_class = RambaConfig
    config: RambaConfig
    presets: ClassVar[Mapping[str, RambaConfig]] = {
        "ramba-tiny": TINY,
        "ramba-370m": RambaConfig(segment_size=4096),
        "ramba-3b": dataclasses.replace(
            RambaConfig(segment_size=4096, initializer_range=0.01, vocab_size=50288, encoder_layers=2),
            hidden_size=2560,
            num_heads=80,
            num_lower_layers=32,
            num_upper_layers=32,
            num_mamba_per_gca=16,
            num_attention_heads=80,
            num_kv_heads=5,
            retrieval_dim=2560,
        ),
    }

    def __init__(self, config: RambaConfig) -> None:
        c = config
        layers: list[nn.Module] = [mamba_block(c) for _ in range(c.num_lower_layers)]
        layers.append(Chunking(c))
        depth = c.mamba_blocks + 1 + c.num_upper_groups + c.num_upper_layers // c.num_mamba_per_gca
        for block in range(c.num_upper_layers):
            if block % (c.num_upper_layers // c.num_upper_groups) == 0:
                layers.append(Selection(c, len(layers), depth))
            if block % c.num_mamba_per_gca == 0:
                layers.append(Block(RMSNorm(c.hidden_size, EPS), HSA(c)))
            layers.append(mamba_block(c))
        super().__init__(config, layers)
