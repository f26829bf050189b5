// One token through every layer of a Mamba. See models/mamba.py for the equations.
#include "matmul.h"

namespace {

struct Layer {
    float *norm, *in_proj, *in_bias, *conv, *conv_bias, *x_proj, *dt_proj, *dt_bias, *A_log, *D, *out_proj, *out_bias;
    float *conv_state, *ssm_state;
};

struct Step {
    Tensor stream, conv, ssm;  // the new states are (layers, batch, inner, taps - 1 or n)
    const Layer* layers;
    Index rank;
    double eps, ratio;
};

struct Decoder {
    const Step& step;
    const Index threads, batch, width, inner, n, taps, rank, selected;
    Buffer<float> hidden, xz, x, selection, delta, y;  // each has a row per sequence

    Decoder(const Step& step, Index threads)
        : step(step), threads(threads), batch(step.stream.size[0]), width(step.stream.size[1]),
          inner(step.ssm.size[2]), n(step.ssm.size[3]), taps(step.conv.size[3] + 1), rank(step.rank),
          selected(rank + 2 * n), hidden(batch * width), xz(batch * 2 * inner), x(batch * inner),
          selection(batch * selected), delta(batch * inner), y(batch * inner) {}

    void project(float* out, Index outputs, Matrix in, Index inputs, float* weight, const float* bias) const {
        multiply({in, {weight, 1, inputs}, {out, outputs, 1}, bias, batch, outputs, inputs, false}, threads);
    }

    // Calls each(row, channel, count, scratch) for every vector of channels.
    template <class Each>
    void for_vectors(Index scratch_size, Each each) const {
        Index tasks = min(threads, task_count(batch * inner * scratch_size, threads));
        Index tile = round_up(ceil_div(inner, tasks), LANES);
        parallel_for(ceil_div(inner, tile), threads, [&](Index task) {
            Buffer<Vec> scratch(scratch_size);
            for (Index b = 0; b < batch; b++)
                for (Index c = task * tile; c < min(inner, (task + 1) * tile); c += LANES)
                    each(b, c, inner - c, scratch);
        });
    }

    void normalise(const Layer& layer) {
        for (Index b = 0; b < batch; b++) {
            const float* row = step.stream.at(b);
            Vec squares{};
            for (Index c = 0; c < width; c += LANES) squares += load(row + c, width - c) * load(row + c, width - c);
            float scale = 1 / __builtin_sqrt(sum(squares) / width + step.eps);
            for (Index c = 0, count = width; c < width; c += LANES, count -= LANES)
                store(hidden + b * width + c, load(row + c, count) * scale * load(layer.norm + c, count), count);
        }
    }

    void convolve(const Layer& layer, float* state) {
        for_vectors(2 * taps, [&](Index b, Index c, Index count, Vec* window) {
            Vec *weight = window + taps, p = layer.conv_bias ? load(layer.conv_bias + c, count) : Vec{};
            Index at = b * inner + c;
            load_transposed(weight, layer.conv + c * taps, count, taps);
            load_transposed(window, layer.conv_state + at * (taps - 1), count, taps - 1);
            window[taps - 1] = load(xz + b * 2 * inner + c, count);
            for (Index k = 0; k < taps; k++) p += weight[k] * window[k];
            store(x + at, silu(p), count);
            store_transposed(state + at * (taps - 1), window + 1, count, taps - 1);
        });
    }

    void scan(const Layer& layer, float* state) {
        for_vectors(2 * n, [&](Index b, Index c, Index count, Vec* h) {
            const float *B = selection + b * selected + rank, *C = B + n;
            Index at = b * inner + c;
            Vec *A_log = h + n, u = load(x + at, count), size = float(step.ratio) * softplus(load(delta + at, count));
            Vec out = load(layer.D + c, count) * u;
            load_transposed(A_log, layer.A_log + c * n, count, n);
            load_transposed(h, layer.ssm_state + at * n, count, n);
            for (Index j = 0; j < n; j++) {
                h[j] = exp(-size * exp(A_log[j])) * h[j] + size * u * B[j];
                out += h[j] * C[j];
            }
            store_transposed(state + at * n, h, count, n);
            store(y + at, out * silu(load(xz + (2 * b + 1) * inner + c, count)), count);
        });
    }

    void run(const Layer& layer, float* conv_state, float* ssm_state) {
        normalise(layer);
        project(xz, 2 * inner, {hidden, width, 1}, width, layer.in_proj, layer.in_bias);
        convolve(layer, conv_state);
        project(selection, selected, {x, inner, 1}, inner, layer.x_proj, nullptr);
        project(delta, inner, {selection, selected, 1}, rank, layer.dt_proj, layer.dt_bias);
        scan(layer, ssm_state);
        project(hidden, width, {y, inner, 1}, inner, layer.out_proj, layer.out_bias);
        float* stream = step.stream.at();
        for (Index i = 0, count = batch * width; count > 0; i += LANES, count -= LANES)
            store(stream + i, load(stream + i, count) + load(hidden + i, count), count);
    }
};

}  // namespace

ENTRY(mamba_step, Step) {
    Decoder decoder(args, threads);
    for (Index i = 0; i < args.ssm.size[0]; i++) decoder.run(args.layers[i], args.conv.at(i), args.ssm.at(i));
}
