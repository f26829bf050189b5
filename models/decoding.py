"""The fast path of decoding. On a CPU, a token goes through all the layers in one native call.

Beside `forward`, each of our modules has `record_step`, which writes its work on one token into a `Program`. A mixer's
returns its output, and the state that it will have once the program has run for all its tokens.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.step import Program, can_run
from .base import LanguageModel
from .causal import CausalModel, embed
from .layers import Stack
from .layers.linear import is_plain
from .layers.stack import scaled

STRETCH = 256  # the tokens that one program makes room for


class Decoder:
    """`decoder(tokens)` takes each row's next id and gives its logits, which hold until the next call.

    It continues from `state`, which it leaves as it is, for at most `length` tokens.
    """

    def __init__(self, model: LanguageModel, state: Any, rows: int, length: int) -> None:
        self.model, self.rows, self._left, self._state = model, rows, length, state
        self._stretch: _Stretch | None = None
        self.native = _has_steps(model)

    def __call__(self, tokens: Tensor) -> Tensor:
        if not self.native:
            output = self.model(tokens[:, None], self._state)
            self._state = output.state
            return output.logits[:, -1]  # type: ignore[no-any-return]
        if self._stretch is None:
            self._state = list(self._state)
            self._stretch = _Stretch(self.model, self._state, self.rows, min(self._left, STRETCH))
        logits, program = self._stretch(tokens), self._stretch.program
        self._left -= 1
        if program.done == program.length:
            self._stretch = None
        return logits


class _Stretch:
    """Some tokens' program. When it has run for all of them, `states` has each layer's state after the last."""

    def __init__(self, model: Any, states: list[Any], rows: int, length: int) -> None:
        self.model, self.states, self.dtype = model, states, next(model.parameters()).dtype
        self.program = p = Program(rows, length)
        self.hidden, self.residual = torch.zeros(2, rows, model.width, dtype=torch.float32, device="cpu")
        self.context, stack = model.step_context(self.dtype), model.backbone
        me: Any = weakref.proxy(self)  # a cycle would keep the buffers until the next collection
        for index, layer in enumerate(stack.layers):
            if can_record(layer):
                p.recycle()
                states[index] = layer.record_step(p, self.hidden, self.residual, states[index], self.context)
            else:
                p.call(partial(_Stretch._call_layer, me, index))
        if can_record(stack.norm_f) and can_record(model.lm_head):
            last = stack.norm_f.record_step(p, p.add(self.hidden, self.residual))
            self.logits = model.lm_head.record_step(p, p.mul(last, model.logit_multiplier))
        else:
            p.call(partial(_Stretch._call_head, me))

    def __call__(self, tokens: Tensor) -> Tensor:
        model = self.model
        embedded = embed(model.get_input_embeddings(), model.vocab_size, model.width, tokens[:, None], None)
        self.hidden.copy_(scaled(embedded[:, 0], model.embedding_multiplier))
        self.residual.zero_()
        self.context = model.step_context(self.dtype)
        self.program.run()
        return self.logits  # type: ignore[no-any-return]

    def _stream(self) -> tuple[Tensor, Tensor]:
        """As the stack would give it to a layer, and in copies, since a hook may keep them."""
        wide = torch.float32 if self.model.backbone.residual_in_fp32 else self.dtype
        return self.hidden[:, None].to(self.dtype, copy=True), self.residual[:, None].to(wide, copy=True)

    def _call_layer(self, index: int) -> None:
        stack = self.model.backbone
        hidden, residual, self.states[index], self.context = stack.run_layer(
            stack.layers[index], *self._stream(), self.states[index], self.context
        )
        self.hidden.copy_(hidden[:, 0])
        self.residual.copy_(residual[:, 0])

    def _call_head(self) -> None:
        last = self.model.backbone.norm_f(*self._stream())[0]
        self.logits = self.model.lm_head(scaled(last, self.model.logit_multiplier))[:, 0]


def can_record(module: nn.Module) -> bool:
    """Whether `record_step` does all that calling `module` would. A subclass does not inherit its parent's step."""
    stock = all("record_step" in vars(type(part)) and is_plain(part, type(part)) for part in module.modules())
    return stock and can_run(*module.parameters())


def _has_steps(model: Any) -> bool:
    """Whether a call of the model is its embeddings, its layers in turn and its head, with nothing around them."""
    if not isinstance(model, CausalModel) or type(model).forward is not CausalModel.forward:
        return False
    stack, reader = model.backbone, next(kind for kind in type(model).__mro__ if "read" in vars(kind))
    return (
        "step_context" in vars(reader)
        and "read" not in vars(model)
        and type(stack).forward is Stack.forward
        and stack.norm_f is not None
        and all(is_plain(part, type(part)) for part in (model, stack))
        and can_run(next(model.parameters()))
    )
