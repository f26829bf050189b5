"""Mixers for the blocks that have several of them, or none."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.runtime import widened
from ..errors import ModelError
from .mixer import Context, Mixer, mixer_of
from .recompute import run_recomputing


class SideBySide(Mixer):
    """Several mixers read the same input, and their outputs are added. The state has an entry for each.

    `gains` gives the width of those whose output is multiplied by a learned vector, `NAME_gain`, which starts at zero.
    """

    def __init__(self, mixers: Mapping[str, Mixer], gains: Mapping[str, int]) -> None:
        super().__init__()
        for name, mixer in mixers.items():
            if "." in name or hasattr(self, name):
                raise ModelError(f"the mixer {name!r} cannot stand beside another under that name; rename it")
            self.add_module(name, mixer)
        for name, width in gains.items():
            self.register_parameter(f"{name}_gain", nn.Parameter(torch.zeros(width)))
        self.context_parallel = all(mixer.context_parallel for mixer in mixers.values())  # type: ignore[misc]

    def forward(self, x: Tensor, state: Any, context: Context) -> tuple[Tensor, tuple[Any, ...]]:
        outputs, states = {}, []
        for (name, mixer), own in zip(self.named_children(), state, strict=True):
            y, own = run_recomputing(mixer, x, own, context)
            gain = getattr(self, f"{name}_gain", None)
            outputs[name] = y if gain is None else y * gain.to(y.dtype)
            states.append(own)
        return self.combine(outputs, context), tuple(states)

    def combine(self, outputs: Mapping[str, Tensor], context: Context) -> Tensor:
        return _total(outputs.values())

    def zero_state(self, batch: int, device: torch.device) -> tuple[Any, ...]:
        return tuple(mixer.zero_state(batch, device) for mixer in branches(self))

    @property
    def fixed_state(self) -> bool:
        return all(mixer.fixed_state for mixer in branches(self))

    def flops_per_token(self, length: int) -> float:
        return sum(mixer.flops_per_token(length) for mixer in branches(self))

    def shared_bytes(self, length: int, itemsize: int) -> int:
        return sum(mixer.shared_bytes(length, itemsize) for mixer in branches(self))


class Imitation(SideBySide):
    """The `teachers` give the output, and the `pupils` learn to match it, by a loss called `alignment`.

    So every block's pupils read the inputs that the teachers would get, and the blocks learn independently.
    """

    def __init__(
        self, mixers: Mapping[str, Mixer], gains: Mapping[str, int], pupils: Sequence[str], teachers: Sequence[str]
    ) -> None:
        super().__init__(mixers, gains)
        self.pupils, self.teachers = pupils, teachers

    def combine(self, outputs: Mapping[str, Tensor], context: Context) -> Tensor:
        wanted = _total(outputs[name] for name in self.teachers).detach()
        error = widened(_total(outputs[name] for name in self.pupils) - wanted).square().sum(-1)
        context.add_loss("alignment", error)
        context.log("relative_error", error / (widened(wanted).square().sum(-1) + 1e-12))
        return wanted


def _total(outputs: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, outputs)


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
