// The calling convention of native.py: tensors, entry points, threads and working memory.
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "simd.h"

enum Type : Index { F32, BF16, F16, BOOL, I64, I32, I8 };

// A run of adjacent elements of any floating type, read and written as float32.
struct Row {
    char* data;
    Index type;

    // `count` elements from `at`; further lanes are zero, and their memory is not touched.
    INLINE Vec load(Index at, Index count = LANES) const {
        if (__builtin_expect(type == F32, 1)) return ::load((const float*)data + at, count);
        Halves bits = load_halves((const uint16_t*)data + at, count);
        return type == BF16 ? from_bfloat16(bits) : from_float16(bits);
    }
    INLINE void prefetch(Index at) const { __builtin_prefetch(data + at * (type == F32 ? 4 : 2)); }
    INLINE void store(Index at, Vec value, Index count = LANES) const {
        if (__builtin_expect(type == F32, 1)) return ::store((float*)data + at, value, count);
        store_halves((uint16_t*)data + at, type == BF16 ? to_bfloat16(value) : to_float16(value), count);
    }
};

// False for None and for a tensor with no elements. Axes past the last have size 1 and stride 0.
struct Tensor {
    char* data;
    Index type, size[5], stride[5];

    INLINE explicit operator bool() const { return data != nullptr; }
    INLINE Index offset(Index i, Index j, Index k, Index l) const {
        return i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
    }
    // The last axis, whose stride must be 1, at these leading indices.
    INLINE Row row(Index i = 0, Index j = 0, Index k = 0, Index l = 0) const {
        return {data + offset(i, j, k, l) * (type == F32 ? 4 : 2), type};
    }
    template <class T = float>
    INLINE T* at(Index i = 0, Index j = 0, Index k = 0, Index l = 0) const {
        return (T*)data + offset(i, j, k, l);
    }
    INLINE bool flag(Index i, Index j, bool absent) const { return data ? *at<bool>(i, j) : absent; }
};

namespace {

INLINE Index min(Index a, Index b) { return a < b ? a : b; }
INLINE Index max(Index a, Index b) { return a > b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct OutOfMemory {};

// Uninitialised, aligned working memory.
template <class T = float>
struct Buffer {
    T* data;
    explicit Buffer(Index count) {
        if (posix_memalign((void**)&data, 64, max(count, 1) * sizeof(T))) throw OutOfMemory();
    }
    Buffer(const Buffer&) = delete;
    ~Buffer() { free(data); }
    INLINE operator T*() const { return data; }
};

void (*pool)(void (*work)(void*), void* job, unsigned threads, unsigned flags) = nullptr;

// Calls task(i) for each i < count, in no fixed order and on no fixed thread: to repeat bit for bit, keep a partial
// sum per task. Pass 1 for `threads` where the work is too small to share.
template <class Task>
void parallel_for(Index count, Index threads, const Task& task) {
    struct Job {
        const Task& task;
        Index count, next;
        bool failed;
    } job{task, count, 0, false};
    static constexpr void (*work)(void*) = [](void* pointer) {
        Job& job = *(Job*)pointer;
        FlushDenormals flush;
        try {
            for (Index i; (i = __atomic_fetch_add(&job.next, 1, __ATOMIC_RELAXED)) < job.count;) job.task(i);
        } catch (OutOfMemory) {
            __atomic_store_n(&job.failed, true, __ATOMIC_RELAXED);
        }
    };
    if (min(count, threads) <= 1) {
        work(&job);
    } else if (pool) {
        pool(work, &job, threads, 0);  // always the whole team: OpenMP ends and restarts threads when it changes
    } else {
        Buffer<pthread_t> helpers(threads);
        Index started = 0;
        auto start = [](void* pointer) -> void* { return work(pointer), nullptr; };
        while (started + 1 < min(count, threads) && !pthread_create(helpers + started, nullptr, start, &job)) started++;
        work(&job);
        while (started) pthread_join(helpers[--started], nullptr);
    }
    if (job.failed) throw OutOfMemory();
}

// How many tasks to cut `work` element operations into: a few per thread, but none too small to be worth a wake-up.
INLINE Index task_count(Index work, Index threads) { return max(1, min(threads > 1 ? 4 * threads : 1, work >> 14)); }

// Shares out (batch, length, channels) work that is sequential along the length: a task takes some rows of the batch
// and a tile of whole vectors of channels.
struct Tiling {
    Index batch, channels, rows, width;  // the last two per task

    Tiling(Index batch, Index channels, Index widest, Index tasks) : batch(batch), channels(channels) {
        Index tiles = max(ceil_div(channels, widest), ceil_div(tasks, batch));
        width = round_up(ceil_div(channels, tiles), LANES);
        rows = ceil_div(batch, tasks);
    }
    Index tiles() const { return ceil_div(channels, width); }
    Index slices() const { return ceil_div(batch, rows); }
};

// out[i] = the sum of part[p * size + i] over p, in order.
inline void add_parts(float* out, const float* parts, Index count, Index size) {
    for (Index i = 0; i < size; i += LANES) {
        Vec total{};
        for (Index p = 0; p < count; p++) total += load(parts + p * size + i, size - i);
        store(out + i, total, size - i);
    }
}

// Between `count` <= LANES rows of n floats, one per channel, and n vectors with a channel in each lane.
inline void load_transposed(Vec* to, const float* from, Index count, Index n) {
    for (Index j = 0; j < n; j += LANES) {
        Vec square[LANES];
        UNROLL for (Index i = 0; i < LANES; i++) square[i] = i < count ? load(from + i * n + j, n - j) : Vec{};
        transpose(square);
        UNROLL for (Index i = 0; i < LANES; i++) if (j + i < n) to[j + i] = square[i];
    }
}

inline void store_transposed(float* to, const Vec* from, Index count, Index n) {
    for (Index j = 0; j < n; j += LANES) {
        Vec square[LANES];
        UNROLL for (Index i = 0; i < LANES; i++) square[i] = j + i < n ? from[j + i] : Vec{};
        transpose(square);
        UNROLL for (Index i = 0; i < LANES; i++) if (i < count) store(to + i * n + j, square[i], n - j);
    }
}

inline void clear(Vec* x, Index count) { __builtin_memset(x, 0, count * sizeof(Vec)); }

}  // namespace

extern "C" void share_pool(void* entry) { pool = (decltype(pool))entry; }
extern "C" int lanes() { return LANES; }

// ENTRY(name, Arguments) { ... } defines what Library.call(name, ...) runs, with `args` and `threads` in scope.
#define ENTRY(name, Arguments)                                   \
    static void run_##name(const Arguments& args, Index threads); \
    extern "C" int name(const Arguments* args, int threads) {     \
        try {                                                     \
            return run_##name(*args, threads), 0;                 \
        } catch (OutOfMemory) {                                   \
            return 1;                                             \
        }                                                         \
    }                                                             \
    static void run_##name(const Arguments& args, Index threads)
