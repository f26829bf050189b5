"""Generated recurrences beside the hand-written kernels and the general engines, and the example layers in a model."""

import dataclasses
import functools
import os
import runpy
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.dlpack import from_dlpack

from ....kernels.delta import gated_delta_rule
from ....kernels.recurrence.cases import delta_step
from ....kernels.scan import selective_scan
from ....models.base import LanguageModel
from ....models.layers import recurrence
from ....models.loading import load_model
from .. import Case, Entrant, Figures, Setup, Work, benchmark, call_in_process, forward_backward
from ..causal import decoding_case, training_case

EXAMPLES = Path(__file__).parents[3] / "examples"
kda = recurrence(delta_step.step)


@recurrence
def mamba(h: Tensor, u: Tensor, delta: Tensor, B: Tensor, C: Tensor, *, A: Tensor) -> tuple[Tensor, Tensor]:
    h = (delta[:, None] * A).exp() * h + torch.outer(delta * u, B)
    return h @ C, h


@benchmark("kernels", lengths=(2048,), sweep=(1024, 4096, 16384))
def generated_kda_32(setup: Setup) -> Case:
    """KDA written as a step, with heads of 32, forward and backward."""
    return _kda(setup, heads=4, size=32)


@benchmark("kernels", lengths=(2048,), sweep=(1024, 4096, 16384))
def generated_kda_64(setup: Setup) -> Case:
    """KDA written as a step, with heads of 64, forward and backward."""
    return _kda(setup, heads=4, size=64)


@benchmark("kernels", lengths=(1024,), sweep=(1024, 4096, 16384))
def generated_kda_128(setup: Setup) -> Case:
    """KDA written as a step, with heads of 128, forward and backward."""
    return _kda(setup, heads=2, size=128)


@benchmark("kernels", lengths=(1024,), sweep=(1024, 4096, 16384))
def generated_scan(setup: Setup) -> Case:
    """Mamba's scan written as a step, at mamba-130m's width, forward and backward."""
    rows, channels, n = (_batch(setup), setup.length), setup.pick(1536, smoke=16), 16
    u, B, C = (setup.randn(*rows, width, grad=True) for width in (channels, n, n))
    delta = (0.1 * setup.randn(*rows, channels).sigmoid()).requires_grad_()
    A = -torch.arange(1.0, n + 1, device=setup.device).repeat(channels, 1)
    inputs, start = (u, delta, A.requires_grad_(), B, C), A.new_zeros(rows[0], 1, channels, n)

    def generated(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        y: Tensor = mamba(start, *(x.unsqueeze(2) for x in (u, delta, B, C)), A=A[None])[0]
        return y.squeeze(2)

    return Case(
        shape=f"{rows[0]} × {setup.length:,} × {channels:,}, n = {n}",
        tokens=rows[0] * setup.length,
        ours=Entrant("longzoo", lambda: forward_backward(generated, *inputs)),
        rivals=[Entrant("our hand-written scan", lambda: forward_backward(lambda *x: selective_scan(*x)[0], *inputs))],
    )


@benchmark("kernels", lengths=(64,), slow=True)
def generated_first_call(setup: Setup) -> Figures:
    """The first forward and backward of a step, in a new process with an empty cache."""
    rows = {}
    for name in ("kda", "mamba"):
        with tempfile.TemporaryDirectory() as cache:
            seconds, _ = call_in_process(_first_call, name, setup.length, str(setup.device), cache)
            rows[name] = {"seconds": seconds}
    return Figures(rows)


@benchmark("train", lengths=(4096,), sweep=(256, 1024, 4096, 16384))
def own_layer_train(setup: Setup) -> Case | Figures:
    """The training step of a hybrid of `gated_delta`, beside hybrids of the example layers."""
    return _beside_the_examples(lambda model: training_case(model, setup, "width 128, 4 layers"))


@benchmark("train", lengths=(256,))
def own_layer_decode(setup: Setup) -> Case | Figures:
    """Decoding a hybrid of `gated_delta`, beside hybrids of the example layers."""
    return _beside_the_examples(lambda model: decoding_case(model, setup, "width 128, 4 layers"))


def _batch(setup: Setup) -> int:
    return 8 if setup.device.type == "cuda" else 1


def _kda(setup: Setup, heads: int, size: int) -> Case:
    rows, size = (_batch(setup), setup.length, heads), setup.pick(size, smoke=16)
    q, k = (normalize(setup.randn(*rows, size), dim=-1).requires_grad_() for _ in range(2))
    v, beta = setup.randn(*rows, size, grad=True), setup.randn(*rows).sigmoid().requires_grad_()
    log_decay = -0.1 * setup.randn(*rows, size, dtype=torch.float32).sigmoid()
    inputs = q, k, v, log_decay.exp().requires_grad_(), beta
    per_head = q, k, v, log_decay[..., 0].contiguous().requires_grad_(), beta
    start, upstream = log_decay.new_zeros(rows[0], heads, size, size), setup.randn(*rows, size)

    def timed(function: Callable[..., Tensor], inputs: Sequence[Tensor] = inputs) -> Callable[[], Any]:
        return forward_backward(function, *inputs, upstream=upstream)

    delta = Entrant(
        "our delta rule, a decay per head", lambda: timed(lambda *x: gated_delta_rule(*x)[0], per_head),
        same_result=False, is_ours=True,
    )  # fmt: skip

    def engines(form: str) -> list[Entrant]:
        step, limits = _BATCHED_STEPS[form], dict[str, Any](slow=True, max_length=4096)  # they keep every state
        jax_work = functools.partial(_jax_scan, step, start, inputs, upstream)
        return [
            Entrant(f"torch's scan, compiled, by {form}", lambda: timed(_torch_scan(step, start)), **limits),
            Entrant(f"JAX's scan, by {form}", jax_work, needs=("jax",), device="cpu", **limits),
        ]

    return Case(
        shape=f"{rows[0]} × {setup.length:,}, {heads} heads of {size}",
        tokens=rows[0] * setup.length,
        flops=18 * q.numel() * size,
        ours=Entrant("longzoo", lambda: timed(lambda *x: kda(start, *x)[0])),
        rivals=[
            delta,
            *(entrant for form in _BATCHED_STEPS for entrant in engines(form)),
        ],
    )


def _step_by_sums(S: Any, token: Sequence[Any]) -> tuple[Any, Any]:
    """KDA's step on every row and head at once, for torch or JAX."""
    q, k, v, decay, beta = token
    S = decay[..., None] * S
    S = S + k[..., None] * (beta[..., None] * (v - (k[..., None] * S).sum(-2)))[..., None, :]
    return S, (q[..., None] * S).sum(-2)


def _step_by_products(S: Any, token: Sequence[Any]) -> tuple[Any, Any]:
    q, k, v, decay, beta = token
    S = decay[..., None] * S
    S = S + k[..., None] * (beta[..., None, None] * (v[..., None, :] - k[..., None, :] @ S))
    return S, (q[..., None, :] @ S)[..., 0, :]


_BATCHED_STEPS = {"sums": _step_by_sums, "products": _step_by_products}  # which is faster depends on the engine


def _torch_scan(step: Callable[..., Any], start: Tensor) -> Callable[..., Tensor]:
    from torch._higher_order_ops.scan import scan

    def unaliased(S: Tensor, token: Sequence[Tensor]) -> Any:
        return tuple(x.clone() for x in step(S, token))

    def run(*inputs: Tensor) -> Any:
        return scan(unaliased, start, [x.transpose(0, 1) for x in inputs])[1].transpose(0, 1)

    return torch.compile(run, fullgraph=True, dynamic=False)


def _jax_scan(step: Callable[..., Any], start: Tensor, inputs: Sequence[Tensor], upstream: Tensor) -> Work:
    """It gets the layout that suits it, with the length first. Converting is not timed."""
    import jax

    *tokens, dy = (jax.numpy.asarray(x.detach().transpose(0, 1).float().numpy()) for x in (*inputs, upstream))

    def both_ways(S: Any, tokens: Any, dy: Any) -> Any:
        y, pull_back = jax.vjp(lambda tokens: jax.lax.scan(step, S, tokens)[1], tokens)
        return y, *pull_back(dy)[0]

    run, S = jax.jit(both_ways), jax.numpy.asarray(start.numpy())
    return Work(
        lambda: [from_dlpack(x) for x in jax.block_until_ready(run(S, tokens, dy))],
        arrange=lambda results: [x.transpose(0, 1) for x in results],
    )


def _first_call(name: str, length: int, device: str, cache: str) -> float:
    os.environ["LONGZOO_CACHE"] = cache

    def ones(*shape: int) -> Tensor:
        return torch.full(shape, 0.01, device=device, requires_grad=True)

    vector, began = ones(1, length, 2, 64), time.perf_counter()
    if name == "kda":
        y, _ = kda(ones(1, 2, 64, 64), vector, vector, vector, vector, vector[..., 0])
    else:
        y, _ = mamba(ones(1, 2, 64, 16), vector, vector, vector[..., :16], vector[..., :16], A=-ones(2, 64, 16))
    y.sum().backward()
    return time.perf_counter() - began


def _beside_the_examples(make: Callable[[LanguageModel], Case]) -> Case | Figures:
    if not EXAMPLES.is_dir():
        return Figures({"examples": {"not timed": "they are in a checkout of longzoo, and not in its package"}})
    rivals = []
    for file, mixer in (("kda.py", "my_kda"), ("mingru.py", "mingru")):
        runpy.run_path(str(EXAMPLES / file))
        entrant = make(load_model("hybrid-tiny", layers=(mixer,))).ours
        rivals.append(dataclasses.replace(entrant, name=f"examples/{file}", same_result=False, is_ours=True))
    return dataclasses.replace(make(load_model("hybrid-tiny", layers=("gated_delta",))), rivals=rivals)
