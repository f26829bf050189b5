// The causal convolution, with a channel in each lane.
//
// A row becomes a list of entries: the initial state's columns, then the real tokens, with width - 1 zeros put in at
// each reset. Over that list the convolution has no special cases, and the final state is the list's end.
#include "native.h"

namespace {

constexpr Index CHUNK = 8;    // entries per visit to a vector of channels
constexpr Index TILE = 1024;  // the most channels per task
constexpr Index ZERO = -1;    // an entry that is no token

struct Inputs {
    Tensor x, weight, bias, initial, reset, mask;
    Index silu;
};

struct Forward : Inputs {
    Tensor y, state;
};

struct Backward : Inputs {
    Tensor dy, dstate, dx, dweight, dbias, dinitial;
};

Tiling plan_for(const Inputs& in, Index threads) {
    Index work = in.x.size[0] * in.x.size[1] * in.x.size[2];
    return Tiling(in.x.size[0], in.x.size[2], TILE, min(threads, task_count(work, threads)));
}

// One task's channels, and the entries of the row that it is working on. WIDTH is 0 unless it is known when compiling.
template <Index WIDTH>
struct Walk {
    const Inputs& in;
    Index taps, slice, first, end, vectors, b, entries;
    Buffer<Vec> weights, windows;  // (vectors, width); a window's last place is for the entry at hand
    Buffer<Index> tokens;          // of each entry; the first width - 1 stand for the initial state

    INLINE Index width() const { return WIDTH ? WIDTH : taps; }

    Walk(const Inputs& in, const Tiling& plan, Index task)
        : in(in), taps(in.weight.size[1]), slice(task / plan.tiles()), first(task % plan.tiles() * plan.width),
          end(min(first + plan.width, plan.channels)), vectors(ceil_div(end - first, LANES)), weights(vectors * taps),
          windows(vectors * taps), tokens((in.x.size[1] + 1) * (in.reset ? taps : 1) + taps) {
        read(weights, in.weight.at(), taps);
    }

    // From and to a (channels, columns) matrix; null reads as zeros.
    void read(Vec* to, const float* from, Index columns) const {
        clear(to, vectors * taps);
        for (Index c = first; from && c < end; c += LANES, to += taps)
            load_transposed(to, from + c * columns, end - c, columns);
    }
    void write(float* to, const Vec* from, Index columns) const {
        for (Index c = first; c < end; c += LANES, from += taps)
            store_transposed(to + c * columns, from, end - c, columns);
    }

    // Lists row b's entries and zeroes `out` on its padding.
    void open_row(Index row, const Tensor& out) {
        b = row, entries = 0;
        read(windows, in.initial ? in.initial.at(b) : nullptr, taps - 1);
        for (Index k = 1; k < taps; k++) tokens[entries++] = ZERO;
        for (Index t = 0; t < in.x.size[1]; t++) {
            for (Index k = 1; k < taps && in.reset.flag(b, t, false); k++) tokens[entries++] = ZERO;
            if (in.mask.flag(b, t, true))
                tokens[entries++] = t;
            else
                for (Index c = first; c < end; c += LANES) out.row(b, t).store(c, Vec{}, end - c);
        }
    }
};

// `width` vectors that live in registers if WIDTH is known, and else stay where they are.
template <Index WIDTH>
struct Held {
    Vec copy[WIDTH ? WIDTH : 1], *home;
    INLINE Held(Vec* home) : home(home) { UNROLL for (Index k = 0; k < WIDTH; k++) copy[k] = home[k]; }
    INLINE void put_back() { UNROLL for (Index k = 0; k < WIDTH; k++) home[k] = copy[k]; }
    INLINE Vec& operator[](Index k) { return WIDTH ? copy[k] : home[k]; }
};

#define EACH_TAP(from) _Pragma("GCC unroll 4") for (Index k = from; k < width; k++)

template <Index WIDTH>
void forward_task(const Forward& args, const Tiling& plan, Index task) {
    Walk<WIDTH> walk(args, plan, task);
    const Index width = walk.width(), x_stride = args.x.stride[1], y_stride = args.y.stride[1];
    for (Index b = walk.slice * plan.rows; b < min(plan.batch, (walk.slice + 1) * plan.rows); b++) {
        walk.open_row(b, args.y);
        Row x = args.x.row(b), y = args.y.row(b);
        for (Index start = width - 1; start < walk.entries; start += CHUNK)
            for (Index v = 0, c = walk.first; c < walk.end; v++, c += LANES) {
                Index count = walk.end - c;
                Held<WIDTH> weight(walk.weights + v * width), window(walk.windows + v * width);
                Vec bias = args.bias ? load(args.bias.at(c), count) : Vec{};
                for (Index j = start, stop = min(start + CHUNK, walk.entries); j < stop; j++) {
                    Index t = walk.tokens[j];
                    x.prefetch((t + CHUNK) * x_stride + c), y.prefetch((t + CHUNK) * y_stride + c);
                    window[width - 1] = t == ZERO ? Vec{} : x.load(t * x_stride + c, count);
                    Vec p = bias;
                    EACH_TAP(0) p += weight[k] * window[k];
                    EACH_TAP(1) window[k - 1] = window[k];
                    if (t != ZERO) y.store(t * y_stride + c, args.silu ? silu(p) : p, count);
                }
                window.put_back();
            }
        walk.write(args.state.at(b), walk.windows, width - 1);
    }
}

// Also runs forward in time. Beside the window goes its gradient, and an entry's is complete when it leaves.
template <Index WIDTH>
void backward_task(const Backward& args, const Tiling& plan, float* dweight_parts, float* dbias_parts, Index task) {
    Walk<WIDTH> walk(args, plan, task);
    const Index width = walk.width(), size = walk.vectors * width;
    const Index x_stride = args.x.stride[1], dy_stride = args.dy.stride[1], dx_stride = args.dx.stride[1];
    Buffer<Vec> dweights(size), dbias(walk.vectors), dwindows(size), dinitial(size), dstate(size);
    clear(dweights, size), clear(dbias, walk.vectors);
    for (Index b = walk.slice * plan.rows; b < min(plan.batch, (walk.slice + 1) * plan.rows); b++) {
        walk.open_row(b, args.dx);
        clear(dwindows, size);
        Row x = args.x.row(b), dy = args.dy.row(b), dx = args.dx.row(b);
        auto leave = [&](Index entry, Index v, Index c, Index count, Vec gradient) __attribute__((always_inline)) {
            Index t = walk.tokens[entry];
            if (t != ZERO) dx.store(t * dx_stride + c, gradient, count);
            else if (entry < width - 1) dinitial[v * width + entry] = gradient;
        };
        for (Index start = width - 1; start < walk.entries; start += CHUNK)
            for (Index v = 0, c = walk.first; c < walk.end; v++, c += LANES) {
                Index count = walk.end - c;
                Held<WIDTH> weight(walk.weights + v * width), window(walk.windows + v * width);
                Held<WIDTH> dweight(dweights + v * width), dwindow(dwindows + v * width);
                Vec bias = args.bias ? load(args.bias.at(c), count) : Vec{}, total{};
                for (Index j = start, stop = min(start + CHUNK, walk.entries); j < stop; j++) {
                    Index t = walk.tokens[j];
                    window[width - 1] = t == ZERO ? Vec{} : x.load(t * x_stride + c, count);
                    dwindow[width - 1] = Vec{};
                    if (t != ZERO) {
                        Vec dp = dy.load(t * dy_stride + c, count), p = bias;
                        EACH_TAP(0) p += weight[k] * window[k];
                        if (args.silu) dp *= silu_slope(p, sigmoid(p));
                        total += dp;
                        EACH_TAP(0) dweight[k] += dp * window[k], dwindow[k] += dp * weight[k];
                    }
                    leave(j - (width - 1), v, c, count, dwindow[0]);
                    EACH_TAP(1) window[k - 1] = window[k], dwindow[k - 1] = dwindow[k];
                }
                dbias[v] += total;
                window.put_back(), dweight.put_back(), dwindow.put_back();
            }
        walk.read(dstate, args.dstate.at(b), width - 1);
        for (Index v = 0, c = walk.first; c < walk.end; v++, c += LANES)
            for (Index k = 0, at = v * width; k < width - 1; k++, at++)
                leave(walk.entries - (width - 1) + k, v, c, walk.end - c, dwindows[at] + dstate[at]);
        if (args.dinitial) walk.write(args.dinitial.at(b), dinitial, width - 1);
    }
    walk.write(dweight_parts + walk.slice * plan.channels * width, dweights, width);
    for (Index v = 0, c = walk.first; c < walk.end; v++, c += LANES)
        store(dbias_parts + walk.slice * plan.channels + c, dbias[v], walk.end - c);
}

}  // namespace

ENTRY(conv_forward, Forward) {
    Tiling plan = plan_for(args, threads);
    auto run = args.weight.size[1] == 4 ? forward_task<4> : forward_task<0>;
    parallel_for(plan.slices() * plan.tiles(), threads, [&](Index task) { run(args, plan, task); });
}

ENTRY(conv_backward, Backward) {
    Tiling plan = plan_for(args, threads);
    Index width = args.weight.size[1];
    Buffer<float> dweight(plan.slices() * plan.channels * width), dbias(plan.slices() * plan.channels);
    auto run = width == 4 ? backward_task<4> : backward_task<0>;
    parallel_for(plan.slices() * plan.tiles(), threads, [&](Index task) { run(args, plan, dweight, dbias, task); });
    add_parts(args.dweight.at(), dweight, plan.slices(), plan.channels * width);
    if (args.dbias) add_parts(args.dbias.at(), dbias, plan.slices(), plan.channels);
}
