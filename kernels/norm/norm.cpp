// RMSNorm with the residual add or the gate. Each group of a row is read once into a buffer that stays in the cache.
#include "native.h"

namespace {

struct Inputs {
    Tensor x, weight, gate;
    double eps;
    Index groups;
};

struct Forward : Inputs {
    Tensor residual, y, total;
};

struct Backward : Inputs {
    Tensor dy, dtotal, dx, dweight, dgate;
};

// Rows per task. The limit keeps a task's float32 sum for dweight short.
Index task_rows(const Inputs& in, Index threads) {
    return min(1024, ceil_div(in.x.size[0], task_count(in.x.size[0] * in.x.size[1], threads)));
}

INLINE float inverse_rms(Vec squares, Index size, double eps) { return 1 / __builtin_sqrt(sum(squares) / size + eps); }

}  // namespace

ENTRY(norm_forward, Forward) {
    Index rows = task_rows(args, threads), width = args.x.size[1], size = width / args.groups;
    parallel_for(ceil_div(args.x.size[0], rows), threads, [=, &args](Index task) {
        Buffer<Vec> v(ceil_div(size, LANES));
        const float* weight = args.weight.at();
        for (Index r = task * rows; r < min(args.x.size[0], (task + 1) * rows); r++) {
            Row x = args.x.row(r), residual = args.residual.row(r), gate = args.gate.row(r);
            Row y = args.y.row(r), total = args.total.row(r);
            for (Index first = 0, end = size; first < width; first = end, end += size) {
                Vec squares{};
                for (Index i = 0, c = first; c < end; i++, c += LANES) {
                    Vec value = x.load(c, end - c);
                    if (residual.data) {
                        total.store(c, value += residual.load(c, end - c), end - c);
                        if (total.type != F32) value = total.load(c, end - c);  // as rounded, which backward will see
                    }
                    if (gate.data) value *= silu(gate.load(c, end - c));
                    v[i] = value;
                    squares += value * value;
                }
                float scale = inverse_rms(squares, size, args.eps);
                for (Index i = 0, c = first; c < end; i++, c += LANES)
                    y.store(c, v[i] * scale * load(weight + c, end - c), end - c);
            }
        }
    });
}

ENTRY(norm_backward, Backward) {
    Index rows = task_rows(args, threads), width = args.x.size[1], size = width / args.groups;
    Index tasks = ceil_div(args.x.size[0], rows);
    Buffer<float> parts(tasks * width);
    parallel_for(tasks, threads, [=, &args, &parts](Index task) {
        Buffer<Vec> v(ceil_div(size, LANES)), s(ceil_div(size, LANES));
        const float* weight = args.weight.at();
        float* dweight = parts + task * width;
        __builtin_memset(dweight, 0, width * sizeof(float));
        for (Index r = task * rows; r < min(args.x.size[0], (task + 1) * rows); r++) {
            Row x = args.x.row(r), gate = args.gate.row(r), dy = args.dy.row(r), dtotal = args.dtotal.row(r);
            Row dx = args.dx.row(r), dgate = args.dgate.row(r);
            for (Index first = 0, end = size; first < width; first = end, end += size) {
                Vec squares{}, products{};
                for (Index i = 0, c = first; c < end; i++, c += LANES) {
                    Vec value = x.load(c, end - c);
                    if (gate.data) {
                        Vec z = gate.load(c, end - c);
                        value *= z * (s[i] = sigmoid(z));
                    }
                    v[i] = value;
                    squares += value * value;
                    products += value * dy.load(c, end - c) * load(weight + c, end - c);
                }
                float scale = inverse_rms(squares, size, args.eps), along = sum(products) * scale / size;
                for (Index i = 0, c = first; c < end; i++, c += LANES) {
                    Index count = end - c;
                    Vec upstream = dy.load(c, count), normal = v[i] * scale;
                    Vec dv = scale * (upstream * load(weight + c, count) - normal * along);
                    store(dweight + c, load(dweight + c, count) + upstream * normal, count);
                    if (gate.data) {
                        Vec z = gate.load(c, count);
                        dgate.store(c, dv * x.load(c, count) * silu_slope(z, s[i]), count);
                        dv *= z * s[i];
                    }
                    dx.store(c, dtotal.data ? dv + dtotal.load(c, count) : dv, count);
                }
            }
        }
    });
    add_parts(args.dweight.at(), parts, tasks, width);
}
