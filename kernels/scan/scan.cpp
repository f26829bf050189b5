// The selective scan, with a channel in each lane. A task walks a tile of channels along the sequence, CHUNK steps at
// a time. Forward keeps the state that enters each chunk; backward recomputes a chunk's states, then reverses it.
#include "native.h"

namespace {

constexpr Index CHUNK = 32;  // cpu.py has the same
constexpr Index BLOCK = 4;   // state entries held in registers; n is padded to a multiple with zeros
constexpr Index TILE = 256;  // the most channels per task
constexpr float FORGOTTEN = -44;  // log2 of a decay that leaves far less than float32 resolves

struct Inputs {
    Tensor u, delta, A, B, C, D, z, bias, initial, reset, mask;
    Index softplus;
    double ratio;
};

struct Forward : Inputs {
    Tensor y, state, checkpoints;
};

struct Backward : Inputs {
    Tensor checkpoints, dy, dstate, du, ddelta, dA, dB, dC, dD, dz, dbias, dinitial;
};

// u is what is written, or in reverse the gradient of y; B is what it is multiplied by, and so C in reverse.
struct Summary : Inputs {
    Index reverse;
    Tensor added, elapsed;
};

struct Plan : Tiling {
    Index groups;
    Plan(const Inputs& in, Index threads)
        : Tiling(in.u.size[0], in.u.size[2] / in.B.size[2], TILE, ceil_div(wanted(in, threads), in.B.size[2])),
          groups(in.B.size[2]) {}
    static Index wanted(const Inputs& in, Index threads) {
        return min(threads, task_count(in.u.size[0] * in.u.size[1] * in.u.size[2] * in.A.size[1], threads));
    }
    Index tasks() const { return slices() * groups * tiles(); }
};

// One vector of channels of a tensor, at successive steps.
struct Stream {
    Row row;
    Index stride;

    Stream(const Tensor& x, Index offset, Index stride)
        : row{x.data + offset * (x.type == F32 ? 4 : 2), x.type}, stride(stride) {}
    __attribute__((noinline)) void read(Vec* to, Index steps, Index count) const {
        Stream from = *this;
        for (Index t = 0; t < steps; t++) to[t] = from.row.load(t * from.stride, count);
    }
    __attribute__((noinline)) void write(const Vec* from, Index steps, Index count) const {
        Stream to = *this;
        for (Index t = 0; t < steps; t++) to.row.store(t * to.stride, from[t], count);
    }
};

// Prefetches the next chunk of a tile, in memory order and spread evenly over the arithmetic of this one.
struct Ahead {
    struct Block {
        Index address, stride, bytes;
    } blocks[8];
    Index left = 0, rows = 0, row = 0, at = 0, end = 0, quota = 0;

    // `calls` is the number of times that fetch will be called per step and vector.
    template <int N>
    void aim(const Tensor* const (&tensors)[N], Index b, Index start, Index first, Index channels, Index calls) {
        left = row = at = end = 0;
        for (const Tensor* x : tensors) {
            if (!*x || start < 0 || start >= x->size[1]) continue;
            Index bytes = x->type == F32 ? 4 : 2;
            blocks[left++] = {(Index)x->row(b, start).data + first * bytes, x->stride[1] * bytes, channels * bytes};
            rows = min(CHUNK, x->size[1] - start);
        }
        quota = ceil_div(left * LANES, 16 * calls);
    }
    INLINE void fetch() {
        for (Index i = quota; i > 0; i--, at += 64) {
            if (__builtin_expect(at >= end, 0)) {
                if (!left) return void(quota = 0);
                const Block& block = blocks[left - 1];
                at = block.address + row * block.stride, end = at + block.bytes;
                if (++row == rows) row = 0, left--;
            }
            __builtin_prefetch((const void*)at, 0, 2);
        }
    }
};

// One task's channels and rows, and the chunk that it is working on.
struct Walk {
    const Inputs& in;
    Index length, n, padded, tile, group, slice, first, end, vectors;
    Buffer<Vec> A;       // (vectors, padded), times log2(e)
    Buffer<float> B, C;  // (CHUNK, padded)
    Index b, start, steps;
    Ahead ahead;
    float ratio[CHUNK];  // 0 on padding
    bool reset[CHUNK], has_padding;
    Vec u[CHUNK], raw[CHUNK], step[CHUNK], written[CHUNK], y[CHUNK];  // of one vector of channels

    Walk(const Inputs& in, const Plan& plan, Index task)
        : in(in), length(in.u.size[1]), n(in.A.size[1]), padded(round_up(n, BLOCK)), tile(task % plan.tiles()),
          group(task / plan.tiles() % plan.groups), slice(task / plan.tiles() / plan.groups),
          first(group * plan.channels + tile * plan.width), end(min(first + plan.width, (group + 1) * plan.channels)),
          vectors(ceil_div(end - first, LANES)), A(vectors * padded), B(CHUNK * padded), C(CHUNK * padded) {
        read_states(A, in.A.at());
        for (Index i = 0; i < vectors * padded; i++) A[i] *= LOG2E;
    }

    // From and to a (channels, n) matrix; null reads as zeros.
    void read_states(Vec* to, const float* from) const {
        clear(to, vectors * padded);
        for (Index c = first; from && c < end; c += LANES, to += padded) load_transposed(to, from + c * n, end - c, n);
    }
    void write_states(float* to, const Vec* from) const {
        for (Index c = first; c < end; c += LANES, from += padded) store_transposed(to + c * n, from, end - c, n);
    }

    // The state of channels c onward that enters this chunk: n runs of `count` floats.
    float* checkpoint(const Tensor& checkpoints, Index c) const { return checkpoints.at(b, start / CHUNK) + c * n; }

    void open_chunk(Index row, Index chunk) {
        b = row, start = chunk * CHUNK, steps = min(CHUNK, length - start), has_padding = false;
        for (Index t = 0; t < steps; t++) {
            ratio[t] = in.mask.flag(b, start + t, true) ? in.ratio : 0;
            reset[t] = in.reset.flag(b, start + t, false);
            has_padding |= !ratio[t];
            for (Index j = 0; j < padded; j += LANES) {
                store(B + t * padded + j, ratio[t] ? in.B.row(b, start + t, group).load(j, n - j) : Vec{}, padded - j);
                store(C + t * padded + j, ratio[t] ? in.C.row(b, start + t, group).load(j, n - j) : Vec{}, padded - j);
            }
        }
    }

    template <int N>
    void look_ahead(const Tensor* const (&tensors)[N], Index distance, Index passes) {
        ahead.aim(tensors, b, start + distance, first, end - first, passes * padded / BLOCK);
    }

    INLINE Stream stream(const Tensor& x, Index c) const { return {x, x.offset(b, start, 0, 0) + c, x.stride[1]}; }

    // Whatever padding holds, it reads as zeros.
    INLINE void read(const Tensor& x, Index c, Index count, Vec* to) const {
        stream(x, c).read(to, steps, count);
        for (Index t = 0; has_padding && t < steps; t++)
            if (!ratio[t]) to[t] = Vec{};
    }

    void open_vector(Index c, Index count) {
        Vec bias = in.bias ? load(in.bias.at(c), count) : Vec{}, D = in.D ? load(in.D.at(c), count) : Vec{};
        read(in.u, c, count, u), read(in.delta, c, count, raw);
        for (Index t = 0, steps = this->steps; t < steps; t++) {
            raw[t] += bias;
            step[t] = ratio[t] * (in.softplus ? softplus(raw[t]) : raw[t]);
            written[t] = step[t] * u[t];
            y[t] = D * u[t];
        }
    }

    // Carries h, entries j to j + BLOCK of the state, through the chunk, and adds their share to y.
    // `each(t, i, decay, before, after)` sees every update.
    template <class Each>
    INLINE void advance(const Vec* __restrict A, Vec (&h)[BLOCK], Index j, Each each) {
        const float *B = this->B + j, *C = this->C + j;
        for (Index t = 0, steps = this->steps, padded = this->padded; t < steps; t++, B += padded, C += padded) {
            Vec decay[BLOCK], size = step[t], input = written[t], out[] = {y[t], Vec{}};
            ahead.fetch();
            UNROLL for (Index i = 0; i < BLOCK; i++) decay[i] = size * A[j + i];
            exp2(decay);
            if (__builtin_expect(reset[t], 0)) UNROLL for (Index i = 0; i < BLOCK; i++) h[i] = decay[i] = Vec{};
            UNROLL for (Index i = 0; i < BLOCK; i++) {
                Vec before = h[i];
                h[i] = decay[i] * before + input * B[i];
                out[i % 2] += h[i] * C[i];
                each(t, i, decay[i], before, h[i]);
            }
            y[t] = out[0] + out[1];
        }
    }
};

void forward_task(const Forward& args, const Plan& plan, Index task) {
    Walk walk(args, plan, task);
    Buffer<Vec> states(walk.vectors * walk.padded);
    Vec z[CHUNK];
    for (Index b = walk.slice * plan.rows; b < min(plan.batch, (walk.slice + 1) * plan.rows); b++) {
        walk.read_states(states, args.initial ? args.initial.at(b) : nullptr);
        for (Index chunk = 0; chunk * CHUNK < walk.length; chunk++) {
            walk.open_chunk(b, chunk);
            walk.look_ahead({&args.u, &args.delta, &args.z, &args.y}, CHUNK, 1);
            for (Index v = 0, c = walk.first; c < walk.end; v++, c += LANES) {
                Index count = min(LANES, walk.end - c), steps = walk.steps;
                Vec* state = states + v * walk.padded;
                if (args.checkpoints) {
                    float* kept = walk.checkpoint(args.checkpoints, c);
                    for (Index j = 0; j < walk.n; j++) store(kept + j * count, state[j], count);
                }
                walk.open_vector(c, count);
                for (Index j = 0; j < walk.padded; j += BLOCK) {
                    Vec h[BLOCK];
                    UNROLL for (Index i = 0; i < BLOCK; i++) h[i] = state[j + i];
                    walk.advance(walk.A + v * walk.padded, h, j, [](Index, Index, Vec, Vec, Vec) {});
                    UNROLL for (Index i = 0; i < BLOCK; i++) state[j + i] = h[i];
                }
                if (args.z) {
                    walk.read(args.z, c, count, z);
                    for (Index t = 0; t < steps; t++) walk.y[t] *= silu(z[t]);
                }
                walk.stream(args.y, c).write(walk.y, steps, count);
            }
        }
        walk.write_states(args.state.at(b), states);
    }
}

// Adds to a vector's state what the chunk writes, each step's write decayed over `raw`, its distance from the end.
// Entries that have forgotten the chunk by then, at its `nearest`, are passed over.
void absorb(Walk& walk, const Vec* __restrict A, Vec* __restrict state, Vec nearest) {
    for (Index j = 0, steps = walk.steps, padded = walk.padded; j < padded; j += BLOCK) {
        Vec h[BLOCK], slowest = nearest * A[j];
        UNROLL for (Index i = 1; i < BLOCK; i++) slowest = ::max(slowest, nearest * A[j + i]);
        bool forgotten = walk.in.softplus;  // else a step may be negative
        for (Index lane = 0; lane < LANES; lane++) forgotten &= slowest[lane] < FORGOTTEN;
        if (forgotten) continue;
        UNROLL for (Index i = 0; i < BLOCK; i++) h[i] = Vec{};
        for (Index t = 0; t < steps; t++) {
            Vec decay[BLOCK], distance = walk.raw[t], input = walk.written[t];
            walk.ahead.fetch();
            UNROLL for (Index i = 0; i < BLOCK; i++) decay[i] = distance * A[j + i];
            exp2(decay);
            UNROLL for (Index i = 0; i < BLOCK; i++) h[i] += decay[i] * (input * walk.B[t * padded + j + i]);
        }
        UNROLL for (Index i = 0; i < BLOCK; i++) state[j + i] += h[i];
    }
}

// Walks away from the end whose state is wanted, which in reverse is the start, as far as the first reset.
void summary_task(const Summary& args, const Plan& plan, Index task) {
    Walk walk(args, plan, task);
    Buffer<Vec> states(walk.vectors * walk.padded), elapsed(walk.vectors);
    Vec z[CHUNK];
    for (Index b = walk.slice * plan.rows; b < min(plan.batch, (walk.slice + 1) * plan.rows); b++) {
        walk.read_states(states, nullptr), clear(elapsed, walk.vectors);
        bool open = true;
        for (Index visited = 0, chunks = ceil_div(walk.length, CHUNK); open && visited < chunks; visited++) {
            walk.open_chunk(b, args.reverse ? visited : chunks - 1 - visited);
            walk.look_ahead({&args.u, &args.delta, &args.z}, args.reverse ? CHUNK : -CHUNK, 1);
            for (Index v = 0, c = walk.first; c < walk.end; v++, c += LANES) {
                Index count = min(LANES, walk.end - c), steps = walk.steps;
                walk.open_vector(c, count);
                if (args.z) walk.read(args.z, c, count, z);
                Vec passed{};
                open = true;
                for (Index k = 0; k < steps; k++) {
                    Index t = args.reverse ? k : steps - 1 - k;
                    if (args.reverse) {
                        passed += walk.step[t], open &= !walk.reset[t];
                        walk.written[t] = args.z ? walk.u[t] * silu(z[t]) : walk.u[t];
                    }
                    walk.raw[t] = elapsed[v] + passed;
                    if (!open) {
                        walk.written[t] = walk.raw[t] = Vec{};
                        __builtin_memset(walk.B + t * walk.padded, 0, walk.padded * sizeof(float));
                    }
                    if (!args.reverse) passed += walk.step[t], open &= !walk.reset[t];
                }
                absorb(walk, walk.A + v * walk.padded, states + v * walk.padded, elapsed[v]);
                elapsed[v] += passed;
            }
        }
        walk.write_states(args.added.at(b), states);
        for (Index v = 0, c = walk.first; c < walk.end; v++, c += LANES)
            store(args.elapsed.at(b) + c, elapsed[v], walk.end - c);
    }
}

// Sums that several tasks add to. Each has a copy of its own.
struct Parts {
    Index channels, matrix, sequence;
    Buffer<float> dA, dD, dbias, dB, dC;  // the first three per slice of rows, the others per tile of channels
    Parts(const Backward& args, const Plan& plan)
        : channels(args.u.size[2]), matrix(channels * args.A.size[1]), sequence(plan.batch * args.dB.stride[0]),
          dA(plan.slices() * matrix), dD(plan.slices() * channels), dbias(plan.slices() * channels),
          dB((plan.tiles() - 1) * sequence), dC((plan.tiles() - 1) * sequence) {}
};

struct Reverse : Walk {
    const Backward& args;
    Buffer<Vec> g, dA, dD, dbias;  // g is the gradient of the state
    Buffer<Vec> dB, dC;            // (padded / BLOCK, CHUNK, BLOCK), still to be summed over lanes
    Vec dy[CHUNK], z[CHUNK], dgate[CHUNK], dwritten[CHUNK], dstep[CHUNK];
    Vec decays[CHUNK][BLOCK], befores[CHUNK][BLOCK];

    Reverse(const Backward& args, const Plan& plan, Index task)
        : Walk(args, plan, task), args(args), g(vectors * padded), dA(vectors * padded), dD(vectors), dbias(vectors),
          dB(CHUNK * padded), dC(CHUNK * padded) {
        clear(dA, vectors * padded), clear(dD, vectors), clear(dbias, vectors);
        clear(dB, CHUNK * padded), clear(dC, CHUNK * padded);
    }

    void run_block(Index v, Index c, Index count, Index j) {
        Vec *__restrict dB = this->dB + j * CHUNK, *__restrict dC = this->dC + j * CHUNK;
        const Vec* A = this->A + v * padded;
        const float* kept = checkpoint(args.checkpoints, c);
        Vec h[BLOCK], carried[BLOCK], dA[BLOCK] = {};
        UNROLL for (Index i = 0; i < BLOCK; i++) h[i] = j + i < n ? load(kept + (j + i) * count, count) : Vec{};
        const float* next = kept + (c + LANES < end ? n * LANES : (first - c) * n - args.checkpoints.stride[1]);
        UNROLL for (Index i = 0; i < BLOCK; i++) __builtin_prefetch(next + (j + i) * LANES);
        advance(A, h, j, [&](Index t, Index i, Vec decay, Vec before, Vec after) __attribute__((always_inline)) {
            decays[t][i] = decay, befores[t][i] = before;
            dC[t * BLOCK + i] += dy[t] * after;
        });

        UNROLL for (Index i = 0; i < BLOCK; i++) carried[i] = g[v * padded + j + i];
        const float *B = this->B + steps * padded + j, *C = this->C + steps * padded + j;
        for (Index t = steps - 1, padded = this->padded; t >= 0; t--) {
            B -= padded, C -= padded;
            ahead.fetch();
            Vec upstream = dy[t], input = written[t], size = step[t];
            Vec dinput[] = {dwritten[t], Vec{}}, dsize[] = {dstep[t], Vec{}};
            UNROLL for (Index i = 0; i < BLOCK; i++) {
                Vec dh = carried[i] + upstream * C[i];
                dB[t * BLOCK + i] += dh * input;
                dinput[i % 2] += dh * B[i];
                carried[i] = dh * decays[t][i];
                Vec dexponent = carried[i] * befores[t][i];
                dsize[i % 2] += dexponent * A[j + i];
                dA[i] += dexponent * size;
            }
            if (__builtin_expect(reset[t], 0)) UNROLL for (Index i = 0; i < BLOCK; i++) carried[i] = Vec{};
            dwritten[t] = dinput[0] + dinput[1], dstep[t] = dsize[0] + dsize[1];
        }
        UNROLL for (Index i = 0; i < BLOCK; i++) g[v * padded + j + i] = carried[i];
        UNROLL for (Index i = 0; i < BLOCK; i++) this->dA[v * padded + j + i] += dA[i];
    }

    void run_vector(Index v) {
        Index c = first + v * LANES, count = min(LANES, end - c), steps = this->steps;
        open_vector(c, count);
        read(args.dy, c, count, dy);
        if (args.z) {
            read(args.z, c, count, z);
            for (Index t = 0; t < steps; t++) {
                Vec s = sigmoid(z[t]);
                dgate[t] = dy[t] * silu_slope(z[t], s);
                dy[t] *= z[t] * s;
            }
        }
        clear(dwritten, CHUNK), clear(dstep, CHUNK);
        for (Index j = 0; j < padded; j += BLOCK) run_block(v, c, count, j);

        Vec D = args.D ? load(args.D.at(c), count) : Vec{}, sum_D{}, sum_bias{};
        for (Index t = 0; t < steps; t++) {
            dstep[t] = ratio[t] * (LN2 * dstep[t] + u[t] * dwritten[t]);
            if (args.softplus) dstep[t] *= sigmoid(raw[t]);
            sum_bias += dstep[t], sum_D += dy[t] * u[t];
            dwritten[t] = step[t] * dwritten[t] + D * dy[t];
        }
        dD[v] += sum_D, dbias[v] += sum_bias;
        stream(args.du, c).write(dwritten, steps, count);
        stream(args.ddelta, c).write(dstep, steps, count);
        if (args.z) {
            for (Index t = 0; t < steps; t++) dgate[t] *= y[t];
            stream(args.dz, c).write(dgate, steps, count);
        }
    }

    // Sums this chunk's dB or dC over lanes into `out`, which is laid out like args.dB, and clears it for the next.
    void flush(Vec* lanes, float* out) {
        for (Index j = 0; j < padded; j += BLOCK)
            for (Index t = 0; t < steps; t += LANES / BLOCK) {
                Vec square[LANES], *from = lanes + j * CHUNK + t * BLOCK;
                UNROLL for (Index i = 0; i < LANES; i++) square[i] = from[i], from[i] = Vec{};
                float totals[2 * LANES] = {};
                store(totals, sums(square));
                for (Index k = 0, count = min(BLOCK, n - j); k < min(LANES / BLOCK, steps - t); k++)
                    store(out + args.dB.offset(b, start + t + k, group, j), load(totals + k * BLOCK), count);
            }
    }
};

void backward_task(const Backward& args, const Plan& plan, Parts& parts, Index task) {
    Reverse walk(args, plan, task);
    float* dB = walk.tile ? parts.dB + (walk.tile - 1) * parts.sequence : args.dB.at();
    float* dC = walk.tile ? parts.dC + (walk.tile - 1) * parts.sequence : args.dC.at();
    for (Index b = walk.slice * plan.rows; b < min(plan.batch, (walk.slice + 1) * plan.rows); b++) {
        walk.read_states(walk.g, args.dstate.at(b));
        for (Index chunk = ceil_div(walk.length, CHUNK) - 1; chunk >= 0; chunk--) {
            walk.open_chunk(b, chunk);
            walk.look_ahead({&args.u, &args.delta, &args.z, &args.dy, &args.du, &args.ddelta, &args.dz}, -CHUNK, 2);
            for (Index v = 0; v < walk.vectors; v++) walk.run_vector(v);
            walk.flush(walk.dB, dB), walk.flush(walk.dC, dC);
        }
        if (args.dinitial) walk.write_states(args.dinitial.at(b), walk.g);
    }
    walk.write_states(parts.dA + walk.slice * parts.matrix, walk.dA);
    for (Index v = 0, c = walk.first; c < walk.end; v++, c += LANES) {
        store(parts.dD + walk.slice * parts.channels + c, walk.dD[v], walk.end - c);
        store(parts.dbias + walk.slice * parts.channels + c, walk.dbias[v], walk.end - c);
    }
}

}  // namespace

ENTRY(scan_forward, Forward) {
    Plan plan(args, threads);
    parallel_for(plan.tasks(), threads, [&](Index task) { forward_task(args, plan, task); });
}

ENTRY(scan_summarise, Summary) {
    Plan plan(args, threads);
    parallel_for(plan.tasks(), threads, [&](Index task) { summary_task(args, plan, task); });
}

ENTRY(scan_backward, Backward) {
    Plan plan(args, threads);
    Parts parts(args, plan);
    parallel_for(plan.tasks(), threads, [&](Index task) { backward_task(args, plan, parts, task); });
    add_parts(args.dA.at(), parts.dA, plan.slices(), parts.matrix);
    if (args.dD) add_parts(args.dD.at(), parts.dD, plan.slices(), parts.channels);
    if (args.dbias) add_parts(args.dbias.at(), parts.dbias, plan.slices(), parts.channels);
    constexpr Index RUN = 1 << 14;
    parallel_for(plan.tiles() > 1 ? ceil_div(parts.sequence, RUN) : 0, threads, [&](Index run) {
        for (Index part = 0; part < plan.tiles() - 1; part++)
            for (Index i = run * RUN, end = min(i + RUN, parts.sequence); i < end; i += LANES) {
                Index at = part * parts.sequence + i, count = end - i;
                store(args.dB.at() + i, load(args.dB.at() + i, count) + load(parts.dB + at, count), count);
                store(args.dC.at() + i, load(args.dC.at() + i, count) + load(parts.dC + at, count), count);
            }
    });
}
