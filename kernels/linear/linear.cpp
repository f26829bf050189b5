// The entry point to matmul.h.
#include "matmul.h"

struct Arguments {
    Tensor a, b, bias, out;
    Index accumulate;
};

static Matrix matrix(const Tensor& x) { return {x.at(), x.stride[0], x.stride[1]}; }

ENTRY(matmul, Arguments) {
    Index m = args.a.size[0], n = args.b.size[1], k = args.a.size[1];
    multiply({matrix(args.a), matrix(args.b), matrix(args.out), args.bias.at(), m, n, k, args.accumulate != 0}, threads);
}
