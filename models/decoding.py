"""The fast path of decoding: a token goes through all the layers in one native call, or in one CUDA graph."""

from typing import Any

from torch import Tensor

from .base import LanguageModel
from .layers.linear import is_plain
from .state import select


class Decoder:
    """`decoder(tokens)` takes each row's next id and gives its logits, which hold until the next call.

    It continues from `state`, which it leaves as it is, for at most `length` tokens.
    """

    def __init__(self, model: LanguageModel, state: Any, length: int) -> None:
        owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
        stock = "_steps" in vars(owner) and is_plain(model, type(model))  # a subclass's forward may do more
        self._steps = model._steps(state, length) if stock else None  # type: ignore[operator]
        self.model, self._state = model, None if self._steps else state

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._steps:
            return self._steps(tokens)  # type: ignore[no-any-return]
        output = self.model(tokens[:, None], state=self._state)
        self._state = output.state
        return output.logits[:, -1]  # type: ignore[no-any-return]

    def reorder(self, rows: Tensor) -> None:
        """Have row i go on from where `rows[i]` is. The rows must have begun as copies of one."""
        if self._steps:
            self._steps.reorder(rows)
        else:
            self._state = select(self._state, rows)
