// Vectors of floats through the compiler's vector extensions: AVX-512, AVX2, SSE and NEON from one source.
// The few x86 instructions that have no portable spelling are inline assembly, since <immintrin.h> doubles build time.
#pragma once

#include <stdint.h>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

using Index = int64_t;

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#define AVX512 1
constexpr Index LANES = 16;
#elif defined(__AVX2__)
constexpr Index LANES = 8;
#else
constexpr Index LANES = 4;
#endif

#if defined(AVX512) || defined(__aarch64__)
constexpr Index REGISTERS = 32;
#else
constexpr Index REGISTERS = 16;
#endif

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
// Typedefs, because clang drops the alignment from a `using`.
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t UnalignedHalves __attribute__((vector_size(2 * LANES), aligned(2)));

constexpr float LOG2E = 1.4426950408889634f, LN2 = 0.6931471805599453f, INF = __builtin_inff();

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Ints lane_numbers() {
    Ints numbers{};
    UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

// Loads and stores of min(count, LANES) elements. Lanes past `count` read as zero.

INLINE Vec load(const float* from, Index count = LANES) {
    if (__builtin_expect(count >= LANES, 1)) return *(const UnalignedVec*)from;
    Vec x{};
#ifdef AVX512
    asm("vmovups %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const UnalignedVec*)from), "Yk"(uint16_t((1 << count) - 1)));
#else
    for (Index i = 0; i < count; i++) x[i] = from[i];
#endif
    return x;
}

INLINE void store(float* to, Vec x, Index count = LANES) {
    if (__builtin_expect(count >= LANES, 1)) return void(*(UnalignedVec*)to = x);
#ifdef AVX512
    asm("vmovups %1, %0%{%2%}" : "+m"(*(UnalignedVec*)to) : "v"(x), "Yk"(uint16_t((1 << count) - 1)));
#else
    for (Index i = 0; i < count; i++) to[i] = x[i];
#endif
}

INLINE Halves load_halves(const uint16_t* from, Index count) {
    if (__builtin_expect(count >= LANES, 1)) return *(const UnalignedHalves*)from;
    Halves x{};
#ifdef AVX512
    asm("vmovdqu16 %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const UnalignedHalves*)from), "Yk"(uint16_t((1 << count) - 1)));
#else
    for (Index i = 0; i < count; i++) x[i] = from[i];
#endif
    return x;
}

INLINE void store_halves(uint16_t* to, Halves x, Index count) {
    if (__builtin_expect(count >= LANES, 1)) return void(*(UnalignedHalves*)to = x);
#ifdef AVX512
    asm("vmovdqu16 %1, %0%{%2%}" : "+m"(*(UnalignedHalves*)to) : "v"(x), "Yk"(uint16_t((1 << count) - 1)));
#else
    for (Index i = 0; i < count; i++) to[i] = x[i];
#endif
}

// 16-bit floats, rounded to nearest even.

INLINE Bits widen(Halves x) {
#ifdef __AVX2__
    Bits wide;
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "v"(x));
    return wide;
#else
    return __builtin_convertvector(x, Bits);
#endif
}

INLINE Vec from_bfloat16(Halves x) { return (Vec)(widen(x) << 16); }

INLINE Halves to_bfloat16(Vec x) {
#if defined(AVX512) && defined(__AVX512BF16__)
    Halves narrow;
    asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
#else
    Bits bits = (Bits)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(x == x ? rounded : Bits{} + 0x7fc0, Halves);
#endif
}

INLINE Vec from_float16(Halves x) {
#if defined(__AVX2__) && defined(__F16C__)
    Vec wide;
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(x));
    return wide;
#else
    Bits bits = widen(x), size = bits & 0x7fff;
    Bits normal = (size << 13) + (112u << 23), tiny = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
    return (Vec)((size < 0x400 ? tiny : size < 0x7c00 ? normal : normal | 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

INLINE Halves to_float16(Vec x) {
#if defined(__AVX2__) && defined(__F16C__)
    Halves narrow;
    asm("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
#else
    Bits size = (Bits)x & 0x7fffffff;
    Bits tiny = (Bits)((Vec)size + 0.5f) - (126u << 23);  // the addition rounds to a multiple of 2^-24
    Bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Bits special = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
    Bits narrow = size < (113u << 23) ? tiny : size < (143u << 23) ? normal : special;
    return __builtin_convertvector(narrow | ((Bits)x >> 16 & 0x8000), Halves);
#endif
}

// Arithmetic. A NaN in the second argument of max or min comes through.

INLINE Vec max(Vec a, Vec b) {
#ifdef __AVX2__
    asm("vmaxps %2, %1, %0" : "=v"(b) : "v"(a), "v"(b));
    return b;
#else
    return a > b ? a : b;
#endif
}

INLINE Vec min(Vec a, Vec b) {
#ifdef __AVX2__
    asm("vminps %2, %1, %0" : "=v"(b) : "v"(a), "v"(b));
    return b;
#else
    return a < b ? a : b;
#endif
}

INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// Interleaves the lanes of the first (HALF = 0) or second halves of a and b.
template <int HALF>
INLINE Vec zip(Vec a, Vec b) {
#define PAIR(i) HALF * LANES / 2 + i, HALF * LANES / 2 + i + LANES
#if defined(AVX512)
#define PAIRS PAIR(0), PAIR(1), PAIR(2), PAIR(3), PAIR(4), PAIR(5), PAIR(6), PAIR(7)
#elif defined(__AVX2__)
#define PAIRS PAIR(0), PAIR(1), PAIR(2), PAIR(3)
#else
#define PAIRS PAIR(0), PAIR(1)
#endif
#ifdef __clang__
    return __builtin_shufflevector(a, b, PAIRS);
#else
    return __builtin_shuffle(a, b, Ints{PAIRS});
#endif
#undef PAIRS
#undef PAIR
}

INLINE void transpose(Vec (&square)[LANES]) {
    UNROLL for (Index round = 1; round < LANES; round *= 2) {
        Vec next[LANES];
        UNROLL for (Index i = 0; i < LANES / 2; i++) {
            next[2 * i] = zip<0>(square[i], square[i + LANES / 2]);
            next[2 * i + 1] = zip<1>(square[i], square[i + LANES / 2]);
        }
        UNROLL for (Index i = 0; i < LANES; i++) square[i] = next[i];
    }
}

INLINE float sum(Vec x) {
    UNROLL for (Index round = 1; round < LANES; round *= 2) x = zip<0>(x, x) + zip<1>(x, x);
    return x[0];
}

INLINE float largest(Vec x) {
    UNROLL for (Index round = 1; round < LANES; round *= 2) x = max(zip<0>(x, x), zip<1>(x, x));
    return x[0];
}

// Lane i of the result is sum(x[i]), at a fraction of the cost of LANES sums. Overwrites x.
INLINE Vec sums(Vec (&x)[LANES]) {
    UNROLL for (Index half = LANES / 2; half; half /= 2)
        UNROLL for (Index i = 0; i < half; i++) x[i] = zip<0>(x[i], x[i + half]) + zip<1>(x[i], x[i + half]);
    return x[0];
}

// 2^x within 2e-7, exactly 1 at 0 and 0 at -inf. A decay close to 1 is compounded over many steps, so the polynomial
// is centred on 0, where its error vanishes. The N vectors advance together to keep the multipliers busy.
template <int N>
INLINE void exp2(Vec (&x)[N]) {
    constexpr float TERMS[] = {0.0555056f, 0.24022281f, LN2, 1};
    Vec f[N], p[N];
    UNROLL for (int i = 0; i < N; i++) {
#ifdef AVX512
        asm("vreduceps $8, %1, %0" : "=v"(f[i]) : "v"(x[i]));
        x[i] -= f[i];
#else
        Vec clamped = min(splat(128), max(splat(-127), x[i]));
        x[i] = clamped + (0x1.8p23f + 127);  // rounds, and leaves the biased exponent in the low bits
        f[i] = clamped - (x[i] - (0x1.8p23f + 127));
#endif
    }
    UNROLL for (int i = 0; i < N; i++) p[i] = 0.009669717f + f[i] * 0.0013300297f;
    UNROLL for (int k = 0; k < 4; k++)
        UNROLL for (int i = 0; i < N; i++) p[i] = TERMS[k] + f[i] * p[i];
    UNROLL for (int i = 0; i < N; i++) {
#ifdef AVX512
        asm("vscalefps %2, %1, %0" : "=v"(x[i]) : "v"(p[i]), "v"(x[i]));
#else
        x[i] = p[i] * (Vec)((Bits)x[i] << 23);
#endif
    }
}

INLINE Vec exp2(Vec x) {
    Vec one[] = {x};
    exp2(one);
    return one[0];
}

INLINE Vec exp(Vec x) { return exp2(x * LOG2E); }
INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp2(x * -LOG2E)); }
INLINE Vec silu(Vec x) { return x * sigmoid(x); }
INLINE Vec silu_slope(Vec x, Vec sigmoid_x) { return sigmoid_x * (1 + x * (1 - sigmoid_x)); }

// max(x, 0) + log(1 + e) with e = exp(-|x|), through log(1 + e) = 2 atanh(e / (2 + e)), which stays exact for tiny e.
INLINE Vec softplus(Vec x) {
    Vec e = exp2(abs(x) * -LOG2E), s = e / (2 + e), q = s * s;
    return max(Vec{}, x) + s * (2 + q * (0.66666416f + q * (0.4002153f + q * (0.28001745f + q * 0.2801231f))));
}

INLINE Vec tanh(Vec x) {
    Vec q = x * x, series = x + x * q * (-1.f / 3 + q * (2.f / 15 + q * (-17.f / 315 + q * (62.f / 2835))));
    return q < 0.09f ? series : 1 - 2 / (1 + exp2(x * (2 * LOG2E)));
}

// While one exists, this thread rounds denormal results to zero. Decayed states reach them, and they are slow.
struct FlushDenormals {
#ifdef __SSE__
    unsigned before = __builtin_ia32_stmxcsr();
    FlushDenormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~FlushDenormals() { __builtin_ia32_ldmxcsr(before); }
#elif defined(__aarch64__)
    uint64_t before;
    FlushDenormals() {
        asm volatile("mrs %0, fpcr" : "=r"(before));
        asm volatile("msr fpcr, %0" : : "r"(before | 1 << 24) : "memory");
    }
    ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(before) : "memory"); }
#else
    ~FlushDenormals() {}
#endif
};
