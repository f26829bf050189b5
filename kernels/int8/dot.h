// The integer dot products of 8-bit weights and 16-bit inputs, for each instruction set. All give the same integers.
//
// No instruction multiplies those two widths, so a block takes two passes. x86 multiplies pairs of 16-bit numbers: the
// first pass takes the weights' even bytes, and the second the odd ones. Arm's dot product multiplies bytes: the first
// pass takes the inputs' high bytes, and the second the low ones.
#pragma once

#include "simd.h"

constexpr Index BLOCK = 32, WORDS = BLOCK / 4;  // a 32-bit lane holds four weights of one output
constexpr float LARGEST_INPUT = 127 * 256;      // which two signed bytes can still spell

// A block of one row's inputs, which are `scale` times 16-bit integers.
struct InputBlock {
    int32_t words[2 * WORDS];  // what each word of weights is multiplied by, in the first pass and then in the second
    float scale;
};

typedef int32_t UnalignedInts __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)

// Lane i of `inputs[v]` has input v * LANES + i in its low 16 bits.
INLINE void arrange_inputs(InputBlock& block, const Bits (&inputs)[BLOCK / LANES]) {
    UNROLL for (Index v = 0; v < WORDS / LANES; v++) {
        Bits high{}, low{};
        UNROLL for (Index byte = 0; byte < 4; byte++) {
            const Bits input = inputs[byte * WORDS / LANES + v];
            high |= ((input + 128) >> 8 & 255) << 8 * byte, low |= (input & 255) << 8 * byte;  // the low byte is signed
        }
        *(UnalignedInts*)(block.words + v * LANES) = (Ints)high;
        *(UnalignedInts*)(block.words + WORDS + v * LANES) = (Ints)low;
    }
}

INLINE Ints weights_of_pass(Ints weights, Index) { return weights; }
INLINE Ints between_passes(Ints total) { return total * 256; }

INLINE Ints add_products(Ints total, Ints weights, Ints inputs) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(weights), "w"(inputs));
    return total;
}

#else

using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * LANES)));

// Lane i of `inputs[v]` has input v * LANES + i in its low 16 bits.
INLINE void arrange_inputs(InputBlock& block, const Bits (&inputs)[BLOCK / LANES]) {
    constexpr Index HALF = BLOCK / LANES / 2;
    UNROLL for (Index v = 0; v < HALF; v++)
        *(UnalignedInts*)(block.words + v * LANES) = (Ints)((inputs[v] & 0xffff) | inputs[HALF + v] << 16);
}

INLINE Ints weights_of_pass(Ints weights, Index pass) {
    return (Ints)((Shorts)((UnsignedShorts)weights << (pass ? 0 : 8)) >> 8);
}

INLINE Ints between_passes(Ints total) { return total; }

INLINE Ints add_products(Ints total, Ints weights, Ints inputs) {
#if defined(AVX512) && defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(inputs));
#elif !defined(AVX512) && defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(total) : "x"(weights), "x"(inputs));
#elif defined(__AVX2__)
    Ints products;  // the addition is in here too, or the compiler would put all of them off and run out of registers
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(total), "=&v"(products) : "v"(weights), "v"(inputs));
#elif defined(__SSE2__)
    asm("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(total), "+&x"(inputs) : "x"(weights));
#else
    auto low = [](Ints pairs) { return (Ints)((Bits)pairs << 16) >> 16; };
    total += low(weights) * low(inputs) + (weights >> 16) * (inputs >> 16);
#endif
    return total;
}

#endif
