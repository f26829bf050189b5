"""A frozen model whose next-token distributions another learns from."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .base import LanguageModel, Teaching
from .causal import CausalModel
from .errors import ModelError
from .layers import Context
from .state import State, map_tensors

SLICE = 4096  # the tokens of a row that are read in one call


class Recent(NamedTuple):
    """The tokens before a row, which a teacher whose cache would grow reads again. Each is (batch, tokens)."""

    ids: Tensor
    reset: Tensor
    mask: Tensor


class Teacher:
    """Its *memory* is what it needs to go on with a text: its own state if that has a fixed size, and else `Recent`."""

    def __init__(self, model: LanguageModel) -> None:
        if not isinstance(model, CausalModel):
            raise ModelError(f"a {model.family} model cannot be a teacher; that takes a stack of causal blocks")
        self.model = model.eval().requires_grad_(False)
        # Past the context that it was trained for, a Transformer's predictions fall apart.
        self.reach: int | None = None if model.fixed_state else getattr(model.config, "max_position_embeddings", None)

    def teaching(self, hidden: Tensor) -> Teaching:
        return Teaching(hidden, self.model.lm_head.weight)

    def blank_memory(self, rows: int, tokens: int) -> Any:
        if self.model.fixed_state:
            return self.model.zero_state(rows)
        shape = rows, min(tokens, max(1, (self.reach or 2 * tokens) // 2))
        ids = torch.zeros(shape, dtype=torch.int64, device=self.model.lm_head.weight.device)
        return Recent(ids, ids.bool(), ids.bool())

    @torch.no_grad()
    def read(self, ids: Tensor, reset: Tensor | None = None, memory: Any = None) -> tuple[Tensor, Any]:
        """What its head would read for these rows, (batch, length, width), and the next memory if one was given."""
        if self.model.fixed_state:
            return self._read_slices(ids, reset, None, memory)
        if memory is None:
            return self._read_within_reach(ids, reset, None, 0), None
        real, known = torch.ones_like(ids, dtype=torch.bool), memory.ids.shape[1]
        own = ids, ~real if reset is None else reset, real
        whole = Recent(*(torch.cat(pair, 1) for pair in zip(memory, own, strict=True)))
        return self._read_within_reach(*whole, known), Recent(*(x[:, -known:] for x in whole))

    def _read_within_reach(self, ids: Tensor, reset: Tensor | None, mask: Tensor | None, first: int) -> Tensor:
        """From position `first` on. A longer row is read in spans that overlap by half, each from a fresh state."""
        length, parts, done = ids.shape[1], [], first
        reach = self.reach or length
        while done < length:
            start = 0 if done == first < reach else done - reach // 2
            span = _columns((ids, reset, mask), start, reach)
            parts.append(self._read_slices(*span, None)[0][:, done - start :])
            done += parts[-1].shape[1]
        return torch.cat(parts, 1)

    def _read_slices(self, ids: Tensor, reset: Tensor | None, mask: Tensor | None, state: Any) -> tuple[Tensor, Any]:
        model, parts = self.model, []
        for start in range(0, ids.shape[1], SLICE):
            own, own_reset, own_mask = _columns((ids, reset, mask), start, SLICE)
            context = Context(own_reset, own_mask, state is None, ids=own)
            hidden, state = model.read(model.get_input_embeddings()(own), state, context, last_only=False)
            parts.append(hidden)
        return torch.cat(parts, 1), state


def _columns(rows: State, start: int, count: int) -> State:
    return map_tensors(lambda x: x[:, start : start + count], rows)
