// The entry point to matmul.h.
#include "matmul.h"

// a and b are matrices with a stride of 1, or contiguous tensors whose leading axes count as rows. out is contiguous.
struct Arguments {
    Tensor a, b, bias, out;
    Index a_axes, b_axes, transpose_a, transpose_b, accumulate;
};

struct Operand {
    Matrix matrix;
    Index rows, columns;
};

static Operand operand(const Tensor& x, Index axes, bool transpose) {
    Index rows = 1, columns = x.size[axes - 1];
    for (Index i = 0; i < axes - 1; i++) rows *= x.size[i];
    Index down = axes == 2 ? x.stride[0] : columns, across = axes == 2 ? x.stride[1] : 1;
    if (transpose) return {{x.at(), across, down}, columns, rows};
    return {{x.at(), down, across}, rows, columns};
}

ENTRY(matmul, Arguments) {
    Operand a = operand(args.a, args.a_axes, args.transpose_a), b = operand(args.b, args.b_axes, args.transpose_b);
    Matrix out{args.out.at(), b.columns, 1};
    multiply({a.matrix, b.matrix, out, args.bias.at(), a.rows, b.columns, a.columns, args.accumulate != 0}, threads);
}

extern "C" int has_pairs() { return HAS_PAIRS; }
