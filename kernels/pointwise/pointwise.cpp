// Elementwise chains that read each input once and write each result once.
#include "native.h"

namespace {

// All are (rows, width). y is computed if it is given, and dx and dgate if dy is.
struct Gate {
    Tensor x, gate, y, dy, dx, dgate;
};

// x and y are (batch, length, heads, width), and cos and sin (batch, length, n).
struct Rotation {
    Tensor x, cos, sin, y;
};

// Calls visit(row) for each of `rows` rows of `width` numbers, in runs that the threads share.
template <class Visit>
void for_rows(Index rows, Index width, Index threads, const Visit& visit) {
    const Index run = ceil_div(rows, task_count(rows * width, threads));
    parallel_for(ceil_div(rows, run), threads, [&](Index task) {
        for (Index row = task * run; row < min(rows, (task + 1) * run); row++) visit(row);
    });
}

}  // namespace

ENTRY(gate, Gate) {
    const Index width = args.x.size[1];
    for_rows(args.x.size[0], width, threads, [&, width](Index r) {
        const Row x = args.x.row(r), gate = args.gate.row(r), y = args.y.row(r);
        const Row dy = args.dy.row(r), dx = args.dx.row(r), dgate = args.dgate.row(r);
        for (Index c = 0; c < width; c += LANES) {
            const Index count = width - c;
            const Vec value = x.load(c, count), z = gate.load(c, count), s = sigmoid(z);
            if (y.data) y.store(c, value * (z * s), count);
            if (!dy.data) continue;
            const Vec upstream = dy.load(c, count);
            dx.store(c, upstream * (z * s), count);
            dgate.store(c, upstream * value * silu_slope(z, s), count);
        }
    });
}

ENTRY(rotate, Rotation) {
    const Index length = args.x.size[1], heads = args.x.size[2], width = args.x.size[3], n = args.cos.size[2];
    for_rows(args.x.size[0] * length, heads * width, threads, [&, n, width](Index token) {
        const Index b = token / length, t = token % length;
        const float *cosines = args.cos.at(b, t), *sines = args.sin.at(b, t);
        for (Index h = 0; h < heads; h++) {
            const Row x = args.x.row(b, t, h), y = args.y.row(b, t, h);
            for (Index c = 0; c < n; c += LANES) {
                const Vec cos = load(cosines + c, n - c), sin = load(sines + c, n - c);
                const Vec first = x.load(c, n - c), second = x.load(n + c, n - c);
                y.store(c, first * cos - second * sin, n - c);
                y.store(n + c, second * cos + first * sin, n - c);
            }
            for (Index c = 2 * n; c < width; c += LANES) y.store(c, x.load(c, width - c), width - c);
        }
    });
}
