"""Calls of the Triton backends at the sizes of real models, on meta tensors. Each takes the activations' dtype."""

import torch
from steps import random_step

from longzoo.kernels.attention import gpu as attention_gpu
from longzoo.kernels.conv import gpu as conv_gpu
from longzoo.kernels.cross_entropy import gpu as cross_entropy_gpu
from longzoo.kernels.cross_entropy.options import Options
from longzoo.kernels.delta import gpu as delta_gpu
from longzoo.kernels.experts import gpu as experts_gpu
from longzoo.kernels.hsa import gpu as hsa_gpu
from longzoo.kernels.norm import gpu as norm_gpu
from longzoo.kernels.nsa import gpu as nsa_gpu
from longzoo.kernels.recurrence import Recurrence
from longzoo.kernels.recurrence.call import flatten, head_shapes
from longzoo.kernels.recurrence.cases import delta_step, nonlinear_step
from longzoo.kernels.runtime.gpu_isolation import fill_nan
from longzoo.kernels.scan import gpu as scan_gpu
from longzoo.kernels.ssd import gpu as ssd_gpu
from longzoo.kernels.step import Program
from longzoo.kernels.step.op import Sinks
from longzoo.kernels.step.reference import FUNCTIONS, arity

WORKLOADS = {}


def workload(function):
    WORKLOADS[function.__name__] = function
    return function


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_scan(dtype, batch, length, channels, train, flagged=True):
    u, z = empty(batch, length, 2 * channels, dtype=dtype).chunk(2, -1)
    B, C = empty(batch, length, 1, 80, dtype=dtype)[..., 48:].chunk(2, -1)
    state, vector, flags = empty(batch, channels, 16), empty(channels), empty(batch, length, dtype=torch.bool)
    delta = empty(*u.shape, dtype=dtype)
    inputs = (
        u,
        delta,
        empty(channels, 16),
        B,
        C,
        vector,
        z,
        vector,
        state,
        *[flags if flagged else None] * 2,
        True,
        1.0,
    )
    y, state, checkpoints = scan_gpu.forward(*inputs, train)
    if train:
        scan_gpu.backward(y, state, *inputs, checkpoints)


def run_conv(dtype, channels, projection, width, flagged, batch=8, length=2048):
    x, flags = empty(batch, length, projection, dtype=dtype)[..., :channels], empty(batch, length, dtype=torch.bool)
    state = empty(batch, channels, width - 1)
    inputs = (x, empty(channels, width), empty(channels), state, *[flags if flagged else None] * 2, True)
    conv_gpu.backward(*conv_gpu.forward(*inputs, True), *inputs)


def run_norm(dtype, width, gated, rows=16384):
    x, weight = empty(rows, width, dtype=dtype), empty(width)
    residual, gate = (None, x) if gated else (empty(rows, width), None)
    y, total = norm_gpu.forward(x, weight, residual, gate, 1e-5, 1, True)
    norm_gpu.backward(y, total, x if gated else total, weight, None, gate, 1e-5, 1)


def run_cross_entropy(dtype, classes, options, rows=8192):
    logits, target = empty(rows, classes, dtype=dtype), empty(rows, dtype=torch.int64)
    loss, lse = cross_entropy_gpu.forward(logits, target, options)
    cross_entropy_gpu.backward(loss, logits, target, lse, options, logits)
    cross_entropy_gpu.divergence(loss, logits, logits, target, (lse, lse), options)


def run_ssd(dtype, batch, length, heads, p, n, train, packed=False):
    x, B, C = empty(batch, length, heads * p + 2 * n, dtype=dtype).split([heads * p, n, n], -1)
    step, reset = empty(batch, length, heads), empty(batch, length, dtype=torch.bool)
    inputs = (x.unflatten(2, (heads, p)), step, empty(heads), B[:, :, None], C[:, :, None], empty(heads, p))
    inputs += (empty(batch, heads, p, n), None, None, reset)
    keep = reset if packed else None
    y, state, checkpoints = ssd_gpu.forward(*inputs, train, keep=keep)
    if train:
        ssd_gpu.backward(y, state, *inputs, checkpoints, keep=keep)
    if packed:
        fill_nan(y, reset)


def run_delta(dtype, length, key_heads, heads, size, batch=2, packed=False):
    q, k, v = empty(batch, length, 2 * key_heads + heads, size, dtype=dtype).split([key_heads, key_heads, heads], 2)
    gates = empty(batch, length, heads)
    inputs = (q, k, v, gates, gates, empty(batch, heads, size, size), size**-0.5)
    keep = empty(batch, length, dtype=torch.bool) if packed else None
    results = delta_gpu.forward(*inputs, length > 1, keep=keep)
    if length > 1:
        delta_gpu.backward(*results[:2], *inputs, *results[2:], keep=keep)


def run_attend(dtype, heads, groups, d, softmax1, batch=4, length=4096):
    q, k = empty(batch, length, heads, d, dtype=dtype), empty(batch, length // 64, 64, groups, d, dtype=dtype)
    weights = empty(batch, length, groups, 8)
    inputs = (q, k, k, weights, weights.int(), softmax1, d**-0.5)
    out, saved = hsa_gpu.forward(*inputs, True)
    hsa_gpu.backward(out, *inputs, saved)


def run_select(dtype, length, chunks, train, batch=4):
    query, landmarks = empty(batch, length, 1, 1024, dtype=dtype), empty(batch, chunks, 1, 1024, dtype=dtype)
    bound = empty(batch, length, dtype=torch.int32)
    indices, scores = hsa_gpu.select(query, landmarks, bound, bound, bound[..., None] if train else None, 8, 1 / 32)
    if train:
        hsa_gpu.select_backward(scores, query, landmarks, indices, 1 / 32)


def run_spans(dtype, heads, groups, d, alibi, batch=4, length=4096, packed=False):
    q, k = empty(batch, length, heads, d, dtype=dtype), empty(batch, length, groups, d, dtype=dtype)
    bounds = empty(batch, length, dtype=torch.int32)
    inputs = (q, k, k, bounds, bounds, bounds, empty(heads) if alibi else None)
    keep = bounds.bool() if packed else None
    results = attention_gpu.forward(*inputs, None, None, d**-0.5, True, keep=keep)
    attention_gpu.backward(*results, *inputs, *results, d**-0.5, keep=keep)


def run_blocks(dtype, heads, groups, d, batch=4, length=4096):
    q, k = empty(batch, length, heads, d, dtype=dtype), empty(batch, length // 64, 64, groups, d, dtype=dtype)
    inputs = (q, k, k, empty(batch, length, groups, 7, dtype=torch.int32))
    results = nsa_gpu.forward(*inputs, None, None, 1.0, True)
    nsa_gpu.backward(*results, *inputs, *results, 1.0)


@workload
def attention(dtype):
    run_spans(dtype, 16, 16, 64, alibi=True)  # MEGABYTE
    run_spans(dtype, 32, 8, 128, alibi=False)  # Llama
    run_spans(dtype, 32, 8, 128, alibi=False, packed=True)
    run_spans(torch.bfloat16, 16, 4, 256, alibi=False)  # Qwen3.5. In float32 it spills


@workload
def widest(dtype):
    """The largest heads of real models. They may spill, but must fit in shared memory."""
    run_spans(dtype, 16, 4, 256, alibi=False, packed=True)
    run_ssd(dtype, 8, 4096, 80, 64, 256, train=True)
    run_delta(dtype, 4096, 4, 4, 256)
    run_attend(dtype, 16, 1, 128, softmax1=False)
    run_recurrence(dtype, nonlinear_step, [(32, 64), (64,)], [(32,), (128,)], {"W": (64, 64)}, flagged=False)


@workload
def experts(dtype):
    x, chosen = empty(8192, 1, 2048, dtype=dtype), empty(8192, 10, dtype=torch.int64)  # Qwen3-Next
    weight = empty(512, 1024, 2048, dtype=dtype)
    y = experts_gpu.product(x, weight, chosen, False)
    experts_gpu.product(y, weight.mT, chosen, True)
    experts_gpu.outer(y, x, chosen, 512)


@workload
def nsa(dtype):
    run_blocks(dtype, 16, 1, 64)


@workload
def step(dtype):
    p, cache = Program(1, 64, torch.device("meta"), "triton"), empty(1, 8, 4096, 128, dtype=dtype)
    x = p.linear(
        p.norm(empty(1, 1, 2560), 1e-5, weight=empty(2560, dtype=dtype))[:, 0],
        empty(4096, 2560, dtype=dtype),
        empty(4096, dtype=dtype),
    )
    for name in FUNCTIONS:
        x = p.apply(name, *(x, empty(4096, dtype=dtype), x)[: arity(name)])
    p.reduce("sum", x.view(32, 128, 1)), p.reduce("max", x.view(2, 32, 64))
    p.gather(x[0], empty(4096, dtype=torch.int32))
    heads = p.convolve(empty(1, 4096, 3), x, empty(4096, 4, dtype=dtype)).view(1, 32, 128)
    gates, shared, state = heads[..., 0], heads[:, :8], empty(1, 32, 128, 128)
    p.recur(state, gates[..., None, None], heads, shared, shared)
    p.delta_rule(state, gates, gates, shared, shared, heads)
    p.put(cache, p.rotate(shared, shared[..., :64], shared[..., :64], False))
    positions = empty(1, 4096, dtype=torch.int64)
    p.attend(heads, cache, cache, 0.1, None, positions > 0, positions, empty(32))
    p.attend(heads, cache, cache, 0.1, 64, None, positions, None, sinks=Sinks(heads, positions[:, 0], 4))
    chosen = p.top(x[:, :512], 10)
    p.pick(x, chosen), p.experts(x[:, None, :2048], empty(512, 1024, 2048, dtype=dtype), chosen)
    p.run()


@workload
def recurrence(dtype):
    for size in (64, 128):
        shapes = [(size, size)], [(size,), (size,), (size,), (size,), ()], {}
        run_recurrence(dtype, delta_step, *shapes, flagged=size == 64)
    run_recurrence(dtype, nonlinear_step, [(20, 24), (24,)], [(20,), (48,)], {"W": (24, 24)}, flagged=True)


@workload
def random_steps(dtype):
    for step, shapes in map(random_step, (100, 101)):
        run_recurrence(dtype, Recurrence(step), *shapes, flagged=True)


def run_recurrence(dtype, step, states, tokens, weights, flagged):
    state = tuple(empty(2, 16, *shape) for shape in states)
    tokens = [empty(2, 4096, 16, *shape, dtype=dtype) for shape in tokens]
    keywords = {name: empty(16, *shape, dtype=dtype) for name, shape in weights.items()}
    form, inputs = flatten(state[0] if step is delta_step else state, tokens, keywords)
    traced = step.traced(form, head_shapes(form, inputs), 16)
    flags = [empty(2, 4096, dtype=torch.bool) if flagged else None] * 2
    results = traced.forward("triton", inputs, *flags, True)
    traced.backward("triton", inputs, *flags, results[: -len(state)], results[-len(state) :])


@workload
def scan(dtype):
    run_scan(dtype, 8, 2048, 1536, train=True)  # mamba-130m
    run_scan(dtype, 8, 2048, 1536, train=True, flagged=False)
    run_scan(dtype, 8, 1, 5120, train=False)  # mamba-2.8b, decoding


@workload
def conv(dtype):
    run_conv(dtype, 1792, 3352, 4, flagged=False)  # mamba2-130m, whose projection is no multiple of 16
    run_conv(dtype, 5120, 10240, 4, flagged=True)
    run_conv(dtype, 1536, 3072, 5, flagged=False)
    run_conv(dtype, 1536, 3072, 9, flagged=False)


@workload
def norm(dtype):
    for width in (256, 768, 4096):
        run_norm(dtype, width, gated=False)
    for width in (2048, 5120, 16384):
        run_norm(dtype, width, gated=True)


@workload
def cross_entropy(dtype):
    run_cross_entropy(dtype, 50280, Options(-100, 0.0, 0.0, 1.0, 0.0))
    run_cross_entropy(dtype, 256000, Options(-100, 0.1, 1e-4, 0.5, 30.0))
    run_cross_entropy(dtype, 257, Options(-100, 0.0, 0.0, 1.0, 0.0))


@workload
def ssd(dtype):
    run_ssd(dtype, 1, 4096, 32, 64, 128, train=True)  # RAMba 370M
    run_ssd(dtype, 1, 4096, 32, 64, 128, train=True, packed=True)
    run_ssd(dtype, 8, 1, 80, 64, 128, train=False)  # RAMba 3B, decoding


@workload
def delta(dtype):
    run_delta(dtype, 4096, 16, 32, 128)  # Qwen3.5
    run_delta(dtype, 4096, 16, 32, 128, packed=True)
    run_delta(dtype, 1, 16, 32, 128)


@workload
def hsa(dtype):
    run_attend(dtype, 16, 1, 64, softmax1=False)  # RAMba 370M
    run_attend(dtype, 80, 5, 32, softmax1=True)  # RAMba 3B


@workload
def select(dtype):
    run_select(dtype, 4096, 64, train=True)
    run_select(dtype, 1, 1 << 20, train=False)  # decoding after 64M tokens
