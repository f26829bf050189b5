// Runs the generated functions of any step over whole sequences. emit_cpp.py says what they do with one token.
//
// A task takes some blocks of one head of one row. It goes through the tokens a segment at a time: it copies a block's
// part of them into float32 buffers, calls the step for each, and copies the results out. Forward keeps the state at
// the start of each segment. Backward replays a segment from there, and then goes back through it.
#include "native.h"

namespace {

// A tensor whose last axis holds all of a head's elements, and the Piece of it that a block takes (see blocks.py).
struct Slot {
    Tensor tensor;
    Index at;  // in the buffer
    Index rows, width, pitch, shift;

    bool shared() const { return !shift; }
};

struct Slots {
    const Slot *first, *last;
    const Slot* begin() const { return first; }
    const Slot* end() const { return last; }
};

// The tensors of a call follow this struct, group after group. cpu.py lists the groups.
struct Call {
    void (*forward)(float* state, float* token, float* weight, float* output, float* scratch);
    void (*replay)(float* state, float* token, float* weight, float* next, float* saved, float* scratch);
    void (*backward)(float* state, float* token, float* weight, float* saved, float* d_output, float* d_state,
                     float* d_token, float* d_weight, float* scratch);
    Index state, token, weight, output, saved, scratch;  // the sizes of the buffers, for one token of one block
    Index blocks, run;                                   // of a head, and of a task
    Index batch, length, heads, segment;
    Tensor reset, mask;
    Index ends[9];

    Slots group(Index i) const {
        const Slot* all = (const Slot*)(this + 1);
        return {all + (i ? ends[i - 1] : 0), all + ends[i]};
    }
    Index tasks() const { return batch * heads * ceil_div(blocks, run); }
};

enum Group { STATE, TOKEN, WEIGHT, CHECKPOINT, OUTPUT, FINAL, D_STATE, D_TOKEN, D_WEIGHT };

struct Task {
    Index row, head, part, first, last;  // the last two count blocks

    Task(const Call& call, Index number) {
        const Index parts = ceil_div(call.blocks, call.run);
        part = number % parts, head = number / parts % call.heads, row = number / parts / call.heads;
        first = part * call.run, last = min(first + call.run, call.blocks);
    }
};

// How a tensor and a buffer are laid out for `count` tokens in a row.
struct Span {
    Index count = 1, tensor_stride = 0, buffer_stride = 0;
};

enum Direction { READ, WRITE, ADD };

template <Direction DIRECTION>
INLINE void copy_run(Row tensor, Index at, float* buffer, Index width) {
    auto vector = [&](Index i, Index count) __attribute__((always_inline)) {
        if (DIRECTION == READ) return store(buffer + i, tensor.load(at + i, count), count);
        const Vec x = load(buffer + i, count);
        tensor.store(at + i, DIRECTION == ADD ? x + tensor.load(at + i, count) : x, count);
    };
    Index i = 0;
    for (; i + LANES <= width; i += LANES) vector(i, LANES);
    if (i < width) vector(i, width - i);
}

// Between a block's part of `tensor`, which points at a head's elements, and its place in `buffer`.
template <Direction DIRECTION>
void copy(const Slot& slot, Row tensor, Index block, float* buffer, Span span = {}) {
    const Index rows = slot.rows, width = slot.width, pitch = slot.pitch, first = block * slot.shift;
    buffer += slot.at;
    auto all = [&](Row typed) __attribute__((always_inline)) {
        for (Index t = 0; t < span.count; t++)
            for (Index r = 0; r < rows; r++)
                copy_run<DIRECTION>(typed, first + t * span.tensor_stride + r * pitch,
                                    buffer + t * span.buffer_stride + r * width, width);
    };
    tensor.type == F32 ? all({tensor.data, F32}) : all(tensor);
}

void fill_zeros(float* buffer, Index count) { __builtin_memset(buffer, 0, count * sizeof(float)); }

// Every block has the same shared results, so the first one writes them.
void write_result(const Slot& slot, Row tensor, Index block, float* buffer, Span span = {}) {
    if (!slot.shared() || !block) copy<WRITE>(slot, tensor, block, buffer, span);
}

// The gradient of a shared result likewise goes to the first block alone.
void read_gradient(const Slot& slot, Row tensor, Index block, float* buffer, Span span = {}) {
    if (!slot.shared() || !block) return copy<READ>(slot, tensor, block, buffer, span);
    for (Index t = 0; t < span.count; t++) fill_zeros(buffer + t * span.buffer_stride + slot.at, slot.width);
}

// A task adds up its blocks' gradients of a shared input. Each part of a head has a tensor of its own for that.
void write_gradient(const Slot& slot, Row tensor, const Task& task, Index block, float* buffer, Span span = {}) {
    (slot.shared() && block > task.first ? copy<ADD> : copy<WRITE>)(slot, tensor, block, buffer, span);
}

void read_weights(const Call& x, const Task& task, float* weights) {
    for (Index block = task.first; block < task.last; block++)
        for (auto& slot : x.group(WEIGHT))
            copy<READ>(slot, slot.tensor.row(task.head), block, weights + (block - task.first) * x.weight);
}

// The shared ones are still in the buffer from the task's first block.
void read_tokens(const Call& x, const Task& task, Index block, Index start, Index count, float* tokens) {
    for (auto& slot : x.group(TOKEN))
        if (!slot.shared() || block == task.first)
            copy<READ>(slot, slot.tensor.row(task.row, start, task.head), block, tokens,
                       {count, slot.tensor.stride[1], x.token});
}

// Asks for the memory of later copies a token at a time, so that it arrives while the step computes. A block reads a
// few cache lines from each token's row, and the processor does not foresee such jumps by itself.
class Prefetcher {
    struct Stream {
        const char* start;
        Index bytes, stride;
    } streams[32];
    Index count = 0;

public:
    void add(const Slot& slot, Row first, Index block, Index token_stride) {
        const Index size = first.type == F32 ? 4 : 2;
        for (Index r = 0; r < slot.rows && count < 32; r++)
            streams[count++] = {first.data + (block * slot.shift + r * slot.pitch) * size, slot.width * size,
                                token_stride * size};
    }
    void add(const Call& x, Group group, const Task& task, Index block, Index start) {
        for (auto& slot : x.group(group)) add(slot, slot.tensor.row(task.row, start, task.head), block, slot.tensor.stride[1]);
    }
    // An address past a tensor's end does no harm here.
    INLINE void fetch(Index t) const {
        for (Index i = 0; i < count; i++)
            for (Index at = 0; at < streams[i].bytes; at += 64)
                __builtin_prefetch(streams[i].start + t * streams[i].stride + at, 0, 2);
    }
};

void forward(const Call& x, const Task& task) {
    const Index b = task.row, h = task.head, most = min(x.segment, x.length);
    Buffer<> memory(x.run * (x.state + x.weight) + most * (x.token + x.output) + x.scratch);
    float *states = memory, *weights = states + x.run * x.state, *tokens = weights + x.run * x.weight;
    float *outputs = tokens + most * x.token, *scratch = outputs + most * x.output;

    read_weights(x, task, weights);
    for (Index block = task.first; block < task.last; block++)
        for (auto& slot : x.group(STATE))
            copy<READ>(slot, slot.tensor.row(b, h), block, states + (block - task.first) * x.state);
    for (Index start = 0; start < x.length; start += x.segment) {
        const Index count = min(x.segment, x.length - start);
        for (Index block = task.first; block < task.last; block++) {
            float *state = states + (block - task.first) * x.state, *weight = weights + (block - task.first) * x.weight;
            for (auto& slot : x.group(CHECKPOINT))
                write_result(slot, slot.tensor.row(b, start / x.segment, h), block, state);
            read_tokens(x, task, block, start, count, tokens);
            Prefetcher ahead;
            const bool wraps = block + 1 == task.last;
            ahead.add(x, OUTPUT, task, block, start);
            ahead.add(x, TOKEN, task, wraps ? task.first : block + 1, start + wraps * x.segment);
            for (Index t = 0; t < count; t++) {
                ahead.fetch(t);
                if (x.reset.flag(b, start + t, false)) fill_zeros(state, x.state);
                if (!x.mask.flag(b, start + t, true)) fill_zeros(outputs + t * x.output, x.output);
                else x.forward(state, tokens + t * x.token, weight, outputs + t * x.output, scratch);
            }
            for (auto& slot : x.group(OUTPUT))
                write_result(slot, slot.tensor.row(b, start, h), block, outputs, {count, slot.tensor.stride[1], x.output});
        }
    }
    for (Index block = task.first; block < task.last; block++)
        for (auto& slot : x.group(FINAL))
            write_result(slot, slot.tensor.row(b, h), block, states + (block - task.first) * x.state);
}

// Here the groups OUTPUT and FINAL hold the gradients of those results.
void backward(const Call& x, const Task& task) {
    const Index b = task.row, h = task.head, most = min(x.segment, x.length);
    Buffer<> memory(x.run * (x.state + 2 * x.weight) + x.weight + (most + 1) * x.state +
                    most * (2 * x.token + x.saved + x.output) + x.scratch);
    float *d_states = memory, *weights = d_states + x.run * x.state, *d_weights = weights + x.run * x.weight;
    float *d_weight = d_weights + x.run * x.weight, *replayed = d_weight + x.weight;
    float *tokens = replayed + (most + 1) * x.state, *d_tokens = tokens + most * x.token;
    float *saved = d_tokens + most * x.token, *d_outputs = saved + most * x.saved, *scratch = d_outputs + most * x.output;

    read_weights(x, task, weights);
    fill_zeros(d_weights, x.run * x.weight);
    for (Index block = task.first; block < task.last; block++)
        for (auto& slot : x.group(FINAL))
            read_gradient(slot, slot.tensor.row(b, h), block, d_states + (block - task.first) * x.state);
    for (Index start = (x.length - 1) / x.segment * x.segment; start >= 0; start -= x.segment) {
        const Index count = min(x.segment, x.length - start);
        for (Index block = task.first; block < task.last; block++) {
            const Index own = block - task.first;
            float *state = replayed, *d_state = d_states + own * x.state, *weight = weights + own * x.weight;
            for (auto& slot : x.group(CHECKPOINT)) copy<READ>(slot, slot.tensor.row(b, start / x.segment, h), block, state);
            read_tokens(x, task, block, start, count, tokens);
            Prefetcher soon, later;
            const bool wraps = block + 1 == task.last;
            soon.add(x, OUTPUT, task, block, start);
            for (auto& slot : x.group(D_TOKEN))
                later.add(slot, slot.tensor.row(task.part, b, start, h), block, slot.tensor.stride[2]);
            later.add(x, TOKEN, task, wraps ? task.first : block + 1, start - wraps * x.segment);
            for (Index t = 0; t < count; t++) {
                soon.fetch(t);
                if (x.reset.flag(b, start + t, false)) fill_zeros(state, x.state);
                if (!x.mask.flag(b, start + t, true)) continue;
                x.replay(state, tokens + t * x.token, weight, state + x.state, saved + t * x.saved, scratch);
                state += x.state;
            }

            for (auto& slot : x.group(OUTPUT))
                read_gradient(slot, slot.tensor.row(b, start, h), block, d_outputs, {count, slot.tensor.stride[1], x.output});
            fill_zeros(d_weight, x.weight);  // a sum for each segment keeps the rounding of a long row small
            for (Index t = count - 1; t >= 0; t--) {
                later.fetch(t);
                if (!x.mask.flag(b, start + t, true)) fill_zeros(d_tokens + t * x.token, x.token);
                else x.backward(state -= x.state, tokens + t * x.token, weight, saved + t * x.saved,
                                d_outputs + t * x.output, d_state, d_tokens + t * x.token, d_weight, scratch);
                if (x.reset.flag(b, start + t, false)) fill_zeros(d_state, x.state);
            }
            copy_run<ADD>({(char*)(d_weights + own * x.weight), F32}, 0, d_weight, x.weight);
            for (auto& slot : x.group(D_TOKEN))
                write_gradient(slot, slot.tensor.row(task.part, b, start, h), task, block, d_tokens,
                               {count, slot.tensor.stride[2], x.token});
        }
    }
    for (Index block = task.first; block < task.last; block++) {
        const Index own = block - task.first;
        for (auto& slot : x.group(D_STATE))
            write_gradient(slot, slot.tensor.row(task.part, b, h), task, block, d_states + own * x.state);
        for (auto& slot : x.group(D_WEIGHT))
            write_gradient(slot, slot.tensor.row(task.part, b, h), task, block, d_weights + own * x.weight);
    }
}

}  // namespace

ENTRY(recurrence_forward, Call) {
    parallel_for(args.tasks(), threads, [&](Index number) { forward(args, Task(args, number)); });
}

ENTRY(recurrence_backward, Call) {
    parallel_for(args.tasks(), threads, [&](Index number) { backward(args, Task(args, number)); });
}

// Some tasks of forward, as an op of a decoding program (see step.cpp).
extern "C" void op_recurrence(const Call& call, Index first, Index end, Index) {
    for (Index number = first; number < end; number++) forward(call, Task(call, number));
}
