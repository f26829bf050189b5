"""Calls of each op at the sizes of real models. Widths are constants of a Triton kernel, so these are other binaries
than the small cases'. An op's first case is the one that is tuned.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...kernels.attention import span_attention
from ...kernels.conv import causal_conv1d
from ...kernels.cross_entropy import cross_entropy, linear_cross_entropy
from ...kernels.delta import gated_delta_rule
from ...kernels.experts import expert_linear
from ...kernels.hsa import hsa, select_chunks
from ...kernels.norm import add_rms_norm, rms_norm
from ...kernels.nsa import block_attention
from ...kernels.recurrence.cases import delta_arguments, run_delta
from ...kernels.runtime.selfcheck import Case, Draw
from ...kernels.scan import selective_scan
from ...kernels.ssd import ssd
from ...kernels.step import Program

Arguments = dict[str, Any]
FAR_ROWS = 3  # a size that no other first axis has, so that it tells which tensors go by row


def _scan(draw: Draw, batch: int, length: int, channels: int, n: int) -> Arguments:
    return _documents(draw, batch, length) | {
        **{name: draw.activation(batch, length, channels) for name in ("u", "delta", "z")},
        **{name: draw.activation(batch, length, n) for name in "BC"},
        "A": -draw.parameter(channels, n).exp(), "D": draw.parameter(channels), "delta_softplus": True,
        "delta_bias": draw.parameter(channels) - 4, "initial_state": draw.parameter(batch, channels, n),
    }  # fmt: skip


def _ssd(draw: Draw, batch: int, length: int, heads: int, p: int, n: int) -> Arguments:
    return _documents(draw, batch, length) | {
        "x": draw.activation(batch, length, heads, p), "delta": draw.activation(batch, length, heads) - 4,
        "B": draw.activation(batch, length, n) / 8, "C": draw.activation(batch, length, n), "delta_softplus": True,
        "A": -draw.parameter(heads).exp(), "D": draw.parameter(heads),
        "initial_state": draw.parameter(batch, heads, p, n),
    }  # fmt: skip


def _delta(draw: Draw, batch: int, length: int, heads: int, size: int) -> Arguments:
    q, k = normalize(draw.parameter(2, batch, length, -(-heads // 2), size), dim=-1).to(draw.dtype)
    return _documents(draw, batch, length) | {
        "q": q, "k": k, "v": draw.activation(batch, length, heads, size),
        "log_decay": -draw.parameter(batch, length, heads).abs() / 20,
        "beta": draw.parameter(batch, length, heads).sigmoid(),
        "initial_state": draw.parameter(batch, heads, size, size),
    }  # fmt: skip


def _conv(draw: Draw, batch: int, length: int, channels: int) -> Arguments:
    return {
        "x": draw.activation(batch, length, channels), "weight": draw.parameter(channels, 4), "activation": "silu",
        "bias": draw.parameter(channels), "initial_state": draw.parameter(batch, channels, 3),
    }  # fmt: skip


def _norm(other: str, draw: Draw, batch: int, length: int, width: int) -> Arguments:
    second = (draw.parameter if other == "residual" else draw.activation)(batch, length, width)
    return {"x": draw.activation(batch, length, width), other: second, "weight": draw.parameter(width)}


def _logits(draw: Draw, rows: int, classes: int) -> Arguments:
    return {
        "logits": 3 * draw.activation(rows, classes),
        "target": draw.integers(0, classes, rows),
        "reduction": "none",
    }


def _head(draw: Draw, rows: int, width: int, classes: int) -> Arguments:
    hidden, weight = draw.activation(rows, width), draw.activation(classes, width) / width**0.5
    return {"hidden": hidden, "weight": weight, "target": draw.integers(0, classes, rows)}


def _blocks(weighed: bool, draw: Draw, batch: int, length: int, heads: int, groups: int, d: int) -> Arguments:
    store, chosen = (batch, 1 + length // 64, min(64, length), groups, d), (batch, length, groups, min(8, length))
    return {
        "q": draw.activation(batch, length, heads, d), "k": draw.activation(*store), "v": draw.activation(*store),
        "indices": draw.integers(0, store[1], *chosen), "scale": d**-0.5,
        **({"weights": draw.parameter(*chosen).sigmoid()} if weighed else {}),
    }  # fmt: skip


def _select(draw: Draw, batch: int, length: int, chunks: int, width: int) -> Arguments:
    query, landmarks = (draw.integers(-3, 4, batch, n, 1, width).to(draw.dtype) for n in (length, chunks))  # exact
    return {"query": query, "landmarks": landmarks, "top_k": 8, "visible": draw.integers(0, chunks + 1, batch, length)}


def _spans(draw: Draw, batch: int, length: int, heads: int, groups: int, d: int) -> Arguments:
    places = torch.arange(length, device=draw.device).expand(batch, -1)
    first = (places * _documents(draw, batch, length)["reset"]).cummax(1).values
    keys = {name: draw.activation(batch, length, groups, d) for name in "kv"}
    return {"q": draw.activation(batch, length, heads, d), **keys, "first": first, "stop": places + 1}


def _experts(draw: Draw, tokens: int, experts: int, active: int, inputs: int, outputs: int) -> Arguments:
    weight, chosen = draw.activation(experts, outputs, inputs) / inputs**0.5, draw.integers(0, experts, tokens, active)
    return {"x": draw.activation(tokens, 1, inputs), "weight": weight, "chosen": chosen}


def _token(draw: Draw, rows: int, slots: int, heads: int, d: int) -> Arguments:
    return {
        "inputs": draw.parameter(rows, 3, heads * d), "taps": draw.activation(heads * d, 4),
        "weight": draw.activation(heads * d, heads * d) / (heads * d) ** 0.5,
        "state": draw.parameter(rows, heads, d, d), "cache": draw.activation(rows, -(-heads // 4), 1 + slots, d),
    }  # fmt: skip


@torch.no_grad()
def decoding(backend: str, **tensors: Tensor) -> tuple[Tensor, ...]:
    """Three tokens, of which a graph replays the last two."""
    inputs, taps, weight, state, cache = (x.float() if x.itemsize > 4 else x for x in tensors.values())
    (rows, heads, d, _), cache = state.shape, cache.clone()
    p, groups = Program(rows, 3, inputs.device, backend), cache.shape[1]
    x = p.linear(p.norm(p.take(inputs)[:, None], 1e-5)[:, 0], weight, taps[:, 0].contiguous())
    x = p.convolve(p.own(inputs.mT), x, taps).view(rows, heads, d)
    gates, keys = p.apply("sigmoid", x), p.apply("mul", p.norm(x[:, :groups], 1e-5), d**-0.5)
    p.put(cache, keys)
    results = (
        p.recur(p.own(state), gates[..., :1, None], x, keys, keys),
        p.delta_rule(p.own(state), gates[..., 0], gates[..., 1], keys, keys, x),
        p.attend(x, cache, cache, 1 / d, None, None, torch.arange(cache.shape[2], device=x.device)[None], None),
    )
    for _ in range(p.length):
        p.run()
    return results


def _documents(draw: Draw, batch: int, length: int) -> Arguments:
    return {"reset": draw.integers(0, 3000, batch, length) == 0}


# A function, its arguments, and their sizes. Those with FAR_ROWS rows are repeated until offsets pass 2^31.
_CALLS: dict[str, list[tuple[Callable[..., Any], Callable[..., Arguments], list[tuple[int, ...]]]]] = {
    "scan": [(selective_scan, _scan, [(8, 2048, 2048, 16), (1, 65536, 512, 16), (3, 1024, 1536, 16)])],
    "ssd": [(ssd, _ssd, [(8, 2048, 32, 64, 128), (1, 65536, 4, 64, 128), (3, 1024, 24, 64, 128)])],
    "delta": [(gated_delta_rule, _delta, [(2, 2048, 32, 128), (1, 65536, 2, 128), (3, 512, 16, 64)])],
    "recurrence": [(run_delta, delta_arguments, [(2, 1024, 16, 128), (1, 4096, 2, 64), (3, 256, 8, 32)])],
    "conv": [(causal_conv1d, _conv, [(8, 2048, 5120), (1, 65536, 1792), (3, 1024, 1536)])],
    "norm": [
        (add_rms_norm, partial(_norm, "residual"), [(8, 2048, 4096), (8, 2048, 768)]),
        (rms_norm, partial(_norm, "gate"), [(8, 2048, 5120), (1, 2048, 16384), (3, 1024, 2048)]),
    ],
    "cross_entropy": [
        (cross_entropy, _logits, [(2048, 128256), (8192, 50280), (3, 50280)]),
        (linear_cross_entropy, _head, [(8192, 1024, 50280)]),
    ],
    "hsa": [
        (hsa, partial(_blocks, True), [(4, 4096, 16, 1, 64), (1, 2048, 80, 5, 32), (3, 512, 16, 1, 64)]),
        (select_chunks, _select, [(4, 4096, 64, 1024), (1, 2, 65536, 1024)]),
    ],
    "attention": [(span_attention, _spans, [(1, 4096, 16, 4, 128), (2, 2048, 16, 16, 64), (3, 256, 8, 2, 128)])],
    "experts": [(expert_linear, _experts, [(8192, 64, 6, 1536, 1024), (512, 256, 8, 2048, 512)])],
    "step": [(decoding, _token, [(1, 4096, 32, 128), (8, 1024, 80, 64)])],
    "nsa": [(block_attention, partial(_blocks, False), [(2, 2048, 16, 1, 64), (3, 512, 16, 1, 64)])],
}


def large_cases(op: str, smoke: bool = False) -> list[Case]:
    """With `smoke` every size is tiny."""
    cases = {}
    for function, arguments, shapes in _CALLS.get(op, ()):
        for shape in shapes:
            far = shape[0] == FAR_ROWS
            sizes = (FAR_ROWS if far else 1, *[2] * len(shape[1:])) if smoke else shape
            name = f"{function.__name__}, {'×'.join(map(str, sizes))}" + (", far" if far else "")
            call = partial(_far_away, function, 1 if smoke else 2**31) if far else function
            cases[name] = Case(name, call, partial(_drawn, arguments, sizes), gradients=op != "step")
    return list(cases.values())


def _drawn(arguments: Callable[..., Arguments], sizes: tuple[int, ...], draw: Draw) -> Arguments:
    return arguments(draw, *sizes)


def _far_away(function: Callable[..., Any], offset: int, backend: str, **arguments: Any) -> tuple[Tensor, ...]:
    """The results of the rows' last copy, which starts `offset` numbers into the largest input."""
    by_row = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and len(x) == FAR_ROWS}
    copies = 1 if backend == "reference" else 2 + offset // max(x.numel() for x in by_row.values())
    repeated = {name: x.expand(copies, *x.shape).reshape(-1, *x.shape[1:]) for name, x in by_row.items()}
    results = function(**arguments | repeated, backend=backend)
    return tuple(x[-FAR_ROWS:].clone() for x in (results if isinstance(results, tuple) else [results]))
