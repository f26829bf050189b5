// The ops of one token, and the loop that runs a list of them. reference.py says what each computes.
#include <sched.h>

#include "functions.h"
#include "native.h"

namespace {

constexpr Index KEYS = 256;  // op.py has the same

// OP(name, Arguments) { ... } does the units from `first` to `end`, for the program's `token`th token.
#define OP(name, Arguments) extern "C" void op_##name(const Arguments& x, Index first, Index end, Index token)
#define EACH_VECTOR(c, n) for (Index c = 0, count = n; count > 0; c += LANES, count -= LANES)

INLINE float element(const Row& x, Index at) { return x.type == F32 ? ((float*)x.data)[at] : x.load(at, 1)[0]; }

// Calls run(Typed<type>), so that an inner loop is compiled for each type of weight.
template <Index TYPE>
struct Typed {
    static INLINE Vec load(char* data, Index at, Index count = LANES) { return Row{data, TYPE}.load(at, count); }
};
template <class Run>
INLINE void with_type(Index type, Run run) {
    type == F32 ? run(Typed<F32>{}) : type == BF16 ? run(Typed<BF16>{}) : run(Typed<F16>{});
}

// Elementwise functions of up to three inputs. A unit is a run of the last axis.

struct Map {
    Tensor out, in[3];
    Index out_moves, a_moves;  // elements per token, of the result and of the first input
};

// `count` elements from number `c` on, of a run whose elements are `stride` apart.
INLINE Vec read_run(const Row& run, Index stride, Index c, Index count) {
    if (__builtin_expect(stride == 1, 1)) return run.load(c, count);
    if (stride == 0) return splat(element(run, 0));
    Vec x{};
    for (Index i = 0; i < min(count, LANES); i++) x[i] = element(run, (c + i) * stride);
    return x;
}

template <int INPUTS, class Function>
INLINE void map(const Map& x, Index first, Index end, Index token, Function function) {
    const Index n = x.out.size[2], middle = x.out.size[1], stride = x.out.stride[2];
    auto run = [](const Tensor& t, Index i, Index j, Index moved) __attribute__((always_inline)) {
        return Row{t.data + (i * t.stride[0] + j * t.stride[1] + moved) * (t.type == F32 ? 4 : 2), t.type};
    };
    for (Index left = end - first, i = first / middle, j = first % middle; left > 0; left--, j++) {
        if (j == middle) i++, j = 0;
        const Row out = run(x.out, i, j, token * x.out_moves);
        Row in[3];
        UNROLL for (int k = 0; k < INPUTS; k++) in[k] = run(x.in[k], i, j, k ? 0 : token * x.a_moves);
        EACH_VECTOR(c, n) {
            Vec values[3] = {};
            UNROLL for (int k = 0; k < INPUTS; k++) values[k] = read_run(in[k], x.in[k].stride[2], c, count);
            const Vec result = function(values[0], values[1], values[2]);
            if (__builtin_expect(stride <= 1, 1)) out.store(c, result, count);
            else for (Index k = 0; k < min(count, LANES); k++) out.store((c + k) * stride, splat(result[k]), 1);
        }
    }
}

INLINE Vec within_half_turn(Vec a) {
    for (Index i = 0; i < LANES; i++) a[i] = a[i] - 6.283185307179586 * __builtin_rint(a[i] / 6.283185307179586);
    return a;
}

#define MAP(name, inputs, value) \
    OP(name, Map) { map<inputs>(x, first, end, token, [](Vec a, Vec b, Vec c) { return value; }); }
#define UNARY(name) MAP(name, 1, f::name(a))
#define BINARY(name) MAP(name, 2, f::name(a, b))

UNARY(copy) UNARY(abs) UNARY(floor) UNARY(sqrt) UNARY(rsqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(sigmoid) UNARY(silu) UNARY(softplus) UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos) UNARY(atan)
BINARY(add) BINARY(sub) BINARY(mul) BINARY(div) BINARY(maximum) BINARY(minimum) BINARY(eq) BINARY(lt) BINARY(le)
MAP(where, 3, f::where(a, b, c))
MAP(addcmul, 3, f::addcmul(a, b, c))
MAP(gate, 2, a * silu(b))
MAP(exp_of_product, 2, exp(a * b))
MAP(within_half_turn, 1, within_half_turn(a))

// A unit is one (n, inner) matrix, whose columns are each reduced to a number.
struct Reduce {
    Tensor out, in;
    Index largest;
};

OP(reduce, Reduce) {
    const Index n = x.in.size[1], inner = x.in.size[2];
    const Vec start = splat(x.largest ? -INF : 0);
    auto join = [&](Vec a, Vec b) { return x.largest ? f::maximum(a, b) : a + b; };
    for (Index unit = first; unit < end; unit++) {
        float *out = x.out.at(unit), *in = x.in.at(unit);
        if (inner == 1) {
            Vec total = start;
            EACH_VECTOR(c, n) total = join(total, lane_numbers() < int(count) ? load(in + c, count) : start);
            *out = x.largest ? f::largest_or_nan(total) : sum(total);
            continue;
        }
        EACH_VECTOR(c, inner) {
            Vec total = start;
            for (Index i = 0; i < n; i++) total = join(total, load(in + i * inner + c, count));
            store(out + c, total, count);
        }
    }
}

struct Gather {
    Tensor out, in, index;
};

OP(gather, Gather) {
    for (Index i = first; i < end; i++) *x.out.at(i) = *x.in.at(*x.index.at<int32_t>(i));
}

// A unit is a row. Of equal values, the first counts as the larger.
struct Top {
    Tensor out, in;
};

OP(top, Top) {
    for (Index row = first; row < end; row++) {
        const float* in = x.in.at(row);
        auto beats = [=](Index i, Index j) { return in[i] > in[j] || (in[i] == in[j] && i < j); };
        for (Index rank = 0, last = -1; rank < x.out.size[1]; rank++) {
            Index best = -1;
            for (Index i = 0; i < x.in.size[1]; i++)
                if ((best < 0 || in[i] > in[best]) && (last < 0 || beats(last, i))) best = i;
            *x.out.at(row, rank) = last = max(best, 0);  // NaN beats nothing, and must still give a place in the row
        }
    }
}

struct Pick {
    Tensor out, in, places;
};

OP(pick, Pick) {
    for (Index row = first; row < end; row++)
        for (Index i = 0; i < x.out.size[1]; i++) {
            const float place = *x.places.at(row, i);
            *x.out.at(row, i) = 0 <= place && place < x.in.size[1] ? *x.in.at(row, Index(place)) : __builtin_nanf("");
        }
}

// A unit is 16 outputs. All that counts is to read the weights from memory once and in order, which the processor
// then fetches ahead faster by itself than when it is told to. One such stream does not use up the memory's
// bandwidth: a Zen 4 does best with two, far apart, and a Zen 3 needs four.
constexpr Index STREAMS = LANES == 16 ? 2 : 4;

struct Linear {
    Tensor out, in, weight, bias;
};

// Each dot product has CHAINS running sums, so that a lone one does not wait for its own additions.
// The tile's outputs are `gap` apart.
template <class Type, Index ROWS, Index OUTPUTS, Index CHAINS>
INLINE void multiply_tile(const Linear& x, Index row, Index output, Index gap = 1) {
    const Index k = x.weight.size[1], down = x.in.stride[0], across = gap * x.weight.stride[0];
    const float* in = x.in.at(row);
    char* weights = x.weight.row(output).data;
    Vec totals[CHAINS][OUTPUTS][ROWS] = {};
    auto add = [&](Index chain, Index c, Index count) __attribute__((always_inline)) {
        UNROLL for (Index j = 0; j < OUTPUTS; j++) {
            Vec weight = Type::load(weights, j * across + c, count);
            UNROLL for (Index i = 0; i < ROWS; i++) totals[chain][j][i] += weight * load(in + i * down + c, count);
        }
    };
    Index c = 0;
    for (; c + CHAINS * LANES <= k; c += CHAINS * LANES)
        UNROLL for (Index chain = 0; chain < CHAINS; chain++) add(chain, c + chain * LANES, LANES);
    for (; c < k; c += LANES) add(0, c, k - c);
    UNROLL for (Index j = 0; j < OUTPUTS; j++) UNROLL for (Index i = 0; i < ROWS; i++) {
        UNROLL for (Index chain = 1; chain < CHAINS; chain++) totals[0][j][i] += totals[chain][j][i];
        const Index at = output + j * gap;
        *x.out.at(row + i, at) = sum(totals[0][j][i]) + (x.bias ? element(x.bias.row(), at) : 0);
    }
}

OP(linear, Linear) {
    with_type(x.weight.type, [&](auto type) {
        using Type = decltype(type);
        constexpr Index ROWS = REGISTERS / 8;
        const Index rows = x.in.size[0], last = min(16 * end, x.out.size[1]);
        if (rows == 1) {
            const Index gap = (last - 16 * first) / STREAMS;
            for (Index j = 16 * first; j < 16 * first + gap; j++) multiply_tile<Type, 1, STREAMS, 2>(x, 0, j, gap);
            for (Index j = 16 * first + STREAMS * gap; j < last; j++) multiply_tile<Type, 1, 1, 2>(x, 0, j);
            return;
        }
        for (Index output = 16 * first; output < last; output += 4) {
            Index row = 0;
            for (; row + ROWS <= rows && output + 4 <= last; row += ROWS)
                multiply_tile<Type, ROWS, 4, 1>(x, row, output);
            for (Index j = output; j < min(output + 4, last); j++)
                for (Index i = row; i < rows; i++) multiply_tile<Type, 1, 1, 4>(x, i, j);
        }
    });
}

// A unit is 16 outputs of one slot of one row.
struct Experts {
    Tensor out, in, weight, chosen;
};

OP(experts, Experts) {
    const Index outputs = x.weight.size[1], inputs = x.weight.size[2], each = ceil_div(outputs, 16);
    for (Index number = first / each; number * each < end; number++) {
        const Index row = number / x.chosen.size[1], slot = number % x.chosen.size[1];
        const Index from = max(0, first - number * each), to = min(each, end - number * each);
        const float expert = *x.chosen.at(row, slot);
        if (!(0 <= expert && expert < x.weight.size[0])) {
            for (Index j = 16 * from; j < min(16 * to, outputs); j++) *x.out.at(row, slot, j) = 0;
            continue;
        }
        const Tensor out{x.out.row(row, slot).data, F32, {1, outputs}, {0, 1}};
        const Tensor in{x.in.row(row, slot).data, F32, {1, inputs}, {0, 1}};
        const Tensor weight{x.weight.row(Index(expert)).data, x.weight.type, {outputs, inputs}, {inputs, 1}};
        op_linear({out, in, weight, {}}, from, to, token);
    }
}

struct Norm {
    Tensor out, in, weight;
    double eps;
    Index centred;
};

OP(norm, Norm) {
    for (Index unit = first, n = x.in.size[2], middle = x.in.size[1]; unit < end; unit++) {
        float *out = x.out.at(unit / middle, unit % middle), *in = x.in.at(unit / middle, unit % middle);
        Vec total{}, squares{};
        if (x.centred) EACH_VECTOR(c, n) total += load(in + c, count);
        const float mean = sum(total) / n;
        EACH_VECTOR(c, n) {
            Vec off = lane_numbers() < int(count) ? load(in + c, count) - mean : Vec{};
            squares += off * off;
        }
        const float scale = 1 / __builtin_sqrt(sum(squares) / n + x.eps);
        const Row weight = x.weight.row(unit % middle);
        EACH_VECTOR(c, n) {
            const Vec normal = (load(in + c, count) - mean) * scale;
            store(out + c, x.weight ? normal * weight.load(c, count) : normal, count);
        }
    }
}

struct Convolve {
    Tensor out, state, in, taps;
};

OP(convolve, Convolve) {
    const Index channels = x.taps.size[0], past = x.taps.size[1] - 1;
    for (Index left = end - first, b = first / channels, c = first % channels; left > 0; left--, c++) {
        if (c == channels) b++, c = 0;
        const Row taps = x.taps.row(c);
        float *state = x.state.at(b, c), newer = *x.in.at(b, c), total = newer * element(taps, past);
        for (Index k = past - 1; k >= 0; k--) {
            float older = state[k];
            total += older * element(taps, k), state[k] = newer, newer = older;
        }
        *x.out.at(b, c) = total;
    }
}

struct Recur {
    Tensor out, state, decay, in, B, C;
};

OP(recur, Recur) {
    const Index heads = x.state.size[1], p = x.state.size[2], n = x.state.size[3];
    for (Index head = first / p; head * p < end; head++) {
        const Index b = head / heads, h = head % heads, group = h * x.B.size[1] / heads;
        const float *B = x.B.at(b, group), *C = x.C.at(b, group);
        for (Index i = max(0, first - head * p); i < min(p, end - head * p); i++) {
            float *state = x.state.at(b, h, i), *decay = x.decay.at(b, h, i), in = *x.in.at(b, h, i);
            Vec total{};
            EACH_VECTOR(c, n) {
                Vec kept = x.decay.stride[3] ? load(decay + c, count) : splat(*decay);
                Vec next = kept * load(state + c, count) + in * load(B + c, count);
                store(state + c, next, count), total += next * load(C + c, count);
            }
            *x.out.at(b, h, i) = sum(total);
        }
    }
}

struct DeltaRule {
    Tensor out, error, state, decay, beta, q, k, v;
};

OP(delta_rule, DeltaRule) {
    const Index heads = x.state.size[1], K = x.state.size[2], V = x.state.size[3];
    for (Index unit = first; unit < end; unit++) {
        const Index b = unit / heads, h = unit % heads, group = h * x.q.size[1] / heads;
        const float *q = x.q.at(b, group), *k = x.k.at(b, group), decay = *x.decay.at(b, h), beta = *x.beta.at(b, h);
        float *out = x.out.at(b, h), *error = x.error.at(b, h), *state = x.state.at(b, h);
        EACH_VECTOR(c, V) store(error + c, load(x.v.at(b, h) + c, count), count), store(out + c, Vec{}, count);
        for (Index i = 0; i < K; i++) EACH_VECTOR(c, V) {
            store(error + c, load(error + c, count) - decay * k[i] * load(state + i * V + c, count), count);
        }
        for (Index i = 0; i < K; i++) EACH_VECTOR(c, V) {
            Vec next = decay * load(state + i * V + c, count) + beta * k[i] * load(error + c, count);
            store(state + i * V + c, next, count), store(out + c, load(out + c, count) + q[i] * next, count);
        }
    }
}

struct Rotate {
    Tensor out, in, cos, sin;
    Index adjacent;
};

OP(rotate, Rotate) {
    const Index heads = x.in.size[1], pairs = x.cos.size[2];
    for (Index unit = first; unit < end; unit++) {
        const Index b = unit / heads, h = unit % heads;
        float *out = x.out.at(b, h), *in = x.in.at(b, h), *cos = x.cos.at(b, h), *sin = x.sin.at(b, h);
        for (Index i = 0; i < pairs; i++) {
            const Index u = x.adjacent ? 2 * i : i, v = u + (x.adjacent ? 1 : pairs);
            out[u] = in[u] * cos[i] - in[v] * sin[i], out[v] = in[u] * sin[i] + in[v] * cos[i];
        }
        for (Index c = 2 * pairs; c < x.in.size[2]; c++) out[c] = in[c];
    }
}

// A unit is KEYS keys of one KV head. Each query gets a part: the weighted values, the top score and the weights' sum.

struct Attend {
    Tensor parts, q, keys, values, visible, positions, slopes, sink_q, first_sink;
    Index sinks;
    double scale;
    Index reach, length;
};

// The queries that share a KV head take turns at each LANES keys, and then at each LANES values, so those are read from
// memory once. Meanwhile each query fetches its share of later ones, or the memory would be idle for most turns.
constexpr Index QUERIES = 8;  // the most that take turns
constexpr Index AHEAD = 48;   // slots

INLINE void fetch_share(const Tensor& cache, const char* start, Index slot, Index turn, Index turns) {
    const Index size = cache.type == F32 ? 4 : 2, step = cache.stride[2] * size;
    for (Index i = turn; i < LANES; i += turns)
        for (Index c = 0; c < cache.size[3] * size; c += 64) __builtin_prefetch(start + (slot + i) * step + c, 0, 2);
}

// Lane i is the product of q and key i, for the first `count` keys. In the WHOLE case no vector is partial.
template <class Type, bool WHOLE>
INLINE Vec dot_with_keys(const float* q, char* key, Index at, Index step, Index d, Index count) {
    Vec dots[LANES] = {};
    for (Index c = 0; c < d; c += LANES) {
        const Index width = WHOLE ? LANES : d - c;
        const Vec own = load(q + c, width);
        UNROLL for (Index i = 0; i < LANES; i++)
            dots[i] += own * Type::load(key, at + (WHOLE ? i : min(i, count - 1)) * step + c, width);
    }
    return sums(dots);
}

// Adds `count` weighted values to VECTORS vectors of `out`, the last of which has `width` channels.
template <class Type, Index VECTORS, class Visible>
INLINE void add_values(float* out, const float* weights, char* value, Index at, Index step, Index count, Index width,
                       Visible is_visible) {
    auto lanes = [=](Index i) { return i + 1 < VECTORS ? LANES : width; };
    Vec mixed[VECTORS];
    UNROLL for (Index i = 0; i < VECTORS; i++) mixed[i] = load(out + i * LANES, lanes(i));
    for (Index j = 0; j < count; j++, at += step)
        if (is_visible(j))  // or else its weight is 0, but its value may be NaN
            UNROLL for (Index i = 0; i < VECTORS; i++)
                mixed[i] += weights[j] * Type::load(value, at + i * LANES, lanes(i));
    UNROLL for (Index i = 0; i < VECTORS; i++) store(out + i * LANES, mixed[i], lanes(i));
}

// Part number `part` of `heads` queries from `head` on, over `keys` slots from `start` on.
template <class Type>
void attend_part(const Attend& x, const Tensor& q, Index b, Index head, Index heads, Index shared, Index part,
                 Index start, Index keys, Index own) {
    const Index d = x.keys.size[3], key_step = x.keys.stride[2], value_step = x.values.stride[2];
    char *key = x.keys.row(b, shared, start).data, *value = x.values.row(b, shared, start).data;
    alignas(64) float scores[QUERIES][KEYS];
    EACH_VECTOR(j, keys) for (Index h = 0; h < heads; h++) {
        if (count > AHEAD) fetch_share(x.keys, key, j + AHEAD, h, heads);
        else fetch_share(x.values, value, AHEAD - count, h, heads);
        const float* query = q.at(b, head + h);
        const Vec dots = count >= LANES && d % LANES == 0
                             ? dot_with_keys<Type, true>(query, key, j * key_step, key_step, d, count)
                             : dot_with_keys<Type, false>(query, key, j * key_step, key_step, d, count);
        Vec score = lane_numbers() < int(count) ? dots * float(x.scale) : splat(-INF);
        if (x.visible || x.slopes) for (Index i = 0, slot = start + j; i < min(count, LANES); i++, slot++) {
            const Index distance = *x.positions.at<Index>(b, own) - *x.positions.at<Index>(b, slot);
            if (x.slopes) score[i] -= *x.slopes.at(head + h) * distance;
            if (!x.visible.flag(b, slot, true)) score[i] = -INF;
        }
        store(scores[h] + j, score);
    }
    for (Index h = 0; h < heads; h++) {
        float* out = x.parts.at(b, head + h, part);
        Vec top = splat(-INF), total{};
        EACH_VECTOR(j, keys) top = ::max(top, load(scores[h] + j));
        const float best = largest(top);
        EACH_VECTOR(j, keys) {
            Vec weight = best == -INF ? Vec{} : exp(load(scores[h] + j) - best);
            store(scores[h] + j, weight), total += weight;
        }
        EACH_VECTOR(c, d) store(out + c, Vec{}, count);
        out[d] = best, out[d + 1] = sum(total);
    }
    EACH_VECTOR(j, keys) for (Index h = 0; h < heads; h++) {
        if (count > AHEAD) fetch_share(x.values, value, j + AHEAD, h, heads);
        else fetch_share(x.keys, key, j + AHEAD, h, heads);  // those of the next part
        float *out = x.parts.at(b, head + h, part), *weights = scores[h] + j;
        auto is_visible = [&](Index i) { return x.visible.flag(b, start + j + i, true); };
        Index c = 0, n = min(count, LANES), at = j * value_step;
        for (; c + 4 * LANES <= d; c += 4 * LANES)
            add_values<Type, 4>(out + c, weights, value, at + c, value_step, n, LANES, is_visible);
        for (; c < d; c += LANES)
            add_values<Type, 1>(out + c, weights, value, at + c, value_step, n, d - c, is_visible);
    }
}

OP(attend, Attend) {
    const Index kv_heads = x.keys.size[1], group = x.q.size[1] / kv_heads, parts = x.parts.size[2];
    const Index own = x.keys.size[2] - x.length + token, earliest = max(0, own + 1 - x.reach);
    with_type(x.keys.type, [&](auto type) {
        for (Index unit = first; unit < end; unit++) {
            const Index part = unit % parts, shared = unit / parts % kv_heads, b = unit / parts / kv_heads;
            const bool of_sinks = x.sinks && part == parts - 1;
            const Index start = of_sinks ? *x.first_sink.at<Index>(b) : earliest + part * KEYS;
            const Index keys = of_sinks ? min(x.sinks, earliest - start) : min(KEYS, own + 1 - start);
            const Tensor& q = of_sinks ? x.sink_q : x.q;
            for (Index h = shared * group, left = group; left > 0; h += QUERIES, left -= QUERIES)
                attend_part<decltype(type)>(x, q, b, h, min(left, QUERIES), shared, part, start, keys, own);
        }
    });
}

struct Merge {
    Tensor out, parts;
};

OP(merge, Merge) {
    const Index heads = x.out.size[1], d = x.out.size[2], parts = x.parts.size[2];
    for (Index unit = first; unit < end; unit++) {
        float *out = x.out.at(unit / heads, unit % heads), *all = x.parts.at(unit / heads, unit % heads);
        float best = -INF, total = 0;
        for (float* part = all; part < all + parts * (d + 2); part += d + 2) best = part[d] > best ? part[d] : best;
        EACH_VECTOR(c, d) store(out + c, Vec{}, count);
        for (float* part = all; part < all + parts * (d + 2); part += d + 2) {
            const Vec share = exp(splat(part[d] - best));
            total += share[0] * part[d + 1];
            EACH_VECTOR(c, d) store(out + c, load(out + c, count) + share * load(part + c, count), count);
        }
        EACH_VECTOR(c, d) store(out + c, load(out + c, count) / total, count);
    }
}

// The op's arguments follow, in `size` bytes. An op with no tasks is small and follows an op with one: the thread that
// did that goes straight on to it, while its inputs are still in that core's cache.
struct Instruction {
    void (*op)(const void* arguments, Index first, Index end, Index token);
    Index units, tasks, size;

    const Instruction* next() const { return (const Instruction*)((const char*)(this + 1) + size); }
};

INLINE void relax(Index spins) {
#ifdef __SSE__
    if (spins < 4096) return __builtin_ia32_pause();
#endif
    sched_yield();
}

struct Program {
    const Instruction* first;
    Index size, token;
};

}  // namespace

// The threads wake once for the whole list. Each takes what is left of an op, and between ops waits only for tasks that
// are under way.
ENTRY(run, Program) {
    const Instruction* end = (const Instruction*)((const char*)args.first + args.size);
    Index most = 1;
    for (auto at = args.first; at < end; at = at->next()) most = max(most, at->tasks);
    alignas(64) Index taken = 0;  // tasks are numbered through the whole list
    alignas(64) Index finished = 0;
    parallel_for(min(most, threads), threads, [&](Index) {
        Index before = 0;
        for (auto at = args.first; at < end; before += at->tasks, at = at->next()) {
            if (!at->tasks) continue;
            for (Index spins = 0; __atomic_load_n(&finished, __ATOMIC_ACQUIRE) < before; spins++) relax(spins);
            for (Index seen = __atomic_load_n(&taken, __ATOMIC_RELAXED); seen < before + at->tasks;) {
                if (!__atomic_compare_exchange_n(&taken, &seen, seen + 1, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
                    continue;
                const Index task = seen++ - before;
                at->op(at + 1, at->units * task / at->tasks, at->units * (task + 1) / at->tasks, args.token);
                for (auto small = at->next(); small < end && !small->tasks; small = small->next())
                    small->op(small + 1, 0, small->units, args.token);
                __atomic_fetch_add(&finished, 1, __ATOMIC_RELEASE);
            }
        }
    });
}
