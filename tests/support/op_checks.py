"""Comparing an op, in outputs and in every gradient, with an oracle that runs in float64."""

import contextlib

import torch

from longzoo.kernels.scan.op import selective_scan, summarise

# The largest error over the largest value. 16-bit results are rounded once, to 8 or 11 bits.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float64: 1e-10}
LAYOUTS = ("contiguous", "sliced", "transposed", "strided")


def laid_out(tensor, layout):
    """The same values with other strides. What surrounds them is NaN (or true), so that a stray read shows."""
    if tensor is None or tensor.dim() == 0 or layout == "contiguous":
        return tensor
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    step = 2 if layout == "strided" else 1
    filler = torch.nan if tensor.is_floating_point() else 1
    frame = tensor.new_full([step * size + 3 for size in tensor.shape], filler)
    return frame[tuple(slice(1, 1 + step * size, step) for size in tensor.shape)].copy_(tensor)


def assert_near(actual, expected, name="", tolerance=None):
    assert actual.shape == expected.shape, name
    if expected.numel():
        error, size = (actual.double() - expected).abs().max().item(), expected.abs().max().item()
        limit = (tolerance or TOLERANCE[actual.dtype]) * size + (6e-8 if actual.dtype == torch.float16 else 1e-30)
        assert error <= limit, f"{name}: off by {error:.3g} where values reach {size:.3g}"


def outputs_and_gradients(function, inputs, layout="contiguous", double=False):
    """`function(**inputs)` and the gradients of a random weighting of its outputs, by name."""
    inputs = {name: laid_out(tensor, layout) for name, tensor in inputs.items() if tensor is not None}
    leaves = {
        name: (tensor.double() if double else tensor).detach().requires_grad_()
        for name, tensor in inputs.items()
        if tensor.is_floating_point()
    }
    outputs = function(**inputs | leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    random = torch.Generator().manual_seed(1)
    # Multiples of 1/16 are exact in every type.
    upstream = [(torch.randint(1, 33, y.shape, generator=random) / 16).to(y.dtype) for y in outputs]
    upstream = [laid_out(dy * (2 * torch.randint(2, dy.shape, generator=random) - 1), layout) for dy in upstream]
    used = [(y, dy) for y, dy in zip(outputs, upstream, strict=True) if y.requires_grad]
    gradients = torch.autograd.grad(
        [y for y, _ in used], list(leaves.values()), [dy for _, dy in used], materialize_grads=True
    )
    named = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    return named | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def assert_matches(function, oracle, inputs, layout="contiguous", tolerance=None):
    expected = outputs_and_gradients(oracle, inputs, double=True)
    actual = outputs_and_gradients(function, inputs, layout)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_near(actual[name], expected[name], name, tolerance)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_summarises(tensors, backend, rate=0.01):
    """The scan's two summaries against the reference in float64. Only the first row has resets."""
    u, delta, A, B, C, z, bias, reset = (
        tensors[name] for name in ("u", "delta", "A", "B", "C", "z", "delta_bias", "reset")
    )
    A, reset, dy = A * rate, reset & (torch.arange(len(reset), device=u.device) == 0)[:, None], torch.randn_like(u)
    start = torch.randn(len(u), *A.shape, dtype=torch.float64, device=u.device, requires_grad=True)
    wide = (x if x is None else x.double() for x in (u, delta, A, B, C, None, z, bias))
    y, end = selective_scan(*wide, True, delta_ratio=0.5, initial_state=start, reset=reset, backend="reference")
    decay, added = summarise(u, delta, A, B, None, bias, reset, True, 0.5, False, backend)
    torch.testing.assert_close(decay * start + added, end, rtol=1e-4, atol=1e-4)
    decay, added = summarise(dy, delta, A, C, z, bias, reset, True, 0.5, True, backend)
    gradient = torch.autograd.grad((y, end), start, (dy.double(), start))[0]
    torch.testing.assert_close(decay * start + added, gradient, rtol=1e-4, atol=1e-4)
