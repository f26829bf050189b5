"""The calls of this op's self-check: every op of a program, for three tokens, of which a GPU replays the last two."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.selfcheck import Case, Draw
from .op import Program, Sinks
from .reference import FUNCTIONS, arity

_NEED_POSITIVE = ("sqrt", "rsqrt", "log", "log1p")


@torch.no_grad()
def _tokens(
    inputs: Tensor, weight: Tensor, taps: Tensor, cache: Tensor, state: Tensor, visible: Tensor, backend: str
) -> tuple[Tensor, ...]:
    inputs, weight, taps, cache = (x.float() if x.dtype.itemsize > 4 else x for x in (inputs, weight, taps, cache))
    p, cache = Program(2, 3, inputs.device, backend), cache.clone()
    x = p.norm(p.linear(p.take(inputs), weight, weight[0])[:, None], 1e-5, centred=True, weight=weight[2])[:, 0]
    positive = p.apply("exp", x)
    results = [
        p.apply(name, *(positive if name in _NEED_POSITIVE else x, weight[1], positive)[: arity(name)])
        for name in FUNCTIONS
    ]
    results += [p.reduce(kind, x.view(shape)) for kind in ("sum", "max") for shape in ((4, 20, 1), (2, 8, 5))]
    results.append(p.gather(x.view(-1), torch.arange(79, 0, -3, dtype=torch.int32, device=x.device)))
    chosen = p.top(x[:, :5], 3)  # of four experts, so that a place may name none
    results += [chosen, p.pick(x, chosen), p.experts(x[:, None], weight.view(4, 10, 40), chosen)]
    results.append(p.apply("copy", x.view(2, 2, 4, 5).permute(3, 2, 1, 0)))
    heads = p.norm(p.convolve(p.own(state[:, 0, :, :3].repeat(1, 4, 1)), x, taps).view(2, 4, 10), 1e-5)
    gates, shared = p.apply("sigmoid", heads), p.apply("mul", heads[:, :2], 0.3)
    results.append(p.recur(p.own(state), gates[..., None], heads, shared, heads[:, 2:]))
    results.append(p.delta_rule(p.own(state), gates[..., 0], gates[..., 1], heads[:, 2:], shared, heads))
    results += [p.rotate(heads, gates[..., :4], shared[:, :1, :4], adjacent) for adjacent in (False, True)]
    p.put(cache, shared)
    positions = torch.arange(cache.shape[2], device=x.device)[None]
    results.append(p.attend(heads, cache, cache, 0.3, None, None, positions, None))
    sinks = Sinks(gates, torch.tensor([3, 267], device=x.device), 4)  # the second row's are just leaving its window
    results.append(p.attend(heads, cache, cache, 0.3, 20, None, positions, None, sinks=sinks))
    spoiled = cache.clone()  # what a query may not see must not reach it, even as NaN
    visible = visible | (positions >= cache.shape[2] - p.length)
    spoiled.masked_fill_(~visible[:, None, :, None], torch.nan)
    p.put(spoiled, shared)
    results.append(
        p.attend(heads, spoiled, spoiled, 0.3, 270, visible, positions, state[0, :, 0, 0].float().abs() / 99)
    )
    for _ in range(p.length):
        p.run()
    return tuple(results)


def _arguments(draw: Draw) -> dict[str, Any]:
    return {
        "inputs": draw.parameter(2, 3, 40), "weight": draw.activation(40, 40), "taps": draw.activation(40, 4),
        "cache": draw.activation(2, 2, 290, 10), "state": draw.parameter(2, 4, 10, 10),
        "visible": draw.integers(0, 4, 2, 290) > 0,
    }  # fmt: skip


CASES = [Case("decoding", _tokens, _arguments, gradients=False)]
