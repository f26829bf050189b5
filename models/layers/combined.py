"""Mixers for the blocks that have several of them, or none."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError
from .mixer import Context, Mixer, mixer_of
from .recompute import run_recomputing


class SideBySide(Mixer):
    """Several mixers read the same input, and their outputs are added. The state has an entry for each."""

    def __init__(self, mixers: Mapping[str, Mixer]) -> None:
        super().__init__()
        for name, mixer in mixers.items():
            if "." in name or hasattr(self, name):
                raise ModelError(f"the mixer {name!r} cannot stand beside another under that name; rename it")
            self.add_module(name, mixer)
        self.context_parallel = all(mixer.context_parallel for mixer in mixers.values())  # type: ignore[misc]

    def forward(self, x: Tensor, state: Any, context: Context) -> tuple[Tensor, tuple[Any, ...]]:
        pairs = zip(self.children(), state, strict=True)
        outputs, states = zip(*(run_recomputing(mixer, x, own, context) for mixer, own in pairs), strict=True)
        return sum(outputs[1:], outputs[0]), states

    def zero_state(self, batch: int, device: torch.device) -> tuple[Any, ...]:
        return tuple(mixer.zero_state(batch, device) for mixer in branches(self))

    @property
    def fixed_state(self) -> bool:
        return all(mixer.fixed_state for mixer in branches(self))

    def flops_per_token(self, length: int) -> float:
        return sum(mixer.flops_per_token(length) for mixer in branches(self))

    def shared_bytes(self, length: int, itemsize: int) -> int:
        return sum(mixer.shared_bytes(length, itemsize) for mixer in branches(self))


class NoMixer(Mixer):
    """Holds the empty state of a block that is an MLP alone. It is never called."""

    context_parallel = True

    def zero_state(self, batch: int, device: torch.device) -> tuple[()]:
        return ()


def branches(mixer: Mixer) -> list[Mixer]:
    """The mixers that do a block's mixing: none, one or several."""
    if isinstance(mixer, SideBySide):
        return [mixer_of(child) for child in mixer.children()]
    return [] if isinstance(mixer, NoMixer) else [mixer]
