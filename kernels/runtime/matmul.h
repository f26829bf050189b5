// Float32 matrix products, out = a·b (+ bias, or + out). An element's sum is never split between threads.
//
// A DEPTH x WIDE block of b is packed into panels that stay in the second-level cache. ROWS rows of a at a time stay
// in the first level and meet each panel in turn, with the ROWS x PANEL results in registers.
//
// With PAIRS, packing also rounds a and b to pairs of bfloat16 along the depth (see pairs.h). Sums stay float32.
#pragma once

#include "native.h"
#include "pairs.h"

namespace {

constexpr Index ROWS = 6, VECTORS = REGISTERS / 8, PANEL = VECTORS * LANES;
constexpr Index DEPTH = 256, WIDE = 32 * LANES, TALL = 8 * ROWS;
constexpr Index FEW = 8;  // rows of a that do not repay packing b

// One of the two strides is 1.
struct Matrix {
    float* data;
    Index down, across;
    INLINE float* at(Index i, Index j) const { return data + i * down + j * across; }
};

struct Product {
    Matrix a, b, out;  // (m, k), (k, n) and (m, n); out.across is 1
    const float* bias;
    Index m, n, k;
    bool accumulate;
    bool narrow = false;  // whether a and b may be rounded to bfloat16
};

// Prefetches part of a matrix, a few cache lines at a time.
struct Prefetcher {
    const float* run;
    Index stride, runs, length, at = 0;

    Prefetcher(Matrix x, Index i, Index j, Index rows, Index columns)
        : run(x.at(i, j)), stride(x.across == 1 ? x.down : x.across), runs(x.across == 1 ? rows : columns),
          length(x.across == 1 ? columns : rows) {}
    INLINE void fetch(Index lines) {
        for (; lines > 0 && runs > 0; lines--) {
            __builtin_prefetch(run + at, 0, 2);
            if ((at += 16) >= length) at = 0, run += stride, runs--;
        }
    }
};

// A step of the depth is one number, or one pair.
template <bool PAIRS>
INLINE Index steps_in(Index depth) { return PAIRS ? ceil_div(depth, 2) : depth; }

// LANES steps from step `step` on, of a run of `depth` adjacent numbers.
template <bool PAIRS>
INLINE Vec load_steps(const float* run, Index step, Index depth) {
    if constexpr (PAIRS) {
        const Index p = 2 * step, left = depth - p;
        return pair_neighbours(load(run + p, left), left > LANES ? load(run + p + LANES, left - LANES) : Vec{});
    } else {
        return load(run + step, depth - step);
    }
}

// One step of `count` adjacent runs, whose numbers lie `stride` apart.
template <bool PAIRS>
INLINE Vec load_step(const float* runs, Index stride, Index step, Index depth, Index count) {
    if constexpr (PAIRS) {
        const float* first = runs + 2 * step * stride;
        return pair_lanes(load(first, count), 2 * step + 1 < depth ? load(first + stride, count) : Vec{});
    } else {
        return load(runs + step * stride, count);
    }
}

// `panels` becomes (panel, steps, PANEL), zero beyond `width` up to a whole vector.
template <bool PAIRS>
void pack_b(float* panels, Matrix b, Index depth, Index width) {
    const Index steps = steps_in<PAIRS>(depth);
    auto place = [=](Index p, Index j) { return panels + j / PANEL * PANEL * steps + p * PANEL + j % PANEL; };
    if (b.across == 1) {
        for (Index p = 0; p < steps; p++)
            for (Index j = 0; j < width; j += LANES) {
                __builtin_prefetch(b.at((p + 4) << PAIRS, j));
                store(place(p, j), load_step<PAIRS>(b.at(0, j), b.down, p, depth, width - j));
            }
        return;
    }
    for (Index j = 0; j < width; j += LANES)
        for (Index p = 0; p < steps; p += LANES) {
            Vec square[LANES];
            UNROLL for (Index i = 0; i < LANES; i++) {
                __builtin_prefetch(b.at(p << PAIRS, j + i + LANES), 0, 2);
                square[i] = j + i < width ? load_steps<PAIRS>(b.at(0, j + i), p, depth) : Vec{};
            }
            transpose(square);
            UNROLL for (Index i = 0; i < LANES; i++) if (p + i < steps) store(place(p + i, j), square[i]);
        }
}

// A block of a as the tiles read it, (height, steps). Row-major float32 is read where it lies. A column-major block is
// copied, since its columns would otherwise fight for a few cache sets.
template <bool PAIRS>
Matrix pack_a(float* block, Matrix a, Index height, Index depth) {
    const Index steps = steps_in<PAIRS>(depth), padded = round_up(steps, LANES);
    if (a.across == 1) {
        if (!PAIRS) return a;
        for (Index i = 0; i < height; i++)
            for (Index p = 0; p < steps; p += LANES) store(block + i * padded + p, load_steps<PAIRS>(a.at(i, 0), p, depth));
        return {block, padded, 1};
    }
    for (Index p = 0; p < steps; p++)
        for (Index i = 0; i < height; i += LANES)
            store(block + p * TALL + i, load_step<PAIRS>(a.at(i, 0), a.across, p, depth, height - i));
    return {block, 1, TALL};
}

// out = start + a·panel for up to ROWS rows and V vectors of columns, over `depth` steps. A null `start` is zero.
template <Index V, bool PAIRS>
__attribute__((noinline)) void multiply_tile(const Matrix& a, const float* panel, const Matrix& start,
                                             const Matrix& out, Index height, Index width, Index depth) {
    const float* rows[ROWS];
    Vec total[ROWS][V];
    UNROLL for (Index i = 0; i < ROWS; i++) {
        rows[i] = a.at(min(i, height - 1), 0);
        UNROLL for (Index v = 0; v < V; v++) {
            total[i][v] = Vec{};
            __builtin_prefetch(out.data + i * out.down + v * LANES, 1);
        }
    }
    _Pragma("GCC unroll 2") for (Index p = 0, step = a.across; depth > 0; depth--, p += step, panel += PANEL) {
        Vec b[V];
        UNROLL for (Index v = 0; v < V; v++) {
            b[v] = load(panel + v * LANES);
            if (v * LANES % 16 == 0) __builtin_prefetch(panel + v * LANES + 8 * PANEL);
        }
        UNROLL for (Index i = 0; i < ROWS; i++)
            UNROLL for (Index v = 0; v < V; v++) {
                if constexpr (PAIRS) total[i][v] = add_pair_products(total[i][v], rows[i] + p, b[v]);
                else total[i][v] += rows[i][p] * b[v];
            }
    }
    const Matrix from = start, to = out;
    UNROLL for (Index i = 0; i < ROWS; i++) {
        if (i >= height) break;
        UNROLL for (Index v = 0; v < V; v++) {
            Index count = v < V - 1 ? LANES : width - v * LANES;
            if (from.data) total[i][v] += load(from.data + i * from.down + v * LANES, count);
            store(to.data + i * to.down + v * LANES, total[i][v], count);
        }
    }
}

// The form of `multiply_tile` for this many columns, from 1 to PANEL.
template <bool PAIRS>
INLINE auto tile_for(Index columns) {
    const Index vectors = ceil_div(columns, LANES);
    return vectors == VECTORS ? multiply_tile<VECTORS, PAIRS>
           : vectors == 1     ? multiply_tile<1, PAIRS>
           : vectors == 2     ? multiply_tile<2, PAIRS>
                              : multiply_tile<3, PAIRS>;
}

template <bool PAIRS>
void multiply_blocks(const Product& x, Index top, Index bottom, Index left, Index right) {
    const Index deep = round_up(ceil_div(x.k, ceil_div(x.k, DEPTH << PAIRS)), LANES << PAIRS);
    const Index wide = round_up(ceil_div(right - left, ceil_div(right - left, WIDE)), PANEL);
    Buffer<float> panels(steps_in<PAIRS>(deep) * wide), block(steps_in<PAIRS>(deep) * TALL);
    for (Index j0 = left; j0 < right; j0 += wide)
        for (Index p0 = 0; p0 < x.k; p0 += deep) {
            const Index width = min(wide, right - j0), depth = min(deep, x.k - p0), steps = steps_in<PAIRS>(depth);
            const Index share = ceil_div(ceil_div(depth, 16) * ROWS, ceil_div(width, PANEL));
            pack_b<PAIRS>(panels, {x.b.at(p0, j0), x.b.down, x.b.across}, depth, width);
            for (Index i0 = top; i0 < bottom; i0 += TALL) {
                const Index height = min(TALL, bottom - i0);
                const Matrix a = pack_a<PAIRS>(block, {x.a.at(i0, p0), x.a.down, x.a.across}, height, depth);
                Prefetcher next(x.a, i0 + TALL, p0, min(TALL, bottom - i0 - TALL), i0 + TALL < bottom ? depth : 0);
                for (Index i = 0; i < height; i += ROWS)
                    for (Index j = 0; j < width; j += PANEL) {
                        next.fetch(share);
                        Matrix out{x.out.at(i0 + i, j0 + j), x.out.down, 1};
                        Matrix bias{x.bias ? (float*)x.bias + j0 + j : nullptr, 0, 1};
                        const Index columns = min(PANEL, width - j);
                        const auto tile = tile_for<PAIRS>(columns);
                        tile({a.at(i, 0), a.down, a.across}, panels + j * steps, p0 || x.accumulate ? out : bias, out,
                             min(ROWS, height - i), columns, steps);
                    }
            }
        }
}

// Rows [top, bottom) and columns [left, right) of the product.
inline void multiply_packed(const Product& x, Index top, Index bottom, Index left, Index right) {
    (x.narrow ? multiply_blocks<HAS_PAIRS> : multiply_blocks<false>)(x, top, bottom, left, right);
}

// One column for M rows of a from row `top`, as dot products.
template <Index M>
INLINE void multiply_column(const Product& x, Index top, Index j) {
    const float *a = x.a.at(top, 0), *b = x.b.at(0, j);
    Vec total[M] = {};
    for (Index p = 0, k = x.k, down = x.a.down; p < k; p += LANES) {
        __builtin_prefetch(b + p + 1024);
        UNROLL for (Index i = 0; i < M; i++) total[i] += load(a + i * down + p, k - p) * load(b + p, k - p);
    }
    UNROLL for (Index i = 0; i < M; i++) {
        float& out = *x.out.at(top + i, j);
        out = sum(total[i]) + (x.accumulate ? out : x.bias ? x.bias[j] : 0);
    }
}

// Decoding, where all that counts is to read b from memory once and in order.
inline void multiply_few(const Product& x, Index left, Index right) {
    for (Index j = left; j < right; j++) {
        Index top = 0;
        for (; top + 4 <= x.m; top += 4) multiply_column<4>(x, top, j);
        if (x.m & 2) multiply_column<2>(x, top, j);
        if (x.m & 1) multiply_column<1>(x, x.m - 1, j);
    }
}

inline void multiply(const Product& x, Index threads) {
    if (x.m <= FEW && x.a.across == 1 && x.b.down == 1) {
        Index width = round_up(ceil_div(x.n, min(threads, task_count(x.n * x.k, threads))), LANES);
        parallel_for(ceil_div(x.n, width), threads,
                     [&](Index task) { multiply_few(x, task * width, min(x.n, (task + 1) * width)); });
        return;
    }
    // A grid of one task per thread. Each packs its own part of b, which costs more than reading its part of a.
    Index tasks = min(threads, task_count(max(x.m, 32) * x.n * x.k / 32, threads)), tall = x.m, wide = x.n;
    double least = INF;
    for (Index down = 1; down <= tasks; down++) {
        Index rows = round_up(ceil_div(x.m, down), ROWS), columns = round_up(ceil_div(x.n, tasks / down), LANES);
        double cost = double(rows + 24) * (columns + 12);
        if (cost < least) least = cost, tall = rows, wide = columns;
    }
    Index across = ceil_div(x.n, wide);
    parallel_for(ceil_div(x.m, tall) * across, threads, [&](Index task) {
        Index top = task / across * tall, left = task % across * wide;
        multiply_packed(x, top, min(x.m, top + tall), left, min(x.n, left + wide));
    });
}

}  // namespace
