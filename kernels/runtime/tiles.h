// Small float32 matmuls in registers, and the padded working matrices that they read.
#pragma once

#include "native.h"

namespace {

constexpr Index PAD = 16;  // a multiple of every processor's LANES and TILE_ROWS
constexpr Index TILE_ROWS = LANES == 16 ? 8 : 4;

struct Matrix {
    float* data;
    Index row_stride;

    INLINE float& operator()(Index row, Index column) const { return data[row * row_stride + column]; }
    INLINE Vec& vec(Index row, Index column) const { return *(Vec*)&(*this)(row, column); }
    INLINE Matrix from_row(Index row) const { return {data + row * row_stride, row_stride}; }
};

// The left operand of a product is read one element at a time, so it may be transposed for free.
struct Transposed {
    Matrix original;
    INLINE float& operator()(Index row, Index column) const { return original(column, row); }
};

// A matrix that owns its memory, which starts as zeros. `columns` is a multiple of LANES.
struct Scratch : Matrix {
    Buffer<> memory;
    Index count;

    Scratch(Index rows, Index columns) : Matrix{nullptr, columns}, memory(rows * columns), count(rows * columns) {
        data = memory;
        clear();
    }
    INLINE void clear() const { __builtin_memset(data, 0, count * sizeof(float)); }
};

// TILE_ROWS × VECS vectors of a result, whose corner is at (row, column).
template <Index VECS>
struct Tile {
    Index row, column;
    Vec sums[TILE_ROWS][VECS];

    // Adds left[rows, begin:end] · right[begin:end, columns].
    template <class Left>
    INLINE void add_product(const Left& left, Matrix right, Index begin, Index end) {
        const float *a = &left(row, begin), *b = &right(begin, column);
        const Index down = &left(1, 0) - &left(0, 0), across = &left(0, 1) - &left(0, 0);
        _Pragma("GCC unroll 2") for (Index k = end - begin; k > 0; k--, a += across, b += right.row_stride)
            UNROLL for (Index r = 0; r < TILE_ROWS; r++)
                UNROLL for (Index v = 0; v < VECS; v++) sums[r][v] += a[r * down] * ((const Vec*)b)[v];
    }
    // Adds a multiple of one of the tile's own rows to another: a step of substitution.
    INLINE void add_row(Index to, Index from, float factor) {
        UNROLL for (Index v = 0; v < VECS; v++) sums[to][v] += factor * sums[from][v];
    }
    // Calls visit(row, column, vector) on each vector.
    template <class Visit>
    INLINE void each(const Visit& visit) {
        UNROLL for (Index r = 0; r < TILE_ROWS; r++)
            UNROLL for (Index v = 0; v < VECS; v++) visit(row + r, column + v * LANES, sums[r][v]);
    }
    INLINE void load(Matrix from) {
        each([&](Index r, Index c, Vec& sum) { sum = from.vec(r, c); });
    }
    INLINE void store(Matrix to) {
        each([&](Index r, Index c, Vec& sum) { to.vec(r, c) = sum; });
    }
};

// Calls work(tile) on tiles of zeros that cover rows × columns, rounded up to whole tiles and vectors.
template <class Work>
__attribute__((flatten, noinline)) void for_tiles(Index rows, Index columns, const Work& work) {
    Index column = 0;
    for (; column + LANES < columns; column += 2 * LANES)
        for (Index row = 0; row < rows; row += TILE_ROWS) work(Tile<2>{row, column, {}});
    if (column < columns)
        for (Index row = 0; row < rows; row += TILE_ROWS) work(Tile<1>{row, column, {}});
}

inline void multiply(Matrix to, Matrix left, Matrix right, Index rows, Index columns, Index depth) {
    for_tiles(rows, columns, [=](auto tile) {
        tile.add_product(left, right, 0, depth);
        tile.store(to);
    });
}

template <class Left>
void add_product(Matrix to, Left left, Matrix right, Index rows, Index columns, Index depth) {
    for_tiles(rows, columns, [=](auto tile) {
        tile.load(to);
        tile.add_product(left, right, 0, depth);
        tile.store(to);
    });
}

// to = fromᵀ, where `from` is rows × columns, both rounded up to whole vectors.
inline void transpose(Matrix to, Matrix from, Index rows, Index columns) {
    for (Index row = 0; row < rows; row += LANES)
        for (Index column = 0; column < columns; column += LANES) {
            Vec block[LANES];
            UNROLL for (Index i = 0; i < LANES; i++) block[i] = from.vec(row + i, column);
            ::transpose(block);
            UNROLL for (Index i = 0; i < LANES; i++) to.vec(column + i, row) = block[i];
        }
}

// Evenly spaced rows of a tensor, `stride` elements apart.
struct Rows {
    Row first;
    Index bytes;

    INLINE Rows(Row first, Index stride) : first(first), bytes(stride * (first.type == F32 ? 4 : 2)) {}
    INLINE Row operator()(Index i) const { return {first.data + i * bytes, first.type}; }
};

// Fills the first `rows` rows of `to`: `width` elements of source(i) for i < count, and zeros below.
template <class Source>
INLINE void read_rows(Matrix to, Index rows, Index count, Index width, const Source& source) {
    for (Index i = 0; i < count; i++) {
        Row row = source(i);
        Index c = 0;
        if (row.type == F32)
            for (; c + LANES <= width; c += LANES) to.vec(i, c) = load((float*)row.data + c);
        for (; c < width; c += LANES) to.vec(i, c) = row.load(c, width - c);
    }
    if (count < rows) __builtin_memset(&to(count, 0), 0, (rows - count) * to.row_stride * sizeof(float));
}

template <class Target>
INLINE void write_rows(Matrix from, Index count, Index width, const Target& target) {
    for (Index i = 0; i < count; i++) {
        Row row = target(i);
        Index c = 0;
        if (row.type == F32)
            for (; c + LANES <= width; c += LANES) store((float*)row.data + c, from.vec(i, c));
        for (; c < width; c += LANES) row.store(c, from.vec(i, c), width - c);
    }
}

}  // namespace
