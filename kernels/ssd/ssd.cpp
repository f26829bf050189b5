// SSD in chunks of Q steps, as small matmuls. A task takes some heads of one group along the whole length.
//
// With a_i the decay of step i, inside a chunk: M[i][j] = a_{j+1}···a_i, e_i = a_0···a_i and w_j = M[Q-1][j].
// These are built by multiplying, so nothing overflows, and a reset is just a_i = 0.
// States are held transposed, n × p, so that a head's channels lie in the lanes as they do in x and y.
#include "tiles.h"

namespace {

constexpr Index Q = 32, QV = Q / LANES;
constexpr Index SPAN = 4;       // chunks between the states saved for backward
constexpr Index FEW_STEPS = 4;  // up to here the plain recurrence beats filling a chunk

// Either A, or log_decay and own_step.
struct Inputs {
    Tensor x, step, A, B, C, D, log_decay, own_step, reset, keep;
    Index slice;  // heads per task
};

struct Forward {
    Inputs in;
    Tensor initial, y, state, checkpoints;
};

// dA and dD have a leading batch axis, and dB and dC one for the slices of a group.
struct Backward {
    Inputs in;
    Tensor checkpoints, dy, dstate, dx, dstep, dA, dB, dC, dD, dinitial, dlog_decay, down_step;
};

INLINE Index slices(const Inputs& in) { return ceil_div(in.x.size[2] / in.B.size[2], in.slice); }

// What both directions need: the task's place, the current chunk, and the current head's decays.
struct Task {
    const Inputs& in;
    const Index length = in.x.size[1], p = in.x.size[3], n = in.B.size[3], P = round_up(p, PAD), N = round_up(n, PAD);
    const Index H = round_up(in.slice, PAD);
    Index batch = 0, group = 0, slice = 0, first_head = 0, heads = 0, start = 0, count = 0;
    Index direction = 1;  // in which the next chunk lies
    Scratch B{Q, N}, C{Q, N}, Bt{N, Q}, CB{Q, Q}, x{Q, P}, M{Q, Q}, W{Q, Q}, out{Q, P}, identity{Q, Q};
    Scratch by_step{Q, H}, steps{H, Q}, logs{H, Q}, owns{H, Q}, staging{P, N};
    alignas(64) float kept[Q], a[Q], e[Q];
    float decay = 0;  // over the whole chunk

    explicit Task(const Inputs& in) : in(in) {
        for (Index i = 0; i < Q; i++) identity(i, i) = 1;
    }

    void place(Index number) {
        Index groups = in.B.size[2], per_group = in.x.size[2] / groups;
        slice = number % slices(in), group = number / slices(in) % groups, batch = number / slices(in) / groups;
        first_head = group * per_group + slice * in.slice, heads = min(in.slice, per_group - slice * in.slice);
    }

    // The chunk's rows of a (batch, length, ...) tensor.
    INLINE Rows rows(const Tensor& of, Index part) const { return {of.row(batch, start, part), of.stride[1]}; }

    // Rows lie too far apart for the processor to foresee them, so each read asks for the same row of the next chunk.
    // A token that is not kept reads as zeros.
    void read(Matrix to, const Tensor& from, Index part, Index width) const {
        const Rows source = rows(from, part);
        const Index bytes = width * (from.type == F32 ? 4 : 2), ahead = direction * Q * source.bytes;
        read_rows(to, Q, count, width, [=](Index i) {
            for (Index byte = 0; byte < bytes; byte += 64)
                __builtin_prefetch((const void*)(Index(source(i).data) + ahead + byte), 0, 2);
            return source(i);
        });
        for (Index i = 0; in.keep && i < count; i++)
            if (!in.keep.flag(batch, start + i, true)) __builtin_memset(&to(i, 0), 0, to.row_stride * sizeof(float));
    }

    // The chunk's part of a (batch, length, heads) tensor, with a row per head.
    void read_by_head(Matrix to, const Tensor& from) const {
        read_rows(by_step, Q, count, heads, rows(from, first_head));
        transpose(to, by_step, Q, heads);
    }

    void write_by_head(const Tensor& to, Matrix from) const {
        transpose(by_step, from, heads, Q);
        write_rows(by_step, count, heads, rows(to, first_head));
    }

    void read_state(Matrix to, const Tensor& from, Index h) const {
        read_rows(staging, P, p, n, Rows(from.row(batch, first_head + h), from.stride[2]));
        transpose(to, staging, P, N);
    }

    void write_state(const Tensor& to, Matrix from, Index h) const {
        transpose(staging, from, N, P);
        write_rows(staging, p, n, Rows(to.row(batch, first_head + h), to.stride[2]));
    }

    Matrix checkpoint(const Tensor& checkpoints, Index chunk) const {
        return {checkpoints.at(batch, chunk / SPAN, first_head), P};
    }

    // Steps past the end have size 0, which leaves the state alone.
    void enter_chunk(Index chunk) {
        start = chunk * Q, count = min(Q, length - start);
        read(B, in.B, group, n);
        read_by_head(steps, in.step);
        if (!in.A) read_by_head(logs, in.log_decay), read_by_head(owns, in.own_step);
        for (Index i = 0; i < Q; i++) kept[i] = i >= count || !in.reset.flag(batch, start + i, false);
    }

    void prepare_outputs() {
        read(C, in.C, group, n);
        transpose(Bt, B, Q, N);
        multiply(CB, C, Bt, Q, Q, n);
    }

    void enter_head(Index h) {
        read(x, in.x, first_head + h, p);
        Vec total{};
        for (Index i = 0; i < Q; i += LANES) {
            Vec log = in.A ? steps.vec(h, i) * (*in.A.at(first_head + h) * LOG2E) : logs.vec(h, i) * LOG2E;
            log = load(kept + i) > 0 ? log : splat(-INF);
            store(a + i, exp2(log));
            total += log;
        }
        decay = exp2(splat(sum(total)))[0];  // one rounding, since it compounds along the whole sequence
    }

    // Sets M, e and W = M ⊙ C·Bᵀ ⊙ Δ, which maps x to y inside the chunk.
    void build_mixing(Index h) {
        Vec row[QV] = {};
        float since_start = 1;
        for (Index i = 0; i < Q; i++) {
            e[i] = since_start *= a[i];
            UNROLL for (Index v = 0; v < QV; v++) {
                Index j = v * LANES;
                M.vec(i, j) = row[v] = row[v] * a[i] + identity.vec(i, j);
                W.vec(i, j) = row[v] * CB.vec(i, j) * steps.vec(h, j);
            }
        }
        for (Index i = 0; in.own_step && i < Q; i++) W(i, i) = CB(i, i) * owns(h, i);
    }

    // to = decay·from + leftᵀ·right, the update of a state or of its gradient.
    void carry(Matrix to, Matrix from, Matrix left, Matrix right) const {
        for_tiles(n, p, [=, decay = decay, count = count](auto tile) {
            tile.add_product(Transposed{left}, right, 0, count);
            tile.each([&](Index r, Index c, Vec& sum) { to.vec(r, c) = decay * from.vec(r, c) + sum; });
        });
    }

    // The state after the chunk. Overwrites x.
    void advance(Matrix to, Matrix from, Index h) const {
        float w = 1;
        for (Index j = count - 1; j >= 0; w *= a[j--]) {
            float share = w * steps(h, j);
            for (Index c = 0; c < p; c += LANES) x.vec(j, c) *= share;
        }
        carry(to, from, B, x);
    }
};

struct ForwardTask : Task {
    using Task::Task;
    Scratch states{in.slice * N, P};

    void run(const Forward& args) {
        states.clear();
        if (args.initial)
            for (Index h = 0; h < heads; h++) read_state(states.from_row(h * N), args.initial, h);
        for (Index chunk = 0; chunk * Q < length; chunk++) {
            if (args.checkpoints && chunk % SPAN == 0)
                __builtin_memcpy(checkpoint(args.checkpoints, chunk).data, states.data, heads * N * P * sizeof(float));
            enter_chunk(chunk);
            prepare_outputs();
            for (Index h = 0; h < heads; h++) {
                Matrix state = states.from_row(h * N);
                enter_head(h);
                build_mixing(h);
                write_output(args.y, state, first_head + h);
                advance(state, state, h);
            }
        }
        for (Index h = 0; h < heads; h++) write_state(args.state, states.from_row(h * N), h);
    }

    void write_output(const Tensor& y, Matrix state, Index head) const {
        for_tiles(count, p, [&](auto tile) {
            tile.add_product(C, state, 0, n);
            tile.each([&](Index i, Index, Vec& sum) { sum *= e[i]; });
            tile.add_product(W, x, 0, tile.row + TILE_ROWS);
            tile.store(out);
        });
        for (Index c = 0; in.D && c < p; c += LANES) {
            Vec skip = in.D.row(head).load(c, p - c);
            for (Index i = 0; i < count; i++) out.vec(i, c) += skip * x.vec(i, c);
        }
        write_rows(out, count, p, rows(y, head));
    }
};

struct BackwardTask : Task {
    using Task::Task;
    Scratch Ct{N, Q}, xt{P, Q}, dy{Q, P}, dyt{P, Q}, dCB{Q, Q}, dBt{N, Q}, dCt{N, Q}, unpacked{Q, N};
    Scratch pairs{Q, Q}, dsteps{H, Q}, dlogs{H, Q}, downs{H, Q};
    Scratch dA{in.slice, LANES}, dD{in.slice, P}, gradients{in.slice * N, P}, recomputed{(SPAN - 1) * in.slice * N, P};

    void run(const Backward& args) {
        dA.clear(), dD.clear();
        auto entering = [&](Index chunk, Index h) {
            if (chunk % SPAN == 0) return checkpoint(args.checkpoints, chunk).from_row(h * N);
            return recomputed.from_row(((chunk % SPAN - 1) * heads + h) * N);
        };
        for (Index h = 0; h < heads; h++) read_state(gradients.from_row(h * N), args.dstate, h);
        for (Index chunks = ceil_div(length, Q), chunk = chunks - 1; chunk >= 0; chunk--) {
            direction = 1;
            if (chunk == chunks - 1 || chunk % SPAN == SPAN - 1)
                for (Index earlier = chunk - chunk % SPAN; earlier < chunk; earlier++) {
                    enter_chunk(earlier);
                    for (Index h = 0; h < heads; h++) {
                        enter_head(h);
                        advance(entering(earlier + 1, h), entering(earlier, h), h);
                    }
                }
            direction = -1;
            enter_chunk(chunk);
            prepare_outputs();
            transpose(Ct, C, Q, N);
            dCB.clear(), dBt.clear(), dCt.clear();
            for (Index h = 0; h < heads; h++) retreat(args, gradients.from_row(h * N), entering(chunk, h), h);
            write_shared(args.dB, dBt, Transposed{dCB}, C);
            write_shared<Matrix>(args.dC, dCt, dCB, B);
            write_by_head(args.dstep, dsteps);
            if (!in.A) write_by_head(args.dlog_decay, dlogs), write_by_head(args.down_step, downs);
        }
        for (Index h = 0; h < heads; h++) {
            if (args.dinitial) write_state(args.dinitial, gradients.from_row(h * N), h);
            *args.dA.at(batch, first_head + h) = sum(dA.vec(h, 0));
        }
        write_rows(dD, heads, p, [&](Index h) { return args.dD.row(batch, first_head + h); });
    }

    // One head's chunk. G, the gradient of the state that leaves it, becomes that of S, the state that enters.
    void retreat(const Backward& args, Matrix G, Matrix S, Index h) {
        enter_head(h);
        build_mixing(h);
        read(dy, args.dy, first_head + h, p);
        transpose(xt, x, Q, p);
        transpose(dyt, dy, Q, p);
        write_dx(args.dx, G, h);
        differentiate_steps(G, S, h);
        for (Index i = 0; i < count; i++)
            for (Index c = 0; c < p; c += LANES) dy.vec(i, c) *= e[i];
        carry(G, G, C, dy);
    }

    void write_dx(const Tensor& dx, Matrix G, Index h) const {
        for_tiles(count, p, [&](auto tile) {
            tile.add_product(B, G, 0, n);
            tile.each([&](Index j, Index, Vec& sum) { sum *= M(Q - 1, j) * steps(h, j); });
            tile.add_product(Transposed{W}, dy, tile.row, count);
            tile.store(out);
        });
        for (Index c = 0; in.D && c < p; c += LANES) {
            Vec skip = in.D.row(first_head + h).load(c, p - c), dskip{};
            for (Index i = 0; i < count; i++) {
                out.vec(i, c) += skip * dy.vec(i, c);
                dskip += dy.vec(i, c) * x.vec(i, c);
            }
            dD.vec(h, c) += dskip;
        }
        write_rows(out, count, p, rows(dx, first_head + h));
    }

    // The part of dBᵀ or dCᵀ that comes through a state, (state·operand) ⊙ scale ⊙ step, is added to `gradient`.
    // `paths` gets, for each step, what the loss owes to it that way, per unit of `step`.
    void through_state(Matrix gradient, float* paths, Matrix state, Matrix operand, Matrix own, const float* scale,
                       const float* step) const {
        for_tiles(n, Q, [&](auto tile) {
            tile.add_product(state, operand, 0, p);
            Vec owed[2] = {};
            tile.each([&](Index r, Index i, Vec& sum) {
                Vec part = sum * load(scale + i);
                gradient.vec(r, i) += step ? part * load(step + i) : part;
                owed[(i - tile.column) / LANES] += part * own.vec(r, i);
            });
            tile.each([&](Index r, Index i, Vec&) {
                if (r == tile.row) store(paths + i, load(paths + i) + owed[(i - tile.column) / LANES]);
            });
        });
    }

    // The gradient of log a_i is the sum over all paths that cross step i: from the entering state or an input j < i,
    // to an output t >= i or the leaving state. Summing just those avoids the usual difference of large totals.
    void differentiate_steps(Matrix G, Matrix S, Index h) {
        alignas(64) float from_input[Q] = {}, from_state[Q] = {};
        through_state(dBt, from_input, G, xt, Bt, &M(Q - 1, 0), &steps(h, 0));
        through_state(dCt, from_state, S, dyt, Ct, e, nullptr);
        multiply(pairs, dy, xt, Q, Q, p);
        for (Index i = 0; in.own_step && i < Q; i++) {
            downs(h, i) = pairs(i, i) * CB(i, i);
            dCB(i, i) += pairs(i, i) * owns(h, i);
            pairs(i, i) = 0;
        }

        Vec overlap[2] = {}, onward[QV], crossing[QV][LANES];
        for (Index r = 0; r < n; r += 2)
            for (Index c = 0; c < p; c += LANES)
                UNROLL for (Index k = 0; k < 2; k++) overlap[k] += G.vec(r + k, c) * S.vec(r + k, c);
        float across = decay * sum(overlap[0] + overlap[1]);
        UNROLL for (Index v = 0; v < QV; v++) onward[v] = load(from_input + v * LANES);
        for (Index i = Q - 1; i >= 0; i--) {
            Vec earlier{};
            UNROLL for (Index v = 0; v < QV; v++) {
                Index j = v * LANES;
                Vec pair = pairs.vec(i, j) * M.vec(i, j);
                dCB.vec(i, j) += pair * steps.vec(h, j);
                onward[v] += pair * CB.vec(i, j);
                earlier += lane_numbers() < int32_t(i - j) ? onward[v] * steps.vec(h, j) : Vec{};
            }
            crossing[i / LANES][i % LANES] = earlier;
            from_state[i] = across += from_state[i];
        }
        for (Index i = 0; i < Q; i += LANES) {
            Vec dlog = load(from_state + i) + sums(crossing[i / LANES]);
            dlogs.vec(h, i) = dlog;
            dsteps.vec(h, i) = onward[i / LANES] + (in.A ? *in.A.at(first_head + h) : 0) * dlog;
            dA.vec(h, 0) += steps.vec(h, i) * dlog;
        }
    }

    // dB or dC: the heads' parts through their states, plus the part through C·Bᵀ, which they share.
    template <class Left>
    void write_shared(const Tensor& to, Matrix through_states, Left left, Matrix right) const {
        transpose(unpacked, through_states, N, Q);
        add_product(unpacked, left, right, count, n, count);
        write_rows(unpacked, count, n, Rows(to.row(slice, batch, start, group), to.stride[2]));
    }
};

// Many short rows share one set of working matrices.
template <class Kind, class Arguments>
void run_tasks(const Arguments& args, Index threads) {
    Index tasks = args.in.x.size[0] * args.in.B.size[2] * slices(args.in), runs = min(tasks, 4 * threads);
    parallel_for(runs, threads, [&](Index run) {
        Kind task(args.in);
        for (Index number = run * tasks / runs; number < (run + 1) * tasks / runs; number++) {
            task.place(number);
            task.run(args);
        }
    });
}

// Decoding: the recurrence itself, for one head.
void recur(const Forward& args, Index batch, Index head) {
    const Inputs& in = args.in;
    Index p = in.x.size[3], n = in.B.size[3], group = head / (in.x.size[2] / in.B.size[2]);
    Scratch vectors(4, round_up(max(p, n), PAD));
    Matrix x = vectors, y = vectors.from_row(1), B = vectors.from_row(2), C = vectors.from_row(3);
    for (Index t = 0; t < in.x.size[1]; t++) {
        const Index kept = in.keep.flag(batch, t, true);
        read_rows(x, 1, kept, p, [&](Index) { return in.x.row(batch, t, head); });
        read_rows(B, 1, kept, n, [&](Index) { return in.B.row(batch, t, group); });
        read_rows(C, 1, kept, n, [&](Index) { return in.C.row(batch, t, group); });
        float step = *in.step.at(batch, t, head);
        float decay = exp(splat(in.A ? step * *in.A.at(head) : *in.log_decay.at(batch, t, head)))[0];
        const Tensor& before = t ? args.state : args.initial;
        bool fresh = !before || in.reset.flag(batch, t, false);
        float own = in.own_step ? *in.own_step.at(batch, t, head) : step;
        for (Index i = 0; i < p; i++) {
            Vec total{};
            for (Index c = 0; c < n; c += LANES) {
                auto after = [&](float size) {
                    Vec h = size * x(0, i) * B.vec(0, c);
                    if (!fresh) h += decay * load(before.at(batch, head, i, c), n - c);
                    return h;
                };
                Vec h = after(step);
                total += (own == step ? h : after(own)) * C.vec(0, c);
                store(args.state.at(batch, head, i, c), h, n - c);
            }
            y(0, i) = sum(total) + (in.D ? *in.D.at(head, i) * x(0, i) : 0);
        }
        write_rows(y, 1, p, [&](Index) { return args.y.row(batch, t, head); });
    }
}

}  // namespace

ENTRY(ssd_forward, Forward) {
    const Tensor& x = args.in.x;
    if (x.size[1] <= FEW_STEPS && !args.checkpoints) {
        Index heads = x.size[2], work = x.size[0] * heads * x.size[3] * args.in.B.size[3];
        parallel_for(x.size[0] * heads, work >> 16 ? threads : 1, [&](Index i) { recur(args, i / heads, i % heads); });
    } else {
        run_tasks<ForwardTask>(args, threads);
    }
}

ENTRY(ssd_backward, Backward) {
    run_tasks<BackwardTask>(args, threads);
}
