"""Reduces torch's ops to three primitives: an elementwise function, a reduction and a rearrangement.

An op that has no rule here is broken down into others, by `formulas.py` or else by torch's own decompositions, which
cover the activations, softmax, the norms and their gradients.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ..runtime.functions import FUNCTIONS
from .formulas import FORMULAS
from .watch import Operand, Untraceable, Watcher

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

_INTEGERS = (torch.int32, torch.int64)

# These only move the elements of their floating-point arguments, and fill the rest with zeros.
MOVES = {
    "cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "index", "index_select", "index_put",
    "index_copy", "select_scatter", "slice_scatter", "select_backward", "slice_backward", "diagonal_backward",
}  # fmt: skip


class Tracer(Watcher):
    """A subclass writes the primitives, which give new variables. Its numbers are all float32."""

    float_types: Collection[torch.dtype] = (torch.float32,)  # converting to one of these is taken to change nothing

    def elementwise(
        self, function: str, operands: Sequence[Operand], shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """One of `FUNCTIONS`, on operands that broadcast to `shape`. The traced code expects a result of `dtype`."""
        raise NotImplementedError

    def reduce(self, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The "sum" or "max" over `axes`, which stay with a size of 1."""
        raise NotImplementedError

    def rearrange(self, move: Callable[..., Tensor], sources: Sequence[Tensor]) -> Tensor:
        """`move(*sources)`, which only moves elements and fills in zeros. Running it on their numbers shows how."""
        raise NotImplementedError

    def map(self, function: str, *operands: Operand, dtype: torch.dtype = torch.float32) -> Tensor:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        if not any(map(self.is_variable, tensors)):
            device = tensors[0].device if tensors else None
            return self.compute(_evaluate, function, operands, dtype, device)  # type: ignore[no-any-return]
        if function == "mul" and any(x.dtype in _INTEGERS for x in tensors) and not any(map(_is_float, operands)):
            raise Untraceable("it multiplies integers, which float32 would round")
        return self.elementwise(function, operands, broadcast([x.shape for x in tensors]), dtype)

    def test(self, function: str, *operands: Operand) -> Tensor:
        return self.map(function, *operands, dtype=torch.bool)

    def lower(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in RULES and (result := RULES[name](self, *args, **kwargs)) is not NotImplemented:
            return result
        if name in MOVES:
            return self.move(op, args, kwargs)
        with self:
            if name in FORMULAS:
                return FORMULAS[name](*args, **kwargs)
            if (result := op.decompose(*args, **kwargs)) is NotImplemented and op in decomposition_table:
                result = decomposition_table[op](*args, **kwargs)
        if result is NotImplemented:
            raise Untraceable(f"{name} is not supported")
        return result

    def move(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """The moved tensors are the first argument, and any others that hold floats."""
        joins = isinstance(args[0], list | tuple)
        flat, rest = ([*args[0]], args[1:]) if joins else ([*args], ())
        moved = [i for i, x in enumerate(flat) if isinstance(x, Tensor) and (joins or not i or x.is_floating_point())]
        indices = [x for i, x in enumerate(flat) if i not in moved]
        if any(self.is_variable(x) for index in indices for x in (index if isinstance(index, list) else [index])):
            raise Untraceable(f"{op} has an index that depends on the arguments")

        def run(*numbers: Tensor) -> Tensor:
            given = dict(zip(moved, numbers, strict=True))
            replaced = [given.get(i, x) for i, x in enumerate(flat)]
            return op(*([replaced] if joins else replaced), *rest, **kwargs)  # type: ignore[no-any-return]

        return self.rearrange(run, [flat[i] for i in moved])


def _is_float(x: Operand) -> bool:
    return x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float)


def _evaluate(function: str, operands: Sequence[Operand], dtype: torch.dtype, device: Any) -> Tensor:
    return FUNCTIONS[function](*(torch.as_tensor(x, device=device).float() for x in operands)).to(dtype, copy=True)


def broadcast(shapes: Sequence[Sequence[int]]) -> Sequence[int]:
    """`torch.broadcast_shapes`, which would import a symbolic algebra package."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise RuntimeError(f"tensors of shapes {[tuple(x) for x in shapes]} do not broadcast together")
    return result


def rule(*names: str) -> Callable[[Rule], Rule]:
    """A rule takes the tracer and the op's arguments. It may return `NotImplemented` to leave a case to torch."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


# Elementwise arithmetic.


def _same_name(name: str, t: Tracer, *operands: Operand) -> Tensor:
    return t.map(name, *operands)


RULES |= {name: functools.partial(_same_name, name) for name in FUNCTIONS}
RULES |= {
    "neg": lambda t, x: t.map("mul", x, -1.0),
    "reciprocal": lambda t, x: t.map("div", 1, x),
    "rsub": lambda t, a, b, alpha=1: _sub(t, b, a, alpha),
    "ceil": lambda t, x: t.map("mul", t.map("floor", t.map("mul", x, -1)), -1),
    "trunc": lambda t, x: t.map("mul", t.map("floor", t.map("abs", x)), _sign(t, x)),
    "remainder": lambda t, a, b: t.map("sub", a, t.map("mul", b, _div(t, a, b, rounding_mode="floor"))),
    "floor_divide": lambda t, a, b: _div(t, a, b, rounding_mode="floor"),
    "relu": lambda t, x: t.map("maximum", x, 0),
    "clamp_min": lambda t, x, low: t.map("maximum", x, low),
    "clamp_max": lambda t, x, high: t.map("minimum", x, high),
    "masked_fill": lambda t, x, mask, value: t.map("where", mask, value, x),
    "addcmul": lambda t, a, b, c, value=1: t.map("addcmul", a, _scaled(t, b, value), c),
    "softplus": lambda t, x, beta=1, threshold=20: (
        t.map("softplus", x) if (beta, threshold) == (1, 20) else NotImplemented
    ),
    "copy": lambda t, x, source, non_blocking=False: _convert(t, source.expand(x.shape), dtype=x.dtype),
    "fill": lambda t, x, value: t.map("add", torch.zeros_like(x), value),
    "zero": lambda t, x: torch.zeros_like(x),
}


def _scaled(t: Tracer, x: Operand, factor: float) -> Operand:
    return x if factor == 1 else t.map("mul", x, factor)


@rule("add")
def _add(t: Tracer, a: Tensor, b: Operand, alpha: float = 1) -> Tensor:
    if all(getattr(x, "dtype", None) == torch.bool for x in (a, b)):
        return t.test("maximum", a, b)
    return t.map("add", a, _scaled(t, b, alpha))


@rule("sub")
def _sub(t: Tracer, a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    return t.map("sub", a, _scaled(t, b, alpha))


@rule("div")
def _div(t: Tracer, a: Operand, b: Operand, rounding_mode: str | None = None) -> Any:
    quotient = t.map("div", a, b)
    return RULES[rounding_mode](t, quotient) if rounding_mode else quotient


@rule("sign", "sgn")
def _sign(t: Tracer, x: Tensor) -> Tensor:
    return t.map("sub", t.test("lt", 0, x), t.test("lt", x, 0))


@rule("clamp")
def _clamp(t: Tracer, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else t.map("maximum", x, min)
    return x if max is None else t.map("minimum", x, max)


@rule("round")
def _round(t: Tracer, x: Tensor, decimals: int = 0) -> Any:
    """A tie goes to the even neighbour."""
    if decimals:
        return NotImplemented
    below = t.map("floor", x)
    fraction = t.map("sub", x, below)
    up = t.map("where", t.test("eq", fraction, 0.5), RULES["remainder"](t, below, 2), t.test("lt", 0.5, fraction))
    return t.map("add", below, up)


@rule("pow")
def _pow(t: Tracer, base: Operand, exponent: Operand) -> Tensor:
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor) and abs(exponent) <= 8 and 2 * exponent % 1 == 0:
        factors = [base] * int(abs(exponent)) + ([t.map("sqrt", base)] if exponent % 1 else [])
        product = functools.reduce(functools.partial(t.map, "mul"), factors or [base.new_ones(base.shape)])
        return t.map("div", 1, product) if exponent < 0 else t.map("copy", product)
    size = t.map("exp", t.map("mul", exponent, t.map("log", t.map("abs", base))))
    parity = RULES["remainder"](t, exponent, 2)
    sign = t.map("where", t.test("eq", parity, 0), 1, t.map("where", t.test("eq", parity, 1), -1, math.nan))
    power = t.map("mul", size, t.map("where", t.test("lt", base, 0), sign, 1))
    return t.map("where", t.test("eq", exponent, 0), 1, power)


@rule("_to_copy", "clone", "convert_element_type")
def _convert(t: Tracer, x: Tensor, dtype: torch.dtype | None = None, device: Any = None, **layout: Any) -> Tensor:
    if dtype not in (None, torch.bool, x.dtype, *t.float_types) and (x.is_floating_point() or dtype not in _INTEGERS):
        raise Untraceable(f"it converts a tensor to {dtype}, and a kernel computes in float32")
    if device is not None and torch.device(device) != x.device:
        raise Untraceable(f"it moves a tensor to {device}")
    if dtype == torch.bool:
        return RULES["ne"](t, x, 0)  # type: ignore[no-any-return]
    if dtype is None or dtype.is_floating_point:
        return t.map("copy", x, dtype=torch.float32 if dtype else x.dtype)
    return t.map("copy", x, dtype=dtype)


# Comparisons and logic.


def _logical(function: str, t: Tracer, *operands: Operand) -> Tensor:
    return t.test(function, *(x if getattr(x, "dtype", None) == torch.bool else RULES["ne"](t, x, 0) for x in operands))


def _bitwise(name: str, t: Tracer, *operands: Operand) -> Any:
    if any(isinstance(x, Tensor) and x.dtype != torch.bool for x in operands):
        raise Untraceable(f"bitwise_{name} is supported on booleans only")
    return RULES[f"logical_{name}"](t, *operands)


RULES |= {f"bitwise_{name}": functools.partial(_bitwise, name) for name in ("and", "or", "xor", "not")}
RULES |= {
    "eq": lambda t, a, b: t.test("eq", a, b),
    "ne": lambda t, a, b: t.test("sub", 1, t.test("eq", a, b)),
    "lt": lambda t, a, b: t.test("lt", a, b),
    "le": lambda t, a, b: t.test("le", a, b),
    "gt": lambda t, a, b: t.test("lt", b, a),
    "ge": lambda t, a, b: t.test("le", b, a),
    "isnan": lambda t, x: RULES["ne"](t, x, x),
    "logical_not": lambda t, x: t.test("eq", x, 0),
    "logical_and": functools.partial(_logical, "minimum"),
    "logical_or": functools.partial(_logical, "maximum"),
    "logical_xor": lambda t, a, b: t.test("sub", 1, _logical("eq", t, a, b)),
}


# Reductions and products.


def _reduction(kind: str, t: Tracer, x: Tensor, dim: Any = None, keepdim: bool = False, **dtype: Any) -> Tensor:
    """No axes, or an empty list of them, stands for all."""
    axes = [dim] if isinstance(dim, int) else dim or range(x.dim())
    axes = sorted(axis % x.dim() for axis in axes) if x.dim() else []
    result = t.reduce(kind, x, axes)
    return result if keepdim else result.squeeze(axes)


_sum, _amax = functools.partial(_reduction, "sum"), functools.partial(_reduction, "max")
RULES |= {"sum": _sum, "amax": _amax, "any": lambda t, x, *axes: t.test("lt", 0, _sum(t, t.map("abs", x), *axes))}


@rule("amin")
def _amin(t: Tracer, x: Tensor, *axes: Any, **options: Any) -> Tensor:
    return t.map("mul", _amax(t, t.map("mul", x, -1.0), *axes, **options), -1)


@rule("mean")
def _mean(t: Tracer, x: Tensor, *axes: Any, **options: Any) -> Tensor:
    total = _sum(t, x, *axes, **options)
    return t.map("mul", total, total.numel() / x.numel())


@rule("var")
def _variance(t: Tracer, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    deviation = t.map("sub", x, _mean(t, x, dim, True))
    total = _sum(t, t.map("mul", deviation, deviation), dim, keepdim)
    return t.map("div", total, x.numel() / total.numel() - (1 if correction is None else correction))


def _places(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`."""
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _extreme(reduction: Rule, pairwise: str, t: Tracer, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """`max` and `min`: of everything, of two tensors, or along an axis with the index of the first that reaches it."""
    if not isinstance(dim, int):
        return reduction(t, x) if dim is None else t.map(pairwise, x, dim)
    best = reduction(t, x, dim, True)
    first = _amin(t, t.map("where", t.test("eq", x, best), _places(x, dim), x.shape[dim]), dim, keepdim)
    return best if keepdim else best.squeeze(dim), t.map("copy", first, dtype=torch.int64)


RULES |= {"max": functools.partial(_extreme, _amax, "maximum"), "min": functools.partial(_extreme, _amin, "minimum")}


@rule("scatter")
def _scatter(t: Tracer, x: Tensor, dim: int, index: Tensor, source: Operand, **options: Any) -> Tensor:
    """One element along `dim`, as in the gradient of `max`."""
    shape = list(x.shape)
    shape[dim] = 1
    if options or list(index.shape) != shape or list(getattr(source, "shape", shape)) != shape:
        raise Untraceable("scatter is supported for one index along the axis only")
    return t.map("where", t.test("eq", _places(x, dim), index), source, x)


@rule("cumsum")
def _cumsum(t: Tracer, x: Tensor, dim: int, **dtype: Any) -> Tensor:
    last = x.movedim(dim, -1)
    earlier = torch.ones(2 * last.shape[-1:], dtype=torch.bool, device=x.device).tril()
    return _sum(t, t.map("where", earlier, last[..., None, :], 0), -1).movedim(-1, dim)


@rule("mm", "bmm", "mv", "dot")
def matmul(t: Tracer, a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] != b.shape[-min(2, b.dim())]:
        raise RuntimeError(f"tensors of shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    if b.dim() == 1:
        return _sum(t, t.map("mul", a, b), -1)
    return _sum(t, t.map("mul", a[..., None], b[..., None, :, :]), -2)


# Rearrangements that are more than a move.


@rule("constant_pad_nd")
def _pad(t: Tracer, x: Tensor, sizes: Sequence[int], value: float = 0) -> Tensor:
    padded = t.rearrange(lambda numbers: torch.constant_pad_nd(numbers, sizes), [x])
    return t.map("where", torch.constant_pad_nd(torch.ones_like(x), sizes), padded, value) if value else padded


@rule("index_put")
def _index_put(t: Tracer, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """With `accumulate` it is the gradient of indexing. That is a move, unless an index repeats."""
    if len(indices) == 1 and indices[0].dtype == torch.bool and not values.dim() and not accumulate:  # x[mask] = 0
        return t.map("where", indices[0][(..., *[None] * (x.dim() - indices[0].dim()))], values, x)
    if not accumulate:
        return NotImplemented
    moved = t.move(torch.ops.aten.index_put.default, (torch.zeros_like(x), indices, values), {})
    numbers = torch.arange(x.numel(), device=x.device)
    targets = torch.ops.aten.index(numbers.view(x.shape), indices)
    if len(targets.unique()) < targets.numel():
        hits = numbers.view(-1, *[1] * targets.dim()) == targets
        moved = _sum(t, t.map("where", hits, values, 0), range(1, hits.dim())).view(x.shape)
    return t.map("add", x, moved)


@rule("index_add")
def _index_add(t: Tracer, x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Any:
    return _index_put(t, x, [*[None] * (dim % x.dim()), index], t.map("mul", values, alpha), True)
