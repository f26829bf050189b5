"""RAMba: lower Mamba blocks, a chunk encoder, then rounds of selection, HSA layers and upper Mamba blocks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.hsa import visible_chunks
from ..errors import ModelError
from ..folder import Shapes
from .config import RambaConfig
from .hybrid import Call, HybridModel, mamba_block
from .retrieval import ChunkingLayer, HSALayer, SelectionLayer
from .store import ChunkStore, Fetched, extend_store

TINY = RambaConfig(
    vocab_size=257,
    bos_token_id=None,
    eos_token_id=256,
    pad_token_id=None,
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


class Memory(NamedTuple):
    """The chunking layer's state."""

    tail: Tensor  # (batch, size − 1, width): the latest lower outputs, which include the unfinished chunk
    store: ChunkStore


class Retrieved(NamedTuple):
    """What the HSA layers of one round share."""

    chunks: Fetched
    indices: Tensor
    weights: Tensor


class Ramba(HybridModel):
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
        layers: list[nn.Module] = [mamba_block(config) for _ in range(config.num_lower_layers)]
        layers.append(ChunkingLayer(config))
        for block in range(config.num_upper_layers):
            if block % (config.num_upper_layers // config.num_upper_groups) == 0:
                layers.append(SelectionLayer(config))
            if block % config.num_mamba_per_gca == 0:
                layers.append(HSALayer(config))
            layers.append(mamba_block(config))
        super().__init__(config, layers)

    def run_layers(self, call: Call, states: Sequence[Any]) -> list[Any]:
        length = call.hidden.shape[1]
        flash = self.config.flash_inference and not self.training
        skipped = max(0, length - call.wanted) if flash and call.wanted is not None else 0  # tokens without HSA
        after: list[Any] = []
        for layer, kind, state in zip(self.backbone.layers, self.kinds, states, strict=True):
            if kind is ChunkingLayer:
                state = memory = self._remember(layer, call, state)
            elif kind is SelectionLayer:
                found = self._retrieve(layer, call, memory.store, state, skipped, len(after))
                state = found.chunks if length == 1 and found.chunks.chunks is not None else None
            elif kind is HSALayer:
                chunks = found.chunks
                update = layer(_after(call.settle(), skipped), chunks.keys, chunks.values, found.indices, found.weights)
                call.hidden = F.pad(update, (0, 0, skipped, 0)) if skipped else update
            else:
                state = self.run_block(layer, call, state)
            after.append(state)
        return after

    def _remember(self, encode: nn.Module, call: Call, memory: Memory | None) -> Memory:
        """Encode the chunks that this call finishes."""
        history, tail = call.plan.extend(memory.tail if memory else None, call.stream())
        if memory is not None and call.hidden.shape[1] == 1 and len(call.plan.slots.rows) == 0:  # most decoding steps
            return Memory(tail, memory.store)
        new = encode(call.plan.finished(history))
        return Memory(
            tail, extend_store(memory.store if memory else None, new, call.plan.slots, len(tail), call.offload)
        )

    def _retrieve(
        self, select: nn.Module, call: Call, store: ChunkStore, previous: Fetched | None, skipped: int, depth: int
    ) -> Retrieved:
        config = self.config
        stream, positions, first = (_after(x, skipped) for x in (call.stream(), call.plan.positions, call.plan.first))
        window = config.sliding_window if config.mask_slide_window else None
        stop = first + visible_chunks(positions, config.chunk_size, window)
        seeds = None
        if config.enable_gumbel_noise and self.training:
            rows = torch.randint(2**31, (len(stream),)) if call.noise_seeds is None else call.noise_seeds
            place = (first * config.chunk_size + positions) * len(self.kinds) + depth
            heads = torch.arange(config.selection_heads, device=stream.device)
            seeds = (rows.to(stream.device)[:, None, None] + place[..., None] * len(heads) + heads) % 2**31
        indices, weights = select(stream, store.landmarks.chunks, first, stop, seeds)
        return Retrieved(*store.fetch(indices, previous), weights)

    def init_weight(self, name: str, weight: Tensor) -> None:
        of_retrieval = name.startswith("backbone.layers.") and ".mixer." not in name and ".encoder." not in name
        if of_retrieval and weight.dim() > 1:
            weight.normal_(std=self.config.initializer_range)
        else:
            super().init_weight(name, weight)

    def attention_flops(self, length: int) -> float:
        c = self.config
        selection = c.num_upper_groups * c.retrieval_dim * length / c.chunk_size  # half the chunks, on average
        chosen = c.num_upper_layers // c.num_mamba_per_gca * min(c.chunk_topk * c.chunk_size, length / 2)
        return selection + 4 * c.hidden_size * (chosen + c.encoder_layers * c.chunk_size)

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        if raw.get("model_type", "mamba2") != "mamba2":
            return bool(raw["model_type"] == cls.family)
        if shapes:
            return any(key.endswith(".lmk_ln.weight") for key in shapes)
        return "num_lower_layers" in raw and not raw.keys() & {"nsa_layers", "sw_layers"}

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        config = super().import_config(raw, shapes)
        for key in {"num_lower_layers", "num_upper_layers"} - raw.keys():  # such as a plain Mamba-2's file
            raise ModelError(f"the config lacks the key {key!r}, so it does not describe a RAMba")
        return config


def _after(tokens: Tensor, skipped: int) -> Tensor:
    return tokens[:, skipped:] if skipped else tokens  # even a whole slice would cost a copy in backward
