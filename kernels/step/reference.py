"""A token's ops in plain PyTorch. `op.py` gives their shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..experts.reference import expert_linear
from ..int8 import unpack
from ..runtime import functions

# Beside the general functions are some that save a pass, or keep more digits.
FUNCTIONS: dict[str, Callable[..., Tensor]] = functions.FUNCTIONS | {
    "gate": lambda a, b: a * F.silu(b),
    "exp_of_product": lambda a, b: (a * b).exp(),
    "within_half_turn": lambda a: a - math.tau * (a / math.tau).round(),
}
_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum", "eq", "lt", "le", "gate", "exp_of_product")
_NEED_WIDTH = ("top", "int8_linear", "int8_experts")  # which take the size of their result's last axis


def arity(function: str) -> int:
    return 3 if function in ("where", "addcmul") else 2 if function in _BINARY else 1


def build(ops: Sequence[Any]) -> Callable[[int], None]:
    def run(token: int) -> None:
        for name, _, _, (out, *operands) in ops:
            if name in FUNCTIONS:
                a, *others, out_moves, a_moves = operands
                inputs = [x.float() for x in (_moved(a, token * a_moves), *others) if x is not None]
                _moved(out, token * out_moves).copy_(FUNCTIONS[name](*inputs))
            else:
                more = [token] if name == "attend" else [out.shape[-1]] if name in _NEED_WIDTH else []
                out.copy_(_OPS[name](*operands, *more))

    return run


def _moved(x: Tensor, elements: int) -> Tensor:
    return x.as_strided(x.shape, x.stride(), int(x.storage_offset()) + elements)


def _by_head(shared: Tensor, heads: int) -> Tensor:
    return shared.repeat_interleave(heads // shared.shape[1], 1)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.float(), None if bias is None else bias.float())


def norm(x: Tensor, weight: Tensor | None, eps: float, centred: bool) -> Tensor:
    return (F.layer_norm if centred else F.rms_norm)(x, x.shape[-1:], eps=eps) * (1 if weight is None else weight)


def reduce(x: Tensor, largest: bool) -> Tensor:
    return x.amax(1, keepdim=True) if largest else x.sum(1, keepdim=True)


def gather(x: Tensor, index: Tensor) -> Tensor:
    return x[index]


def top(x: Tensor, count: int) -> Tensor:
    return x.sort(descending=True, stable=True).indices[:, :count]


def pick(x: Tensor, places: Tensor) -> Tensor:
    inside = places.clamp(0, x.shape[1] - 1)
    return x.gather(1, inside.long()).where(inside == places, torch.nan)


def experts(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    return expert_linear(x, weight.float(), chosen.long(), summed=False)


def int8_linear(x: Tensor, packed: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return linear(x, unpack(packed, outputs, x.shape[-1]), bias)


def int8_experts(x: Tensor, packed: Tensor, chosen: Tensor, outputs: int) -> Tensor:
    return experts(x, unpack(packed, outputs, x.shape[-1]), chosen)


def convolve(state: Tensor, x: Tensor, taps: Tensor) -> Tensor:
    window = torch.cat((state, x[..., None]), -1)
    state.copy_(window[..., 1:])
    return (window * taps).sum(-1)


def recur(state: Tensor, decay: Tensor, x: Tensor, B: Tensor, C: Tensor) -> Tensor:
    B, C = (_by_head(shared, x.shape[1])[:, :, None] for shared in (B, C))
    return (state.copy_(decay * state + x[..., None] * B) * C).sum(-1)


def delta_rule(_: Tensor, state: Tensor, decay: Tensor, beta: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k = (_by_head(shared, v.shape[1])[..., None] for shared in (q, k))
    error = v - (state.mul_(decay[..., None, None]) * k).sum(2)
    return (state.add_(k * (beta[..., None] * error)[:, :, None]) * q).sum(2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool) -> Tensor:
    turned, axis = 2 * cos.shape[2], -1 if adjacent else -2
    u, v = x[..., :turned].unflatten(-1, (turned // 2, 2) if adjacent else (2, turned // 2)).unbind(axis)
    return torch.cat((torch.stack((u * cos - v * sin, u * sin + v * cos), axis).flatten(2), x[..., turned:]), -1)


def attend(
    q: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, positions: Tensor, slopes: Tensor | None,
    sink_q: Tensor | None, first_sink: Tensor | None, sinks: int, scale: float, reach: int, length: int, token: int,
) -> Tensor:  # fmt: skip
    """A part holds weighted values, the top score and the weights' sum. Here every part is the whole result."""
    own, slot = keys.shape[2] - length + token, torch.arange(keys.shape[2], device=q.device)[None]
    keys, values = (_by_head(x.float(), q.shape[1]) for x in (keys, values))
    scores, seen = (keys * q[:, :, None]).sum(-1) * scale, (own - reach < slot) & (slot <= own)
    if sink_q is not None and first_sink is not None:
        is_sink = (first_sink[:, None] <= slot) & (slot < first_sink[:, None] + sinks) & (slot <= own - reach)
        scores, seen = (
            torch.where(is_sink[:, None], (keys * sink_q[:, :, None]).sum(-1) * scale, scores),
            seen | is_sink,
        )
    if slopes is not None:
        scores -= slopes[:, None] * (positions[:, None, own, None] - positions[:, None])
    seen = seen if visible is None else seen & visible
    scores, values = scores.masked_fill(~seen[:, None], -math.inf), values.where(seen[:, None, :, None], 0)
    return F.pad(scores.softmax(-1)[:, :, None] @ values, (0, 2), value=1.0)


def merge(parts: Tensor) -> Tensor:
    sums = (parts[..., -2, None].softmax(2) * parts).sum(2)
    return sums[..., :-2] / sums[..., -1:]


_OPS: dict[str, Callable[..., Tensor]] = {
    op.__name__: op
    for op in (
        linear, experts, int8_linear, int8_experts, norm, reduce, gather, top, pick, convolve, recur, delta_rule,
        rotate, attend, merge,
    )
}  # fmt: skip
