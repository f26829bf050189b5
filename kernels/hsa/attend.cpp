// Attention inside retrieved chunks. A block of tokens is sorted by the chunks that it chose, so that each chunk meets
// all its (token, head) rows as one matmul, however few heads share it. Rows lie in the lanes of the scores, which
// makes the softmax elementwise.
#include "tiles.h"

namespace {

constexpr Index ROWS = 32;  // per matmul

struct Inputs {
    Tensor q, k, v, weights, indices;
    Index softmax1;
    double scale;
    Index block, slices;  // a task takes every slices-th block of tokens, for one row and group
};

struct Forward {
    Inputs in;
    Tensor out;
};

// dk and dv are float32 zeros, with slices × batch as their first axis.
struct Backward {
    Inputs in;
    Tensor dout, dq, dk, dv, dweights;
};

INLINE Index tasks(const Inputs& in) { return in.q.size[0] * in.k.size[3] * in.slices; }

struct Task {
    const Inputs& in;
    const Index number, groups = in.k.size[3], slice = number % in.slices;
    const Index group = number / in.slices % groups, batch = number / in.slices / groups;
    const Index heads = in.q.size[2] / groups, d = in.q.size[3], chunks = in.k.size[1], size = in.k.size[2];
    const Index slots = in.indices.size[3], D = round_up(d, PAD), S = round_up(size, TILE_ROWS);
    Scratch K{S, D}, V{S, D}, q{ROWS, D}, qt{D, ROWS}, P{S, ROWS};
    Scratch totals{in.block * heads + 1, D};  // out or dq of the block; the last row absorbs what pads a matmul

    struct Choice {
        int32_t token, slot;
    };
    Buffer<Choice> choices{in.block * slots};
    Buffer<int32_t> ends{chunks + 1};

    // The current rows. Tokens count from the start of the row.
    Index count = 0, token[ROWS], head[ROWS], slot[ROWS], total_row[ROWS];
    alignas(64) float weight[ROWS], normaliser[ROWS];

    Task(const Inputs& in, Index number) : in(in), number(number) {}

    // Calls on_rows() for each set of rows and after_chunk(chunk) when a chunk is done, then writes `totals`.
    template <class OnRows, class AfterChunk>
    void run(const Tensor& result, const OnRows& on_rows, const AfterChunk& after_chunk) {
        for (Index start = slice * in.block; start < in.q.size[1]; start += in.slices * in.block) {
            Index tokens = min(in.block, in.q.size[1] - start);
            sort_choices(start, tokens);
            for (Index chunk = 0, next = 0; chunk < chunks; chunk++) {
                if (next == ends[chunk]) continue;
                read_rows(K, size, size, d, Rows(in.k.row(batch, chunk, 0, group), in.k.stride[2]));
                read_rows(V, size, size, d, Rows(in.v.row(batch, chunk, 0, group), in.v.stride[2]));
                for (Index h = 0; next < ends[chunk];) {
                    for (count = 0; count < ROWS && next < ends[chunk]; count++) {
                        Choice choice = choices[next];
                        token[count] = start + choice.token, slot[count] = choice.slot, head[count] = group * heads + h;
                        total_row[count] = choice.token * heads + h;
                        weight[count] = *in.weights.at(batch, token[count], group, choice.slot);
                        if (++h == heads) h = 0, next++;
                    }
                    for (Index r = count; r < ROWS; r++) total_row[r] = in.block * heads, weight[r] = 0;
                    exponentiate_scores();
                    on_rows();
                }
                after_chunk(chunk);
            }
            for (Index t = 0; t < tokens; t++)
                write_rows(totals.from_row(t * heads), heads, d,
                           [&](Index h) { return result.row(batch, start + t, group * heads + h); });
            if (start + in.slices * in.block < in.q.size[1]) totals.clear();
        }
    }

    // A counting sort: chunk c's choices end at ends[c].
    void sort_choices(Index start, Index tokens) const {
        auto each_choice = [&](auto visit) {
            for (int32_t t = 0; t < tokens; t++)
                for (int32_t s = 0; s < slots; s++) {
                    Index chunk = *in.indices.at<int32_t>(batch, start + t, group, s);
                    if (0 <= chunk && chunk < chunks) visit(chunk, Choice{t, s});
                }
        };
        __builtin_memset(ends, 0, (chunks + 1) * sizeof(int32_t));
        each_choice([&](Index chunk, Choice) { ends[chunk + 1]++; });
        for (Index chunk = 0; chunk < chunks; chunk++) ends[chunk + 1] += ends[chunk];
        each_choice([&](Index chunk, Choice choice) { choices[ends[chunk]++] = choice; });
    }

    void gather(Matrix rows, Matrix columns, const Tensor& from) const {
        read_rows(rows, round_up(count, LANES), count, d, [&](Index r) { return from.row(batch, token[r], head[r]); });
        transpose(columns, rows, count, d);
    }

    // The softmax of row r is P[:, r]·normaliser[r].
    void exponentiate_scores() {
        gather(q, qt, in.q);
        multiply(P, K, qt, size, count, d);
        const float scale = in.scale * LOG2E;
        const Matrix scores = P;
        for (Index r = 0; r < count; r += LANES) {
            Vec top = splat(in.softmax1 ? 0 : -INF);  // the 1 of softmax1 is a further score of 0
            for (Index s = 0; s < size; s++) top = ::max(top, scores.vec(s, r) *= scale);
            Vec total = in.softmax1 ? exp2(-top) : Vec{};
            for (Index s = 0; s < size; s++) total += scores.vec(s, r) = exp2(scores.vec(s, r) - top);
            store(normaliser + r, 1 / total);
        }
    }

    // Adds factor[r]·left[:, r]ᵀ·right to the total of each row r.
    void accumulate(Matrix left, Matrix right, const float* factor) const {
        for_tiles(count, d, [&](auto tile) {
            tile.add_product(Transposed{left}, right, 0, size);
            tile.each([&](Index r, Index c, Vec& sum) { totals.vec(total_row[r], c) += factor[r] * sum; });
        });
    }

    void forward(const Forward& args) {
        auto on_rows = [&] {
            for (Index r = 0; r < count; r += LANES) store(weight + r, load(weight + r) * load(normaliser + r));
            accumulate(P, V, weight);
        };
        run(args.out, on_rows, [](Index) {});
    }

    void backward(const Backward& args) {
        Scratch dout(ROWS, D), dout_t(D, ROWS), dP(S, ROWS), dK(S, D), dV(S, D);
        alignas(64) float dweight[ROWS], ones[ROWS];
        for (float& one : ones) one = 1;
        auto on_rows = [&] {
            gather(dout, dout_t, args.dout);
            multiply(dP, V, dout_t, size, count, d);
            const float scale = in.scale;
            for (Index r = 0; r < count; r += LANES) {
                Vec mean{}, share = load(weight + r) * load(normaliser + r);
                for (Index s = 0; s < size; s++) mean += P.vec(s, r) * dP.vec(s, r);
                store(dweight + r, mean *= load(normaliser + r));
                for (Index s = 0; s < size; s++) dP.vec(s, r) = (P.vec(s, r) *= share) * (dP.vec(s, r) - mean) * scale;
            }
            for (Index r = 0; r < count; r++) *args.dweights.at(batch, token[r], group, slot[r]) += dweight[r];
            accumulate(dP, K, ones);
            add_product<Matrix>(dK, dP, q, size, d, count);
            add_product<Matrix>(dV, P, dout, size, d, count);
        };
        auto flush = [&](const Tensor& to, const Scratch& from, Index chunk) {
            for (Index s = 0; s < size; s++) {
                float* row = to.at(slice * in.q.size[0] + batch, chunk, s, group);
                for (Index c = 0; c < d; c += LANES) store(row + c, load(row + c, d - c) + from.vec(s, c), d - c);
            }
            from.clear();
        };
        run(args.dq, on_rows, [&](Index chunk) { flush(args.dk, dK, chunk), flush(args.dv, dV, chunk); });
    }
};

}  // namespace

ENTRY(attend_forward, Forward) {
    parallel_for(tasks(args.in), threads, [&](Index i) { Task(args.in, i).forward(args); });
}

ENTRY(attend_backward, Backward) {
    parallel_for(tasks(args.in), threads, [&](Index i) { Task(args.in, i).backward(args); });
}
