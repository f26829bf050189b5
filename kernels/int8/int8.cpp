// Products with 8-bit matrices, whose layout packing.py describes. Each block of 32 inputs is rounded to 16-bit
// integers with a scale of its own, its products are summed as integers, and the blocks are summed in float32.
#include "dot.h"
#include "native.h"

namespace {

constexpr Index TILE = 16, BLOCK_BYTES = TILE * (BLOCK + 2);  // packing.py has the same
constexpr Index VECTORS = TILE / LANES;                       // that hold a tile's outputs

// The rows and tiles that are multiplied together, whose sums fill the registers.
constexpr Index ROWS = LANES == 16 ? 6 : REGISTERS / 2 / VECTORS, TILES = LANES == 16 ? 2 : 1;
constexpr Index BATCH = 96;  // the rows that are rounded at one time, and stay in the cache while the weights pass by
// One row is bound by reading the weights, in several streams as step.cpp explains. Prefetching them is slower.
constexpr Index STREAMS = LANES == 8 ? 4 : 2;

struct Linear {
    Tensor out, in, weight, bias;  // (rows, outputs) in float32, (rows, inputs), (tiles, blocks, bytes) and (outputs)
};

// An infinity or a NaN makes its block's scale NaN, and so reaches every output of its row.
void round_row(InputBlock* block, const Row& row, Index inputs) {
    for (Index start = 0; start < inputs; start += BLOCK, block++) {
        Vec values[BLOCK / LANES], size = splat(1e-30f);
        UNROLL for (Index v = 0; v < BLOCK / LANES; v++) {
            const Index at = start + v * LANES;
            values[v] = at < inputs ? row.load(at, inputs - at) : Vec{};
            size = values[v] == values[v] ? ::max(size, abs(values[v])) : splat(INF);
        }
        const float scale = largest(size) / LARGEST_INPUT, inverse = 1 / scale;
        Bits rounded[BLOCK / LANES];  // adding 1.5 · 2^23 leaves the nearest integer in the low bits
        UNROLL for (Index v = 0; v < BLOCK / LANES; v++) rounded[v] = (Bits)(values[v] * inverse + 0x1.8p23f);
        arrange_inputs(*block, rounded);
        block->scale = scale < INF ? scale : __builtin_nanf("");
    }
}

// R rows from `row` on, whose rounded inputs are `in`, times T tiles that are `gap` apart.
template <Index R, Index T>
void multiply_tiles(const Linear& x, const InputBlock* in, Index row, Index tile, Index gap = 1) {
    constexpr Index V = T * VECTORS;
    const Index blocks = x.weight.size[1], across = gap * x.weight.stride[0];
    const char* weights = x.weight.at<char>(tile);
    Vec totals[R][V] = {};
    for (Index b = 0; b < blocks; b++, in++, weights += BLOCK_BYTES) {
        Ints dots[R][V] = {};
        UNROLL for (Index pass = 0; pass < 2; pass++) {
            if (pass) UNROLL for (Index i = 0; i < R; i++) UNROLL for (Index v = 0; v < V; v++)
                dots[i][v] = between_passes(dots[i][v]);
#pragma GCC unroll 2
            for (Index word = 0; word < WORDS; word++) {
                Ints own[V];
                UNROLL for (Index v = 0; v < V; v++) {
                    const char* at = weights + v / VECTORS * across + 4 * (word * TILE + v % VECTORS * LANES);
                    own[v] = weights_of_pass(*(const UnalignedInts*)at, pass);
                }
                UNROLL for (Index i = 0; i < R; i++) {
                    const Ints inputs = in[i * blocks].words[pass * WORDS + word] + Ints{};
                    UNROLL for (Index v = 0; v < V; v++) dots[i][v] = add_products(dots[i][v], own[v], inputs);
                }
            }
        }
        UNROLL for (Index v = 0; v < V; v++) {
            const uint16_t* scales = (const uint16_t*)(weights + v / VECTORS * across + TILE * BLOCK);
            const Vec scale = from_float16(load_halves(scales + v % VECTORS * LANES, LANES));
            UNROLL for (Index i = 0; i < R; i++)
                totals[i][v] += __builtin_convertvector(dots[i][v], Vec) * (scale * in[i * blocks].scale);
        }
    }
    UNROLL for (Index v = 0; v < V; v++) {
        const Index at = (tile + v / VECTORS * gap) * TILE + v % VECTORS * LANES, count = x.out.size[1] - at;
        if (count <= 0) continue;
        const Vec bias = x.bias ? x.bias.row().load(at, count) : Vec{};
        UNROLL for (Index i = 0; i < R; i++) store(x.out.at(row + i, at), totals[i][v] + bias, count);
    }
}

template <Index T>
void multiply_rows(const Linear& x, const InputBlock* in, Index top, Index rows, Index tile) {
    const Index blocks = x.weight.size[1];
    Index i = 0;
    for (; i + ROWS <= rows; i += ROWS) multiply_tiles<ROWS, T>(x, in + i * blocks, top + i, tile);
    for (; i + 2 <= rows; i += 2) multiply_tiles<2, T>(x, in + i * blocks, top + i, tile);
    if (i < rows) multiply_tiles<1, T>(x, in + i * blocks, top + i, tile);
}

// At most BATCH rows from `top` on, times the tiles from `first` to `end`.
void multiply(const Linear& x, Index top, Index first, Index end) {
    const Index rows = min(BATCH, x.in.size[0] - top), blocks = x.weight.size[1];
    Buffer<InputBlock> in(rows * blocks);
    for (Index i = 0; i < rows; i++) round_row(in + i * blocks, x.in.row(top + i), x.in.size[1]);
    Index tile = first;
    if (rows == 1) {
        const Index gap = (end - first) / STREAMS;
        for (Index i = 0; i < gap; i++) multiply_tiles<1, STREAMS>(x, in, top, first + i, gap);
        tile += STREAMS * gap;
    }
    for (; tile + TILES <= end; tile += TILES) multiply_rows<TILES>(x, in, top, rows, tile);
    for (; tile < end; tile++) multiply_rows<1>(x, in, top, rows, tile);
}

struct Experts {
    Tensor out, in, weight, chosen;  // as in Linear, with slots after the rows and experts before the tiles
};

struct Rows {
    Tensor out, weight, rows;  // (count, inputs) in float32, (tiles, blocks, bytes), and (count) in int64
};

}  // namespace

ENTRY(int8_rows, Rows) {
    for (Index i = 0, inputs = args.out.size[1]; i < args.out.size[0]; i++) {
        const Index row = *args.rows.at<Index>(i), lane = row % TILE;
        for (Index start = 0; start < inputs; start += BLOCK) {
            const int8_t* block = args.weight.at<int8_t>(row / TILE, start / BLOCK);
            const float scale = from_float16(load_halves((const uint16_t*)(block + TILE * BLOCK) + lane, 1))[0];
            for (Index c = 0; c < min(BLOCK, inputs - start); c++)
                *args.out.at(i, start + c) = scale * block[4 * (c % WORDS * TILE + lane) + c / WORDS];
        }
    }
}

// A task is a batch of rows. Tiles are divided only if batches are too few, since each part rounds the rows again.
ENTRY(int8_product, Linear) {
    const Index batches = ceil_div(args.in.size[0], BATCH), tiles = args.weight.size[0];
    const Index tasks = task_count(args.out.size[0] * args.out.size[1] * args.in.size[1] / 8, threads);
    const Index width = round_up(ceil_div(tiles, ceil_div(tasks, batches)), TILES), parts = ceil_div(tiles, width);
    parallel_for(batches * parts, min(tasks, threads), [&](Index task) {
        const Index first = task % parts * width;
        multiply(args, task / parts * BATCH, first, min(tiles, first + width));
    });
}

// The ops of decoding, which kernels/step/step.cpp calls for the units from `first` to `end`.

// A unit is a tile.
extern "C" void op_int8_linear(const Linear& x, Index first, Index end, Index) {
    for (Index top = 0; top < x.in.size[0]; top += BATCH) multiply(x, top, first, end);
}

// A unit is a tile of one slot of one row. A slot that names no expert gives 0.
extern "C" void op_int8_experts(const Experts& x, Index first, Index end, Index) {
    const Index slots = x.chosen.size[1], tiles = x.weight.size[1], outputs = x.out.size[2];
    for (Index number = first / tiles; number * tiles < end; number++) {
        const Index row = number / slots, slot = number % slots;
        const Index from = max(0, first - number * tiles), to = min(tiles, end - number * tiles);
        const float expert = *x.chosen.at(row, slot);
        float* out = x.out.at(row, slot);
        if (!(0 <= expert && expert < x.weight.size[0])) {
            __builtin_memset(out + from * TILE, 0, (min(to * TILE, outputs) - from * TILE) * sizeof(float));
            continue;
        }
        const Tensor weight{x.weight.at<char>(Index(expert)), I8, {tiles, x.weight.size[2]}, {x.weight.stride[1]}};
        const Tensor in{x.in.row(row, slot).data, F32, {1, x.in.size[2]}, {0, 1}};
        multiply({{(char*)out, F32, {1, outputs}, {0, 1}}, in, weight, {}}, 0, from, to);
    }
}
