"""What Mamba and Mamba-2 share: a stack of pre-norm residual blocks, each around one recurrent mixer."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import IGNORE, LanguageModel, Output, check_inputs, head_output
from .errors import ModelError
from .layers import Linear, RMSNorm


class LayerState(NamedTuple):
    """Float32, batch first."""

    conv: Tensor  # the latest inputs of the convolution, oldest first
    ssm: Tensor


State = tuple[LayerState, ...]


class Mixer(nn.Module):
    """`forward(hidden, state, reset, mask) -> (output, state)` on (batch, length, width); no state means zeros."""

    def state_shapes(self, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        raise NotImplementedError

    def zero_state(self, batch: int, device: torch.device | str | None = None) -> LayerState:
        return LayerState(*(torch.zeros(size, dtype=torch.float32, device=device) for size in self.state_shapes(batch)))


class LayerNorm(nn.LayerNorm):
    """Called like `RMSNorm` with a residual."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        total = x + residual
        weight, bias = self.weight.to(total.dtype), self.bias.to(total.dtype)
        return F.layer_norm(total, self.normalized_shape, weight, bias, self.eps).to(x.dtype), total


class Block(nn.Module):
    """The stream is `hidden + residual`. Each block leaves its addition to the next norm, which fuses it."""

    def __init__(self, norm: nn.Module, mixer: Mixer) -> None:
        super().__init__()
        self.norm = norm
        self.mixer = mixer

    def forward(
        self, hidden: Tensor, residual: Tensor, state: LayerState | None, reset: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, LayerState]:
        hidden, residual = self.norm(hidden, residual)
        hidden, new_state = self.mixer(hidden, state, reset, mask)
        return hidden, residual, new_state


class Backbone(nn.Module):
    """From token ids to the normalised last hidden states."""

    def __init__(
        self, vocab_size: int, width: int, mixers: Iterable[Mixer], *, eps: float, rms: bool, residual_in_fp32: bool
    ) -> None:
        super().__init__()
        norm = RMSNorm if rms else LayerNorm
        self.residual_in_fp32 = residual_in_fp32
        self.embeddings = nn.Embedding(vocab_size, width, _weight=torch.empty(vocab_size, width))
        self.layers = nn.ModuleList(Block(norm(width, eps), mixer) for mixer in mixers)
        self.norm_f = norm(width, eps)

    def forward(
        self, input_ids: Tensor, state: State | None, reset: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, State]:
        hidden = self.embeddings(input_ids)
        dtype = torch.promote_types(hidden.dtype, torch.float32) if self.residual_in_fp32 else hidden.dtype
        residual = hidden.new_zeros(hidden.shape[-1], dtype=dtype).expand_as(hidden)
        new_state = []
        for index, layer in enumerate(self.layers):
            hidden, residual, last = layer(hidden, residual, None if state is None else state[index], reset, mask)
            new_state.append(last)
        return self.norm_f(hidden, residual)[0], tuple(new_state)


class StateSpaceModel(LanguageModel):
    """A backbone and a head, with transformers' parameter names. A subclass adds the config and the initialisation."""

    def assemble(self, backbone: Backbone, *, tied: bool) -> None:
        """The end of a subclass's constructor."""
        self.vocab_size, width = backbone.embeddings.weight.shape
        self.backbone = backbone
        self.lm_head = Linear(width, self.vocab_size, bias=False, device="meta" if tied else None)
        if tied:
            self.lm_head.weight = backbone.embeddings.weight
        self._mixers = [module for module in backbone.modules() if isinstance(module, Mixer)]
        self.init_weights()

    def forward(
        self,
        input_ids: Tensor,
        state: Sequence[Sequence[Tensor]] | None = None,
        *,
        targets: Tensor | None = None,
        reset: Tensor | None = None,
        mask: Tensor | None = None,
        last_only: bool = False,
    ) -> Output:
        """All of (batch, length). `reset` marks the first tokens of documents and `mask` the real tokens."""
        check_inputs(input_ids, self.vocab_size, targets=targets, reset=reset, mask=mask)
        if last_only and targets is not None:
            raise ModelError("last_only returns logits, so it cannot be combined with targets")
        reset, mask = (None if flags is None else flags.bool() for flags in (reset, mask))
        checked = None if state is None else self._checked(state, input_ids.shape[0])
        hidden, new_state = self.backbone(input_ids, checked, reset, mask)
        if targets is not None and mask is not None:
            targets = targets.masked_fill(~mask, IGNORE)
        return head_output(hidden[:, -1:] if last_only else hidden, self.lm_head.weight, new_state, targets)

    def zero_state(self, batch: int, device: torch.device | str | None = None) -> State:
        """The state at the start of a stream, on the model's device unless another is named."""
        device = next(self.parameters()).device if device is None else device
        return tuple(mixer.zero_state(batch, device) for mixer in self._mixers)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.backbone.layers)

    def import_name(self, key: str) -> str | None:
        return "backbone.embeddings.weight" if key == "backbone.embedding.weight" else key

    def _checked(self, state: Sequence[Sequence[Tensor]], batch: int) -> State:
        if not isinstance(state, tuple | list) or len(state) != len(self._mixers):
            raise ModelError(f"state must be an earlier output's state: a pair for each of {len(self._mixers)} layers")
        for layer, mixer in zip(state, self._mixers, strict=True):
            shapes, expected = tuple(tuple(tensor.shape) for tensor in layer), mixer.state_shapes(batch)
            if shapes != expected:
                raise ModelError(f"a layer's state has shapes {shapes}, but a batch of {batch} needs {expected}")
        return tuple(LayerState(*layer) for layer in state)


def init_step_bias(bias: Tensor, smallest: float, largest: float, floor: float) -> None:
    """Fill `bias` so that softplus(bias), the step size, is log-uniform."""
    step = torch.empty_like(bias, dtype=torch.float32).uniform_(math.log(smallest), math.log(largest))
    step = step.exp().clamp(min=floor)
    bias.copy_(step + torch.log(-torch.expm1(-step)))
