"""The residual stack. Its stream is `hidden + residual`: each addition is left to the next norm, which fuses it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.runtime import compute_dtype
from ...kernels.runtime.registration import untraced
from .fusions import FUSIONS
from .mixer import Context, Mixer, matrix_flops, mixer_of
from .multipliers import scaled
from .recompute import run_recomputing
from .reports import Reports


class Block(nn.Module):
    """x += mixer(norm(x)), and then x += mlp(mlp_norm(x)). Each addition is scaled by `multiplier`.

    A block without an MLP has no `mlp_norm`. One without a mixer has no `norm`, and a `NoMixer` for its empty state.
    """

    def __init__(
        self,
        norm: nn.Module | None,
        mixer: Mixer,
        mlp_norm: nn.Module | None = None,
        mlp: nn.Module | None = None,
        multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.norm: Any = norm
        self.mixer = mixer
        self.mlp_norm: Any = mlp_norm
        self.mlp, self.multiplier = mlp, multiplier

    def forward(
        self, hidden: Tensor, residual: Tensor, state: Any, context: Context
    ) -> tuple[Tensor, Tensor, Any, Reports | None]:
        """The stream, the mixer's next state, and what the mixer and the MLP have reported."""
        context = context.with_own_reports()
        return *self.run(hidden, residual, state, context), context.reporting.reports if context.reporting else None

    def run(self, hidden: Tensor, residual: Tensor, state: Any, context: Context) -> tuple[Tensor, Tensor, Any]:
        if self.norm is not None:
            hidden, residual, state = self._mix(hidden, residual, state, context)
            hidden = scaled(hidden, self.multiplier)
        if self.mlp is not None:
            hidden, residual = self.mlp_norm(hidden, residual)
            hidden = scaled(self.mlp(hidden, context), self.multiplier)
        return hidden, residual, state

    def _mix(self, hidden: Tensor, residual: Tensor, state: Any, context: Context) -> tuple[Tensor, Tensor, Any]:
        """The norm and the mixer.

        A traced call on one token is never fused, since decoding is derived from its ops. Longer calls are, so that a
        dry run counts the memory of the route that training takes.
        """
        fusion = FUSIONS.get(type(mixer := self.mixer))
        allowed = hidden.shape[1] > 1 or untraced(hidden)
        if fusion and allowed and (fused := fusion(self.norm, mixer, hidden, residual, state, context)):
            return fused
        hidden, residual = self.norm(hidden, residual)
        hidden, state = run_recomputing(mixer, hidden, state, context)
        return hidden, residual, state


class NormAfterBlock(Block):
    """x += norm(mixer(x)), and then x += mlp_norm(mlp(x)), as in OLMo 2."""

    def run(self, hidden: Tensor, residual: Tensor, state: Any, context: Context) -> tuple[Tensor, Tensor, Any]:
        if self.norm is not None:
            residual = hidden + residual
            hidden, state = run_recomputing(self.mixer, residual.to(hidden.dtype), state, context)
            hidden = scaled(self.norm(hidden), self.multiplier)
        if self.mlp is not None:
            residual = hidden + residual
            hidden = scaled(self.mlp_norm(self.mlp(residual.to(hidden.dtype), context)), self.multiplier)
        return hidden, residual, state


class Stack(nn.Module):
    """Blocks and a final norm. Its state has an entry per layer. It holds the embeddings for the model to look up."""

    def __init__(
        self,
        layers: Iterable[nn.Module],
        norm_f: nn.Module | None = None,
        embeddings: nn.Embedding | None = None,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.embeddings, self.layers, self.norm_f = embeddings, nn.ModuleList(layers), norm_f
        self.residual_in_fp32 = residual_in_fp32

    def forward(self, hidden: Tensor, state: Any, context: Context, keep_state: bool = True) -> tuple[Tensor, Any]:
        """`hidden` is (batch, length, width). A state that is not kept is freed layer by layer, and None returned."""
        dtype = compute_dtype(hidden) if self.residual_in_fp32 else hidden.dtype
        residual = hidden.new_zeros(hidden.shape[-1], dtype=dtype).expand_as(hidden)
        after = []
        before = state or self.zero_state(len(hidden), hidden.device)
        for index, (layer, own) in enumerate(zip(self.layers, before, strict=True)):
            if context.streams is not None:
                context.streams.append(hidden + residual)
            hidden, residual, own, reports, context = self.run_layer(layer, hidden, residual, own, context)
            if context.reporting and reports:
                context.reporting.reports.include(reports, index)
            if keep_state:
                after.append(own)
        hidden = self.finish(hidden, residual)
        if context.streams is not None:
            context.streams.append(hidden)
        return hidden, tuple(after) or None

    def finish(self, hidden: Tensor, residual: Tensor) -> Tensor:
        return hidden + residual if self.norm_f is None else self.norm_f(hidden, residual)[0]

    def run_layer(self, layer: nn.Module, hidden: Tensor, residual: Tensor, state: Any, context: Any) -> Any:
        """A subclass may have layers that leave the stream alone and add to the context of those above."""
        return *layer(hidden, residual, state, context), context

    def mixers(self) -> list[Mixer]:
        return [mixer_of(layer) for layer in self.layers]

    def mlps(self) -> list[Any]:
        return [block.mlp for block in self.modules() if isinstance(block, Block) and block.mlp is not None]

    def zero_state(self, batch: int, device: torch.device) -> tuple[Any, ...]:
        return tuple(mixer.zero_state(batch, device) for mixer in self.mixers())

    def flops_per_token(self, length: int) -> float:
        """A mixer or an MLP may count its own. Of everything else, the weight matrices count."""
        counting = [part for part in (*self.mixers(), *self.mlps()) if hasattr(part, "flops_per_token")]
        return float(matrix_flops(self.layers) + sum(x.flops_per_token(length) - matrix_flops(x) for x in counting))
