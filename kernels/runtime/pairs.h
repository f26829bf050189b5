// Products of bfloat16 numbers, for processors that multiply two such pairs and add both to a float32 in one step.
//
// A pair takes the place of one float32, so a matrix of pairs is a float32 matrix with half the depth, and the code
// that moves and transposes float32 vectors serves for it too. Only templates with PAIRS true call these functions.
#pragma once

#include "simd.h"

#if defined(AVX512) && defined(__AVX512BF16__)
constexpr bool HAS_PAIRS = true;

// The lanes of a and then of b, rounded to bfloat16. Each pair holds two neighbouring lanes.
INLINE Vec pair_neighbours(Vec a, Vec b) {
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
}

// total + the dot product of each pair of b with the pair that `a` points to.
INLINE Vec add_pair_products(Vec total, const float* a, Vec b) {
    Vec spread;
    asm("vbroadcastss %1, %0" : "=v"(spread) : "m"(*a));
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(spread), "v"(b));
    return total;
}
#else
constexpr bool HAS_PAIRS = false;
Vec pair_neighbours(Vec a, Vec b);
Vec add_pair_products(Vec total, const float* a, Vec b);
#endif

// Pair i holds lane i of a and lane i of b.
INLINE Vec pair_lanes(Vec a, Vec b) { return pair_neighbours(zip<0>(a, b), zip<1>(a, b)); }
