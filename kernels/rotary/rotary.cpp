// Bias and rotation of B and C. A task takes some heads of one row along the whole length.
//
// A phase is a 32-bit fraction of a turn. It wraps by itself, adds up without rounding at any length, and can be walked
// back exactly. It is held once for each channel of its pair, so that it lines up with B and C.
#include "native.h"

namespace {

constexpr float TURN = 6.283185307179586f;

struct Inputs {
    Tensor B, C, B_bias, C_bias, rate, step, initial, reset;
    Index slices;  // tasks per row
};

struct Forward : Inputs {
    Tensor k, q, phase;
};

// dB, dC and drate are zeros with a leading axis for the slices, and the biases' gradients with one for the rows.
struct Backward : Inputs {
    Tensor dk, dq, dphase, dB, dC, dB_bias, dC_bias, drate, dstep, dinitial;
};

INLINE Bits from_radians(Vec angle) {
    Vec turns = angle * (1 / TURN), whole = (turns + 0x1.8p23f) - 0x1.8p23f;
    return (Bits)__builtin_convertvector((turns - whole) * 0x1p31f, Ints) << 1;
}

INLINE Vec to_radians(Bits phase) { return __builtin_convertvector((Ints)phase, Vec) * (TURN * 0x1p-32f); }

// Each pair (u, v) becomes (−v, u).
INLINE Vec quarter_turn(Vec x) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));
    return (Vec)(((Pairs)x >> 32 ^ 0x80000000) | (Pairs)x << 32);
}

struct Rotation {
    Vec cos, sin;

    // Taylor's series within a quarter turn of 0 or of π, where they are good to 6e-8.
    INLINE explicit Rotation(Bits phase) {
        Bits far = (phase + 0x40000000) & 0x80000000;
        Vec x = to_radians(phase ^ far), s = x * x, even = splat(1 / 479001600.f), odd = splat(-1 / 39916800.f);
        even = 1 + s * (-0.5f + s * (1 / 24.f + s * (-1 / 720.f + s * (1 / 40320.f + s * (-1 / 3628800.f + s * even)))));
        odd = 1 + s * (-1 / 6.f + s * (1 / 120.f + s * (-1 / 5040.f + s * (1 / 362880.f + s * odd))));
        cos = (Vec)((Bits)even ^ far), sin = (Vec)((Bits)(x * odd) ^ far);
    }
    INLINE Vec apply(Vec x) const { return cos * x + sin * quarter_turn(x); }
    INLINE Vec undo(Vec x) const { return cos * x - sin * quarter_turn(x); }
};

struct Task {
    const Inputs& in;
    const Index number, batch = number / in.slices, slice = number % in.slices;
    const Index length = in.step.size[1], heads = in.step.size[2], per_group = heads / in.B.size[2];
    const Index first = slice * heads / in.slices, stop = (slice + 1) * heads / in.slices;
    const Index n = in.B.size[3], angles = in.rate.size[2], vectors = ceil_div(2 * angles, LANES);
    Buffer<Vec> rate{vectors + 1};
    Buffer<Bits> phases{heads * vectors};

    Task(const Inputs& in, Index number) : in(in), number(number) {
        for (Index h = first; h < stop; h++) {
            spread(rate, in.initial.row(batch, h));
            for (Index v = 0; v < vectors; v++) phases[h * vectors + v] = from_radians(rate[v]);
        }
    }

    // Gives each angle to both channels of its pair. `to` has a vector to spare.
    INLINE void spread(Vec* to, Row from) const {
        for (Index i = 0; i < angles; i += LANES) {
            Vec x = from.load(i, angles - i);
            *to++ = zip<0>(x, x), *to++ = zip<1>(x, x);
        }
    }

    INLINE Bits increment(Index t, Index h, Index v) const { return from_radians(rate[v] * *in.step.at(batch, t, h)); }

    INLINE void advance(Index t) {
        spread(rate, in.rate.row(batch, t));
        bool fresh = in.reset.flag(batch, t, false);
        for (Index h = first; h < stop; h++)
            for (Index v = 0, i = h * vectors; v < vectors; v++, i++)
                phases[i] = (fresh ? Bits{} : phases[i]) + increment(t, h, v);
    }

    // Each angle's value is the sum of its two channels' times `share`.
    void fold(float* to, const Vec* from, float share) const {
        const float* channels = (const float*)from;
        for (Index i = 0; i < angles; i++) to[i] = share * (channels[2 * i] + channels[2 * i + 1]);
    }

    // An integer cannot be NaN, so beside each phase goes a number that is 0 while all its angles are finite.
    void forward(const Forward& out) {
        Buffer<Vec> taints(heads * vectors);
        for (Index h = first; h < stop; h++) {
            spread(rate, in.initial.row(batch, h));
            for (Index v = 0; v < vectors; v++) taints[h * vectors + v] = 0 * rate[v];
        }
        for (Index t = 0; t < length; t++) {
            advance(t);
            if (in.reset.flag(batch, t, false)) clear(taints, heads * vectors);
            for (Index h = first; h < stop; h++) {
                const float step = *in.step.at(batch, t, h);
                const Row B = in.B.row(batch, t, h / per_group), C = in.C.row(batch, t, h / per_group);
                const Row k = out.k.row(batch, t, h), q = out.q.row(batch, t, h);
                for (Index v = 0, c = 0; c < n; v++, c += LANES) {
                    Vec key = B.load(c, n - c) + load(in.B_bias.at(h, c), n - c);
                    Vec query = C.load(c, n - c) + load(in.C_bias.at(h, c), n - c);
                    if (v < vectors) {
                        Rotation rotation(phases[h * vectors + v]);
                        rotation.cos += taints[h * vectors + v] += 0 * step * rate[v];
                        key = rotation.apply(key), query = rotation.apply(query);
                    }
                    k.store(c, key, n - c), q.store(c, query, n - c);
                }
            }
        }
        for (Index h = first; h < stop; h++) {
            for (Index v = 0; v < vectors; v++) rate[v] = to_radians(phases[h * vectors + v]) + taints[h * vectors + v];
            fold(out.phase.at(batch, h), rate, 0.5f);
        }
    }

    void backward(const Backward& out) {
        const Index size = heads * vectors;
        Index resets = 0;
        for (Index t = 0; t < length; t++) resets += in.reset.flag(batch, t, false);
        Buffer<Bits> dropped(resets * size);  // the phases before each reset, which walking back cannot find
        Buffer<Vec> G(size + 1), drate(vectors);
        resets = 0;
        for (Index t = 0; t < length; t++) {
            if (in.reset.flag(batch, t, false)) __builtin_memcpy(dropped + resets++ * size, phases, size * sizeof(Bits));
            advance(t);
        }
        for (Index h = first; h < stop; h++) {
            spread(G + h * vectors, out.dphase.row(batch, h));
            for (Index v = 0; v < vectors; v++) G[h * vectors + v] *= 0.5f;
        }
        for (Index t = length - 1; t >= 0; t--) {
            spread(rate, in.rate.row(batch, t));
            clear(drate, vectors);
            for (Index h = first; h < stop; h++) retreat(out, t, h, G + h * vectors, drate);
            fold(out.drate.at(slice, batch, t), drate, 1);
            if (in.reset.flag(batch, t, false)) {
                __builtin_memcpy(phases, dropped + --resets * size, size * sizeof(Bits));
                clear(G, size);
            }
        }
        for (Index h = first; h < stop; h++) fold(out.dinitial.at(batch, h), G + h * vectors, 1);
    }

    // One head's step. G is the gradient of its phases, by channel.
    INLINE void retreat(const Backward& out, Index t, Index h, Vec* G, Vec* drate) {
        const Index group = h / per_group;
        const float step = *in.step.at(batch, t, h);
        const Row dk = out.dk.row(batch, t, h), dq = out.dq.row(batch, t, h);
        Vec dstep{};
        for (Index v = 0, c = 0; c < n; v++, c += LANES) {
            const Index count = n - c;
            Vec dkey = dk.load(c, count), dquery = dq.load(c, count);
            if (v < vectors) {
                Rotation rotation(phases[h * vectors + v]);
                dkey = rotation.undo(dkey), dquery = rotation.undo(dquery);
                Vec key = in.B.row(batch, t, group).load(c, count) + load(in.B_bias.at(h, c), count);
                Vec query = in.C.row(batch, t, group).load(c, count) + load(in.C_bias.at(h, c), count);
                G[v] += dkey * quarter_turn(key) + dquery * quarter_turn(query);
                dstep += G[v] * rate[v], drate[v] += G[v] * step;
                phases[h * vectors + v] -= increment(t, h, v);
            }
            auto add = [=](float* to, Vec x) { store(to + c, load(to + c, count) + x, count); };
            add(out.dB.at(slice, batch, t, group), dkey), add(out.dB_bias.at(batch, h), dkey);
            add(out.dC.at(slice, batch, t, group), dquery), add(out.dC_bias.at(batch, h), dquery);
        }
        *out.dstep.at(batch, t, h) = sum(dstep);
    }
};

}  // namespace

ENTRY(rotary_forward, Forward) {
    Index work = args.k.size[0] * args.k.stride[0];
    parallel_for(args.k.size[0] * args.slices, work >> 15 ? threads : 1, [&](Index i) { Task(args, i).forward(args); });
}

ENTRY(rotary_backward, Backward) {
    parallel_for(args.step.size[0] * args.slices, threads, [&](Index i) { Task(args, i).backward(args); });
}
