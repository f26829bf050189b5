// Top-k selection. Tokens lie in the lanes, each with a sorted list of its best chunks so far. Scores are made a few
// chunks at a time, and most are dropped after one comparison with the last of the list.
#include "tiles.h"

namespace {

constexpr Index TOKENS = 32, CHUNKS = 64;  // the scores that exist at once
constexpr Index FEW_TOKENS = 2;            // up to here dot products beat a matmul with empty lanes
constexpr Index COLUMNS = 256;             // of the landmarks, per backward task

// Landmarks, and their gradient, which starts as zeros, are float32.
struct Forward {
    Tensor query, landmarks, first, visible, seeds;
    double scale;
    Tensor indices, scores;
};

struct Backward {
    Tensor dscores, query, landmarks, indices;
    double scale;
    Tensor dquery, dlandmarks;
};

INLINE bool all_less(Vec a, Vec b) {
#ifdef AVX512
    uint16_t others;
    asm("vcmpnltps %2, %1, %0" : "=k"(others) : "v"(a), "v"(b));
    return !others;
#elif defined(__AVX2__)
    return __builtin_ia32_movmskps256((Vec)(a < b)) == 0xff;
#else
    Ints less = a < b;
    return less[0] & less[1] & less[2] & less[3];
#endif
}

// For positive x: 2 atanh((m - 1) / (m + 1)) of a mantissa m between √½ and √2.
INLINE Vec logarithm(Vec x) {
    Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;
    Vec m = (Vec)((Bits)x - ((Bits)exponent << 23)), s = (m - 1) / (m + 1), q = s * s;
    Vec series = s * (2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9)))));
    return __builtin_convertvector(exponent, Vec) * LN2 + series;
}

// The same as reference.gumbel_noise.
INLINE Vec gumbel_noise(Bits seeds, uint32_t chunk) {
    Bits bits = seeds + chunk * 0x3C6EF35Fu;
    UNROLL for (int round = 0; round < 2; round++) bits = (bits ^ bits >> 16) * 0x045D9F3Bu;
    Vec uniform = (__builtin_convertvector((Ints)((bits ^ bits >> 16) >> 9), Vec) + 0.5f) * 0x1p-23f;
    return -logarithm(-logarithm(uniform));
}

struct Candidate {
    Vec rank, score;  // with and without noise
    Ints chunk;
};

INLINE void swap_where(Ints lanes, Candidate& a, Candidate& b) {
    Candidate old = a;
    a = {lanes ? b.rank : a.rank, lanes ? b.score : a.score, lanes ? b.chunk : a.chunk};
    b = {lanes ? old.rank : b.rank, lanes ? old.score : b.score, lanes ? old.chunk : b.chunk};
}

struct Task {
    const Forward& args;
    const Index batch, group, start, count = min(TOKENS, args.query.size[1] - start);
    const Index r = args.query.size[3], R = round_up(r, PAD), slots = args.indices.size[3];
    Scratch query{round_up(count, LANES), R}, query_t{count > FEW_TOKENS ? R : 0, TOKENS};
    Scratch scores{CHUNKS, TOKENS}, last_landmarks{TILE_ROWS, R};
    Buffer<Candidate> best{TOKENS / LANES * slots};
    Ints first[TOKENS / LANES] = {}, visible[TOKENS / LANES] = {};
    Bits seeds[TOKENS / LANES] = {};

    Task(const Forward& args, Index batch, Index group, Index start)
        : args(args), batch(batch), group(group), start(start) {}

    void run() {
        Index begin = args.landmarks.size[1], end = 0;
        for (Index t = 0; t < count; t++) {
            int32_t low = first[t / LANES][t % LANES] = *args.first.at<int32_t>(batch, start + t);
            int32_t high = visible[t / LANES][t % LANES] = *args.visible.at<int32_t>(batch, start + t);
            if (low < high) begin = min(begin, max(low, 0)), end = max(end, min(high, args.landmarks.size[1]));
            if (args.seeds) seeds[t / LANES][t % LANES] = *args.seeds.at<uint32_t>(batch, start + t, group);
        }
        for (Index i = 0; i < TOKENS / LANES * slots; i++) best[i] = {splat(-INF), Vec{}, Ints{} - 1};
        read_rows(query, count, count, r, [&](Index t) { return args.query.row(batch, start + t, group); });
        if (count > FEW_TOKENS) transpose(query_t, query, count, r);
        for (Index chunk = begin; chunk < end; chunk += CHUNKS) {
            score(chunk, min(CHUNKS, end - chunk));
            for (Index v = 0; v * LANES < count; v++) rank(v, chunk, min(CHUNKS, end - chunk));
        }
        for (Index v = 0; v * LANES < count; v++) write(v);
    }

    void score(Index chunk, Index chunks) const {
        Matrix landmarks{args.landmarks.at(batch, chunk, group), args.landmarks.stride[1]};
        if (count <= FEW_TOKENS) {
            for (Index c = 0; c < chunks; c++)
                for (Index t = 0; t < count; t++) {
                    Vec total{};
                    for (Index i = 0; i < r; i += LANES) total += load(&landmarks(c, i), r - i) * query.vec(t, i);
                    scores(c, t) = sum(total);
                }
            return;
        }
        // A matmul reads whole tiles of rows, so the last landmarks go through a padded copy.
        bool fits = chunk + round_up(chunks, TILE_ROWS) <= args.landmarks.size[1];
        Index whole = fits ? chunks : chunks - chunks % TILE_ROWS;
        multiply(scores, landmarks, query_t, whole, count, r);
        if (whole == chunks) return;
        read_rows(last_landmarks, TILE_ROWS, chunks - whole, r,
                  [&](Index c) { return args.landmarks.row(batch, chunk + whole + c, group); });
        multiply(scores.from_row(whole), last_landmarks, query_t, TILE_ROWS, count, r);
    }

    void rank(Index v, Index first_chunk, Index chunks) const {
        Candidate* list = best + v * slots;
        const float scale = args.scale;
        // A lane with nothing to choose from must not make the others look closer.
        const Vec floor = first[v] < visible[v] ? splat(-INF) : splat(INF);
        Vec bar = ::max(floor, list[slots - 1].rank);
        for (Index c = 0; c < chunks; c++) {
            int32_t chunk = first_chunk + c;
            Vec score = scores.vec(c, v * LANES) * scale;
            Vec rank = args.seeds ? score + gumbel_noise(seeds[v], chunk) : score;
            if (__builtin_expect(all_less(rank, bar), 1)) continue;
            rank = rank == rank ? rank : splat(INF);  // a NaN is chosen, so that it shows
            Ints allowed = (first[v] <= chunk) & (chunk < visible[v]);
            Candidate next{allowed ? rank : splat(__builtin_nanf("")), score, Ints{} + chunk};  // NaN never wins
            for (Index k = 0; k < slots; k++) swap_where(next.rank >= list[k].rank, next, list[k]);
            bar = ::max(floor, list[slots - 1].rank);
        }
    }

    void write(Index v) const {
        Candidate* list = best + v * slots;
        for (Index k = 0; k < slots; k++) {
            for (Index other = k + 1; other < slots; other++)
                swap_where(list[other].chunk > list[k].chunk, list[k], list[other]);
            for (Index lane = 0; lane < min(LANES, count - v * LANES); lane++) {
                *args.indices.at<int32_t>(batch, start + v * LANES + lane, group, k) = list[k].chunk[lane];
                *args.scores.at(batch, start + v * LANES + lane, group, k) = list[k].score[lane];
            }
        }
    }
};

void differentiate(const Backward& args, Index batch, Index group, Index begin) {
    Index width = min(COLUMNS, args.query.size[3] - begin), chunks = args.landmarks.size[1];
    Vec query[COLUMNS / LANES], dquery[COLUMNS / LANES];
    for (Index t = 0; t < args.query.size[1]; t++) {
        Row source = args.query.row(batch, t, group), target = args.dquery.row(batch, t, group);
        for (Index c = 0; c < width; c += LANES) {
            query[c / LANES] = source.load(begin + c, width - c);
            dquery[c / LANES] = Vec{};
        }
        for (Index k = 0; k < args.indices.size[3]; k++) {
            Index chunk = *args.indices.at<int32_t>(batch, t, group, k);
            if (chunk < 0 || chunk >= chunks) continue;
            float share = *args.dscores.at(batch, t, group, k) * float(args.scale);
            float* landmark = args.landmarks.at(batch, chunk, group) + begin;
            float* dlandmark = args.dlandmarks.at(batch, chunk, group) + begin;
            for (Index c = 0; c < width; c += LANES) {
                dquery[c / LANES] += share * load(landmark + c, width - c);
                store(dlandmark + c, load(dlandmark + c, width - c) + share * query[c / LANES], width - c);
            }
        }
        for (Index c = 0; c < width; c += LANES) target.store(begin + c, dquery[c / LANES], width - c);
    }
}

}  // namespace

ENTRY(select_forward, Forward) {
    Index blocks = ceil_div(args.query.size[1], TOKENS), groups = args.query.size[2];
    parallel_for(args.query.size[0] * groups * blocks, threads, [&](Index i) {
        Task(args, i / blocks / groups, i / blocks % groups, i % blocks * TOKENS).run();
    });
}

ENTRY(select_backward, Backward) {
    Index parts = ceil_div(args.query.size[3], COLUMNS), groups = args.query.size[2];
    parallel_for(args.query.size[0] * groups * parts, threads,
                 [&](Index i) { differentiate(args, i / parts / groups, i / parts % groups, i % parts * COLUMNS); });
}
