"""The elementwise functions of `functions.py` in Triton, on float32. A truth value is the number 1 or 0."""

import triton.language as tl

from .gpu import jit, sigmoid, softplus


@jit
def apply(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor = None, c: tl.tensor = None) -> tl.tensor:
    if NAME == "abs":
        y = tl.abs(a)
    elif NAME == "floor":
        y = tl.floor(a)
    elif NAME == "sqrt":
        y = tl.sqrt(a)
    elif NAME == "rsqrt":
        y = tl.rsqrt(a)
    elif NAME == "exp":
        y = tl.exp(a)
    elif NAME == "expm1":
        y = _expm1(a)
    elif NAME == "log":
        y = tl.log(a)
    elif NAME == "log1p":  # the last factor corrects for the rounding of 1 + a
        u = 1 + a
        y = tl.where(u == 1, a, tl.where(u == float("inf"), u, tl.log(u) * (a / (u - 1))))
    elif NAME == "sigmoid":
        y = sigmoid(a)
    elif NAME == "silu":
        y = a * sigmoid(a)
    elif NAME == "softplus":
        y = softplus(a)
    elif NAME == "tanh":
        e = _expm1(-2 * tl.abs(a))
        y = tl.where(a < 0, e, -e) / (2 + e)
    elif NAME == "erf":
        y = tl.erf(a)
    elif NAME == "sin":
        y = tl.sin(a)
    elif NAME == "cos":
        y = tl.cos(a)
    elif NAME == "atan":
        y = _atan(a)
    elif NAME == "add":
        y = a + b
    elif NAME == "sub":
        y = a - b
    elif NAME == "mul":
        y = a * b
    elif NAME == "div":
        y = a / b
    elif NAME == "maximum":
        y = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "minimum":
        y = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "eq":
        y = tl.where(a == b, 1.0, 0.0)
    elif NAME == "lt":
        y = tl.where(a < b, 1.0, 0.0)
    elif NAME == "le":
        y = tl.where(a <= b, 1.0, 0.0)
    elif NAME == "where":
        y = tl.where(a != 0, b, c)
    elif NAME == "addcmul":
        y = a + b * c
    else:
        tl.static_assert(NAME == "copy")
        y = a
    return y


@jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """As in torch, and unlike `tl.max`, a NaN comes through."""
    return tl.max(x, AXIS) + tl.sum(tl.where(x != x, x, 0.0), AXIS)


@jit
def _expm1(a: tl.tensor) -> tl.tensor:
    """Near zero the subtraction would cancel most digits, so the Taylor series takes over."""
    tail = 1 / 24 + a * (1 / 120 + a * (1 / 720 + a * (1 / 5040)))
    return tl.where(tl.abs(a) < 0.35, a + a * a * (0.5 + a * (1 / 6 + a * tail)), tl.exp(a) - 1)


@jit
def _atan(a: tl.tensor) -> tl.tensor:
    """Halving the angle twice brings its tangent below 0.42, where the Taylor series is short."""
    t = tl.where(tl.abs(a) > 1e9, tl.where(a < 0, -1.0, 1.0), a / (1 + tl.sqrt(1 + a * a)))
    t = t / (1 + tl.sqrt(1 + t * t))
    q = t * t
    return 4 * t * (1 - q * (1 / 3 - q * (1 / 5 - q * (1 / 7 - q * (1 / 9 - q * (1 / 11 - q * (1 / 13 - q / 15)))))))
