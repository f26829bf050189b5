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

INLINE float largest_or_nan(Vec x) {
    UNROLL for (Index round = 1; round < LANES; round *= 2) x = f::maximum(zip<0>(x, x), zip<1>(x, x));
    return x[0];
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

// Sums the lanes of one vector for each of ROWS rows. Doing LANES rows at once costs a fraction of doing each alone.
template <Index ROWS>
struct RowSums {
    Vec waiting[LANES];

    INLINE RowSums() {
        for (Index i = ROWS; i < LANES; i++) waiting[i] = Vec{};
    }
    // `to` is where this row's sum belongs. The rows come in order.
    INLINE void put(float* to, Index row, Vec total) {
        const Index place = row & (LANES - 1);
        waiting[place] = total;
        if (__builtin_expect(place == LANES - 1 || row == ROWS - 1, 0)) flush(to - place, place + 1);
    }
    INLINE void flush(float* to, Index count) {
        Vec rows[LANES];
        UNROLL for (Index i = 0; i < LANES; i++) rows[i] = waiting[i];
        store(to, sums(rows), ROWS % LANES ? count : LANES);
    }
};
