"""Cross entropy's native backend. `op.py` has the contract."""

from pathlib import Path

from torch import Tensor

from ..runtime.memory import empty
from ..runtime.native import Library, rows
from .options import Options

LIBRARY = Library(Path(__file__).with_name("cross_entropy.cpp"))


def forward(logits: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    loss, lse = empty(target.shape), empty(target.shape)
    LIBRARY.call("cross_entropy_forward", rows(logits), target, lse, *options, loss)
    return loss, lse


def backward(dloss: Tensor, logits: Tensor, target: Tensor, lse: Tensor, options: Options, out: Tensor) -> None:
    LIBRARY.call("cross_entropy_backward", rows(logits), target, lse, *options, dloss, out)


def divergence(
    dloss: Tensor | None, logits: Tensor, teacher: Tensor, target: Tensor, lses: tuple[Tensor, Tensor], options: Options
) -> Tensor:
    loss = empty(target.shape)
    LIBRARY.call("kl_divergence", logits, target, lses[0], *options, teacher, lses[1], dloss, loss)
    return loss
