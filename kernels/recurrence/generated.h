// What the generated C++ of a step calls, besides the elementwise functions.
#pragma once

#include "functions.h"

constexpr Index vectors(Index floats) { return (floats + LANES - 1) / LANES; }

INLINE Vec first_lanes(Vec x, Index count, Vec otherwise) { return lane_numbers() < int(count) ? x : otherwise; }

inline Vec load_strided(const float* from, Index stride, Index count) {
    Vec x{};
    for (Index i = 0; i < count && i < LANES; i++) x[i] = from[i * stride];
    return x;
}

inline void store_strided(float* to, Index stride, Vec x, Index count) {
    for (Index i = 0; i < count && i < LANES; i++) to[i * stride] = x[i];
}

INLINE void fill_zeros(float* to, Index count) {
    for (Index i = 0; i < count; i += LANES) store(to + i, Vec{}, count - i);
}

// Each run is {to, from, count}.
template <Index N>
INLINE void copy_runs(float* to, const float* from, const int (&runs)[N][3]) {
    _Pragma("GCC unroll 4") for (Index r = 0; r < N; r++) {
        if (runs[r][2] == 1) to[runs[r][0]] = from[runs[r][1]];
        else for (Index i = 0, count = runs[r][2]; i < count; i += LANES)
            store(to + runs[r][0] + i, load(from + runs[r][1] + i, count - i), count - i);
    }
}

// How many totals a sum down rows of this width keeps for each vector, so that eight additions are under way at once.
constexpr Index chains(Index width) { return vectors(width) <= 2 ? 4 : vectors(width) <= 4 && REGISTERS > 16 ? 2 : 1; }

template <Index N>
INLINE Vec joined(const Vec (&totals)[N]) {
    Vec total = totals[0];
    UNROLL for (Index i = 1; i < N; i++) total += totals[i];
    return total;
}

// to[i] = sum(rows[i]), for less than half of what four separate sums would cost.
INLINE void store_four_sums(float* to, const Vec (&rows)[4]) {
    using Four = float __attribute__((vector_size(16)));
    auto fold = [](Vec a, Vec b) __attribute__((always_inline)) { return zip<0>(a, b) + zip<1>(a, b); };
    union {
        Vec all;  // lane i holds a part of row i % 4
        Four quarters[LANES / 4];
    } parts{fold(fold(rows[0], rows[2]), fold(rows[1], rows[3]))};
    Four total = parts.quarters[0];
    UNROLL for (Index i = 1; i < LANES / 4; i++) total += parts.quarters[i];
    __builtin_memcpy(to, &total, sizeof total);
}
