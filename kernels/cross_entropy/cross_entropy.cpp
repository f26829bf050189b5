// Cross entropy. Forward reads a row once, with a running maximum and sum in each lane; backward is elementwise.
#include "native.h"

namespace {

constexpr int GROUP = 4;       // vectors per update of the running maximum
constexpr Index AHEAD = 2048;  // bytes between a load and its prefetch

struct Inputs {
    Tensor logits, target, lse;
    Index ignore_index;
    double smoothing, z_loss, scale, cap;
};

struct Forward : Inputs {
    Tensor loss;
};

struct Backward : Inputs {
    Tensor dloss, out;
};

// `lse` and `teacher_lse` are the rows' log-sum-exps. Without `dloss`, no gradient is written.
struct Divergence : Inputs {
    Tensor teacher, teacher_lse, dloss, loss;
};

// One row's logits, scaled and capped.
struct Logits {
    Row row;
    float scale, cap;

    Logits(const Inputs& in, Index r) : row(in.logits.row(r)), scale(in.scale / (in.cap ? in.cap : 1)), cap(in.cap) {}
    INLINE Vec load(Index at, Index count = LANES) const {
        __builtin_prefetch(row.data + at * (row.type == F32 ? 4 : 2) + AHEAD);
        Vec x = row.load(at, count) * scale;
        return cap ? cap * tanh(x) : x;
    }
};

template <class Each>
void for_rows(const Inputs& in, Index threads, Each each) {
    Index count = in.logits.size[0], rows = ceil_div(count, task_count(count * in.logits.size[1], threads));
    parallel_for(ceil_div(count, rows), threads, [&](Index task) {
        for (Index r = task * rows; r < min(count, (task + 1) * rows); r++) each(r, *in.target.at<Index>(r));
    });
}

}  // namespace

ENTRY(cross_entropy_forward, Forward) {
    for_rows(args, threads, [&](Index r, Index label) {
        if (label == args.ignore_index) return void(*args.loss.at(r) = *args.lse.at(r) = 0);
        const Index classes = args.logits.size[1];
        const Logits logits(args, r);
        Vec top = splat(-__FLT_MAX__), mass{}, total{};  // a finite start, so that logits of -inf give no NaN
        Index c = 0;
        for (; c + GROUP * LANES <= classes; c += GROUP * LANES) {
            Vec v[GROUP + 1];
            v[GROUP] = top;
            UNROLL for (int i = 0; i < GROUP; i++) v[i] = logits.load(c + i * LANES);
            top = max(top, max(max(v[0], v[1]), max(v[2], v[3])));
            total += (v[0] + v[1]) + (v[2] + v[3]);
            UNROLL for (int i = 0; i <= GROUP; i++) v[i] = (v[i] - top) * LOG2E;
            exp2(v);
            mass = mass * v[GROUP] + ((v[0] + v[1]) + (v[2] + v[3]));
        }
        for (; c < classes; c += LANES) {
            Vec v = logits.load(c, classes - c), before = top;
            total += v;
            v = lane_numbers() < int32_t(classes - c) ? v : splat(-INF);
            top = max(top, v);
            mass = mass * exp(before - top) + exp(v - top);
        }
        float peak = largest(top);
        double lse = peak + __builtin_log(sum(mass * exp(top - peak)));
        double loss = label < 0 || label >= classes ? __builtin_nan("") : lse;
        if (loss == loss) loss -= (1 - args.smoothing) * logits.load(label, 1)[0];
        if (args.smoothing) loss -= args.smoothing * sum(total) / classes;
        if (args.z_loss) loss += args.z_loss * lse * lse;
        *args.loss.at(r) = loss, *args.lse.at(r) = lse;
    });
}

ENTRY(cross_entropy_backward, Backward) {
    for_rows(args, threads, [&](Index r, Index label) {
        const Index classes = args.logits.size[1];
        const Row out = args.out.row(r);
        if (label == args.ignore_index) {
            for (Index c = 0; c < classes; c += LANES) out.store(c, Vec{}, classes - c);
            return;
        }
        const Logits logits(args, r);
        const float lse = *args.lse.at(r), upstream = *args.dloss.at(r) * args.scale;
        const float gain = 1 + 2 * args.z_loss * lse, even = args.smoothing / classes;
        const float inverse_cap = args.cap ? 1 / args.cap : 0;
        auto gradient = [=](Vec v, float wanted) __attribute__((always_inline)) {
            Vec dv = upstream * (gain * exp(v - lse) - wanted), squashed = v * inverse_cap;
            return inverse_cap ? dv * (1 - squashed * squashed) : dv;
        };
        bool valid = 0 <= label && label < classes;
        Vec chosen = valid ? logits.load(label, 1) : Vec{};  // before `out` overwrites it
        for (Index c = 0; c < classes; c += LANES)
            out.store(c, gradient(logits.load(c, classes - c), even), classes - c);
        if (valid) out.store(label, gradient(chosen, even + (1 - args.smoothing)), 1);
    });
}

// The KL divergence from the teacher's distribution p to the logits' q. The gradient, q - p, replaces the logits.
ENTRY(kl_divergence, Divergence) {
    for_rows(args, threads, [&](Index r, Index label) {
        const Index classes = args.logits.size[1];
        const Row own = args.logits.row(r), teacher = args.teacher.row(r);
        const bool kept = label != args.ignore_index;
        const float lse = *args.lse.at(r), teacher_lse = *args.teacher_lse.at(r);
        const float upstream = args.dloss ? *args.dloss.at(r) : 0;
        Vec total{};
        for (Index c = 0; c < classes; c += LANES) {
            const Vec log_q = own.load(c, classes - c) - lse, log_p = teacher.load(c, classes - c) - teacher_lse;
            const Vec p = lane_numbers() < int32_t(classes - c) ? exp(log_p) : Vec{};
            total += p * (log_p - log_q);
            if (args.dloss) own.store(c, kept ? upstream * (exp(log_q) - p) : Vec{}, classes - c);
        }
        *args.loss.at(r) = kept ? sum(total) : 0;
    });
}
