// Mamba's block, out of the other kernels. Backward computes the norm, the convolution and Δ again.
// Those kernels read a place before they write to it, so results share their inputs' memory and stay in the cache.
#include "matmul.h"

namespace conv {
#include "../conv/conv.cpp"
}
namespace norm {
#include "../norm/norm.cpp"
}
namespace scan {
#include "../scan/scan.cpp"
}

namespace {

enum Weight { GAIN, IN, TAPS, TAP_BIAS, NARROW, STEP, STEP_BIAS, A_LOG, SKIP, OUT, WEIGHTS };

// All but the flags are contiguous float32. `room` is (threads, rows × length, floats per token).
struct Inputs {
    Tensor x, weights[WEIGHTS], conv, ssm, reset, mask;
    double eps, ratio;
    Index narrow, tasks, rows;  // `narrow` is as in Product
    Tensor room;
};

struct Saved {
    Tensor xz, narrow, gated, checkpoints;
};

struct Forward : Inputs {
    Tensor residual, y, total, next_conv, next_ssm;
    Saved saved;
};

// x is the forward pass's total.
struct Backward : Inputs {
    Tensor dy, dtotal, dnext_conv, dnext_ssm;
    Saved saved;
    Tensor dx, dweights[WEIGHTS], dconv, dssm;
};

Index count_of(const Tensor& x) { return x ? x.size[0] * x.size[1] * x.size[2] : 0; }

Tensor placed(Tensor x, float* data) { return x.data = x ? (char*)data : nullptr, x; }

// Of (rows, length, channels).
Tensor channels(Tensor x, Index first, Index count) { return x.data += first * sizeof(float), x.size[2] = count, x; }

Tensor one_group(Tensor x) { return x.size[3] = x.size[2], x.size[2] = 1, x.stride[3] = 1, x; }

Tensor flat(Tensor x) { return {x.data, F32, {x.size[0] * x.size[1], x.size[2], 1, 1, 1}, {x.size[2], 1}}; }

void add(float* to, const float* from, Index count) {
    for (Index i = 0; i < count; i += LANES) store(to + i, load(to + i, count - i) + load(from + i, count - i), count - i);
}

// A = -exp(A_log), bounded as by `bounded_rates`.
struct Rates : Buffer<float> {
    explicit Rates(const Tensor& A_log) : Buffer(count_of(A_log)) {
        for (Index i = 0, count = count_of(A_log); i < count; i += LANES)
            store(data + i, -::min(splat(__FLT_MAX__ / (1 << 28)), exp(load(A_log.at() + i, count - i))), count - i);
    }
};

// Some rows of the batch.
struct Piece {
    const Inputs& in;
    const Tensor* weights;
    Tensor A;
    Index first, rows, threads, length, inner, rank, n;
    float* free;

    Piece(const Inputs& in, float* rates, Index room, Index first, Index rows, Index threads)
        : in(in), weights(in.weights), A(placed(weights[A_LOG], rates)), first(first), rows(rows), threads(threads),
          length(in.x.size[1]), inner(A.size[0]), rank(weights[STEP].size[1]), n(A.size[1]), free(in.room.at(room)) {}

    Tensor own(Tensor x) const {
        if (x) x.data += first * x.stride[0] * (x.type == BOOL ? 1 : sizeof(float)), x.size[0] = rows;
        return x;
    }
    Tensor buffer(Index width) {
        Tensor x{(char*)free, F32, {rows, length, width, 1, 1}, {length * width, width, 1}};
        return free += rows * length * width, x;
    }
    Tensor kept(const Tensor& x, Index width) { return x ? own(x) : buffer(width); }

    Matrix tokens(const Tensor& x) const { return {x.at(), x.size[2] < x.stride[1] ? x.stride[1] : x.size[2], 1}; }

    void multiply(Product product) const { product.narrow = in.narrow, ::multiply(product, threads); }

    // y = x·wᵀ
    void project(const Tensor& y, const Tensor& x, Weight w) const {
        Matrix transposed{weights[w].at(), 1, x.size[2]};
        multiply({tokens(x), transposed, tokens(y), nullptr, rows * length, y.size[2], x.size[2], false});
    }
    // Its gradients. With `accumulate`, dx is added to.
    void unproject(const Tensor& dy, const Tensor& x, Weight w, const Tensor& dx, float* dw, bool accumulate) const {
        Index outputs = dy.size[2], inputs = x.size[2];
        Matrix weight{weights[w].at(), inputs, 1}, transposed{dy.at(), 1, tokens(dy).down};
        multiply({tokens(dy), weight, tokens(dx), nullptr, rows * length, inputs, outputs, accumulate});
        multiply({transposed, tokens(x), {dw, inputs, 1}, nullptr, outputs, inputs, rows * length, false});
    }

    norm::Inputs norm_inputs() const { return {flat(own(in.x)), weights[GAIN], {}, in.eps, 1}; }
    conv::Inputs conv_inputs(const Tensor& xz) const {
        Tensor taps = weights[TAPS];
        taps.size[1] = taps.size[2];
        return {channels(xz, 0, inner), taps, weights[TAP_BIAS], own(in.conv), own(in.reset), own(in.mask), true};
    }
    scan::Inputs scan_inputs(const Tensor& xz, const Tensor& u, const Tensor& narrow, const Tensor& delta) const {
        Tensor B = one_group(channels(narrow, rank, n)), C = one_group(channels(narrow, rank + n, n));
        return {u, delta, A, B, C, weights[SKIP], channels(xz, inner, inner), weights[STEP_BIAS], own(in.ssm),
                own(in.reset), own(in.mask), true, in.ratio};
    }
};

void forward(const Forward& args, Piece p) {
    Tensor u = p.buffer(p.inner), xz = p.kept(args.saved.xz, 2 * p.inner), gated = p.kept(args.saved.gated, p.inner);
    Tensor narrow = p.kept(args.saved.narrow, p.rank + 2 * p.n), delta = gated;
    Tensor normed = p.buffer(args.x.size[2]);
    norm::run_norm_forward({p.norm_inputs(), flat(p.own(args.residual)), flat(normed), flat(p.own(args.total))}, p.threads);
    p.project(xz, normed, IN);
    conv::run_conv_forward({p.conv_inputs(xz), u, p.own(args.next_conv)}, p.threads);
    p.project(narrow, u, NARROW);
    p.project(delta, channels(narrow, 0, p.rank), STEP);
    scan::run_scan_forward(
        {p.scan_inputs(xz, u, narrow, delta), gated, p.own(args.next_ssm), p.own(args.saved.checkpoints)}, p.threads);
    p.project(p.own(args.y), gated, OUT);
}

void backward(const Backward& args, Piece p, float* const* dweights) {
    Index inner = p.inner, rank = p.rank, n = p.n;
    Tensor xz = p.own(args.saved.xz), narrow = p.own(args.saved.narrow), low_rank = channels(narrow, 0, rank);
    Tensor u = p.buffer(inner), delta = p.buffer(inner), dxz = p.buffer(2 * inner), normed = p.buffer(args.x.size[2]);
    Tensor dB = p.buffer(n), dC = p.buffer(n), dnarrow = p.buffer(rank + 2 * n);
    Tensor dx = channels(dxz, 0, inner), dz = channels(dxz, inner, inner), du = dx, dgated = dz, ddelta = delta;
    auto gradient = [&](Weight w) { return placed(args.dweights[w], dweights[w]); };

    Buffer<float> window(p.rows * args.dnext_conv.stride[0]);
    conv::run_conv_forward({p.conv_inputs(xz), u, placed(args.dnext_conv, window)}, p.threads);
    p.project(delta, low_rank, STEP);
    p.unproject(p.own(args.dy), p.own(args.saved.gated), OUT, dgated, dweights[OUT], false);
    scan::run_scan_backward({p.scan_inputs(xz, u, narrow, delta), p.own(args.saved.checkpoints), dgated,
                             p.own(args.dnext_ssm), du, ddelta, gradient(A_LOG), one_group(dB), one_group(dC),
                             gradient(SKIP), dz, gradient(STEP_BIAS), p.own(args.dssm)},
                            p.threads);
    for (Index i = 0; i < inner * n; i += LANES)
        store(dweights[A_LOG] + i, load(dweights[A_LOG] + i, inner * n - i) * load(p.A.at() + i, inner * n - i), inner * n - i);
    for (Index t = 0; t < p.rows * p.length; t++) {
        __builtin_memcpy(dnarrow.at(0, t, rank), dB.at(0, t), n * sizeof(float));
        __builtin_memcpy(dnarrow.at(0, t, rank + n), dC.at(0, t), n * sizeof(float));
    }
    p.unproject(ddelta, low_rank, STEP, channels(dnarrow, 0, rank), dweights[STEP], false);
    p.unproject(dnarrow, u, NARROW, du, dweights[NARROW], true);
    conv::run_conv_backward({p.conv_inputs(xz), du, p.own(args.dnext_conv), dx, gradient(TAPS),
                             gradient(TAP_BIAS), p.own(args.dconv)},
                            p.threads);
    norm::run_norm_forward({p.norm_inputs(), {}, flat(normed), {}}, p.threads);
    Tensor dnormed = p.own(args.dx);
    p.unproject(dxz, normed, IN, dnormed, dweights[IN], false);
    norm::run_norm_backward({p.norm_inputs(), flat(dnormed), flat(p.own(args.dtotal)), flat(dnormed), gradient(GAIN), {}},
                            p.threads);
}

// One of the rooms, for as long as a task runs.
struct Claim {
    bool* taken;
    Index index = 0;
    Claim(bool* taken, Index rooms) : taken(taken) {
        while (__atomic_test_and_set(taken + index, __ATOMIC_ACQUIRE)) index = (index + 1) % rooms;
    }
    ~Claim() { __atomic_clear(taken + index, __ATOMIC_RELEASE); }
};

// Gives each task its rows, the last tasks fewest so that the threads end together, and calls
// `each(piece, task, whether it is the task's first)`.
template <class Each>
void for_pieces(const Inputs& in, Index threads, Each each) {
    Rates rates(in.weights[A_LOG]);
    Index tasks = in.tasks, batch = in.x.size[0];
    auto border = [&](Index task) {
        Index left = tasks - task, spare = batch - tasks * in.rows;
        return batch - left * in.rows - (tasks > threads ? spare * left * left * left / (tasks * tasks * tasks) : spare * left / tasks);
    };
    Buffer<bool> taken(threads);
    __builtin_memset(taken, 0, threads);
    parallel_for(tasks, threads, [&](Index task) {
        Index start = border(task), stop = border(task + 1);
        Claim room(taken, in.room.size[0]);
        for (Index first = start; first < stop; first += in.rows)
            each({in, rates, room.index, first, min(in.rows, stop - first), tasks > 1 ? 1 : threads}, task, first == start);
    });
}

}  // namespace

ENTRY(mamba_forward, Forward) {
    for_pieces(args, threads, [&](Piece piece, Index, bool) { forward(args, piece); });
}

ENTRY(mamba_backward, Backward) {
    // Each task has a sum of the weights' gradients, and a place for one piece's. The first task's sum is the result.
    Index tasks = args.tasks, starts[WEIGHTS + 1] = {};
    for (int w = 0; w < WEIGHTS; w++) starts[w + 1] = starts[w] + round_up(count_of(args.dweights[w]), LANES);
    Buffer<float> copies(args.rows < args.x.size[0] ? (2 * tasks - 1) * starts[WEIGHTS] : 0);
    auto copy = [&](Index i, int w) { return i ? copies + (i - 1) * starts[WEIGHTS] + starts[w] : args.dweights[w].at(); };
    for_pieces(args, threads, [&](Piece piece, Index task, bool first) {
        float* dweights[WEIGHTS];
        for (int w = 0; w < WEIGHTS; w++) dweights[w] = copy(2 * task + !first, w);
        backward(args, piece, dweights);
        for (int w = 0; w < WEIGHTS && !first; w++) add(copy(2 * task, w), dweights[w], count_of(args.dweights[w]));
    });
    parallel_for(tasks > 1 ? threads : 0, threads, [&](Index part) {
        for (int w = 0; w < WEIGHTS; w++) {
            Index count = count_of(args.dweights[w]), start = count * part / threads, stop = count * (part + 1) / threads;
            for (Index task = 1; task < tasks; task++) add(copy(0, w) + start, copy(2 * task, w) + start, stop - start);
        }
    });
}
