"""What our kernels, and those of torch's ops that have a quicker form than their parts, do with a single token.

Each function takes the recorder and the op's arguments, records ops of its program, and returns variables. One that
returns `NotImplemented` leaves the op to the general rules.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..recurrence.registration import step_of
from ..runtime import unavailable
from ..tracing import Untraceable

Recorder = Any  # of record.py, which imports this file
FORMS: dict[str, Callable[..., Any]] = {}


def form(*ops: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FORMS.update(dict.fromkeys(ops, function))
        return function

    return register


def _token(r: Recorder, *sequences: Tensor | None, flags: Sequence[Tensor | None] = ()) -> list[Any]:
    """Each (batch, 1, ...) without its length, in float32 and with a contiguous last axis."""
    if any(flag is not None for flag in flags) or any(x is not None and x.shape[1] != 1 for x in sequences):
        raise Untraceable("it runs a kernel on several tokens, or with resets or padding of its own")
    return [None if x is None else r.dense(x).select(1, 0) for x in sequences]


def _fixed(r: Recorder, x: Tensor | None) -> Any:
    """A weight, contiguous and in its own type."""
    if x is None or r.is_variable(x):
        return None if x is None else r.dense(x, x.dim())
    return x if (x := r.read(x)).is_contiguous() else r.compute(Tensor.contiguous, x)


def _rows(r: Recorder, x: Tensor) -> Any:
    """(..., n) as a contiguous float32 (rows, n)."""
    return r.dense(x, x.dim()).view(-1, x.shape[-1])


def _spaced_rows(r: Recorder, x: Tensor) -> Any:
    """`_rows`, but a slice of a wider projection is not copied."""
    x = r.dense(x)
    rows = x if x.is_contiguous() or math.prod(x.shape[1:-1]) == 1 else r.dense(x, x.dim())
    return rows.view(-1, x.shape[-1])


def _sequence(r: Recorder, y: Tensor, like: Tensor) -> Any:
    return r.variable(y.view(like.shape))


# Ops of torch.


@form("aten.linear")
def _linear(r: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() != 2 or r.is_variable(weight) or r.is_variable(bias):
        return NotImplemented
    y = r.program.linear(_spaced_rows(r, x), _fixed(r, weight), _fixed(r, bias))
    return r.variable(y.view(*x.shape[:-1], -1))


@form("aten.matmul", "aten.mm")
def _matmul(r: Recorder, x: Tensor, weight: Tensor) -> Any:
    return _linear(r, x, weight.T) if weight.dim() == 2 else NotImplemented


@form("aten.layer_norm")
def _layer_norm(
    r: Recorder, x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    y = r.program.norm(r.dense(x, x.dim()).view(-1, 1, math.prod(shape)), eps, True, _fixed(r, weight)).view(x.shape)
    return r.variable(y if bias is None else r.program.apply("add", y, r.read(bias)))


@form("aten.rms_norm")
def _rms_norm(r: Recorder, x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    runs, eps = (
        r.dense(x, x.dim()).view(-1, 1, math.prod(shape)),
        torch.finfo(torch.float32).eps if eps is None else eps,
    )
    return _sequence(r, r.program.norm(runs, eps, False, _fixed(r, weight)), x)


@form("aten.cat")
def _cat(r: Recorder, parts: Sequence[Tensor], dim: int = 0) -> Any:
    if not all(x.is_floating_point() and x.dim() == parts[0].dim() for x in parts):
        return NotImplemented
    shape, sizes = list(parts[0].shape), [x.shape[dim] for x in parts]
    shape[dim] = sum(sizes)
    out = r.program.buffer(*shape)
    for place, x in zip(out.split(sizes, dim), parts, strict=True):
        r.program.apply("copy", r.read(x), out=place)
    return r.variable(out)


@form("aten.topk")
def _topk(r: Recorder, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    if dim % x.dim() != x.dim() - 1 or not largest or not x.is_floating_point():
        return NotImplemented
    rows, shape = _rows(r, x), (*x.shape[:-1], k)
    places = r.program.top(rows, k)
    return r.variable(r.program.pick(rows, places).view(shape)), r.variable(places.view(shape), torch.int64)


@form("aten.gather")
def _gather(r: Recorder, x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    if dim % x.dim() != x.dim() - 1 or index.shape[:-1] != x.shape[:-1] or not x.is_floating_point():
        return NotImplemented
    return r.variable(r.program.pick(_rows(r, x), _rows(r, index)).view(index.shape))


# Our kernels. The `op.py` of each gives the shapes. The first argument is the backend, and the last is `save`.


@form("longzoo.norm")
def _norm(
    r: Recorder, _: str, x: Tensor, weight: Tensor, residual: Any, gate: Any, eps: float, groups: int, *__: Any
) -> Any:
    p, v, total = r.program, r.read(x), x
    if residual is not None:
        v = p.apply("add", v, r.read(residual))
        total = r.variable(v)
    v = r.dense(v, v.dim()) if gate is None else p.apply("gate", v, r.read(gate))
    return _sequence(r, p.norm(v.view(-1, groups, x.shape[-1] // groups), eps, False, _fixed(r, weight)), x), total


@form("longzoo.experts")
def _experts(r: Recorder, _: str, x: Tensor, weight: Tensor, chosen: Tensor, summed: bool) -> Any:
    y = r.program.experts(r.dense(x), _fixed(r, weight), _rows(r, chosen))
    return r.variable(r.program.reduce("sum", y) if summed else y)


@form("longzoo.int8_linear")
def _int8_linear(r: Recorder, _: str, x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None) -> Any:
    _require_int8(r)
    y = r.program.int8_linear(_spaced_rows(r, x), packed, outputs, _fixed(r, bias))
    return r.variable(y.view(*x.shape[:-1], outputs))


@form("longzoo.int8_experts")
def _int8_experts(r: Recorder, _: str, x: Tensor, packed: Tensor, outputs: int, chosen: Tensor) -> Any:
    _require_int8(r)
    return r.variable(r.program.int8_experts(r.dense(x), packed, outputs, _rows(r, chosen)))


def _require_int8(r: Recorder) -> None:
    if reason := unavailable("int8", r.program.backend, r.program.device):
        raise Untraceable(reason)


@form("longzoo.conv")
def _conv(
    r: Recorder, _: str, x: Tensor, taps: Tensor, bias: Any, start: Any, reset: Any, mask: Any, silu: bool, *__: Any
) -> Any:
    p, (token,) = r.program, _token(r, x, flags=(reset, mask))
    state, after = r.state(start, len(x), len(taps), taps.shape[1] - 1)
    y = p.convolve(state, token, _fixed(r, taps))
    y = y if bias is None else p.apply("add", y, r.read(bias))
    return _sequence(r, p.apply("silu", y) if silu else y, x), after


@form("longzoo.scan")
def _scan(
    r: Recorder, _: str, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any, z: Any, bias: Any,
    start: Any, reset: Any, mask: Any, softplus: bool, ratio: float, *__: Any,
) -> Any:  # fmt: skip
    p, (x, step, B, C, z) = r.program, _token(r, u, delta, B, C, z, flags=(reset, mask))
    step = step if bias is None else p.apply("add", step, r.read(bias))
    step = p.apply("softplus", step) if softplus else step
    step = step if ratio == 1 else p.apply("mul", step, ratio)
    state, after = r.state(start, len(u), *A.shape)
    by_group = len(u), B.shape[1], -1, A.shape[1]  # a group of channels is a head
    decay = p.apply("exp_of_product", step[..., None], r.read(A)).view(by_group)
    y = p.recur(state.view(by_group), decay, p.apply("mul", x, step).view(by_group[:3]), B, C).view(x.shape)
    y = y if D is None else p.apply("addcmul", y, x, r.read(D))
    return _sequence(r, y if z is None else p.apply("gate", y, z), u), after, after


@form("longzoo.ssd")
def _ssd(
    r: Recorder, _: str, u: Tensor, step: Tensor, A: Any, B: Tensor, C: Tensor, D: Any, start: Any, log_decay: Any,
    own_step: Any, reset: Any, *__: Any,
) -> Any:  # fmt: skip
    p, (x, step, B, C, log_decay, own_step) = r.program, _token(r, u, step, B, C, log_decay, own_step, flags=(reset,))
    state, after = r.state(start, *x.shape, B.shape[2])
    decay = p.apply("exp", log_decay) if A is None else p.apply("exp_of_product", step, r.read(A))
    y = p.recur(state, decay[..., None, None], p.apply("mul", x, step[..., None]), B, C)
    y = y if D is None else p.apply("addcmul", y, x, r.read(D))
    if own_step is not None:  # the token reads its own write with another weight than the state keeps it with
        similarity = p.reduce("sum", p.apply("mul", B, C).view(-1, B.shape[2], 1)).view(*B.shape[:2], 1)
        extra = p.apply("mul", p.apply("sub", own_step, step).view(*B.shape[:2], -1), similarity)
        y = p.apply("addcmul", y, extra.view(*step.shape, 1), x)
    return _sequence(r, y, u), after, after


@form("longzoo.delta")
def _delta(
    r: Recorder, _: str, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, start: Any, scale: float,
    *__: Any,
) -> Any:  # fmt: skip
    p, (q, k, value, log_decay, beta) = r.program, _token(r, q, k, v, log_decay, beta)
    state, after = r.state(start, *beta.shape, k.shape[2], v.shape[3])
    o = p.delta_rule(state, p.apply("exp", log_decay), beta, p.apply("mul", q, scale), k, value)
    return _sequence(r, o, v), after, after, after


@form("longzoo.rotary")
def _rotary(
    r: Recorder, _: str, B: Tensor, C: Tensor, B_bias: Tensor, C_bias: Tensor, rate: Tensor, step: Tensor,
    start: Tensor, reset: Any, *__: Any,
) -> Any:  # fmt: skip
    p, (B, C, rate, step) = r.program, _token(r, B, C, rate, step, flags=(reset,))
    phase = p.apply("within_half_turn", p.apply("addcmul", r.read(start), rate[:, None], step[..., None]))
    cos, sin = p.apply("cos", phase), p.apply("sin", phase)

    def turned(shared: Tensor, bias: Tensor) -> Any:
        rows, groups, n = shared.shape
        by_head = p.apply("add", shared[:, :, None], r.read(bias).view(groups, -1, n)).view(rows, -1, n)
        return r.variable(p.rotate(by_head, cos, sin, adjacent=True)[:, None])

    return turned(B, B_bias), turned(C, C_bias), r.variable(phase)


@form("longzoo.recurrence")
def _recurrence(r: Recorder, _: str, handle: str, inputs: Sequence[Tensor], reset: Any, mask: Any, *__: Any) -> Any:
    step = step_of(handle)
    states, tokens, weights = step.split(inputs)
    _token(r, flags=(reset, mask))  # it may take several steps for a token, as DeltaProduct does
    tokens = [r.dense(x, x.dim() - 3 + step.heads_as_lanes) for x in tokens]
    weights = [_fixed(r, x) for x in weights]
    if len(states) == 1 and not step.heads_as_lanes:  # blocks share no part of such a state, so each can update its own
        buffer, after = r.state(states[0])
        before, finals, results = [buffer], [buffer], [after]
    else:
        before, finals = [r.dense(x, x.dim()) for x in states], [r.program.buffer(*x.shape) for x in states]
        results = [r.variable(x) for x in finals]
    outputs = [r.program.buffer(*tokens[0].shape[:3], *shape) for shape in step.output_shapes]
    step.kernel(r.program.backend)  # a step that can't be built must fail now, and not in the middle of a program
    r.by_hand(lambda p, _, *tensors: p.recurrence(step, *tensors), [*before, *tokens, *weights], outputs, finals)
    return [*map(r.variable, outputs), *results]
