"""What `ramba` and `mamba_nsa` share: Mamba-2 blocks under memory reset, a memory of chunks, and sliced prefill."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..base import LanguageModel, device_of
from ..causal import CausalModel, blank_embeddings
from ..errors import ModelError
from ..layers import Block, Context, RMSNorm, Stack
from ..mamba import SSMState
from ..mamba2 import Mamba2Mixer, init_mamba2_weight
from .chunks import Cursor
from .config import CommonConfig, MambaNSAConfig, RambaConfig
from .store import ChunkStore, Offload


class PieceState(NamedTuple):
    """Under memory reset, the SSM state in which each piece of each row starts, or ended.

    Handing one call's result to the next is the paper's state passing. It does not continue the text.
    """

    ssm: tuple[Tensor, ...]  # for each Mamba block, (batch, pieces, heads, head_dim, state_size)


class ChunkMemory(NamedTuple):
    """The state of a layer that keeps chunks."""

    cursor: Cursor
    tail: Tensor  # (batch, size − 1, ...): the latest tokens, which include the unfinished chunk
    store: ChunkStore


def empty_memory(
    config: CommonConfig, token: tuple[int, ...], landmark: tuple[int, ...], batch: int, device: torch.device
) -> ChunkMemory:
    chunk = (config.chunk_size, config.num_kv_heads, config.attention_head_dim)
    store = ChunkStore(*(torch.zeros(batch, 0, *shape, device=device) for shape in (landmark, chunk, chunk)))
    cursor = Cursor(*torch.zeros(2, batch, dtype=torch.int64, device=device))
    return ChunkMemory(cursor, torch.zeros(batch, config.chunk_size - 1, *token, device=device), store)


@dataclasses.dataclass(frozen=True)
class RambaContext(Context):
    dtype: torch.dtype = torch.float32  # of the weights; the residual may be wider
    offload: Offload | None = None
    noise_seeds: Tensor | None = None
    pieces: int | None = None  # per row, under memory reset
    skipped: int = 0  # the first tokens, which flash_inference leaves without retrieval
    found: Any = None  # what the chunking layer and the latest selection layer left for those above


class PiecewiseMamba2(Mamba2Mixer):
    """Under memory reset the pieces become rows, and the state is this block's entry of a `PieceState`."""

    def forward(self, x: Tensor, state: Any, context: Any) -> tuple[Tensor, Any]:
        if context.pieces is None:
            return super().forward(x, state, context)
        rows, reset, mask = (
            None if part is None else part.unflatten(1, (context.pieces, -1)).flatten(0, 1)
            for part in (x, context.reset, context.mask)
        )
        start = state.flatten(0, 1)
        conv = start.new_zeros(len(start), self.config.conv_size, self.config.conv_kernel - 1)
        y, end = super().forward(rows, SSMState(conv, start), Context(reset, mask))  # type: ignore[arg-type]
        return y.reshape(x.shape), end.ssm.view(state.shape)


def mamba_block(config: CommonConfig) -> Block:
    return Block(RMSNorm(config.hidden_size, config.layer_norm_epsilon), PiecewiseMamba2(config.mamba2, norm_groups=1))


class PiecewiseModel(CausalModel):
    config: CommonConfig
    all_keys = frozenset({*RambaConfig.__dataclass_fields__, *MambaNSAConfig.__dataclass_fields__})

    def __init__(self, config: CommonConfig, layers: Iterable[nn.Module], stack: type[Stack] = Stack) -> None:
        c, norm = config, RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        backbone = stack(layers, norm, blank_embeddings(c.vocab_size, c.hidden_size), c.residual_in_fp32)
        super().__init__(config, backbone, tied=c.tie_word_embeddings)

    def read(
        self,
        hidden: Tensor,
        state: Any,
        context: Context,
        last_only: bool,
        segment_size: int | None = None,
        noise_seeds: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Memory reset applies when `state` is a `PieceState`, or is None in training mode with a `segment_size`.

        The next state is then a `PieceState`. A call of the model may give a `segment_size` in place of the config's,
        and `noise_seeds` (batch,) to fix each row's Gumbel noise.
        """
        c = self.config
        shared: dict[str, Any] = {"dtype": hidden.dtype, "offload": self._offload(), "noise_seeds": noise_seeds}
        shared["streams"] = context.streams
        size = c.segment_size if segment_size is None else segment_size
        if isinstance(state, PieceState) or (state is None and self.training and size > 0):
            return self._read_pieces(hidden, state, context, size, shared)

        length, outputs = max(1, hidden.shape[1]), list[Tensor]()
        step = length if self.training or c.inference_segment <= 0 else c.inference_segment
        flash = last_only and getattr(c, "flash_inference", False) and not self.training
        for start in range(0, length, step):
            part, reset, mask = (
                x if x is None or step >= length else x[:, start : start + step]
                for x in (hidden, context.reset, context.mask)
            )
            skipped = min(step, length - 1 - start) if flash else 0
            own = RambaContext(reset, mask, state is None, skipped=skipped, **shared)
            part, state = super().read(part, state, own, last_only)  # type: ignore[arg-type]
            outputs = [part[:, -1:]] if last_only else [*outputs, part]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), state

    def step_context(self, dtype: torch.dtype) -> Context:
        return RambaContext(dtype=dtype, offload=self._offload())

    def _offload(self) -> Offload | None:
        asked = self.config.offloading_to_cpu or self.config.offload_dir is not None
        return Offload(self.config.offload_dir) if asked and not self.training else None

    def _read_pieces(
        self, hidden: Tensor, state: PieceState | None, context: Context, size: int, shared: dict[str, Any]
    ) -> tuple[Tensor, PieceState]:
        (batch, length, _), reset, mask = hidden.shape, context.reset, context.mask
        shape, blocks = self._piece_shape(batch, length, size), self.config.mamba_blocks
        state = state or PieceState((torch.zeros(shape, device=hidden.device),) * blocks)
        if [tuple(ssm.shape) for ssm in state.ssm] != [shape] * blocks:
            raise ModelError(
                f"{batch} rows of {length} tokens need a PieceState of {blocks} tensors of {shape}; "
                "to continue a sequence instead, start it from model.zero_state(batch)"
            )
        if shape[1] > 1 and (missing := -length % size):  # pad the last piece
            mask = pad(hidden.new_ones(batch, length, dtype=torch.bool) if mask is None else mask, (0, missing))
            hidden, reset = pad(hidden, (0, 0, 0, missing)), None if reset is None else pad(reset, (0, missing))
        mixers, starts = self.backbone.mixers(), iter(state.ssm)
        entering = [next(starts) if isinstance(m, Mamba2Mixer) else m.zero_state(batch, hidden.device) for m in mixers]
        hidden, ends = self.backbone(hidden, entering, RambaContext(reset, mask, True, pieces=shape[1], **shared))
        return hidden[:, :length], PieceState(tuple(end for end in ends if isinstance(end, Tensor)))

    def check_split(self) -> None:
        LanguageModel.check_split(self)

    def zero_pieces(self, batch: int, length: int, device: torch.device | str | None = None) -> PieceState:
        """The state that starts every piece of `batch` rows of `length` tokens from zero."""
        shape = self._piece_shape(batch, length, self.config.segment_size)
        device = device or device_of(self)
        return PieceState(tuple(torch.zeros(shape, device=device) for _ in range(self.config.mamba_blocks)))

    def _piece_shape(self, batch: int, length: int, size: int) -> tuple[int, ...]:
        c = self.config
        return batch, max(1, math.ceil(length / size)) if size > 0 else 1, c.num_heads, c.head_dim, c.state_size

    def init_weight(self, name: str, weight: Tensor) -> None:
        init_mamba2_weight(self.config.mamba2, name, weight)

    def decays(self, name: str) -> bool:
        """As transformers' Trainer, no bias or norm decays; nor do A_log and D, which the original meant to exempt."""
        module, last = name.split(".")[-2:]
        return last not in ("A_log", "D", "dt_bias", "bias") and "norm" not in module
