// The experts' matmuls. The rows that chose one expert are gathered into a buffer that stays in the cache, and are
// multiplied together. The order of every sum is fixed by the slots, so results do not depend on the threads.
#include "matmul.h"

namespace {

constexpr Index BATCH = 64 * ROWS;  // the most rows that are gathered at one time

// The slots of the tokens from `first` to `end`, sorted by expert. Slot j of token t has the number t * slots + j.
struct Groups {
    Buffer<Index> starts, numbers;  // expert e has numbers[starts[e]] up to numbers[starts[e + 1]]

    Groups(const Tensor& chosen, Index experts, Index first, Index end)
        : starts(experts + 2), numbers((end - first) * chosen.size[1]) {
        const Index *expert = chosen.at<Index>(), slots = chosen.size[1];
        auto each = [=](auto visit) {
            for (Index i = first * slots; i < end * slots; i++)
                if (0 <= expert[i] && expert[i] < experts) visit(expert[i], i);
        };
        __builtin_memset(starts, 0, (experts + 2) * sizeof(Index));
        each([&](Index e, Index) { starts[e + 2]++; });
        for (Index e = 2; e < experts + 2; e++) starts[e] += starts[e - 1];
        each([&](Index e, Index i) { numbers[starts[e + 1]++] = i; });
    }

    // Calls visit(numbers, count) on batches of about equal size.
    template <class Visit>
    void batches(Index expert, Visit visit) const {
        const Index end = starts[expert + 1], total = end - starts[expert];
        const Index size = total ? round_up(ceil_div(total, ceil_div(total, BATCH)), ROWS) : 1;
        for (Index at = starts[expert]; at < end; at += size) visit(numbers + at, min(size, end - at));
    }
};

// The row of (tokens, slots or 1, n) that belongs to a slot.
INLINE Row slot_row(const Tensor& x, Index number, Index slots) {
    return x.row(number / slots, x.size[1] == 1 ? 0 : number % slots);
}

// `width` columns, from `left` on, of the rows of these slots.
Matrix gather(float* to, const Tensor& x, const Index* numbers, Index count, Index slots, Index left, Index width) {
    for (Index i = 0; i < count; i++) {
        const Row row = slot_row(x, numbers[i], slots), ahead = slot_row(x, numbers[min(i + 4, count - 1)], slots);
        for (Index c = 0; c < width; c += LANES) {
            ahead.prefetch(left + c);
            store(to + i * width + c, row.load(left + c, width - c), width - c);
        }
    }
    return {to, width, 1};
}

// `width` outputs, from `left` on, of an expert's matrix, as (inputs, width). 16-bit weights are widened into `room`.
Matrix expert_matrix(const Tensor& weight, Index expert, Index left, Index width, float* room) {
    if (weight.type == F32) return {weight.at(expert, left), weight.stride[2], weight.stride[1]};
    const bool by_output = weight.stride[2] == 1;
    const Index inputs = weight.size[2], runs = by_output ? width : inputs, n = by_output ? inputs : width;
    for (Index i = 0; i < runs; i++) {
        const Row run = by_output ? weight.row(expert, left + i) : weight.row(expert, left, i);
        for (Index c = 0; c < n; c += LANES) store(room + i * n + c, run.load(c, n - c), n - c);
    }
    return by_output ? Matrix{room, 1, n} : Matrix{room, n, 1};
}

struct Forward {
    Tensor x, weight, chosen, y;
    Index narrow;  // as in Product
};

struct Outer {
    Tensor dy, x, chosen, dweight;
    Index narrow;
};

// Columns [left, left + width) of y for the tokens [first, end). Experts are visited in order, one after another.
void multiply_block(const Forward& args, Index first, Index end, Index left, Index width) {
    const Index experts = args.weight.size[0], inputs = args.weight.size[2], slots = args.chosen.size[1];
    const bool summed = args.y.size[1] < slots;
    for (Index t = first; t < end; t++)
        for (Index j = 0; j < args.y.size[1]; j++)
            if (Index e = *args.chosen.at<Index>(t, j); summed || e < 0 || e >= experts)
                __builtin_memset(args.y.at(t, j, left), 0, width * sizeof(float));

    const Groups groups(args.chosen, experts, first, end);
    Buffer<float> in(BATCH * inputs), out(BATCH * width), room(args.weight.type == F32 ? 0 : width * inputs);
    for (Index e = 0; e < experts; e++) {
        if (groups.starts[e] == groups.starts[e + 1]) continue;
        const Matrix weight = expert_matrix(args.weight, e, left, width, room);
        groups.batches(e, [&](const Index* numbers, Index count) {
            const Matrix rows = gather(in, args.x, numbers, count, slots, 0, inputs);
            const Product product{rows, weight, {out, width, 1}, nullptr, count, width, inputs, false, args.narrow != 0};
            multiply_packed(product, 0, count, 0, width);
            for (Index i = 0; i < count; i++) {
                float* y = (float*)slot_row(args.y, numbers[i], slots).data + left;
                const Row ahead = slot_row(args.y, numbers[min(i + 4, count - 1)], slots);
                for (Index c = 0; c < width; c += LANES) {
                    const Vec own = load(out + i * width + c, width - c);
                    ahead.prefetch(left + c);
                    store(y + c, summed ? own + load(y + c, width - c) : own, width - c);
                }
            }
        });
    }
}

}  // namespace

// A task owns a block of y, so tasks never add to the same element, and their work is even however uneven the experts'.
// Dividing the columns makes each task gather the inputs again, and dividing the tokens makes it pack the weights again.
ENTRY(experts_product, Forward) {
    const Index tokens = args.x.size[0], outputs = args.y.size[2];
    const Index tasks = min(threads, task_count(tokens * args.chosen.size[1] * outputs * args.x.size[2] / 32, threads));
    const double rows_each = max(1, tokens * args.chosen.size[1] / args.weight.size[0]);
    Index tall = tokens, wide = outputs;
    double least = INF;
    for (Index down = 1; down <= tasks; down++) {
        const Index columns = round_up(ceil_div(outputs, tasks / down), LANES);
        const double cost = (rows_each / down + 24) * (columns + 32);
        if (cost < least) least = cost, tall = ceil_div(tokens, down), wide = columns;
    }
    const Index across = ceil_div(outputs, wide);
    parallel_for(ceil_div(tokens, tall) * across, threads, [&](Index task) {
        const Index first = task / across * tall, left = task % across * wide;
        multiply_block(args, first, min(tokens, first + tall), left, min(wide, outputs - left));
    });
}

// A task is some rows of one expert's gradient. An expert that got no token has a gradient of zero.
ENTRY(experts_outer, Outer) {
    const Index experts = args.dweight.size[0], outputs = args.dweight.size[1], inputs = args.dweight.size[2];
    const Index slots = args.chosen.size[1], tall = round_up(ceil_div(outputs, ceil_div(4 * threads, experts)), TALL);
    const Index parts = ceil_div(outputs, tall);
    const Groups groups(args.chosen, experts, 0, args.x.size[0]);
    parallel_for(experts * parts, threads, [&](Index task) {
        const Index e = task / parts, top = task % parts * tall, height = min(tall, outputs - top);
        const Matrix out{args.dweight.at(e, top), inputs, 1};
        Buffer<float> upstream(BATCH * height), in(BATCH * inputs);
        bool begun = false;
        groups.batches(e, [&](const Index* numbers, Index count) {
            const Matrix dy = gather(upstream, args.dy, numbers, count, slots, top, height);
            const Matrix rows = gather(in, args.x, numbers, count, slots, 0, inputs);
            const Product product{{dy.data, 1, height}, rows, out, nullptr, height, inputs, count, begun, args.narrow != 0};
            multiply_packed(product, 0, height, 0, inputs);
            begun = true;
        });
        if (!begun) __builtin_memset(out.data, 0, height * inputs * sizeof(float));
    });
}
