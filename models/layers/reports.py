"""What layers tell the trainer: losses of their own, values to log, and counts over a whole update.

Layers give a value for each token, and only sums over real tokens are kept. Sums add up in the same way however an
update is divided into micro-batches, windows and ranks, which a mean or a product of means would not.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.runtime import widened
from ...kernels.runtime.isolation import only
from ..errors import ModelError


class Reports(NamedTuple):
    """The sums of one block, or of one call of a model. A block returns its own, so that whatever wraps it, such as
    FSDP or activation checkpointing, treats them as it does any other output.
    """

    losses: dict[str, Tensor]  # each a scalar, with gradients
    logs: dict[str, Tensor]  # each (2): the sum, and the number of values in it
    counts: dict[str, Tensor]  # each (n). A model's keys end in the block's number, as in "load/3"

    @classmethod
    def blank(cls) -> "Reports":
        return cls({}, {}, {})

    def include(self, block: "Reports", index: int) -> None:
        """Add the reports of block number `index`."""
        counts = {f"{name}/{index}": x for name, x in block.counts.items()}
        for own, added in zip(self, (block.losses, block.logs, counts), strict=True):
            for name, x in added.items():
                add_to(own, name, x)


@dataclass
class Listener:
    """While this is a model's `listener`, it gets the reports of each call, whichever code makes the call."""

    real: Tensor | None = None  # (batch, length): false on padding that the model is not told of, at the rows' ends
    calls: list[Reports] = field(default_factory=list)


def add_to(sums: dict[str, Tensor], name: str, x: Tensor) -> None:
    sums[name] = sums[name] + x if name in sums else x


def token_sum(method: str, name: str, values: Tensor, real: Tensor | None, tokens: torch.Size, axes: int) -> Tensor:
    """The sum of `values` over the `real` tokens. It must have `axes` axes, of which the first two are `tokens`."""
    if (
        not isinstance(name, str)
        or not isinstance(values, Tensor)
        or values.dim() != axes
        or values.shape[:2] != tokens
    ):
        given = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise ModelError(
            f"context.{method}({name!r}, values) takes a name and values for each token, of shape "
            f"({', '.join([*map(str, tokens), 'n'][:axes])}), and got {given}; leave the sum or the mean to the trainer"
        )
    return widened(only(real, values)).sum((0, 1))
