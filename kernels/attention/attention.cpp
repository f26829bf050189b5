// Flash attention that visits only the keys within the queries' spans.
//
// A tile is PANEL queries of one head, and each query has a lane of its own. So scores are (keys, queries), a softmax
// needs no sums across lanes, and keys and values are multiplied where they lie. Scores are in units of log 2.
// With PAIRS, both sides of each product are pairs of bfloat16 along its depth (see pairs.h).
#include "matmul.h"

namespace {

constexpr Index KEYS = 8 * ROWS;  // at one turn
constexpr float NOTHING = -1e30f;  // the log-sum-exp of a query that sees no key, as in reference.py

// q is (batch, queries, heads, d). k and v are contiguous, (batch, groups, keys, steps of d). `summed` is whichever of
// them is summed over the keys, v in forward and k in backward, as (batch, groups, steps of keys, d).
struct Inputs {
    Tensor q, k, v, summed, first, stop, ranks, slopes, keep;
    double scale;
    Index narrow;  // whether a step is a pair of bfloat16, and not one float32
};

struct Forward : Inputs {
    Tensor out, lse;
};

// dk and dv are (parts, batch, groups, keys, d).
struct Backward : Forward {
    Tensor dout, dlse, dq, dk, dv;
};

// A number for each query of a tile.
union Lanes {
    Vec vectors[VECTORS];
    float each[PANEL];
};

union IntLanes {
    Ints vectors[VECTORS];
    int32_t each[PANEL];
};

// out (height, width) = a (height, depth) · panel (depth, PANEL), added to what `out` holds if `add`.
template <bool PAIRS>
void multiply_panel(Matrix a, const float* panel, Matrix out, Index height, Index width, Index depth, bool add) {
    const auto multiply = tile_for<PAIRS>(width);
    depth = steps_in<PAIRS>(depth);
    for (Index i = 0; i < height; i += ROWS) {
        const Matrix rows{out.at(i, 0), out.down, 1};
        multiply({a.at(i, 0), a.down, a.across}, panel, add ? rows : Matrix{}, rows, min(ROWS, height - i), width, depth);
    }
}

INLINE Matrix by_query(Lanes* x) { return {x->each, PANEL, 1}; }

// Makes `rows` rows of x the right side of a product that sums over them, in place.
template <bool PAIRS>
INLINE void pair_rows(Lanes* x, Index rows) {
    if constexpr (PAIRS)
        for (Index i = 0; i < rows; i += 2)
            UNROLL for (Index v = 0; v < VECTORS; v++)
                x[i / 2].vectors[v] = pair_lanes(x[i].vectors[v], i + 1 < rows ? x[i + 1].vectors[v] : Vec{});
}

// x as the left side of a product that sums over the queries. Pairs are written to `room`.
template <bool PAIRS>
INLINE Matrix pair_queries(Lanes* x, Index rows, Lanes* room) {
    if constexpr (PAIRS)
        for (Index i = 0; i < rows; i++)
            UNROLL for (Index v = 0; v < VECTORS; v += 2)
                room[i].vectors[v / 2] = pair_neighbours(x[i].vectors[v], x[i].vectors[v + 1]);
    return by_query(PAIRS ? room : x);
}

template <bool PAIRS>
struct Tile {
    const Inputs& in;
    const Index row, head, group, top, count, d;
    IntLanes first{}, stop{}, rank{};
    Index begin = INT32_MAX, end = 0;  // the keys that some query sees
    Index shared_begin = 0, shared_end = INT32_MAX;  // those that all of them see

    Tile(const Inputs& in, Index row, Index head, Index top)
        : in(in), row(row), head(head), group(head * in.k.size[1] / in.q.size[2]), top(top),
          count(min(PANEL, in.q.size[1] - top)), d(in.q.size[3]) {
        for (Index i = 0; i < count; i++) {
            const Index from = first.each[i] = *in.first.at<int32_t>(row, top + i);
            const Index to = stop.each[i] = is_kept(i) ? *in.stop.at<int32_t>(row, top + i) : from;
            if (in.slopes) rank.each[i] = *in.ranks.at<int32_t>(row, in.k.size[2] - in.q.size[1] + top + i);
            if (from < to) begin = min(begin, from), end = max(end, to);
            shared_begin = max(shared_begin, from), shared_end = min(shared_end, to);
        }
    }

    bool is_kept(Index i) const { return i < count && in.keep.flag(row, top + i, true); }

    // Calls visit(key, keys) for each run of keys that some query sees.
    template <class Visit>
    void turns(Visit visit) const {
        for (Index key = begin, i = 0; key < end; key += KEYS) {
            while (stop.each[i] <= key || first.each[i] >= stop.each[i]) i++;  // spans never move back
            key = max(key, first.each[i]) >> PAIRS << PAIRS;  // the start of a step
            visit(key, min(KEYS, end - key));
        }
    }

    // This tile's rows of (batch, queries, heads, d), times `factor`, as (steps of d, queries).
    void read(Lanes* to, const Tensor& x, float factor) const {
        for (Index v = 0; v < VECTORS; v++)
            for (Index c = 0; c < d; c += LANES) {
                Vec square[LANES];
                for (Index i = 0, query = v * LANES; i < LANES; i++, query++)
                    square[i] = is_kept(query) ? x.row(row, top + query, head).load(c, d - c) * factor : Vec{};
                transpose(square);
                UNROLL for (Index i = 0; i < LANES; i++) if (c + i < d) to[c + i].vectors[v] = square[i];
            }
        pair_rows<PAIRS>(to, d);
    }

    // Scaled queries would be rounded a second time as pairs, so then `score` scales the scores instead.
    void read_queries(Lanes* to) const { read(to, in.q, PAIRS ? 1 : in.scale * LOG2E); }

    // The reverse for float32, with a factor for each query.
    void write(const Tensor& x, const Lanes* from, const Lanes& factors) const {
        for (Index v = 0; v * LANES < count; v++)
            for (Index c = 0; c < d; c += LANES) {
                Vec square[LANES];
                UNROLL for (Index i = 0; i < LANES; i++)
                    square[i] = c + i < d ? from[c + i].vectors[v] * factors.vectors[v] : Vec{};
                transpose(square);
                for (Index i = 0, query = v * LANES; i < LANES && query < count; i++, query++)
                    x.row(row, top + query, head).store(c, square[i], d - c);
            }
    }

    // The same rows as they are, in panels of PANEL columns: (panels, steps of queries, PANEL).
    void read_panels(float* to, const Tensor& x) const {
        for (Index i = 0; i < count; i++)
            for (Index c = 0; c < d; c += LANES) {
                const Vec value = is_kept(i) ? x.row(row, top + i, head).load(c, d - c) : Vec{};
                store(to + (c / PANEL * PANEL + i) * PANEL + c % PANEL, value);
            }
        for (Index c = 0; c < d; c += PANEL) pair_rows<PAIRS>((Lanes*)to + c, count);
    }

    Matrix rows_of(const Tensor& x, Index key) const { return {x.at(row, group, key), x.size[3], 1}; }
    Matrix summed_from(Index key) const { return {in.summed.at(row, group, key >> PAIRS), 1, d}; }

    // (keys, queries), with -inf where a query does not see a key.
    void score(Lanes* scores, Lanes* queries, Index key, Index keys) const {
        multiply_panel<PAIRS>(rows_of(in.k, key), queries->each, by_query(scores), keys, PANEL, d, false);
        const float slope = in.slopes ? *in.slopes.at(head) * LOG2E : 0, scale = in.scale * LOG2E;
        for (int32_t j = key; j < key + keys; j++) {
            if (PAIRS) UNROLL for (Index v = 0; v < VECTORS; v++) scores[j - key].vectors[v] *= scale;
            const int32_t own = in.ranks ? *in.ranks.at<int32_t>(row, j) : 0;
            if (own >= 0 && !in.slopes && shared_begin <= j && j < shared_end) continue;
            UNROLL for (Index v = 0; v < VECTORS; v++) {
                Vec& score = scores[j - key].vectors[v];
                score -= slope * abs(__builtin_convertvector(rank.vectors[v] - own, Vec));
                score = (first.vectors[v] <= j) & (stop.vectors[v] > (own < 0 ? INT32_MAX : j)) ? score : splat(-INF);
            }
        }
    }
};

// scores = 2^(scores - shift)
INLINE void exponentiate(Lanes& scores, const Lanes& shift) {
    Vec x[VECTORS];
    UNROLL for (Index v = 0; v < VECTORS; v++) x[v] = scores.vectors[v] - shift.vectors[v];
    exp2(x);
    UNROLL for (Index v = 0; v < VECTORS; v++) scores.vectors[v] = x[v];
}

template <bool PAIRS>
void forward_tile(const Forward& args, const Tile<PAIRS>& tile, Lanes* room) {
    const Index d = tile.d;
    Lanes *queries = room, *mixed = queries + d, *scores = mixed + d, best, total{};
    tile.read_queries(queries);
    clear(mixed->vectors, d * VECTORS);
    for (Vec& x : best.vectors) x = splat(NOTHING);  // finite, so that scores of -inf give no NaN

    tile.turns([&](Index key, Index keys) {
        tile.score(scores, queries, key, keys);
        Lanes highest = best;
        for (Index j = 0; j < keys; j++)
            UNROLL for (Index v = 0; v < VECTORS; v++) highest.vectors[v] = ::max(highest.vectors[v], scores[j].vectors[v]);
        // The sums so far are relative to `best`. They are rescaled only when a score is far above it, which is rare.
        float rise = 0;
        UNROLL for (Index v = 0; v < VECTORS; v++) rise += largest(highest.vectors[v] - best.vectors[v]);
        if (!(rise < 16)) {
            Lanes kept = best;
            exponentiate(kept, best = highest);
            UNROLL for (Index v = 0; v < VECTORS; v++) total.vectors[v] *= kept.vectors[v];
            for (Index c = 0; c < d; c++) UNROLL for (Index v = 0; v < VECTORS; v++) mixed[c].vectors[v] *= kept.vectors[v];
        }
        Lanes added{};
        for (Index j = 0; j < keys; j++) {
            exponentiate(scores[j], best);
            UNROLL for (Index v = 0; v < VECTORS; v++) added.vectors[v] += scores[j].vectors[v];
        }
        UNROLL for (Index v = 0; v < VECTORS; v++) total.vectors[v] += added.vectors[v];
        pair_rows<PAIRS>(scores, keys);
        multiply_panel<PAIRS>(tile.summed_from(key), scores->each, by_query(mixed), d, PANEL, keys, true);
    });

    Lanes inverse{};
    for (Index i = 0; i < tile.count; i++) {
        const bool sees_nothing = total.each[i] == 0;
        inverse.each[i] = sees_nothing ? 0 : 1 / total.each[i];
        *args.lse.at(tile.row, tile.top + i, tile.head) =
            sees_nothing ? NOTHING : best.each[i] * LN2 + __builtin_logf(total.each[i]);
    }
    tile.write(args.out, mixed, inverse);
}

// Writes the tile's dq, and adds its share to this part's dk and dv, which are (keys, d).
template <bool PAIRS>
void backward_tile(const Backward& args, const Tile<PAIRS>& tile, float* dk, float* dv, Lanes* room) {
    const Index d = tile.d, padded = round_up(d, PANEL);
    Lanes *queries = room, *upstream = queries + d, *dq = upstream + d, *shares = dq + d, *dscores = shares + KEYS;
    Lanes* pairs = dscores + KEYS;
    float *query_rows = pairs[KEYS].each, *upstream_rows = query_rows + padded * PANEL;
    tile.read_queries(queries), tile.read(upstream, args.dout, 1);
    tile.read_panels(query_rows, args.q), tile.read_panels(upstream_rows, args.dout);
    clear(dq->vectors, d * VECTORS);

    // A score's gradient is its share times (upstream · value - mean), where mean = upstream · out - dlse.
    Lanes lse, mean{}, ones;
    for (Index i = 0; i < PANEL; i++) {
        lse.each[i] = -NOTHING, ones.each[i] = 1;
        if (!tile.is_kept(i)) continue;
        const Index query = tile.top + i;
        const Row out = args.out.row(tile.row, query, tile.head), dout = args.dout.row(tile.row, query, tile.head);
        Vec products{};
        for (Index c = 0; c < d; c += LANES) products += out.load(c, d - c) * dout.load(c, d - c);
        lse.each[i] = *args.lse.at(tile.row, query, tile.head) * LOG2E;
        mean.each[i] = sum(products) - *args.dlse.at(tile.row, query, tile.head);
    }

    tile.turns([&](Index key, Index keys) {
        tile.score(shares, queries, key, keys);
        multiply_panel<PAIRS>(tile.rows_of(args.v, key), upstream->each, by_query(dscores), keys, PANEL, d, false);
        const float scale = args.scale;
        for (Index j = 0; j < keys; j++) {
            exponentiate(shares[j], lse);
            UNROLL for (Index v = 0; v < VECTORS; v++)
                dscores[j].vectors[v] = (dscores[j].vectors[v] - mean.vectors[v]) * shares[j].vectors[v] * scale;
        }
        auto add_product = [&](float* sums, Lanes* weights, const float* rows) {
            const Matrix left = pair_queries<PAIRS>(weights, keys, pairs);
            for (Index c = 0; c < d; c += PANEL) {
                const Matrix out{sums + key * d + c, d, 1};
                multiply_panel<PAIRS>(left, rows + c * PANEL, out, keys, min(PANEL, d - c), tile.count, true);
            }
        };
        add_product(dv, shares, upstream_rows), add_product(dk, dscores, query_rows);
        pair_rows<PAIRS>(dscores, keys);
        multiply_panel<PAIRS>(tile.summed_from(key), dscores->each, by_query(dq), d, PANEL, keys, true);
    });
    tile.write(args.dq, dq, ones);
}

}  // namespace

// The last tiles of a row see the most keys, so they are handed out first.
ENTRY(attention_forward, Forward) {
    const Index heads = args.q.size[2], tiles = ceil_div(args.q.size[1], PANEL), all = args.q.size[0] * heads * tiles;
    const Index run = ceil_div(all, 64 * threads);
    parallel_for(ceil_div(all, run), threads, [&](Index task) {
        Buffer<Lanes> room(2 * args.q.size[3] + KEYS);
        for (Index unit = task * run; unit < min(all, (task + 1) * run); unit++) {
            const Index head = unit / tiles, top = (tiles - 1 - unit % tiles) * PANEL;
            if (args.narrow) forward_tile(args, Tile<HAS_PAIRS>(args, head / heads, head % heads, top), room);
            else forward_tile(args, Tile<false>(args, head / heads, head % heads, top), room);
        }
    });
}

ENTRY(attention_backward, Backward) {
    const Index parts = args.dk.size[0], groups = args.k.size[1], per_group = args.q.size[2] / groups;
    const Index d = args.q.size[3], tiles = ceil_div(args.q.size[1], PANEL);
    parallel_for(args.q.size[0] * groups * parts, threads, [&](Index task) {
        const Index part = task % parts, group = task / parts % groups, row = task / parts / groups;
        float *dk = args.dk.at(part, row, group), *dv = args.dv.at(part, row, group);
        const Index bytes = args.k.size[2] * d * sizeof(float);
        __builtin_memset(dk, 0, bytes), __builtin_memset(dv, 0, bytes);
        Buffer<Lanes> room(3 * d + 3 * KEYS + 2 * round_up(d, PANEL));
        for (Index unit = part; unit < tiles * per_group; unit += parts) {
            const Index head = group * per_group + unit % per_group, top = unit / per_group * PANEL;
            if (args.narrow) backward_tile(args, Tile<HAS_PAIRS>(args, row, head, top), dk, dv, room);
            else backward_tile(args, Tile<false>(args, row, head, top), dk, dv, room);
        }
    });
}
