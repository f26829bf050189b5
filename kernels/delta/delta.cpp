// The gated delta rule in chunks of Q steps, as small matmuls. A piece is a block of one head's columns, and a task
// takes some pieces of one key head, each along the whole length.
//
// Every step reads the state twice: its query gives the output, and its key what the value is compared with. A chunk
// stacks these 2Q readers as X = [queries; keys], so that one product serves both. With E the errors:
//
//     [O; E] = [0; V] + reach ⊙ (X S) + W E        W = M ⊙ (X Kᵀ) ⊙ β        S ← e_last·S + Kᵀ (w ⊙ β ⊙ E)
//
// M[i][j] is the decay from step j to reader i, `reach` that from the chunk's start, and w that to its end. A query's
// also hold the scale, and a key's a minus sign. They are built by multiplying, so nothing overflows. A key sees only
// the steps before its own, so E comes by substitution.
#include "tiles.h"

namespace {

constexpr Index Q = 32, QV = Q / LANES;
constexpr Index SPAN = 4;       // chunks between the states saved for backward
constexpr Index FEW_STEPS = 4;  // up to here the plain recurrence beats filling a chunk

struct Inputs {
    Tensor q, k, v, log_decay, beta, keep;
    double scale;
    Index width, run;            // columns per piece, and pieces per task
    Tensor errors, checkpoints;  // the latter hold Sᵀ
};

struct Forward {
    Inputs in;
    Tensor initial, o, state;
};

// dq and dk have a leading axis for the tasks of a key head, and dlog_decay and dbeta one for the pieces of a head.
struct Backward {
    Inputs in;
    Tensor dout, dstate, dq, dk, dv, dlog_decay, dbeta, dinitial;
};

INLINE Index blocks(const Inputs& in) { return ceil_div(in.v.size[3], in.width); }
INLINE Index pieces(const Inputs& in) { return in.v.size[2] / in.k.size[2] * blocks(in); }

// An odd number of cache lines, or a matrix's rows would fight for a few cache sets.
INLINE Index pitch(Index columns) { return round_up(columns, PAD) | PAD; }

// What both directions need: the piece's place, and the current chunk's readers and decays.
struct Task {
    const Inputs& in;
    const Index length = in.k.size[1], K = in.k.size[3], height = round_up(K, PAD);
    Index batch = 0, key_head = 0, piece = 0, head = 0, left = 0, width = 0, start = 0, count = 0;
    Index direction = 1;  // in which the next chunk lies
    Scratch X{2 * Q, pitch(K)}, Kt{height, Q}, XK{2 * Q, Q}, M{2 * Q, Q}, W{2 * Q, Q}, identity{Q, Q};
    Scratch E{Q, pitch(in.width)}, state{height, pitch(in.width)};
    const Matrix keys = X.from_row(Q);
    alignas(64) float a[Q], beta[Q], w[Q], reach[2 * Q];
    float decay = 0;  // over the whole chunk

    explicit Task(const Inputs& in) : in(in) {
        for (Index i = 0; i < Q; i++) identity(i, i) = 1;
    }

    void place(Index group, Index number) {
        batch = group / in.k.size[2], key_head = group % in.k.size[2], piece = number;
        head = (group * pieces(in) + piece) / blocks(in) % in.v.size[2];
        left = piece % blocks(in) * in.width, width = min(in.width, in.v.size[3] - left);
    }

    // The chunk's rows of a tensor like k, of one like v and of the errors, and the piece's rows of a state.
    INLINE Rows key_rows(const Tensor& of) const { return {of.row(batch, start, key_head), of.stride[1]}; }
    INLINE Rows value_rows(const Tensor& of) const { return {of.row(batch, start, head, left), of.stride[1]}; }
    INLINE Rows error_rows() const { return {in.errors.row(batch, head, start, left), in.errors.stride[2]}; }
    INLINE Rows state_rows(const Tensor& of) const { return {of.row(batch, head, 0, left), of.stride[2]}; }
    INLINE Matrix checkpoint(Index chunk) const { return {in.checkpoints.at(batch, head, chunk / SPAN, left), height}; }

    // A token that is not kept reads as zeros.
    void read(Matrix to, Rows source, Index columns) const {
        const Index bytes = columns * (source.first.type == F32 ? 4 : 2), ahead = direction * Q * source.bytes;
        read_rows(to, Q, count, columns, [=](Index i) {
            for (Index byte = 0; byte < bytes; byte += 64)
                __builtin_prefetch((const void*)(Index(source(i).data) + ahead + byte), 0, 2);
            return source(i);
        });
        for (Index i = 0; in.keep && i < count; i++)
            if (!in.keep.flag(batch, start + i, true)) __builtin_memset(&to(i, 0), 0, to.row_stride * sizeof(float));
    }

    // Steps past the end neither decay nor write.
    void enter_chunk(Index chunk) {
        start = chunk * Q, count = min(Q, length - start);
        read(keys, key_rows(in.k), K);
        for (Index i = 0; i < Q; i++) {
            a[i] = i < count ? *in.log_decay.at(batch, start + i, head) : 0;
            beta[i] = i < count ? *in.beta.at(batch, start + i, head) : 0;
        }
        Vec total{};
        for (Index i = 0; i < Q; i += LANES) total += load(a + i), store(a + i, exp(load(a + i)));
        decay = exp(splat(sum(total)))[0];  // one rounding, since it compounds along the whole sequence
        w[Q - 1] = 1;
        for (Index j = Q - 1; j > 0; j--) w[j - 1] = w[j] * a[j];
    }

    // to = left·right for 2Q readers and Q steps, apart from tiles whose steps all come after their readers.
    static void multiply_pairs(Matrix to, Matrix left, Matrix right, Index depth) {
        for_tiles(2 * Q, Q, [=](auto tile) {
            if (tile.column >= tile.row % Q + TILE_ROWS) return;
            tile.add_product(left, right, 0, depth);
            tile.store(to);
        });
    }

    // Completes X, and sets M, W and reach.
    void build_mixing() {
        read(X, key_rows(in.q), K);
        transpose(Kt, keys, Q, K);
        multiply_pairs(XK, X, Kt, K);
        Vec row[QV] = {};
        float since_start = 1, scale = in.scale;
        for (Index i = 0; i < Q; i++) {
            since_start *= a[i];
            reach[i] = scale * since_start, reach[Q + i] = -since_start;
            UNROLL for (Index v = 0; v < QV; v++) {
                Index j = v * LANES;
                M.vec(Q + i, j) = -(row[v] *= a[i]);
                M.vec(i, j) = scale * (row[v] += identity.vec(i, j));
                for (Index r = i; r < 2 * Q; r += Q) W.vec(r, j) = M.vec(r, j) * XK.vec(r, j) * load(beta + j);
            }
        }
    }

    template <class Factor>
    INLINE void scale_rows(Matrix x, Index rows, const Factor& factor) const {
        for (Index i = 0; i < rows; i++) {
            const float share = factor(i);
            for (Index c = 0, end = width; c < end; c += LANES) x.vec(i, c) *= share;
        }
    }

    // to = decay·from + leftᵀ·right, the update of a state or of its gradient.
    void carry(Matrix to, Matrix from, Matrix left, Matrix right, Index rows, Index columns, Index depth) const {
        for_tiles(rows, columns, [=, decay = decay](auto tile) {
            tile.each([&](Index r, Index c, Vec& sum) { sum = decay * from.vec(r, c); });
            tile.add_product(Transposed{left}, right, 0, depth);
            tile.store(to);
        });
    }
};

struct ForwardTask : Task {
    using Task::Task;
    Scratch out{Q, pitch(in.width)};

    void run(const Forward& args) {
        state.clear();
        if (args.initial) read_rows(state, K, K, width, state_rows(args.initial));
        for (Index chunk = 0; chunk * Q < length; chunk++) {
            if (in.checkpoints && chunk % SPAN == 0) transpose(checkpoint(chunk), state, K, width);
            enter_chunk(chunk);
            build_mixing();
            read(E, value_rows(in.v), width);
            solve();
            if (in.errors) write_rows(E, count, width, error_rows());
            for_tiles(count, width, [&](auto tile) {
                read_state(tile, 0);
                tile.add_product(W, E, 0, tile.row + TILE_ROWS);
                tile.store(out);
            });
            write_rows(out, count, width, value_rows(args.o));
            scale_rows(E, count, [&](Index j) { return w[j] * beta[j]; });
            carry(state, state, keys, E, K, width, count);
        }
        write_rows(state, K, width, state_rows(args.state));
    }

    // reach ⊙ (X S), for the readers from `first` on.
    template <class Tile>
    INLINE void read_state(Tile& tile, Index first) const {
        tile.add_product(X.from_row(first), state, 0, K);
        tile.each([&](Index i, Index, Vec& sum) { sum *= reach[first + i]; });
    }

    // Turns the values in E into the errors.
    void solve() const {
        const Matrix lower = W.from_row(Q);
        for_tiles(count, width, [&](auto tile) {
            read_state(tile, Q);
            tile.each([&](Index i, Index c, Vec& sum) { sum += E.vec(i, c); });
            tile.add_product(lower, E, 0, tile.row);
            UNROLL for (Index i = 1; i < TILE_ROWS; i++)
                UNROLL for (Index j = 0; j < i; j++) tile.add_row(i, j, lower(tile.row + i, tile.row + j));
            tile.store(E);
        });
    }
};

// States and their gradient G are held transposed here, which puts the keys' channels in the lanes, as in dq and dk.
struct BackwardTask : Task {
    using Task::Task;
    Scratch dY{2 * Q, pitch(in.width)}, dX{2 * Q, pitch(K)}, Et{in.width, Q}, pairs{2 * Q, Q}, paths{3 * Q, LANES};
    Scratch G{in.width, pitch(K)}, states{SPAN * in.width, pitch(K)};
    const Matrix dV = dY.from_row(Q), dK = dX.from_row(Q);  // dY is [dO; dE], and dE is dV

    void run(const Backward& args) {
        auto entering = [&](Index chunk) { return states.from_row(chunk % SPAN * in.width); };
        read_rows(state, height, K, width, state_rows(args.dstate));
        transpose(G, state, K, width);
        for (Index chunks = ceil_div(length, Q), chunk = chunks - 1; chunk >= 0; chunk--) {
            direction = 1;
            if (chunk == chunks - 1 || chunk % SPAN == SPAN - 1) {
                read_rows(states, width, width, K, Rows({(char*)checkpoint(chunk).data, F32}, height));
                for (Index earlier = chunk - chunk % SPAN; earlier < chunk; earlier++) {
                    enter_chunk(earlier);
                    read(E, error_rows(), width);
                    scale_rows(E, Q, [&](Index j) { return w[j] * beta[j]; });
                    carry(entering(earlier + 1), entering(earlier), E, keys, width, K, Q);
                }
            }
            direction = -1;
            enter_chunk(chunk);
            retreat(args, entering(chunk));
        }
        transpose(state, G, width, K);
        if (args.dinitial) write_rows(state, K, width, state_rows(args.dinitial));
    }

    // G, the gradient of the state that leaves the chunk, becomes that of S, the state that enters.
    void retreat(const Backward& args, Matrix S) {
        build_mixing();
        read(dY, value_rows(args.dout), width);
        solve();
        write_rows(dV, count, width, value_rows(args.dv));
        read(E, error_rows(), width);
        transpose(Et, E, Q, width);
        multiply_pairs(pairs, dY, Et, width);
        for (Index i = 0; i < 2 * Q; i++)
            for (Index j = 0; j < Q; j += LANES) W.vec(i, j) = (pairs.vec(i, j) *= M.vec(i, j)) * load(beta + j);
        differentiate_readers(S);
        write_shared(args.dq, dX), write_shared(args.dk, dK);
        differentiate_steps(args, S);
        scale_rows(dY, 2 * Q, [&](Index i) { return reach[i]; });
        carry(G, G, dY, X, width, K, 2 * Q);
    }

    // dV = w ⊙ β ⊙ (K G) + Wᵀ dY, by substitution from the last step.
    void solve() const {
        multiply(Et, G, Kt, width, Q, K);
        transpose(dV, Et, width, Q);
        const Transposed upper{W.from_row(Q)};
        for_tiles(Q, width, [&](auto tile) {
            tile.row = Q - TILE_ROWS - tile.row;
            tile.each([&](Index j, Index c, Vec& sum) { sum = w[j] * beta[j] * dV.vec(j, c); });
            tile.add_product(Transposed{W}, dY, tile.row, Q);
            tile.add_product(upper, dV, tile.row + TILE_ROWS, Q);
            UNROLL for (Index j = TILE_ROWS - 2; j >= 0; j--)
                UNROLL for (Index i = TILE_ROWS - 1; i > j; i--) tile.add_row(j, i, upper(tile.row + j, tile.row + i));
            tile.store(dV);
        });
    }

    // With W now the gradient of X Kᵀ: dX = reach ⊙ (dY Sᵀ) + W K, and the keys also get w ⊙ β ⊙ (E Gᵀ) + Wᵀ X.
    // A row of `paths` sums to what the loss owes to a reader through S, or to a step, per unit of β, through G.
    void differentiate_readers(Matrix S) const {
        paths.clear();
        for_tiles(2 * Q, K, [&](auto tile) {
            tile.add_product(dY, S, 0, width);
            tile.each([&](Index i, Index c, Vec& sum) { paths.vec(i, 0) += (sum *= reach[i]) * X.vec(i, c); });
            tile.add_product(W, keys, 0, tile.row % Q + TILE_ROWS);
            tile.store(dX);
        });
        for_tiles(Q, K, [&](auto tile) {
            tile.add_product(E, G, 0, width);
            tile.each([&](Index j, Index c, Vec& sum) {
                paths.vec(2 * Q + j, 0) += (sum *= w[j]) * keys.vec(j, c);
                sum = sum * beta[j] + dK.vec(j, c);
            });
            tile.add_product(Transposed{W}, X, tile.row, Q);
            tile.add_product(Transposed{W}, X, Q + tile.row, 2 * Q);
            tile.store(dK);
        });
    }

    // A task's first piece sets dq or dk, and the others add to it.
    void write_shared(const Tensor& to, Matrix gradient) const {
        const Rows rows(to.row(piece / in.run, batch, start, key_head), to.stride[2]);
        for (Index i = 0; piece % in.run && i < count; i++)
            for (Index c = 0; c < K; c += LANES) gradient.vec(i, c) += rows(i).load(c, K - c);
        write_rows(gradient, count, K, rows);
    }

    // The gradient of a step's log decay is the sum over the paths that cross it: from S or an earlier step, to a
    // reader from that step on or to G. Summing just those avoids the usual difference of large totals.
    void differentiate_steps(const Backward& args, Matrix S) const {
        Vec overlap[4] = {}, onward[QV];
        for (Index r = 0; r < width; r++)
            for (Index c = 0; c < K; c += LANES) overlap[0] += G.vec(r, c) * S.vec(r, c);
        Vec from_state = decay * overlap[0];
        for (Index v = 0; v < QV; v++) onward[v] = sums(*(Vec(*)[LANES]) & paths(2 * Q + v * LANES, 0));
        for (Index i = Q - 1; i >= 0; i--) {
            Vec crossing = from_state += paths.vec(i, 0) + paths.vec(Q + i, 0);
            UNROLL for (Index v = 0; v < QV; v++) {
                Index j = v * LANES;
                onward[v] += pairs.vec(i, j) * XK.vec(i, j) + pairs.vec(Q + i, j) * XK.vec(Q + i, j);
                crossing += lane_numbers() < int32_t(i - j) ? onward[v] * load(beta + j) : Vec{};
            }
            if (i < count) *args.dlog_decay.at(left / in.width, batch, start + i, head) = sum(crossing);
        }
        for (Index j = 0; j < count; j++)
            *args.dbeta.at(left / in.width, batch, start + j, head) = onward[j / LANES][j % LANES];
    }
};

// Many short rows share one set of working matrices.
template <class Kind, class Arguments>
void run_tasks(const Arguments& args, Index threads) {
    const Inputs& in = args.in;
    Index per_group = ceil_div(pieces(in), in.run), tasks = in.k.size[0] * in.k.size[2] * per_group;
    Index shares = min(tasks, 8 * threads);
    parallel_for(shares, threads, [&](Index share) {
        Kind task(in);
        for (Index number = share * tasks / shares; number < (share + 1) * tasks / shares; number++) {
            Index first = number % per_group * in.run;
            for (Index piece = first; piece < min(first + in.run, pieces(in)); piece++) {
                task.place(number / per_group, piece);
                task.run(args);
            }
        }
    });
}

// Decoding: the recurrence itself, for one head.
void recur(const Forward& args, Index batch, Index head) {
    const Inputs& in = args.in;
    const Index K = in.k.size[3], V = in.v.size[3], key_head = head / (in.v.size[2] / in.k.size[2]);
    Scratch vectors(4, round_up(max(K, V), PAD));
    const Matrix q = vectors, k = vectors.from_row(1), error = vectors.from_row(2), o = vectors.from_row(3);
    float* after = args.state.at(batch, head);
    if (!args.initial) __builtin_memset(after, 0, K * V * sizeof(float));
    for (Index t = 0; t < in.v.size[1]; t++) {
        const float* before = t || !args.initial ? after : args.initial.at(batch, head);
        const float decay = exp(splat(*in.log_decay.at(batch, t, head)))[0], beta = *in.beta.at(batch, t, head);
        vectors.clear();
        const Index kept = in.keep.flag(batch, t, true);
        read_rows(q, 1, kept, K, [&](Index) { return in.q.row(batch, t, key_head); });
        read_rows(k, 1, kept, K, [&](Index) { return in.k.row(batch, t, key_head); });
        read_rows(error, 1, kept, V, [&](Index) { return in.v.row(batch, t, head); });
        for (Index r = 0; r < K; r++) {
            const float read = decay * k(0, r);
            for (Index c = 0; c < V; c += LANES) error.vec(0, c) -= read * load(before + r * V + c, V - c);
        }
        for (Index r = 0; r < K; r++) {
            const float write = beta * k(0, r), read = in.scale * q(0, r);
            for (Index c = 0; c < V; c += LANES) {
                Vec S = decay * load(before + r * V + c, V - c) + write * error.vec(0, c);
                store(after + r * V + c, S, V - c);
                o.vec(0, c) += read * S;
            }
        }
        write_rows(o, 1, V, [&](Index) { return args.o.row(batch, t, head); });
    }
}

}  // namespace

ENTRY(delta_forward, Forward) {
    const Tensor& v = args.in.v;
    if (v.size[1] <= FEW_STEPS && !args.in.checkpoints) {
        Index heads = v.size[2], work = v.size[0] * heads * v.size[3] * args.in.k.size[3];
        parallel_for(v.size[0] * heads, work >> 16 ? threads : 1, [&](Index i) { recur(args, i / heads, i % heads); });
    } else {
        run_tasks<ForwardTask>(args, threads);
    }
}

ENTRY(delta_backward, Backward) {
    run_tasks<BackwardTask>(args, threads);
}
