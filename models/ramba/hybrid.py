"""What `ramba` and `mamba_nsa` share: Mamba-2 blocks among other layers, memory reset and sliced prefill."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import IGNORE, LanguageModel, Output, check_inputs, head_output
from ..config import build_config
from ..errors import ModelError
from ..folder import Shapes
from ..layers import Linear, RMSNorm
from ..mamba2 import Mamba2Mixer, init_mamba2_weight
from ..ssm import Block, LayerState
from .chunks import ChunkPlan, Cursor, plan_chunks
from .config import INERT_KEYS, HybridConfig, MambaNSAConfig, RambaConfig
from .store import Offload


class HybridState(NamedTuple):
    """Continues a sequence."""

    layers: tuple[Any, ...]  # one entry for each of backbone.layers
    cursor: Cursor


class PieceState(NamedTuple):
    """Under memory reset, the SSM state in which each piece of each row starts, or ended.

    Handing one call's result to the next is the paper's state passing. It does not continue the text.
    """

    ssm: tuple[Tensor, ...]  # for each Mamba block, (batch, pieces, heads, head_dim, state_size)


@dataclass
class Call:
    """One pass up the layers. The stream is `hidden + residual`."""

    hidden: Tensor
    residual: Tensor
    dtype: torch.dtype  # of the weights; the residual may be wider
    reset: Tensor | None
    mask: Tensor | None
    plan: ChunkPlan
    offload: Offload | None
    noise_seeds: Tensor | None
    pieces: int | None = None  # per row, under memory reset
    wanted: int | None = None  # how many of the last positions need logits; None for all

    def stream(self) -> Tensor:
        return (self.hidden + self.residual).to(self.dtype)

    def settle(self) -> Tensor:
        """The stream, for a layer whose output then replaces `hidden`."""
        self.residual = self.hidden + self.residual
        return self.residual.to(self.dtype)


class Backbone(nn.Module):
    def __init__(self, config: HybridConfig, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        shape = (config.vocab_size, config.hidden_size)
        self.embeddings = nn.Embedding(*shape, _weight=torch.empty(shape))
        self.layers = nn.ModuleList(layers)
        self.norm_f = RMSNorm(config.hidden_size, config.layer_norm_epsilon)


def mamba_block(config: HybridConfig) -> Block:
    return Block(RMSNorm(config.hidden_size, config.layer_norm_epsilon), Mamba2Mixer(config.mamba2, norm_groups=1))


class HybridModel(LanguageModel):
    """A subclass supplies its layers and `run_layers`."""

    config: HybridConfig

    def __init__(self, config: HybridConfig, layers: Sequence[nn.Module]) -> None:
        super().__init__(config)
        self.vocab_size = config.vocab_size
        self.backbone = Backbone(config, layers)
        tied = config.tie_word_embeddings
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False, device="meta" if tied else None)
        if tied:
            self.lm_head.weight = self.backbone.embeddings.weight
        self.kinds = tuple(type(layer) for layer in layers)  # an engine may wrap the layers themselves
        self.init_weights()

    def forward(
        self,
        input_ids: Tensor,
        state: HybridState | PieceState | None = None,
        *,
        targets: Tensor | None = None,
        reset: Tensor | None = None,
        mask: Tensor | None = None,
        last_only: bool = False,
        segment_size: int | None = None,
        noise_seeds: Tensor | None = None,
    ) -> Output:
        """`reset` marks the first tokens of documents and `mask` the real tokens, both (batch, length).

        Memory reset applies when `state` is a `PieceState`, or is None in training mode with a `segment_size`; the
        output's state is then a `PieceState`. `segment_size` replaces the config's for this call, and `noise_seeds`
        (batch,) fixes each row's Gumbel noise.
        """
        check_inputs(input_ids, self.vocab_size, targets=targets, reset=reset, mask=mask)
        if last_only and targets is not None:
            raise ModelError("last_only returns logits, so it cannot be combined with targets")
        reset, mask = (None if flags is None else flags.bool() for flags in (reset, mask))
        if targets is not None and mask is not None:
            targets = targets.masked_fill(~mask, IGNORE)
        size = self.config.segment_size if segment_size is None else segment_size
        if isinstance(state, PieceState) or (state is None and self.training and size > 0):
            hidden, state = self._read_pieces(input_ids, state, size, reset, mask, noise_seeds)
        else:
            hidden, state = self._read_slices(input_ids, state, reset, mask, noise_seeds, last_only)
        return head_output(hidden[:, -1:] if last_only else hidden, self.lm_head.weight, state, targets)

    def zero_pieces(self, batch: int, length: int, device: torch.device | str | None = None) -> PieceState:
        """The state that starts every piece of `batch` rows of `length` tokens from zero."""
        shape = self._piece_shape(batch, length, self.config.segment_size)
        device = self.lm_head.weight.device if device is None else device
        return PieceState(tuple(torch.zeros(shape, device=device) for _ in range(self.config.mamba_blocks)))

    def run_layers(self, call: Call, states: Sequence[Any]) -> list[Any]:
        """Take `call` through all layers, each from its entry of `states`, and return their next states."""
        raise NotImplementedError

    def run_block(self, block: nn.Module, call: Call, state: Any) -> Any:
        """Under memory reset the pieces become rows, and `state` is the block's entry of a `PieceState`."""
        if call.pieces is None:
            call.hidden, call.residual, state = block(call.hidden, call.residual, state, call.reset, call.mask)
            return state
        shape, pieces = call.hidden.shape, call.pieces
        hidden, residual, reset, mask = (
            None if tensor is None else tensor.reshape(shape[0] * pieces, shape[1] // pieces, *tensor.shape[2:])
            for tensor in (call.hidden, call.residual, call.reset, call.mask)
        )
        conv = state.new_zeros(shape[0] * pieces, self.config.mamba2.conv_size, self.config.conv_kernel - 1)
        start = LayerState(conv, state.flatten(0, 1))
        hidden, residual, end = block(hidden, residual, start, reset, mask)
        call.hidden, call.residual = hidden.reshape(shape), residual.reshape(shape)
        return end.ssm.unflatten(0, (shape[0], pieces))

    def _read_slices(
        self,
        ids: Tensor,
        state: HybridState | None,
        reset: Tensor | None,
        mask: Tensor | None,
        noise_seeds: Tensor | None,
        last_only: bool,
    ) -> tuple[Tensor, HybridState]:
        if state is not None:
            if not isinstance(state, HybridState) or len(state.layers) != len(self.kinds):
                raise ModelError("state must be the state of an earlier output of this model")
            if len(state.cursor.position) != len(ids):
                raise ModelError(f"the state holds {len(state.cursor.position)} rows, but input_ids has {len(ids)}")
        layers, cursor = state or ([None] * len(self.kinds), None)
        length, outputs = max(1, ids.shape[1]), []
        step = length if self.training or self.config.inference_segment <= 0 else self.config.inference_segment
        for start in range(0, length, step):
            flags = (None if tensor is None else tensor[:, start : start + step] for tensor in (reset, mask))
            call = self._begin(ids[:, start : start + step], cursor, noise_seeds, *flags)
            call.wanted = int(start + step >= length) if last_only else None
            layers, cursor = self.run_layers(call, layers), call.plan.cursor
            if call.wanted != 0:
                kept = slice(-1 if last_only else 0, None)
                outputs.append(self.backbone.norm_f(call.hidden[:, kept], call.residual[:, kept])[0])
        assert cursor is not None
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), HybridState(tuple(layers), cursor)

    def _read_pieces(
        self,
        ids: Tensor,
        state: PieceState | None,
        size: int,
        reset: Tensor | None,
        mask: Tensor | None,
        noise_seeds: Tensor | None,
    ) -> tuple[Tensor, PieceState]:
        batch, length = ids.shape
        shape = self._piece_shape(batch, length, size)
        if state is None:
            state = PieceState((torch.zeros(shape, device=ids.device),) * self.config.mamba_blocks)
        if [tuple(ssm.shape) for ssm in state.ssm] != [shape] * self.config.mamba_blocks:
            raise ModelError(
                f"{batch} rows of {length} tokens need a PieceState of {self.config.mamba_blocks} tensors of {shape}; "
                "to continue a sequence instead, call model.eval() first"
            )
        pieces = shape[1]
        if pieces > 1 and (missing := -length % size):  # pad the last piece
            mask = F.pad(torch.ones_like(ids, dtype=torch.bool) if mask is None else mask, (0, missing))
            ids, reset = F.pad(ids, (0, missing)), None if reset is None else F.pad(reset, (0, missing))
        call = self._begin(ids, None, noise_seeds, reset, mask)
        call.pieces = pieces
        starts = iter(state.ssm)
        ends = self.run_layers(call, [next(starts) if kind is Block else None for kind in self.kinds])
        hidden = self.backbone.norm_f(call.hidden, call.residual)[0]
        ssm = tuple(end for end, kind in zip(ends, self.kinds, strict=True) if kind is Block)
        return hidden[:, :length], PieceState(ssm)

    def _begin(self, ids: Tensor, cursor: Cursor | None, noise_seeds: Tensor | None, *flags: Tensor | None) -> Call:
        config, (reset, mask) = self.config, flags
        hidden = self.backbone.embeddings(ids)
        dtype = torch.promote_types(hidden.dtype, torch.float32) if config.residual_in_fp32 else hidden.dtype
        residual = hidden.new_zeros(hidden.shape[-1], dtype=dtype).expand_as(hidden)
        offloads = (config.offloading_to_cpu or config.offload_dir is not None) and not self.training
        offload = Offload(config.offload_dir) if offloads else None
        plan = plan_chunks(cursor, ids, config.chunk_size, reset, mask)
        return Call(hidden, residual, hidden.dtype, reset, mask, plan, offload, noise_seeds)

    def _piece_shape(self, batch: int, length: int, size: int) -> tuple[int, ...]:
        config = self.config
        pieces = max(1, math.ceil(length / size)) if size > 0 else 1
        return batch, pieces, config.num_heads, config.head_dim, config.state_size

    def init_weight(self, name: str, weight: Tensor) -> None:
        module, last = name.split(".")[-2:]
        if ".mixer." in name or module in ("embeddings", "lm_head"):
            init_mamba2_weight(self.config.mamba2, name, weight)
        elif last in ("bias", "pos_decay"):
            weight.zero_()
        elif weight.dim() == 1:  # a norm
            weight.fill_(1)
        else:
            weight.uniform_(-(weight.shape[1] ** -0.5), weight.shape[1] ** -0.5)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.backbone.layers)

    def decays(self, name: str) -> bool:
        """As transformers' Trainer, no bias or norm decays; nor do A_log and D, which the original meant to exempt."""
        module, last = name.split(".")[-2:]
        return last not in ("A_log", "D", "dt_bias", "bias") and "norm" not in module

    def flops_per_token(self, length: int) -> float:
        c = self.config
        matrices = sum(weight.numel() for weight in self.backbone.layers.parameters() if weight.dim() > 1)
        scans = 4 * c.mamba_blocks * c.num_heads * c.head_dim * c.state_size
        return 3.0 * (2 * (matrices + c.hidden_size * c.vocab_size) + scans + self.attention_flops(length))

    def attention_flops(self, length: int) -> float:
        """Forward FLOPs per token of scoring and mixing, projections aside."""
        raise NotImplementedError

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        values = dict(raw)
        if values.get("hidden_act", "silu") not in ("silu", "swish"):
            raise ModelError(f'hidden_act must be "silu", not {values["hidden_act"]!r}')
        if (breaks := values.pop("stick_breaking", None)) is not None:
            if not isinstance(breaks, bool):
                raise ModelError(f"config key 'stick_breaking' must be bool, not {breaks!r}")
            if not breaks and values.setdefault("enable_softmax", True) is False:
                raise ModelError("stick_breaking and enable_softmax are both false, so nothing weighs the chunks")
        # The original's two models read one kind of file, and each passes over the other's keys.
        others = RambaConfig.__dataclass_fields__.keys() | MambaNSAConfig.__dataclass_fields__.keys()
        return build_config(cls.config_class, values, INERT_KEYS.union(others))

    def export_config(self) -> dict[str, Any]:
        values = dataclasses.asdict(self.config)
        del values["offload_dir"]
        if self.config.time_step_limit == (0, math.inf):
            del values["time_step_limit"]  # strict JSON has no infinity
        return {"model_type": self.family, **values}
