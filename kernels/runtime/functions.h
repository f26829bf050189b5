// The elementwise functions of functions.py, on vectors. A truth value is the number 1 or 0.
#pragma once

#include "simd.h"

namespace f {

using ::abs, ::exp, ::sigmoid, ::silu, ::softplus, ::tanh;

INLINE Vec copy(Vec a) { return a; }
INLINE Vec add(Vec a, Vec b) { return a + b; }
INLINE Vec sub(Vec a, Vec b) { return a - b; }
INLINE Vec mul(Vec a, Vec b) { return a * b; }
INLINE Vec div(Vec a, Vec b) { return a / b; }
INLINE Vec addcmul(Vec a, Vec b, Vec c) { return a + b * c; }
INLINE Vec eq(Vec a, Vec b) { return a == b ? splat(1) : Vec{}; }
INLINE Vec lt(Vec a, Vec b) { return a < b ? splat(1) : Vec{}; }
INLINE Vec le(Vec a, Vec b) { return a <= b ? splat(1) : Vec{}; }
INLINE Vec where(Vec a, Vec b, Vec c) { return a != 0 ? b : c; }

// As in torch, a NaN in either argument comes through.
INLINE Vec maximum(Vec a, Vec b) { return a != a ? a : max(a, b); }
INLINE Vec minimum(Vec a, Vec b) { return a != a ? a : min(a, b); }

INLINE float largest_or_nan(Vec x) {
    UNROLL for (Index round = 1; round < LANES; round *= 2) x = maximum(zip<0>(x, x), zip<1>(x, x));
    return x[0];
}

// The size of a with the sign of b.
INLINE Vec signed_like(Vec a, Vec b) { return (Vec)((Bits)abs(a) | ((Bits)b & 0x80000000u)); }

// From 2^23 on every float is whole, so adding that rounds the fraction away.
INLINE Vec floor(Vec a) {
    const Vec shift = signed_like(splat(0x1p23f), a), nearest = abs(a) < 0x1p23f ? (a + shift) - shift : a;
    return nearest > a ? nearest - 1 : nearest;
}

INLINE Vec sqrt(Vec a) {
#ifdef __AVX2__
    asm("vsqrtps %1, %0" : "=v"(a) : "v"(a));
#else
    for (Index i = 0; i < LANES; i++) a[i] = __builtin_sqrtf(a[i]);
#endif
    return a;
}

INLINE Vec rsqrt(Vec a) { return 1 / sqrt(a); }

// Near zero the subtraction would cancel most digits, so the Taylor series takes over.
INLINE Vec expm1(Vec a) {
    const Vec tail = 1.f / 24 + a * (1.f / 120 + a * (1.f / 720 + a * (1.f / 5040)));
    return abs(a) < 0.35f ? a + a * a * (0.5f + a * (1.f / 6 + a * tail)) : exp(a) - 1;
}

// a = m·2^e with m between 1/√2 and √2, and log m is the series of 2·atanh((m − 1) / (m + 1)).
INLINE Vec log(Vec a) {
    const Ints e = ((Ints)a - 0x3f3504f3) >> 23;
    const Vec m = (Vec)((Bits)a - ((Bits)e << 23)), s = (m - 1) / (m + 1), q = s * s;
    const Vec series = s * (2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9)))));
    const Vec finite = __builtin_convertvector(e, Vec) * LN2 + series;
    return a > 0 ? (a == INF ? a : finite) : (a == 0 ? splat(-INF) : splat(__builtin_nanf("")));
}

// The second factor corrects for the rounding of 1 + a.
INLINE Vec log1p(Vec a) {
    const Vec u = 1 + a;
    return u == 1 ? a : u == INF ? u : log(u) * (a / (u - 1));
}

// The Taylor series near zero, and elsewhere formula 7.1.26 of Abramowitz and Stegun, which is good to 1.5e-7.
INLINE Vec erf(Vec a) {
    const Vec q = a * a, t = 1 / (1 + 0.3275911f * abs(a));
    const Vec near = 1.1283792f * a * (1 + q * (-1.f / 3 + q * (0.1f + q * (-1.f / 42 + q * (1.f / 216 - q / 1320)))));
    const Vec p = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    return q < 0.25f ? near : signed_like(1 - t * p * exp(-q), a);
}

// sin(a + turns·π). Whole half turns are taken off in double precision, so that large angles keep their digits.
INLINE Vec shifted_sin(Vec a, double turns) {
    using Doubles = double __attribute__((vector_size(8 * LANES)));
    const Doubles halves = __builtin_convertvector(a, Doubles) * 0.3183098861837907 + turns;
    const Doubles whole = (halves + 0x1.8p52) - 0x1.8p52, even = (whole + 0x1.8p53) - 0x1.8p53;
    const Vec r = __builtin_convertvector((halves - whole) * 3.141592653589793, Vec), q = r * r;
    const Vec tail = -1.f / 5040 + q * (1.f / 362880 + q * (-1.f / 39916800 + q * (1.f / 6227020800.f)));
    const Vec sine = r + r * q * (-1.f / 6 + q * (1.f / 120 + q * tail));
    return __builtin_convertvector(whole - even, Vec) == 0 ? sine : -sine;
}

INLINE Vec sin(Vec a) { return shifted_sin(a, 0); }
INLINE Vec cos(Vec a) { return shifted_sin(a, 0.5); }

INLINE Vec atan(Vec a) {
    for (Index i = 0; i < LANES; i++) a[i] = __builtin_atanf(a[i]);
    return a;
}

}  // namespace f
